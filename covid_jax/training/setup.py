"""The setup steps that segmentation and classification share: checking the network, splitting and sampling slices."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from covid_jax import models
from covid_jax.data.cache import PreparedDataset
from covid_jax.data.sampling import compute_sampling_weights
from covid_jax.data.splits.assignment import UNUSED, assign_splits
from covid_jax.data.splits.leakage import SPLIT_BY_SLICE_WARNING, hash_patient_id
from covid_jax.errors import UserError, format_list
from covid_jax.evaluation.classification import ClassificationResult
from covid_jax.evaluation.segmentation import SegmentationResult
from covid_jax.runs.run_directory import RunDirectory, SplitEntry
from covid_jax.runs.weights import Weights
from covid_jax.training.loop import TrainingSpec
from covid_jax.training.tasks.task import init_variables

log = logging.getLogger(__name__)
SPLIT_NAMES = ("train", "val", "test")


class ExperimentSetup(NamedTuple):
    """Everything that the `train` command needs to record, train and evaluate a run."""

    training: TrainingSpec
    split: list[SplitEntry]
    evaluate: Callable[[Weights], SegmentationResult | ClassificationResult]  # on the test split
    notes: list[str]  # warnings for the report
    parent: Weights | None  # the model in `start_from`
    segmenter: Weights | None = None  # generates a classifier's input masks; copied into the run directory
    excluded_patients: Sequence[str] = ()  # test patients in the segmenter's training data
    is_leaking: bool = False  # True if such patients could not be excluded

    @property
    def baseline(self) -> Weights | None:
        """The parent model if it is fine-tuned, as opposed to only providing the initial weights."""
        return self.parent if self.training.gate else None


def check_network(config: ConfigDict) -> None:
    """Rejects a built-in network of another task, and an input size that the network cannot take."""
    name, is_classifier = config.model.name, config.task == "classification"
    task_networks = models.CLASSIFIERS if is_classifier else models.SEGMENTERS
    if name in models.NETWORKS and name not in task_networks:
        raise UserError(f"model.name is '{name}'. For this task, use one of: {', '.join(task_networks)}.")
    network = models.build(config)
    divisor = getattr(network, "size_divisor", 1)
    for key, size in (("preprocess.size", config.preprocess.size), ("augment.crop", config.augment.get("crop"))):
        if size and size % divisor:
            raise UserError(f"{key} is {size}, and the network {name} needs a multiple of {divisor}.")
    if is_classifier and (crop := config.augment.get("crop")) and crop < config.preprocess.size:
        inputs = (np.zeros((1, size, size, 1), np.float32) for size in (crop, config.preprocess.size))
        cropped, whole = (jax.eval_shape(partial(init_variables, network), jax.random.key(0), x) for x in inputs)
        if cropped != whole:
            raise UserError(
                f"augment.crop is {crop}, but the parameters of the network {name} depend on its input size, which is "
                f"preprocess.size={config.preprocess.size} in validation. Set augment.crop=None."
            )


def assign_run_splits(
    config: ConfigDict, run: RunDirectory, data: PreparedDataset, is_positive: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Returns each slice's split name, keeping recorded assignments. Appends warnings to `notes` and logs all notes."""
    data.raise_errors()
    previous, options = run.read_split() or _read_inherited_split(config), config.data
    splits = assign_splits(
        data, is_positive.tolist(), by=options.split_by, fold=options.fold, folds=options.folds, previous=previous
    )
    if options.split_by == "slice":
        notes.append(SPLIT_BY_SLICE_WARNING)
    if UNUSED in splits:
        notes.append("The source's own test patients are in no fold. Score the folds' models on them with evaluate.")
    for note in notes:
        log.warning(note)
    patients = {name: np.array([case.patient for case in data.cases])[splits == name] for name in SPLIT_NAMES}
    log.info("; ".join(f"{name}: {len(set(ids))} patients, {len(ids)} slices" for name, ids in patients.items()))
    return splits


def _read_inherited_split(config: ConfigDict) -> list[SplitEntry]:
    if not config.data.split_from:
        return []
    run = RunDirectory(config.data.split_from)
    recorded = run.read_record().config["data"]
    if changed_keys := [key for key in ("split_by", "folds", "fold") if recorded[key] != config.data[key]]:
        values = format_list(f"data.{key}={recorded[key]}" for key in changed_keys)
        raise UserError(f"The run in data.split_from was split with {values}. Give the same values, or another run.")
    return run.read_split()


def build_split_entries(data: PreparedDataset, splits: np.ndarray) -> list[SplitEntry]:
    """Returns the content of `split.json`, from the split name of each slice."""
    return [
        SplitEntry(
            image=case.name,
            patient=case.patient,
            label=case.label,
            lesion_pixels=sum(data.metadata[index].lesion_pixels for index in indices),
            splits=splits[indices].tolist(),
            hashes=[data.metadata[index].fingerprint for index in indices],
            masks=[data.metadata[index].mask_hash for index in indices],
            aliases=list(map(hash_patient_id, case.aliases)),
        )
        for case, indices in data.group_by_case(range(len(splits))).items()
    ]


def weight_train_slices(
    config: ConfigDict, data: PreparedDataset, splits: np.ndarray, is_positive: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the training slices and their sampling weights, which balance classes and patients."""
    indices = np.flatnonzero(splits == "train")
    patients, labels = [data.cases[index].patient for index in indices], is_positive[indices].tolist()
    fraction, balance = config.train.positive_share, config.train.patient_balance
    return indices, compute_sampling_weights(patients, labels, positive_fraction=fraction, balance=balance)
