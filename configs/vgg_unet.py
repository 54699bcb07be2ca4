"""VGG-UNet, from ImageNet weights, with plain cross-entropy."""

from ml_collections import ConfigDict

from covid_jax.configs import common


def get_config() -> ConfigDict:
    config = common.published_segmenter("vgg_unet")
    config.loss.dice = 0.0
    config.pretrained = "timm/vgg11.tv_in1k"
    config.phantom.pretrained = None
    return config
