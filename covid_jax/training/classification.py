"""Stage 2: the setup and validation of a classifier, trained on the masks that a segmenter generates."""

import logging
from collections.abc import Sequence

import numpy as np
from jax import Array
from ml_collections import ConfigDict

from covid_jax import distributed, models
from covid_jax.backend import PyTree
from covid_jax.ct.preprocess import Preprocessing
from covid_jax.data.augmentation import Augmentation
from covid_jax.data.cache import PreparedDataset
from covid_jax.data.case import DatasetCase
from covid_jax.data.sources import filter_annotated_cases, find_cases
from covid_jax.data.splits.leakage import find_leaking_patients
from covid_jax.errors import UserError, format_list
from covid_jax.evaluation.classification import Baselines, ClassificationResult, evaluate_classifier, get_binary_labels
from covid_jax.evaluation.metrics import compute_auc
from covid_jax.inference import classifier
from covid_jax.inference.segmenter import Segmenter
from covid_jax.runs.run_directory import RunDirectory
from covid_jax.runs.validation import ValidationResult
from covid_jax.runs.weights import Weights, load_weights
from covid_jax.training import setup
from covid_jax.training.augmentation import augment_example
from covid_jax.training.fine_tuning import BaselineGate, create_warm_start, prepare_parent_weights
from covid_jax.training.input_pipeline import TrainingSet
from covid_jax.training.loop import TrainingSpec
from covid_jax.training.tasks import TASKS
from covid_jax.utils import filesystem

log = logging.getLogger(__name__)


def set_up_classification(config: ConfigDict, run: RunDirectory) -> setup.ExperimentSetup:
    """Segments and splits `config.data.source`, and builds the task, validator and test function of a classifier."""
    network = models.build(config)
    cases = find_cases(config.data.source, to_hu=config.data.to_hu, orientation=config.data.orientation)
    cases, notes = filter_annotated_cases("label", cases)
    notes += _check_labels(cases, config.data.positive_label)
    segmenter = load_weights(run.segmenter if run.segmenter.exists() else config.data.segmenter)
    data = classifier.prepare_generated_masks(cases, Segmenter(segmenter), Preprocessing(**config.preprocess))
    labels = get_binary_labels(data.cases, config.data.positive_label)
    splits = setup.assign_run_splits(config, run, data, labels, notes)
    train_indices, validation_indices, test_indices = (np.flatnonzero(splits == name) for name in setup.SPLIT_NAMES)
    test_indices, excluded, is_leaking = _exclude_leaking_patients(config, run, segmenter, data, test_indices, notes)
    for name in ("train", "val"):
        if len(set(labels[splits == name])) < 2:
            raise UserError(f"Too few patients: the {name} split has only one class. Each class needs at least three.")

    def read_slice(index: int) -> PyTree:
        return {"example": data.read(index), "label": np.float32(labels[index])}

    def transform_slice(arrays: PyTree, key: Array) -> PyTree:
        example = augment_example(Augmentation(**config.augment), arrays["example"], key)
        return {"input": classifier.stack_input_channels(config.data.input, example), "label": arrays["label"]}

    def evaluate_weights(weights: Weights) -> ClassificationResult:
        baselines = Baselines.fit(map(data.read, train_indices.tolist()), labels[train_indices])
        filesystem.write_atomic(run.baselines, baselines.to_bytes())
        return evaluate_classifier(classifier.Classifier(run.path, weights), baselines, data, test_indices)

    train_set = TrainingSet(*setup.weight_train_slices(config, data, splits, labels), read_slice, transform_slice)
    validator = ClassificationValidator(config, data, validation_indices)
    parent = prepare_parent_weights(config, run, data, splits)
    gate = BaselineGate(parent, validator.compute_patient_scores) if parent and config.train.fine_tune else None
    warm_start, split = create_warm_start(config, network, parent), setup.build_split_entries(data, splits)
    spec = TrainingSpec(TASKS[config.task](config), train_set, validator.validate, warm_start, gate)
    return setup.ExperimentSetup(spec, split, evaluate_weights, notes, parent, segmenter, excluded, is_leaking)


class ClassificationValidator:
    """Scores each case by the mean probability of its slices in `indices`, which are sharded among the processes."""

    def __init__(self, config: ConfigDict, data: PreparedDataset, indices: np.ndarray) -> None:
        self._data, self._indices, self._positions_by_case = data, indices, data.group_by_case(indices)
        self._labels = get_binary_labels(list(self._positions_by_case), config.data.positive_label)
        self._predict = classifier.create_class_predictor(config)

    def validate(self, variables: PyTree) -> ValidationResult:
        """The score is the AUC. The Brier score breaks ties, which are common with few patients."""
        probabilities = self._predict_cases(variables)
        brier_score = float(np.mean((probabilities - self._labels) ** 2))
        return ValidationResult((compute_auc(self._labels, probabilities) or 0) - 1e-3 * brier_score)

    def compute_patient_scores(self, variables: PyTree, _: ValidationResult) -> np.ndarray:
        """Returns 1 minus each patient's Brier score, as AUC is undefined for one patient."""
        patients = np.unique([case.patient for case in self._positions_by_case], return_inverse=True)[1]
        return 1 - np.bincount(patients, (self._predict_cases(variables) - self._labels) ** 2) / np.bincount(patients)

    def _predict_cases(self, variables: PyTree) -> np.ndarray:
        probabilities = np.zeros(len(self._indices))
        local_positions = distributed.shard_by_process(list(range(len(self._indices))))
        probabilities[local_positions] = self._predict(variables, map(self._data.read, self._indices[local_positions]))
        probabilities = distributed.all_gather(probabilities).sum(axis=0)
        return np.array([probabilities[positions].mean() for positions in self._positions_by_case.values()])


def _exclude_leaking_patients(
    config: ConfigDict, run: RunDirectory, model: Weights, data: PreparedDataset, indices: np.ndarray, notes: list[str]
) -> tuple[np.ndarray, list[str], bool]:
    """Removes the patients in the training data of the segmenter `model` from the test `indices`, with a note.

    Returns the remaining indices, the excluded patients, and whether leaking patients had to remain.
    """
    if config.data.input == "image" or config.data.split_by != "patient":
        return indices, [], False
    cases, hashes = [data.cases[index] for index in indices], [data.metadata[index].fingerprint for index in indices]
    if not (patients := find_leaking_patients(model.training_data_index, cases, hashes, ["test"] * len(cases))):
        return indices, [], False
    labels = get_binary_labels(cases, config.data.positive_label)
    is_kept = np.isin([case.patient for case in cases], patients, invert=True)
    loses_class = set(labels[is_kept]) != set(labels)
    if loses_class and not run.exists():  # an existing run may finish, and is reported as leaking
        raise UserError(
            f"The segmenter has seen these test patients, and too few others are left: {format_list(patients)}. "
            "Set data.segmenter to a model that has not seen them, or reuse its splits with data.split_from=ITS_RUN."
        )
    status = "Leaking" if loses_class else "Excluded"
    notes.append(f"{status}, because the segmenter has seen them: {format_list(patients, 100)}.")
    log.warning(notes[-1])
    return (indices, [], True) if loses_class else (indices[is_kept], patients, False)


def _check_labels(cases: Sequence[DatasetCase], positive_label: str) -> list[str]:
    """Raises a `UserError` unless `cases` has `positive_label` and another label. Returns notes for the report."""
    labels = sorted({str(case.label).casefold() for case in cases})
    if len(labels) == 1:
        raise UserError(f"data.source has only one class, '{labels[0]}'. A classifier needs two.")
    if positive_label.casefold() not in labels:
        raise UserError(f"data.positive_label='{positive_label}' matches no image. Use one of: {format_list(labels)}.")
    labels.remove(positive_label.casefold())
    note = f"Only '{positive_label}' is positive. These labels are all negative: {format_list(labels)}."
    return [note] if len(labels) > 1 else []
