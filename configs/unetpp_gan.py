"""UNet++ as the generator of a conditional GAN."""

from ml_collections import ConfigDict

from covid_jax.configs import common, unetpp


def get_config() -> ConfigDict:
    return common.against_patchgan(unetpp.get_config(), "unetpp_gan")
