"""The cGAN-UNet's generator with the same mask losses, but no discriminator."""

from ml_collections import ConfigDict

from covid_jax.configs import cgan


def get_config() -> ConfigDict:
    config = cgan.get_config()
    config.name, config.task = "cgan_alone", "supervised"
    del config.adversary
    return config
