"""Ngong and Baykan's PatchCNN: a vote over patches of 16, 32, 64 or 128 pixels."""

from ml_collections import ConfigDict

from covid_jax.configs import common


def get_config() -> ConfigDict:
    return common.classifier("patch_cnn", "cnn", patch=128)
