"""PSPNet as the generator of a conditional GAN."""

from ml_collections import ConfigDict

from covid_jax.configs import common, pspnet


def get_config() -> ConfigDict:
    return common.against_patchgan(pspnet.get_config(), "pspnet_gan")
