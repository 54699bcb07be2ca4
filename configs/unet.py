"""UNet, with its published loss: cross-entropy with a per-pixel weight map."""

from ml_collections import ConfigDict

from covid_jax.configs import common


def get_config() -> ConfigDict:
    config = common.published_segmenter("unet")
    config.loss.update(dice=0.0, weight_map=True)
    return config
