"""Overlap, surface distance and classification metrics. An undefined metric is None, never 0."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from covid_jax.evaluation.confidence_intervals import (
    Estimate,
    Statistic,
    estimate_paired_difference,
    estimate_proportion,
)

SURFACE_TOLERANCE_MM = 2.0
SURFACE_METRICS = ("surface_dice", "hd95_mm")
CLASSIFICATION_METRICS = ("auc", "accuracy", "precision", "sensitivity", "specificity", "f1")


class ConfusionCounts(NamedTuple):
    """A binary confusion matrix, over pixels or images."""

    true_positive: int = 0
    false_positive: int = 0
    false_negative: int = 0
    true_negative: int = 0

    @classmethod
    def from_masks(
        cls, prediction: np.ndarray, ground_truth: np.ndarray, valid_mask: np.ndarray | None = None
    ) -> "ConfusionCounts":
        """Counts boolean arrays of one shape within `valid_mask`, outside which `ground_truth` must be False."""
        total = ground_truth.size
        if valid_mask is not None:
            prediction, total = prediction & valid_mask, int(np.count_nonzero(valid_mask))
        overlap, predicted, actual = (
            int(np.count_nonzero(mask)) for mask in (prediction & ground_truth, prediction, ground_truth)
        )
        return cls(overlap, predicted - overlap, actual - overlap, total - predicted - actual + overlap)

    @classmethod
    def pool(cls, counts: Iterable["ConfusionCounts"]) -> "ConfusionCounts":
        return cls(*map(sum, zip(*counts, strict=True)))

    @property
    def positive_count(self) -> int:
        """The number of positives in the ground truth."""
        return self.true_positive + self.false_negative

    @property
    def dice(self) -> float | None:
        """The Dice coefficient (F1 score), or None if the ground truth is empty."""
        return self.compute_metrics()["dice"]

    def compute_metrics(self) -> dict[str, float | None]:
        tp, fp, fn, tn = self
        return {
            "dice": compute_ratio(2 * tp, 2 * tp + fp + fn) if self.positive_count else None,
            "iou": compute_ratio(tp, tp + fp + fn) if self.positive_count else None,
            "accuracy": compute_ratio(tp + tn, sum(self)),
            "precision": compute_ratio(tp, tp + fp or fn),  # an empty prediction of a lesion scores 0, not None
            "sensitivity": compute_ratio(tp, tp + fn),
            "specificity": compute_ratio(tn, tn + fp),
        }


def compute_ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Returns the mean of the `values` that are not None, or None if there are none."""
    defined = [value for value in values if value is not None]
    return compute_ratio(sum(defined), len(defined))


def get_upper_bound(metric: str) -> float:
    return np.inf if metric.endswith("_mm") else 1.0


def compute_surface_metrics(
    prediction: np.ndarray, ground_truth: np.ndarray, affine: np.ndarray
) -> dict[str, float | None]:
    """Returns surface Dice at 2 mm and the 95th-percentile Hausdorff distance (HD95) of two boolean (z, y, x) masks.

    Distances are between border voxels, whose indices `affine` maps to mm. HD95 is the larger directed percentile.
    """
    from scipy.spatial import KDTree

    if not ground_truth.any():
        return dict.fromkeys(SURFACE_METRICS)
    if not prediction.any():  # the largest distance possible in this scan: its diagonal
        return {"surface_dice": 0.0, "hd95_mm": float(np.linalg.norm(affine[:3, :3] @ ground_truth.shape))}
    surfaces = [_find_border_voxels(mask) @ affine[:3, :3].T for mask in (prediction, ground_truth)]
    distances = [
        KDTree(target, compact_nodes=False, balanced_tree=False).query(source, workers=-1)[0]
        for source, target in (surfaces, surfaces[::-1])
    ]
    return {
        "surface_dice": float(np.mean(np.concatenate(distances) <= SURFACE_TOLERANCE_MM + 1e-6)),
        "hd95_mm": max(float(np.percentile(directed, 95)) for directed in distances),
    }


def _find_border_voxels(mask: np.ndarray) -> np.ndarray:
    """Returns the (n, 3) indices of voxels with a face on the background. A single slice has only in-plane borders."""
    points = []
    for index in np.flatnonzero(mask.any(axis=(1, 2))):
        padded = np.pad(mask[index], 1)
        interior = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
        if len(mask) > 1:
            interior &= 0 < index < len(mask) - 1 and mask[index - 1] & mask[index + 1]
        points.append(np.insert(np.argwhere(mask[index] & ~interior), 0, index, axis=1))
    return np.concatenate(points)


def compute_auc(labels: np.ndarray, probabilities: np.ndarray) -> float | None:
    """Returns the area under the ROC curve for boolean `labels`, counting ties as half. None for a single class."""
    # Each jackknife calls this hundreds of times, where scikit-learn's input validation would dominate the run time.
    if labels.all() or not labels.any():
        return None
    negatives = np.sort(probabilities[~labels])
    lower_rank, upper_rank = (np.searchsorted(negatives, probabilities[labels], side) for side in ("left", "right"))
    return float((lower_rank + upper_rank).mean() / 2 / len(negatives))


def compute_classification_metric(name: str, labels: np.ndarray, probabilities: np.ndarray) -> float | None:
    """Returns the metric `name` of `CLASSIFICATION_METRICS`. All but AUC threshold `probabilities` at 0.5."""
    if name == "auc":
        return compute_auc(labels, probabilities)
    return ConfusionCounts.from_masks(probabilities > 0.5, labels).compute_metrics()["dice" if name == "f1" else name]


def estimate_classification_metrics(
    labels: np.ndarray, probabilities: np.ndarray, patients: Sequence[str]
) -> dict[str, Estimate]:
    """Returns every classification metric with its interval. Each argument has one element per image."""
    estimate = partial(estimate_classification_metric, labels=labels, predicted=probabilities > 0.5, patients=patients)
    return {name: estimate(name, _bind_metric(name, labels, probabilities)) for name in CLASSIFICATION_METRICS}


def estimate_classification_metric(
    name: str, statistic: Statistic, labels: np.ndarray, predicted: np.ndarray, patients: Sequence[str]
) -> Estimate:
    """Estimates the metric `name`, which `statistic` computes, as a proportion of its own denominator.

    For each image, `labels` is True if it is positive, and `predicted` is the fraction of runs that predict so.
    """
    if name == "auc":  # at least as precise as a proportion of the rarer class (Birnbaum and Klose 1957)
        auc = estimate_proportion(statistic, patients, select_rarer_class(labels, patients), max_trials=len(patients))
        return replace(auc, patient_count=len(set(patients)))
    if name != "f1":
        denominators = {"precision": predicted, "sensitivity": labels, "specificity": ~labels}
        return estimate_proportion(statistic, patients, denominators.get(name, np.ones(len(labels))))

    def compute_jaccard(selected: np.ndarray) -> float | None:
        """F1 is no proportion, but a monotonic function of this one."""
        return (f1 := statistic(selected)) and f1 / (2 - f1)

    jaccard = estimate_proportion(compute_jaccard, patients, np.maximum(labels, predicted))
    interval = jaccard.interval and [2 * bound / (1 + bound) for bound in jaccard.interval]
    return replace(jaccard, value=statistic(np.ones(len(labels), bool)), interval=interval)


def estimate_auc_difference(
    labels: np.ndarray, probabilities: np.ndarray, baseline: np.ndarray, patients: Sequence[str], comparison_count: int
) -> Estimate:
    """Estimates the AUC of `probabilities` minus that of the `baseline`'s probabilities for the same images."""
    statistics = _bind_metric("auc", labels, probabilities), _bind_metric("auc", labels, baseline)
    return estimate_paired_difference(*statistics, patients, select_rarer_class(labels, patients), comparison_count)


def select_rarer_class(labels: np.ndarray, patients: Sequence[str]) -> np.ndarray:
    """Returns a boolean mask of the images of the class with fewer patients, which limits the AUC's precision."""
    return min(labels, ~labels, key=lambda in_class: len(set(np.asarray(patients)[in_class])))


def _bind_metric(name: str, labels: np.ndarray, probabilities: np.ndarray) -> Statistic:
    return lambda selected: compute_classification_metric(name, labels[selected], probabilities[selected])
