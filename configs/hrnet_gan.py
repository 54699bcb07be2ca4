"""HRNet as the generator of a conditional GAN."""

from ml_collections import ConfigDict

from covid_jax.configs import common, hrnet


def get_config() -> ConfigDict:
    return common.against_patchgan(hrnet.get_config(), "hrnet_gan")
