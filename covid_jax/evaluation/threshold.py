"""Selects a target's probability threshold and minimum component size by grid search on validation patients."""

import cv2
import numpy as np

from covid_jax.ct.preprocess import SliceTransform
from covid_jax.data.targets import UNKNOWN
from covid_jax.inference.postprocess import compute_component_sizes
from covid_jax.runs.validation import PostprocessParams

THRESHOLDS = np.array([2, 5, 10, *range(18, 240, 12), 245, 250])  # on the uint8 scale; they include the published 54
MIN_COMPONENT_SIZES = np.array([0, 4, 8, 16, 32, 64, 128])  # components of up to this many network pixels are removed
# The pixel counts at each grid point. The last two are non-zero only for slices without a lesion.
COLUMNS = INTERSECTION, PREDICTED, GROUND_TRUTH, NEGATIVE_SLICE_PREDICTED, NEGATIVE_SLICE_AREA = range(5)
VOLUME_BIAS_PENALTY = 0.2  # a volume error of 5% costs as much as 0.01 Dice
FALSE_POSITIVE_PENALTY = 50  # so does marking 0.1% of the lung (about a quarter of the crop) in negative slices


def count_sweep_pixels(probability: np.ndarray, transform: SliceTransform, labels: np.ndarray) -> np.ndarray:
    """Returns one slice's pixel counts after postprocessing, of shape (THRESHOLDS, MIN_COMPONENT_SIZES, COLUMNS).

    `probability` (uint8) and the ground truth `labels` are on the scan's grid; `transform` maps it to the network's.
    """
    counts = np.zeros((len(THRESHOLDS), len(MIN_COMPONENT_SIZES), len(COLUMNS)))
    counts[..., GROUND_TRUTH] = np.count_nonzero((labels > 0) & (labels != UNKNOWN))
    is_negative = not labels.any()
    for row, threshold in enumerate(THRESHOLDS[probability.max(initial=0) > THRESHOLDS]):
        # Each threshold's mask lies within the previous one's bounding box.
        left, top, width, height = cv2.boundingRect((probability > threshold).view(np.uint8))
        probability, labels = (array[top : top + height, left : left + width] for array in (probability, labels))
        prediction = probability > threshold
        # For each predicted pixel, the number of size limits that its component exceeds.
        size_ranks = np.searchsorted(MIN_COMPONENT_SIZES * transform.pixel_area, compute_component_sizes(prediction))
        is_valid = (predicted_labels := labels[prediction]) != UNKNOWN
        for column, selected in ((PREDICTED, is_valid), (INTERSECTION, is_valid & (predicted_labels > 0))):
            histogram = np.bincount(size_ranks[selected], minlength=len(MIN_COMPONENT_SIZES) + 1)
            counts[row, :, column] = histogram[::-1].cumsum()[-2::-1]
    if is_negative:
        counts[..., NEGATIVE_SLICE_PREDICTED] = counts[..., PREDICTED]
        counts[..., NEGATIVE_SLICE_AREA] = transform.pixel_area * transform.size**2
    return counts


def select_postprocess_params(counts: np.ndarray) -> tuple[PostprocessParams, float]:
    """Returns the best grid point and its validation score. `counts` stacks each patient's summed sweep counts.

    The score is the mean Dice, discounted for false positives in negative slices. It is flat over a wide range of
    thresholds, so the selection also penalises a biased volume.
    """
    positive = counts[counts[:, 0, 0, GROUND_TRUTH] > 0]
    intersection, predicted, actual = (positive[..., column] for column in (INTERSECTION, PREDICTED, GROUND_TRUTH))
    dice = np.mean(2 * intersection / (predicted + actual), axis=0)
    volume_bias = np.mean(np.log((predicted / actual).clip(0.5, 2)), axis=0)
    totals = counts.sum(axis=0)
    false_positive_rate = totals[..., NEGATIVE_SLICE_PREDICTED] / np.maximum(totals[..., NEGATIVE_SLICE_AREA], 1)
    score = dice / (1 + FALSE_POSITIVE_PENALTY * false_positive_rate)
    objective = score - VOLUME_BIAS_PENALTY * np.abs(volume_bias)
    # A few patients cannot resolve near ties, so those favour a threshold near 0.5 and a small component size.
    tie_breaker = -1e-5 * np.abs(THRESHOLDS - 127)[:, None] - 1e-5 * MIN_COMPONENT_SIZES
    row, column = np.unravel_index(np.argmax(objective + tie_breaker), dice.shape)
    sweep = np.column_stack([THRESHOLDS / 255, dice[:, column]]).round(4).tolist()
    params = PostprocessParams(float(THRESHOLDS[row] / 255), int(MIN_COMPONENT_SIZES[column]), sweep)
    return params, float(score[row, column])
