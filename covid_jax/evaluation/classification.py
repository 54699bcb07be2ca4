"""Evaluates a classifier against two baselines: lesion area alone, and the nearest training thumbnail."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import safetensors.numpy
from etils import epath

from covid_jax.data.cache import PreparedDataset
from covid_jax.data.case import DatasetCase
from covid_jax.data.example import Example
from covid_jax.data.fingerprints import get_exact_hash
from covid_jax.errors import translate_read_errors
from covid_jax.evaluation.confidence_intervals import Estimate
from covid_jax.evaluation.metrics import ConfusionCounts, estimate_auc_difference, estimate_classification_metrics
from covid_jax.inference.classifier import Classifier
from covid_jax.runs.identity import hash_json

MAX_EXPLAINED_ERRORS = 6


@dataclass(frozen=True)
class Baselines:
    """The training slices' features, from which both baselines predict. Stored under these field names."""

    areas: np.ndarray  # (slices,), the fraction of pixels that are lesion
    thumbnails: np.ndarray  # (slices, 32 * 32), uint8
    labels: np.ndarray  # (slices,), bool

    @classmethod
    def fit(cls, examples: Iterable[Example], labels: np.ndarray) -> "Baselines":
        return cls(*_extract_features(examples), labels)

    @classmethod
    def load(cls, path: epath.Path) -> "Baselines":
        with translate_read_errors(path, TypeError):
            return cls(**safetensors.numpy.load(path.read_bytes()))

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(vars(self))

    def predict_probabilities(self, examples: Iterable[Example]) -> dict[str, np.ndarray]:
        """Returns, by baseline, the probability of the positive class for each of `examples`."""
        areas, thumbnails = _extract_features(examples)
        return {"lesion_area": self.predict_by_area(areas), "nearest_neighbour": self.predict_by_neighbour(thumbnails)}

    def predict_by_area(self, areas: np.ndarray) -> np.ndarray:
        """Maps `areas` linearly, in either direction, to cross 0.5 where the training classes separate best."""
        thresholds = np.unique(self.areas)
        negative_cdf, positive_cdf = (
            np.searchsorted(np.sort(self.areas[in_class]), thresholds, "right") / in_class.sum()
            for in_class in (~self.labels, self.labels)
        )
        best = np.argmax(np.abs(separation := negative_cdf - positive_cdf))
        return 0.5 + 0.5 * np.sign(separation[best]) * (areas - thresholds[best] - 1e-9)

    def predict_by_neighbour(self, thumbnails: np.ndarray) -> np.ndarray:
        """Returns a distance ratio that exceeds 0.5 exactly when the nearest training thumbnail is positive."""
        matcher = cv2.BFMatcher(cv2.NORM_L2)
        negative_distances, positive_distances = (
            np.array([match.distance for match in matcher.match(thumbnails, self.thumbnails[in_class])])
            for in_class in (~self.labels, self.labels)
        )
        return (negative_distances + 1e-9) / (negative_distances + positive_distances + 2e-9)


def _extract_features(examples: Iterable[Example]) -> tuple[np.ndarray, np.ndarray]:
    areas, thumbnails = [], []
    for example in examples:
        areas.append(example.masks["lesion"].mean() / 255)
        thumbnails.append(cv2.resize(example.image, (32, 32), interpolation=cv2.INTER_AREA).ravel())
    return np.array(areas), np.stack(thumbnails)


@dataclass(frozen=True)
class ClassifierScores:
    """The output of the model or of one baseline."""

    probabilities: np.ndarray  # for each case
    metrics: dict[str, Estimate]


@dataclass(frozen=True)
class ClassificationResult:
    cases: list[DatasetCase]
    labels: np.ndarray  # True for each positive case
    positive_label: str
    model: ClassifierScores
    baselines: dict[str, ClassifierScores]
    gains: dict[str, Estimate]  # the model's AUC minus each baseline's
    explanations: dict[int, np.ndarray]  # images for the worst misclassifications, by index in `cases`
    explanation_caption: str
    content_hashes: list[str]  # of each case's image

    @property
    def confusion(self) -> ConfusionCounts:
        return ConfusionCounts.from_masks(self.model.probabilities > 0.5, self.labels)


def get_binary_labels(cases: Sequence[DatasetCase], positive_label: str) -> np.ndarray:
    """Returns True for each case labelled `positive_label`, in any letter case. Every other label is negative."""
    return np.array([str(case.label).casefold() == positive_label.casefold() for case in cases])


def evaluate_classifier(
    classifier: Classifier, baselines: Baselines, dataset: PreparedDataset, indices: np.ndarray
) -> ClassificationResult:
    """Scores the cases that own the slices `indices` of `dataset`. A case's probability is its slices' mean."""
    grouped = dataset.group_by_case(indices)
    cases, case_positions = list(grouped), list(grouped.values())  # positions in `indices`
    positive_label = classifier.weights.config["data"]["positive_label"]
    labels, patients = get_binary_labels(cases, positive_label), [case.patient for case in cases]

    def score_cases(slice_probabilities: np.ndarray) -> ClassifierScores:
        probabilities = np.array([slice_probabilities[positions].mean() for positions in case_positions])
        return ClassifierScores(probabilities, estimate_classification_metrics(labels, probabilities, patients))

    slice_probabilities = np.array(classifier.predict_probabilities(map(dataset.read, indices)))
    model, explanations = score_cases(slice_probabilities), {}
    for row in np.argsort(-np.abs(model.probabilities - labels), kind="stable")[:MAX_EXPLAINED_ERRORS]:
        if (model.probabilities[row] > 0.5) != labels[row]:
            positions = case_positions[row]
            worst = positions[np.argmax(np.abs(slice_probabilities[positions] - labels[row]))]
            explanations[int(row)] = classifier.render_explanation(dataset.read(indices[worst]))
    baseline_probabilities = baselines.predict_probabilities(map(dataset.read, indices))
    baseline_scores = {name: score_cases(values) for name, values in baseline_probabilities.items()}
    gains = {
        name: estimate_auc_difference(labels, model.probabilities, scores.probabilities, patients, len(baseline_scores))
        for name, scores in baseline_scores.items()
    }
    fingerprints = np.array(dataset.fingerprints)[indices]
    hashes = [hash_json(list(map(get_exact_hash, fingerprints[positions]))) for positions in case_positions]
    return ClassificationResult(
        cases, labels, positive_label, model, baseline_scores, gains, explanations, classifier.caption, hashes
    )
