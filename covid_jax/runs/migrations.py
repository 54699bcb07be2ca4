"""Format versions of run directories and exported models, and the migrations that are applied on loading.

Each record stores its own version, because a resumed run holds files and checkpoints from several releases.
"""

from typing import Any

from covid_jax.data.splits.leakage import TrainingDataIndex, hash_patient_id
from covid_jax.errors import UserError

JsonDict = dict[str, Any]
FORMAT_VERSION = 3


def check_format(record: object, path: object) -> None:
    """Raises a `UserError` unless the JSON `record`, read from `path`, has a format version that this release reads."""
    version = record.get("format") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by covid-jax: it has no format version.")
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}; this release reads up to {FORMAT_VERSION}. Upgrade covid-jax.")


def migrate_config(config: JsonDict) -> JsonDict:
    """Returns a recorded `config` with None, which selects the old behaviour, for each key that was added later."""
    added_keys = {"data": ["orientation", "split_from"], "train": ["fine_tune", "keep_weights"]}
    if config["task"] != "classification":
        added_keys["loss"] = ["effusion", "even_dice", "kinds", "lung"]
        added_keys["preprocess"] = ["context_mm", "level_air", "slice_offsets_mm"]
        config = {"speck_ml": None} | config
    sections = {section: dict.fromkeys(keys) | config[section] for section, keys in added_keys.items()}
    return {"start_from": None} | config | sections


def migrate_validation(stored: JsonDict, version: int) -> JsonDict:
    """Migrates a `ValidationResult`. Format 1 has only the lesion threshold, and a flag for the lung output."""
    if version > 1:
        return stored
    params: JsonDict = {"lung": {}} if stored.get("finds_lungs") else {}
    if "threshold" in stored:
        sweep = list(zip(stored["sweep"]["threshold"], stored["sweep"]["dice"], strict=True))
        params["lesion"] = {"threshold": stored["threshold"], "speck": stored["speck"], "sweep": sweep}
    return {"score": stored["score"], "step": stored["step"], "cuts": params}


def migrate_training_data_index(stored: JsonDict, version: int) -> TrainingDataIndex:
    """Formats 1 and 2 list each split's fingerprints by patient: under the id in 1, and under its hash in 2."""
    if version > 2:
        return TrainingDataIndex.from_dict(stored)
    return TrainingDataIndex.from_slices(
        (split, patient if version == 2 else hash_patient_id(patient), fingerprint)
        for split, patients in stored.items()
        for patient, fingerprints in patients.items()
        for fingerprint in fingerprints
    )


def get_stored_state_keys(version: int) -> dict[str, str]:
    """Maps the keys of a task's state to their names in a checkpoint of format `version`, where those differ."""
    return {} if version > 1 else {"opt_state": "moments", "discriminator_opt_state": "discriminator_moments"}
