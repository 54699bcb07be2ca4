import numpy as np

from covid_jax.ct.preprocess import SliceTransform
from covid_jax.ct.scan import Grid, ImageStack, Volume
from covid_jax.data.targets import EFFUSION, KINDS, LESION, LUNG, Target
from covid_jax.inference.postprocess import binarize_slice, compute_masks
from covid_jax.inference.predictor import SliceProbabilities
from covid_jax.runs.validation import PostprocessParams


def make_transform(scan_size, network_size):
    return SliceTransform((scan_size, scan_size), (slice(0, scan_size),) * 2, network_size)


def test_small_components_are_measured_in_network_pixels():
    probability = np.zeros((16, 16), np.uint8)
    probability[1:3, 1:3], probability[8:11, 8:11], probability[14] = 200, 200, 54

    def count_foreground(speck, network_size=16):
        return binarize_slice(probability, make_transform(16, network_size), PostprocessParams(54 / 255, speck)).sum()

    assert count_foreground(speck=0) == 13
    assert count_foreground(speck=4) == 9
    assert count_foreground(speck=9) == 0
    assert count_foreground(speck=1, network_size=8) == 9
    assert not binarize_slice(0 * probability, make_transform(16, 16), PostprocessParams(speck=4)).any()


def test_every_type_of_target_matches_hand_computed_masks():
    rows = {
        "lung": [0, 0, 0, 0, 200, 200, 200, 200],
        "lesion": [200, 0, 200, 0, 0, 200, 200, 0],  # the first pixel is too far from the lung
        "ground_glass": [9, 9, 9, 9, 9, 9, 1, 1],
        "consolidation": [5] * 8,
        "mild": [200, 90, 0, 0, 0, 0, 0, 0],
        "severe": [150, 20, 250, 0, 0, 0, 0, 0],
    }
    probabilities = SliceProbabilities({name: np.uint8([row] * 8) for name, row in rows.items()}, make_transform(8, 8))
    targets = LESION, LUNG, KINDS, Target("grade", ("mild", "severe"))
    params = {"lesion": PostprocessParams(), "grade": PostprocessParams()}
    masks = compute_masks(ImageStack([np.zeros((8, 8))]), [probabilities], targets, params)
    assert {name: mask[0][0].tolist() for name, mask in masks.items()} == {
        "lesion": [0, 0, 1, 0, 0, 1, 1, 0],
        "lung": [0, 0, 1, 0, 1, 1, 1, 1],
        "kinds": [0, 0, 1, 0, 0, 1, 2, 0],
        "grade": [1, 0, 2, 0, 0, 0, 0, 0],
    }


def test_effusion_is_removed_from_lung_and_lesion_unless_it_is_below_the_minimum_volume():
    rows = {
        "lung": [200] * 8,
        "lesion": [200, 0, 0, 0, 200, 200, 200, 0],
        "effusion": [200, 0, 0, 0, 0, 0, 200, 200],  # 4 ml and 8 ml
    }
    probabilities = SliceProbabilities({name: np.uint8([row] * 8) for name, row in rows.items()}, make_transform(8, 8))
    scan = Volume(np.full((1, 8, 8), -800, np.int16), Grid.from_axial_spacing([5, 10, 10], (1, 8, 8)))
    params = {"lesion": PostprocessParams(), "effusion": PostprocessParams()}
    masks = compute_masks(scan, [probabilities], (LESION, LUNG, EFFUSION), params)
    assert {name: mask[0][0].tolist() for name, mask in masks.items()} == {
        "lesion": [1, 0, 0, 0, 1, 1, 0, 0],
        "lung": [1, 1, 1, 1, 1, 1, 0, 0],
        "effusion": [0, 0, 0, 0, 0, 0, 1, 1],
    }
