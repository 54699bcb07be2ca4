"""The `evaluate` command: scores a model, or another tool's masks, against a source's ground truth."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from covid_jax.cohort.result_masks import list_result_masks
from covid_jax.ct.io.discovery import get_stem
from covid_jax.data.case import DatasetCase
from covid_jax.data.sources import filter_annotated_cases, find_cases
from covid_jax.data.sources.pairing import PredictedMaskReader
from covid_jax.data.splits.leakage import TrainingDataIndex, find_seen_patients
from covid_jax.data.targets import LESION, Target
from covid_jax.errors import UserError, format_list
from covid_jax.evaluation.classification import Baselines, evaluate_classifier
from covid_jax.evaluation.comparison import EvaluationResult
from covid_jax.evaluation.predictions import SavedPredictions
from covid_jax.evaluation.segmentation import evaluate_masks
from covid_jax.inference.classifier import Classifier, prepare_generated_masks
from covid_jax.inference.segmenter import ModelPaths, Segmenter, load_ensemble_weights
from covid_jax.reports.evaluation import write_evaluation_outputs
from covid_jax.reports.metrics_file import Provenance
from covid_jax.runs.run_directory import EvaluationDirectory, RunDirectory, get_evaluation_directory
from covid_jax.runs.weights import StepSelector, Weights
from covid_jax.settings import Config, get_source_names, load_config
from covid_jax.utils.filesystem import PathLike, to_absolute_path

log = logging.getLogger(__name__)


class EvaluationRequest(NamedTuple):
    cases: list[DatasetCase]
    split: str
    data_config: Config  # how `cases` are read, as `data.*` in a config
    custom_metrics: Mapping[str, str]
    output: EvaluationDirectory


class Evaluator(NamedTuple):
    """Scores a segmenter, a classifier or another tool's masks."""

    required_column: str  # the ground truth that a case needs: "mask" or "label"
    evaluate_cases: Callable[[EvaluationRequest], EvaluationResult]
    provenance: Provenance  # without the fields that describe the data
    training_data_index: TrainingDataIndex | None = None
    data_config: Config | None = None  # `data.*` of the model's training config
    targets: Sequence[Target] = (LESION,)
    saved: SavedPredictions | None = None  # if these are the masks to score


def evaluate(
    data: PathLike,
    out: PathLike,
    *,
    model: ModelPaths = None,
    masks: PathLike | None = None,
    split: str = "test",
    lesion_values: str | None = None,
    to_hu: str | None = None,
    orientation: str | None = None,
    unrelated_ids: bool = False,
    step: StepSelector = None,
    threshold: float | None = None,
    config: PathLike | None = None,
) -> dict[str, Any]:
    """Scores a model on `data`, excluding the patients that it was trained or validated on.

    Args:
      data: The source with the ground truth.
      out: The directory for metrics.json, patients.csv, report.html, figures/, tables/ and a segmenter's predictions/.
      model: A run directory or exported file, or several for an ensemble. None selects the bundled model.
      masks: A directory with another tool's masks, or an evaluation's predictions/, to score instead of `model`.
      split: "train", "val", "test" or "all". For a source without splits, "test" selects every case.
      lesion_values, to_hu, orientation: As `data.*` in a config. For the model's own source, they default to its.
      unrelated_ids: Whether equal patient IDs are different people, so that only duplicate images exclude a patient.
      step: The checkpoint: "last" or a validation step. None selects the best.
      threshold: Overrides the lesion's probability threshold.
      config: The config file that registers a custom network, and whose custom metrics are computed.

    Returns:
      The content of metrics.json, with the report's path as "report".
    """
    custom_metrics = dict(load_config(str(config)).get("custom_metrics", {})) if config else {}
    if masks:
        unused = {"model": model, "step": step, "threshold": threshold, "config": None if custom_metrics else config}
        _reject_flags("--masks are scored as they are", **unused)
    directory, source = get_evaluation_directory(out), str(data)
    evaluator = _create_mask_evaluator(Path(masks)) if masks else _load_model_evaluator(model, step, config, threshold)
    if evaluator.required_column == "label":
        _reject_flags("--model is a classifier", threshold=threshold, lesion_values=lesion_values)
    defaults = evaluator.data_config
    if not defaults or Path(defaults["source"]).resolve() != Path(source).resolve():
        defaults = {}  # how the training source was read says nothing about another source
    lesion_values, to_hu = lesion_values or defaults.get("lesion_values"), to_hu or defaults.get("to_hu")
    orientation = orientation or defaults.get("orientation")
    cases = find_cases(source, lesion_values, to_hu, evaluator.targets, orientation=orientation)
    cases, notes = filter_annotated_cases(evaluator.required_column, cases)
    saved, index = evaluator.saved, evaluator.training_data_index
    if saved and split == "test" and (saved_cases := [case for case in cases if case.name in saved.stems]):
        cases, split = saved_cases, saved.split  # a run's own split is not in the source
    else:
        cases = _select_split(cases, split)
    excluded = find_seen_patients(cases, index, split, unrelated_ids) if index else []
    if not (cases := [case for case in cases if case.patient not in excluded]):
        raise UserError(
            f"The model was trained or validated on every one of these patients: {format_list(excluded)}. "
            "Pass other patients as --data or, if these are different people with the same IDs, add --unrelated_ids."
        )
    if excluded:
        notes.append(f"Excluded, because the model was trained or validated on them: {format_list(excluded, 100)}.")
    if evaluator.data_config and split == "val":
        notes.append("These scores are optimistic: the checkpoint and threshold were selected on this split.")
    for note in notes:
        log.warning(note)
    provenance = replace(evaluator.provenance, split=split, notes=notes, excluded_patients=excluded)
    data_config = {"source": source, "lesion_values": lesion_values, "to_hu": to_hu, "orientation": orientation}
    request = EvaluationRequest(cases, split, data_config, custom_metrics, directory)
    provenance = replace(provenance, data=" and ".join(get_source_names(source)), synthetic=source == "phantom")
    return write_evaluation_outputs(directory, evaluator.evaluate_cases(request), provenance)


def _reject_flags(reason: str, **flags: object) -> None:
    """Raises a `UserError` if any of `flags` is set, since for `reason` it would have no effect."""
    if names := [f"--{name}" for name, value in flags.items() if value is not None]:
        raise UserError(f"{reason}, so {format_list(names)} would have no effect. Omit {format_list(names)}.")


def _create_mask_evaluator(directory: Path) -> Evaluator:
    saved = SavedPredictions.load(to_absolute_path(directory))

    def evaluate_cases(request: EvaluationRequest) -> EvaluationResult:
        if saved and all(case.name in saved.stems for case in request.cases):
            slices = {case: saved.slices[case.name] for case in request.cases}
            return evaluate_masks(slices, saved.read_masks, saved.targets, request.custom_metrics)
        reader = PredictedMaskReader(directory, request.cases, list_result_masks(directory))
        return evaluate_masks(dict.fromkeys(request.cases), reader, [LESION], request.custom_metrics)

    if not saved:
        return Evaluator("mask", evaluate_cases, Provenance(get_stem(directory)))
    provenance = Provenance(get_stem(directory), leaking=saved.leaking)
    return Evaluator("mask", evaluate_cases, provenance, None, saved.data_config, saved.targets, saved)


def _load_model_evaluator(
    model: ModelPaths, step: StepSelector, config: PathLike | None, threshold: float | None
) -> Evaluator:
    weights, *others = members = load_ensemble_weights(model, step, config)
    provenance = Provenance(weights.name, model_id=weights.model_id, step=None if others else weights.validation.step)
    provenance = replace(provenance, parameter_count=sum(member.parameter_count for member in members))
    if weights.is_classifier and not others:
        run = RunDirectory(str(model[0] if isinstance(model, list | tuple) else model))
        return _create_classifier_evaluator(run, weights, provenance)
    segmenter = Segmenter(*members, threshold=threshold)

    if not config and (names := weights.config.get("custom_metrics")):
        log.warning(f"To compute the model's custom metrics ({format_list(names)}), give their config as --config.")

    def evaluate_cases(request: EvaluationRequest) -> EvaluationResult:
        cases, targets = dict.fromkeys(request.cases), segmenter.targets
        saved = SavedPredictions.create(request.output.predictions, cases, targets, request.data_config, request.split)
        return evaluate_masks(
            cases, lambda _, scan: segmenter(scan), targets, request.custom_metrics, saved.write_masks
        )

    name, params = segmenter.name if model else "bundled", segmenter.postprocess_params
    provenance = replace(provenance, name=name, model_id=segmenter.model_id, postprocess_params=params)
    index = segmenter.training_data_index
    return Evaluator("mask", evaluate_cases, provenance, index, weights.config["data"], segmenter.targets)


def _create_classifier_evaluator(run: RunDirectory, weights: Weights, provenance: Provenance) -> Evaluator:
    classifier = Classifier(run.path, weights)

    def evaluate_cases(request: EvaluationRequest) -> EvaluationResult:
        dataset = prepare_generated_masks(request.cases, classifier.segmenter, classifier.preprocessing)
        dataset.raise_errors()
        return evaluate_classifier(classifier, Baselines.load(run.baselines), dataset, np.arange(len(dataset.cases)))

    index = weights.training_data_index | classifier.segmenter.training_data_index
    return Evaluator("label", evaluate_cases, provenance, index, weights.config["data"])


def _select_split(cases: list[DatasetCase], split: str) -> list[DatasetCase]:
    if split == "all" or (split == "test" and not any(case.split for case in cases)):
        return cases
    if selected := [case for case in cases if case.split == split]:
        return selected
    raise UserError(f"--split is '{split}', but the source has no such split. Choose another, or --split=all.")
