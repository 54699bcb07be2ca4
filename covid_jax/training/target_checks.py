"""Checks that a segmenter's targets have ground truth, since a mistyped key under `loss` also reads as a target."""

from collections.abc import Collection

from ml_collections import ConfigDict

from covid_jax.config_validation import suggest_keys
from covid_jax.configs import common
from covid_jax.data.targets import get_targets
from covid_jax.errors import UserError
from covid_jax.settings import list_packaged_defaults


def check_targets_labelled(config: ConfigDict, labelled_names: Collection[str]) -> None:
    """Rejects a target of `config` that is not among `labelled_names`, unless it is a default of the network.

    `fast`, for example, learns lungs and lesion types only from data that has their masks.
    """
    packaged = [leaves for leaves in list_packaged_defaults() if leaves["model.name"] == config.model.name]
    for target in get_targets(config):
        key, weight = f"loss.{target.name}", config.loss.get(target.name)
        if weight and target.name not in labelled_names and all(leaves.get(key) != weight for leaves in packaged):
            valid_names = common.segmenter(config.name, config.model.name).loss.keys()
            suggestion = "" if target.name in valid_names else suggest_keys(target.name, valid_names)
            raise UserError(
                f"{key} adds a target, but no training image has a '{target.name}' mask.{suggestion} "
                f"Add a manifest column '{target.name}', or set {key} to None."
            )
