"""SegNet, which upsamples with its max-pooling indices."""

from ml_collections import ConfigDict

from covid_jax.configs import common


def get_config() -> ConfigDict:
    return common.published_segmenter("segnet")
