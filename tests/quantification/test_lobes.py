import numpy as np
import pytest
from scipy import ndimage

from covid_jax.ct.scan import LEFT, RIGHT
from covid_jax.quantification.lobes import LOBE_LABELS, SIDE_BY_LOBE, estimate_lobes
from recipes import lobes as recipe
from tests.builders import compute_reference_dice
from tests.chests import derive_masks, make_chest

SPACING = (5.0, 3.0, 3.0)


@pytest.fixture(scope="module")
def lung():
    mask = derive_masks(make_chest(0, (60, 110, 120), SPACING))["lung"]
    return mask * np.where(np.arange(120) < 60, RIGHT, LEFT).astype(np.uint8)


def estimate_from_slices(lung, slice_indices=range(60)):
    return estimate_lobes(lung[slice_indices], SPACING[0] * np.array(slice_indices), np.array(SPACING[1:]))


def compute_min_dice(actual, expected):
    return min(compute_reference_dice(actual == label, expected == label) for label in LOBE_LABELS.values())


def test_lobes_partition_their_lungs_in_anatomical_order(lung):
    lobes = estimate_from_slices(lung)
    np.testing.assert_array_equal(SIDE_BY_LOBE[lobes], lung)
    inferior, posterior = (
        {name: np.nonzero(lobes == label)[axis].mean() for name, label in LOBE_LABELS.items()} for axis in (0, 1)
    )
    assert inferior["left_upper"] < inferior["left_lower"]
    assert posterior["left_upper"] < posterior["left_lower"]
    assert inferior["right_upper"] < inferior["right_middle"]
    assert posterior["right_middle"] < posterior["right_upper"] < posterior["right_lower"]


def test_lobes_are_robust_to_roll_and_nonuniform_spacing(lung):
    def rotate_volume(labels):
        return ndimage.rotate(labels, 20, axes=(1, 2), order=0, reshape=False)

    expected, slice_indices = estimate_from_slices(lung), np.r_[0:30, 30:60:3]
    assert compute_min_dice(estimate_from_slices(rotate_volume(lung)), rotate_volume(expected)) > 0.93
    assert compute_min_dice(estimate_from_slices(lung, slice_indices), expected[slice_indices]) > 0.93


def test_a_single_voxel_lung_has_no_lobes(lung):
    mask = lung * (lung == RIGHT)
    mask[30, 50, 90] = LEFT
    assert estimate_from_slices(mask) is None


def test_fitted_and_bundled_weights_on_real_lobe_masks(real_data_directory, monkeypatch):
    monkeypatch.setattr(recipe, "EXAMPLES_PER_LUNG", 1)
    masks = list(map(recipe.read_lobe_mask, sorted((real_data_directory / "lobes").glob("*.nii.gz"))[10:22]))
    held_out, fitted_weights = masks[:2], recipe.fit_lobe_weights(masks[2:])
    for weights, min_dice in ((fitted_weights, 0.85), (None, 0.9)):  # the bundled weights were fitted to these masks
        scores = [recipe.score_lobe_estimate(mask, weights, lesion_mask_count=2) for mask in held_out]
        dice_scores, ct_score_errors = zip(*scores, strict=True)
        assert np.mean(dice_scores) > min_dice
        assert np.mean(ct_score_errors) <= 1
