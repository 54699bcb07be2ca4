import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from sklearn import metrics as sklearn_metrics
from sklearn.neighbors import KNeighborsClassifier

from covid_jax.evaluation.classification import Baselines
from covid_jax.evaluation.confidence_intervals import Agreement
from covid_jax.evaluation.metrics import ConfusionCounts, compute_classification_metric, compute_surface_metrics
from tests.builders import make_blob_mask

SEEDS = st.integers(0, 10**6)


@given(SEEDS)
def test_overlap_metrics_match_scikit_learn(seed):
    prediction, ground_truth = make_blob_mask(seed).ravel(), make_blob_mask(seed + 1).ravel()
    expected = {
        "dice": sklearn_metrics.f1_score(ground_truth, prediction),
        "iou": sklearn_metrics.jaccard_score(ground_truth, prediction),
        "accuracy": sklearn_metrics.accuracy_score(ground_truth, prediction),
        "precision": sklearn_metrics.precision_score(ground_truth, prediction),
        "sensitivity": sklearn_metrics.recall_score(ground_truth, prediction),
        "specificity": sklearn_metrics.recall_score(~ground_truth, ~prediction),
    }
    assert ConfusionCounts.from_masks(prediction, ground_truth).compute_metrics() == pytest.approx(expected)


def test_dice_is_undefined_for_empty_ground_truth():
    assert ConfusionCounts(false_positive=5, true_negative=5).dice is None


@given(SEEDS)
def test_surface_metrics_match_distance_transforms(seed):
    masks, spacing = (make_blob_mask(seed), make_blob_mask(seed + 1)), (2.5, 0.7, 0.9)
    borders = [mask & ~ndimage.binary_erosion(mask) for mask in masks]
    distances = [
        ndimage.distance_transform_edt(~target, spacing)[source] for source, target in (borders, borders[::-1])
    ]
    actual = compute_surface_metrics(*masks, np.diag([*spacing, 1]))
    assert actual["surface_dice"] == pytest.approx(np.mean(np.concatenate(distances) <= 2))
    assert actual["hd95_mm"] == pytest.approx(max(np.percentile(directed, 95) for directed in distances))


def test_empty_prediction_gets_the_worst_scores():
    ground_truth = make_blob_mask(0, (3, 4, 12))
    prediction = np.zeros_like(ground_truth)
    overlap = ConfusionCounts.from_masks(prediction, ground_truth).compute_metrics()
    surface = compute_surface_metrics(prediction, ground_truth, np.eye(4))
    assert overlap["dice"] == 0
    assert overlap["precision"] == 0
    assert surface["surface_dice"] == 0
    assert surface["hd95_mm"] == 13  # the diagonal of 3 x 4 x 12


def test_bland_altman_matches_manual_calculation():
    agreement = Agreement(np.array([3.0, 5, 7, 9, 11]), np.array([4.0, 5, 6, 7, 8]))
    half_width = stats.t.ppf(0.975, 4) * (2.5 * 1.2) ** 0.5
    assert agreement.bias.value == pytest.approx(1)
    assert agreement.limits == pytest.approx([1 - half_width, 1 + half_width])


@given(SEEDS)
def test_classification_metrics_with_ties_match_scikit_learn(seed):
    labels, probabilities = np.arange(40) % 3 == 0, np.random.default_rng(seed).random(40).round(1)
    auc, f1 = (compute_classification_metric(name, labels, probabilities) for name in ("auc", "f1"))
    assert auc == pytest.approx(sklearn_metrics.roc_auc_score(labels, probabilities))
    assert f1 == pytest.approx(sklearn_metrics.f1_score(labels, probabilities > 0.5))


@pytest.mark.parametrize("direction", [1, -1])
def test_baselines_match_labels_and_scikit_learn(direction):
    labels, thumbnails = np.arange(30) % 2 == 0, np.random.default_rng(0).integers(0, 256, (50, 1024), np.uint8)
    baselines = Baselines(0.3 + 0.1 * direction * labels, thumbnails[:30], labels)
    np.testing.assert_array_equal(baselines.predict_by_area(baselines.areas[:20]) > 0.5, labels[:20])
    expected = KNeighborsClassifier(1).fit(thumbnails[:30], labels).predict(thumbnails[30:])
    np.testing.assert_array_equal(baselines.predict_by_neighbour(thumbnails[30:]) > 0.5, expected)
