"""Ngong and Baykan's CapsNet. A deeper one has model.stem 1, 2 or 3, and preprocess.size 56, 112 or 224."""

from ml_collections import ConfigDict

from covid_jax.configs import common


def get_config() -> ConfigDict:
    config = common.classifier("capsnet", "capsnet", stem=0)
    config.preprocess.size = 28
    config.augment.blur = 0.6
    config.optimizer.rate = 5e-4
    config.loss = {"reconstruction": 0.0005}
    config.phantom.preprocess.size = 28
    return config
