"""VGG-UNet as the generator of a conditional GAN."""

from ml_collections import ConfigDict

from covid_jax.configs import common, vgg_unet


def get_config() -> ConfigDict:
    return common.against_patchgan(vgg_unet.get_config(), "vgg_unet_gan")
