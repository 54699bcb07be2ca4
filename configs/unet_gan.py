"""UNet as the generator of a conditional GAN."""

from ml_collections import ConfigDict

from covid_jax.configs import common, unet


def get_config() -> ConfigDict:
    return common.against_patchgan(unet.get_config(), "unet_gan")
