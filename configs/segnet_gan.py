"""SegNet as the generator of a conditional GAN."""

from ml_collections import ConfigDict

from covid_jax.configs import common, segnet


def get_config() -> ConfigDict:
    return common.against_patchgan(segnet.get_config(), "segnet_gan")
