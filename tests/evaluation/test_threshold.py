import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from covid_jax.ct.preprocess import SliceTransform
from covid_jax.data.targets import UNKNOWN
from covid_jax.evaluation import threshold
from covid_jax.evaluation.metrics import ConfusionCounts
from covid_jax.evaluation.threshold import MIN_COMPONENT_SIZES, THRESHOLDS, count_sweep_pixels
from covid_jax.inference.postprocess import binarize_slice
from covid_jax.runs.validation import PostprocessParams
from tests.builders import make_blob_mask

POSITIVE_PATIENT = np.repeat([250, 0], [400, 624]), np.repeat([1, 0], [400, 624])


def select_params(*patients):
    """Each patient is a probability map and a ground truth of 32 x 32 pixels, which may be flat."""
    transform = SliceTransform((32, 32), (slice(0, 32),) * 2, 32)
    counts = [
        count_sweep_pixels(np.uint8(probability).reshape(32, 32), transform, np.uint8(labels).reshape(32, 32))
        for probability, labels in patients
    ]
    return threshold.select_postprocess_params(np.array(counts))


@given(st.integers(0, 10**6), st.integers(0, len(THRESHOLDS) - 1), st.integers(0, len(MIN_COMPONENT_SIZES) - 1))
def test_sweep_counts_match_postprocessing(seed, row, column):
    probability = ndimage.gaussian_filter(make_blob_mask(seed, (48, 48)) * 255.0, 1).astype(np.uint8)
    labels = make_blob_mask(seed + 1, (48, 48)).astype(np.uint8)
    labels[:9] = UNKNOWN
    transform = SliceTransform((48, 48), (slice(0, 48),) * 2, 40)
    params = PostprocessParams(THRESHOLDS[row] / 255, MIN_COMPONENT_SIZES[column])
    prediction = binarize_slice(probability, transform, params)
    counts = count_sweep_pixels(probability, transform, labels)[row, column]
    assert counts[threshold.INTERSECTION] == np.sum(prediction & (labels == 1))
    assert counts[threshold.PREDICTED] == prediction[9:].sum()
    assert counts[threshold.GROUND_TRUTH] == labels[9:].sum()
    expected = ConfusionCounts.from_masks(prediction[9:], labels[9:] == 1)
    assert ConfusionCounts.from_masks(prediction, labels == 1, labels != UNKNOWN) == expected


def test_selection_separates_lesion_from_background_and_small_components():
    probability, labels = np.full((32, 32), 60), np.zeros((32, 32))
    probability[:8, :8], labels[:8, :8], probability[20:22, 20:23] = 70, 1, 250
    params, score = select_params((probability, labels))
    assert score == 1
    assert params.threshold == 66 / 255
    assert params.speck == 8


def test_unbiased_volume_outweighs_a_small_dice_gain():
    # Above 100, 400 pixels are predicted and 400 are true, with a Dice of 0.8. Below, 500 are predicted, with 0.81.
    probability = np.repeat([200, 100, 0], [400, 100, 524])
    params, _ = select_params((probability, np.repeat([1, 0, 1, 0, 1, 0], [320, 80, 45, 55, 35, 489])))
    assert params.threshold_uint8 > 100
    params, _ = select_params((np.repeat([200, 100, 0], [300, 100, 624]), POSITIVE_PATIENT[1]))
    assert params.threshold_uint8 < 100


def test_ties_select_the_threshold_nearest_one_half():
    params, score = select_params(POSITIVE_PATIENT)
    assert params.threshold_uint8 == 126
    assert score == 1


def test_false_positives_in_a_negative_patient_raise_the_threshold_or_lower_the_score():
    params, score = select_params(POSITIVE_PATIENT, (np.repeat([180, 0], [200, 824]), np.zeros(1024)))
    assert params.threshold_uint8 == 186
    assert score == 1
    _, score = select_params(POSITIVE_PATIENT, (np.repeat([255, 0], [256, 768]), np.zeros(1024)))
    assert score == 1 / (1 + 50 / 4)
