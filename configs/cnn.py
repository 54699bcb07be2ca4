"""Ngong and Baykan's CNN, which classifies generated masks."""

from ml_collections import ConfigDict

from covid_jax.configs import common


def get_config() -> ConfigDict:
    return common.classifier("cnn", "cnn")
