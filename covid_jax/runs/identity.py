"""The identity of an experiment: its config, images, masks and starting weights, by content and not by path.

Resuming, `sweep`, `compare` and ensembles all compare runs through this module.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from covid_jax.data.fingerprints import get_exact_hash
from covid_jax.runs.migrations import JsonDict
from covid_jax.runs.run_directory import RunDirectory, RunRecord, SplitEntry
from covid_jax.runs.weights import BUNDLED_WEIGHTS_PATH, load_weights
from covid_jax.settings import Config, flatten_config
from covid_jax.utils.filesystem import hash_file, to_absolute_path

# The keys in which the runs of one experiment may differ: those of a replicate, and those that change no result.
POOLED_KEYS = {"seed", "data.fold", "data.split_from", "train.device_batch"}
POOLED_KEYS |= {"train.checkpoint_minutes", "train.checkpoint_steps", "train.keep_weights"}


def compute_weight_ids(config: Config) -> dict[str, str]:
    """Returns an ID of the content of the weights that `config` names, by config key. Missing files are omitted."""
    paths = {"start_from": BUNDLED_WEIGHTS_PATH if config["start_from"] == "bundled" else config["start_from"]}
    if config["task"] == "classification":
        paths["data.segmenter"] = config["data"]["segmenter"] or BUNDLED_WEIGHTS_PATH
    ids = {key: load_weights(path).model_id for key, path in paths.items() if path and to_absolute_path(path).exists()}
    if (pretrained := config.get("pretrained")) and Path(pretrained).is_file():  # otherwise a name on the Hub
        ids["pretrained"] = hash_file(pretrained)[:12]
    return ids


def describe_settings(record: RunRecord) -> JsonDict:
    """Returns the values of a run's config by dotted key, as JSON, without those that do not affect training."""
    settings = flatten_config(json.loads(json.dumps(record.config))) | dict(record.weight_ids)
    settings |= {"train.batch_size": record.batch_size, "data.source": None}
    return {key: value for key, value in settings.items() if value is not None and "custom_metrics." not in key}


def describe_image(entry: SplitEntry) -> tuple[list[str], list[object]]:
    """Returns the content of an image, and of its ground truth.

    Omits the patient ID and the perceptual hashes, which another release may compute differently.
    """
    return list(map(get_exact_hash, entry.hashes)), [entry.label, entry.lesion_pixels, entry.masks]


def describe_experiment(record: RunRecord, split: Sequence[SplitEntry]) -> JsonDict:
    """Returns what the runs of one experiment share: their settings, and hashes as `data.images` and `data.masks`."""
    settings = {key: value for key, value in describe_settings(record).items() if key not in POOLED_KEYS}
    contents = sorted(map(describe_image, split), key=repr)
    return settings | {"data.images": hash_json([image for image, _ in contents]), "data.masks": hash_json(contents)}


def read_experiment(run: RunDirectory) -> JsonDict:
    """Returns `describe_experiment` of `run`. Formats 1 and 2 record no weight IDs, but hold copies of the weights."""
    record, copies = run.read_record(), {"start_from": run.initial_weights, "data.segmenter": run.segmenter}
    unrecorded = (key for key, path in copies.items() if key not in record.weight_ids and path.exists())
    weight_ids = {**record.weight_ids, **{key: load_weights(copies[key]).model_id for key in unrecorded}}
    return describe_experiment(replace(record, weight_ids=weight_ids), run.read_split())


def compute_experiment_id(description: JsonDict) -> str:
    """Returns a hash of a `describe_experiment`, which is equal for runs that differ only in fold and seed."""
    return hash_json(description)


def find_differing_keys(*descriptions: JsonDict) -> list[str]:
    """Returns the sorted keys whose values are not equal in all `descriptions`."""
    first, *others = descriptions
    keys = {key for description in descriptions for key in description}
    return sorted(key for key in keys if any(other.get(key) != first.get(key) for other in others))


def hash_json(value: object) -> str:
    """Returns a SHA-256 prefix of the JSON `value`, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
