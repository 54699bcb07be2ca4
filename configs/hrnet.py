"""HRNetV2-W32."""

from ml_collections import ConfigDict

from covid_jax.configs import common


def get_config() -> ConfigDict:
    config = common.published_segmenter("hrnet")
    config.phantom.train.minutes = 2.5  # its 300 layers take a minute to compile
    return config
