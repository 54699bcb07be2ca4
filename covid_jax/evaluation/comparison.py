"""Pools results into experiments, and ranks those with the same test patients by paired differences."""

import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import ClassVar, NamedTuple, Self

import numpy as np

from covid_jax.evaluation import confidence_intervals, metrics
from covid_jax.evaluation.classification import ClassificationResult
from covid_jax.evaluation.confidence_intervals import (
    Estimate,
    estimate_mean,
    estimate_mean_difference,
    estimate_mean_score,
)
from covid_jax.evaluation.metrics import CLASSIFICATION_METRICS, compute_classification_metric, compute_mean
from covid_jax.evaluation.segmentation import SegmentationResult
from covid_jax.evaluation.untrained import diagnose_untrained
from covid_jax.runs.identity import find_differing_keys
from covid_jax.runs.migrations import JsonDict

EvaluationResult = SegmentationResult | ClassificationResult
MODEL_COLUMN = "covid_probability"
# The keys that set a GAN apart from its ablation.
ADVERSARY_KEYS = re.compile(r"name|task|(loss|adversary)\..+|custom_losses\.\w+\.weight")


class Sample(NamedTuple):
    """The identity of one test image (classifiers) or test patient (segmenters). Data sets may reuse a patient ID."""

    patient: str
    name: str  # of the image or the patient
    ground_truth: int  # 1 for the positive label, or the lesion's pixel count
    content_hash: str = ""  # of the images and masks; formats 1 and 2 have none


@dataclass(frozen=True)
class RunResult:
    """The stored result of one finished run, or one output of `evaluate`."""

    metrics: JsonDict  # the content of metrics.json
    settings: JsonDict  # flat config keys, equal for all runs of one experiment
    examples: JsonDict  # a `SliceView` for each of a few patients
    experiment_id: str | None = None  # None for an output of `evaluate`, which is never pooled
    fold: int | None = None  # the test fold in cross-validation

    @property
    def is_classifier(self) -> bool:
        return bool(self.metrics["task"] == "classification")

    @cached_property
    def rows(self) -> dict[Sample, JsonDict]:
        """The metrics of each sample."""
        if self.is_classifier:
            rows = {Sample(row["patient"], row["image"], int(row["positive"])): row for row in self.metrics["by_image"]}
        else:
            rows = {Sample(name, name, row["lesion_pixels"]): row for name, row in self.metrics["by_patient"].items()}
        hashes = self.metrics.get("test_set", {})
        return {sample._replace(content_hash=hashes.get(sample.name, "")): row for sample, row in rows.items()}


class Experiment(ABC):
    """Runs that differ only in cross-validation fold and seed."""

    metric: ClassVar[str]  # the one that ranks experiments

    def __init__(self, runs: list[RunResult]) -> None:
        self.runs, self.settings, self.metadata = runs, runs[0].settings, runs[0].metrics
        self.name: str = self.metadata["config"]
        self.variant = ""  # the settings that distinguish it from experiments with the same name
        self.samples = sorted({sample for run in runs for sample in run.rows})
        self.patients = [sample.patient for sample in self.samples]
        self.diagnoses = [note for run in runs if (note := diagnose_untrained(run.metrics))]
        self.is_trained = len(self.diagnoses) < len(runs)  # a failure of some seeds counts towards the score

    @property
    def title(self) -> str:
        flags = [self.variant, *(flag for flag in ("synthetic", "leaking") if self.metadata[flag])]
        flags += [] if self.is_trained else ["not trained"]
        return f"{self.name} ({', '.join(filter(None, flags))})" if any(flags) else self.name

    @property
    @abstractmethod
    def scores(self) -> dict[str, Estimate]:
        """Each metric with its confidence interval."""

    @abstractmethod
    def estimate_gain(self, baseline: Self, comparison_count: int) -> Estimate:
        """Estimates `metric` minus that of `baseline`, which has the same `samples`, paired by patient."""

    @cached_property
    def fold_scores(self) -> dict[int, dict[str, float | None]]:
        """Each metric on each fold's test patients, averaged over the seeds. Empty without cross-validation."""
        folds = sorted({run.fold for run in self.runs if run.fold is not None})
        experiments = {fold: type(self)([run for run in self.runs if run.fold == fold]) for fold in folds}
        return {
            fold: {name: experiment.scores.get(name, Estimate()).value for name in self.scores}
            for fold, experiment in experiments.items()
        }

    def summarise_folds(self, name: str) -> tuple[float | None, float | None]:
        """Returns the mean and the sample standard deviation of the metric `name` over the folds that define it."""
        values = [value for scores in self.fold_scores.values() if (value := scores[name]) is not None]
        return compute_mean(values), float(np.std(values, ddof=1)) if len(values) > 1 else None

    @property
    def custom_metrics(self) -> list[str]:
        """The names of the custom metrics that every run has."""
        names = self.metadata.get("custom_metrics", {})
        return [name for name in names if all(name in run.metrics.get("custom_metrics", {}) for run in self.runs)]

    def average_metric(self, *path: str) -> float | None:
        """Returns the mean of the value at the key `path` in metrics.json, over the runs that have it."""
        nodes = [run.metrics for run in self.runs]
        for key in path[:-1]:
            nodes = [node.get(key, {}) for node in nodes]
        return compute_mean(node.get(path[-1]) for node in nodes)


class SegmentationExperiment(Experiment):
    """A patient's score is the mean over seeds, from whichever fold tested that patient."""

    metric = "dice"

    @cached_property
    def scores(self) -> dict[str, Estimate]:
        columns = dict.fromkeys(["dice", *next(iter(self.runs[0].rows.values()))])
        names = [name for name in columns if f"{name}_interval" in self.metadata or name == "dice"]
        scores = {
            name: estimate_mean_score(self._average_runs(name), metrics.get_upper_bound(name))
            for name in names
            if name not in self.metadata.get("custom_metrics", {})
        }
        return scores | {name: estimate_mean(self._average_runs(name)) for name in self.custom_metrics}

    def estimate_gain(self, baseline: Self, comparison_count: int, name: str = "dice") -> Estimate:
        """Pairs the patients for whom both experiments define the metric `name`."""
        differences = np.array(self._average_runs(name), float) - np.array(baseline._average_runs(name), float)
        return estimate_mean_difference(differences[~np.isnan(differences)], comparison_count)

    def _average_runs(self, name: str) -> list[float | None]:
        """Returns the metric `name` for each sample. Lesion metrics are None for patients without a lesion."""
        includes_negatives = name in self.custom_metrics or (name.endswith("_dice") and name != "surface_dice")
        means = {key: compute_mean(run.rows.get(key, {}).get(name) for run in self.runs) for key in self.samples}
        return [mean if sample.ground_truth or includes_negatives else None for sample, mean in means.items()]


class ClassificationExperiment(Experiment):
    """A metric is computed for each run and then averaged, since folds' probabilities are not on one scale."""

    metric = "auc"

    @cached_property
    def scores(self) -> dict[str, Estimate]:
        labels, predicted = self._average_decisions("positive") > 0, self._average_decisions(MODEL_COLUMN)
        estimate = partial(
            metrics.estimate_classification_metric, labels=labels, predicted=predicted, patients=self.patients
        )
        return {
            name: estimate(name, partial(self._compute_metric, name, MODEL_COLUMN)) for name in CLASSIFICATION_METRICS
        }

    def estimate_gain(self, baseline: Self, comparison_count: int, column: str = MODEL_COLUMN) -> Estimate:
        """`column` selects the probabilities of `baseline`: its model's, or one of its baseline classifiers'."""
        auc = partial(self._compute_metric, "auc", MODEL_COLUMN)
        baseline_auc = partial(baseline._compute_metric, "auc", column)
        rarer_class = metrics.select_rarer_class(self._average_decisions("positive") > 0, self.patients)
        return confidence_intervals.estimate_paired_difference(
            auc, baseline_auc, self.patients, rarer_class, comparison_count
        )

    def _average_decisions(self, column: str) -> np.ndarray:
        """Returns, for each sample, the fraction of the runs that tested it in which `column` exceeds 0.5."""
        decisions = ([run.rows[key][column] > 0.5 for run in self.runs if key in run.rows] for key in self.samples)
        return np.array(list(map(compute_mean, decisions)))

    def _compute_metric(self, name: str, column: str, selected: np.ndarray) -> float | None:
        return compute_mean(
            compute_classification_metric(name, table["positive"][selected[indices]], table[column][selected[indices]])
            for indices, table in self._tables
            if column in table
        )

    @cached_property
    def _tables(self) -> list[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """For each run, its images' indices in `samples`, and its rows as columns."""
        sample_indices, tables = {sample: index for index, sample in enumerate(self.samples)}, []
        for run in self.runs:
            rows = list(run.rows.values())
            columns = {key: np.array([row[key] for row in rows]) for key in rows[0]}
            tables.append((np.array([sample_indices[sample] for sample in run.rows]), columns))
        return tables


@dataclass(frozen=True)
class RankedExperiment:
    experiment: Experiment
    gains: dict[str, Estimate]  # over the "best" experiment, a GAN's generator "alone", and each baseline by name
    notes: list[str]
    custom_differences: dict[str, dict[str, Estimate]] = field(default_factory=dict)  # by metric, then as `gains`


def rank_experiments(runs: Sequence[RunResult]) -> list[list[RankedExperiment]]:
    """Returns a ranking, best first, for each group of experiments that share their test samples and kind of split.

    Untrained experiments come last, without gains.
    """
    pooled: dict[Hashable, dict[Hashable, RunResult]] = defaultdict(dict)
    for run in _infer_content_hashes(runs):
        result_key = run.metrics["config"], run.metrics.get("model"), repr(run.rows)  # so that a copy counts once
        pooled[run.experiment_id or (repr(run.settings), result_key)][result_key] = run
    experiments = [
        (ClassificationExperiment if members[0].is_classifier else SegmentationExperiment)(members)
        for members in (list(distinct.values()) for distinct in pooled.values())
    ]
    groups = defaultdict(list)
    for experiment in experiments:
        experiment.variant = _describe_variant(experiment, experiments)
        groups[experiment.metric, experiment.metadata["leaking"], *experiment.samples].append(experiment)
    return [_rank_group(group) for group in groups.values()]


def _infer_content_hashes(runs: Sequence[RunResult]) -> Iterator[RunResult]:
    """Gives a sample without a hash that of the other `runs`' samples that match it otherwise, if they agree."""
    candidates = defaultdict(set)
    for sample in (sample for run in runs for sample in run.rows if sample.content_hash):
        candidates[sample._replace(content_hash="")].add(sample.content_hash)
    for run in runs:
        inferred = {sample.name: min(candidates[sample]) for sample in run.rows if len(candidates[sample]) == 1}
        yield replace(run, metrics={"test_set": inferred} | run.metrics)


def _describe_variant(experiment: Experiment, experiments: Sequence[Experiment]) -> str:
    """Lists the settings that differ among experiments of one name. Only outputs of `evaluate` have "model"."""
    settings = experiment.settings
    others = [other.settings for other in experiments if other.name == experiment.name]
    others = [other for other in others if "model" in settings or "model" not in other]
    return " ".join(f"{key}={settings[key]}" for key in find_differing_keys(*others) if settings.get(key) is not None)


def _rank_group(experiments: Sequence[Experiment]) -> list[RankedExperiment]:
    """Sorts `experiments` and estimates their gains, each kind of which is one family for Bonferroni's correction."""
    trained = (experiment for experiment in experiments if experiment.is_trained)
    group = sorted(trained, key=lambda experiment: -(experiment.scores[experiment.metric].value or 0))
    pair_count = math.comb(len(group), 2)  # the best is known only afterwards, so any pair might have been compared
    gans = [experiment for experiment in group if experiment.settings.get("task") == "adversarial"]
    ranking = []
    for experiment in group:
        ablation, notes = _find_ablation(experiment, group) if experiment in gans else (None, [])
        references = {} if experiment is group[0] else {"best": (group[0], pair_count)}
        references |= {"alone": (ablation, len(gans))} if ablation else {}
        gains = {key: experiment.estimate_gain(other, count) for key, (other, count) in references.items()}
        if isinstance(experiment, ClassificationExperiment):
            for name in (baselines := experiment.metadata.get("baselines", {})):
                gains[name] = experiment.estimate_gain(experiment, len(baselines) * len(group), name)
        ranking.append(RankedExperiment(experiment, gains, notes, _compare_custom_metrics(experiment, references)))
    return ranking + [RankedExperiment(experiment, {}, []) for experiment in experiments if not experiment.is_trained]


def _compare_custom_metrics(
    experiment: Experiment, references: dict[str, tuple[Experiment, int]]
) -> dict[str, dict[str, Estimate]]:
    """Returns, by metric, the difference from each of `references` (an experiment and a comparison count) with it."""
    differences: dict[str, dict[str, Estimate]] = {name: {} for name in experiment.custom_metrics}
    for key, (other, comparison_count) in references.items():
        if isinstance(experiment, SegmentationExperiment) and isinstance(other, SegmentationExperiment):
            for name in differences.keys() & other.custom_metrics:
                differences[name][key] = experiment.estimate_gain(other, comparison_count, name)
    return differences


def _find_ablation(gan: Experiment, group: Sequence[Experiment]) -> tuple[Experiment | None, list[str]]:
    """Returns the experiment that trains the generator of `gan` without an adversary, and caveats on the match."""

    def find_confounders(other: Experiment) -> list[str]:
        return [key for key in find_differing_keys(gan.settings, other.settings) if not ADVERSARY_KEYS.fullmatch(key)]

    supervised = [other for other in group if other.settings.get("task") == "supervised"]
    if not (candidates := [other for other in supervised if "model.name" not in find_confounders(other)]):
        return None, []
    ablation = min(candidates, key=lambda other: len(find_confounders(other)))
    if keys := ", ".join(find_confounders(ablation)):
        return None, [f"{gan.title} is not compared with {ablation.title}, since they also differ in {keys}."]
    gan_steps, steps = (experiment.average_metric("training", "steps") or 0 for experiment in (gan, ablation))
    note = f"In the same training time, {gan.title} took {gan_steps:,.0f} steps and {ablation.title} {steps:,.0f}."
    return ablation, [] if math.isclose(gan_steps, steps, rel_tol=0.05) else [note]


def estimate_gain(result: EvaluationResult, baseline: EvaluationResult) -> Estimate:
    """Estimates the Dice or AUC of `result` minus that of `baseline`, a result of its type on the same patients."""
    if isinstance(result, ClassificationResult):
        assert isinstance(baseline, ClassificationResult)
        probabilities = result.model.probabilities, baseline.model.probabilities
        return metrics.estimate_auc_difference(
            result.labels, *probabilities, [case.patient for case in result.cases], 1
        )
    assert isinstance(baseline, SegmentationResult)
    dice, baseline_dice = (
        np.array([patient.lesion_metrics["dice"] for patient in patients if patient.lesion_pixels])
        for patients in (result.patients, baseline.patients)
    )
    return estimate_mean_difference(dice - baseline_dice)
