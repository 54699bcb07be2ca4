import numpy as np
import pytest
from scipy import ndimage

from covid_jax.ct.body import find_body_roi
from covid_jax.ct.preprocess import Preprocessing
from covid_jax.ct.scan import Grid, Volume
from covid_jax.quantification.lungs import label_sides
from tests.builders import compute_reference_dice

PREPROCESSING = Preprocessing(64, clahe=False, min_max=False, context_mm=2.0)


def pad_and_roll(volume, margin, angle, fill):
    """Pads each slice by `margin` and rotates it clockwise by `angle` degrees."""
    padded = np.pad(volume, ((0, 0), (margin,) * 2, (margin,) * 2), constant_values=fill)
    return ndimage.rotate(padded, -angle, (1, 2), reshape=False, order=0, cval=fill)


def make_volume(hu):
    return Volume(hu, Grid.from_axial_spacing((50, 2.8, 2.8), hu.shape))


@pytest.mark.parametrize(("margin", "angle"), [(90, 0), (20, 40), (20, -25), (60, 55)])
def test_network_input_is_invariant_to_field_of_view_and_roll(chest_phantom, margin, angle):
    scan, lung = (
        make_volume(pad_and_roll(chest_phantom.hu, margin, angle, -1000)),
        pad_and_roll(chest_phantom.lung, margin, angle, 0),
    )
    roi = PREPROCESSING.find_roi(scan)
    assert roi.angle == pytest.approx(angle, abs=2)
    transform, reference = (
        PREPROCESSING(scan.hu[2], roi)[1],
        PREPROCESSING(chest_phantom.hu[2], find_body_roi(chest_phantom.hu))[1],
    )
    network_input = transform.apply((lung[2] > 0) * np.uint8(255))
    assert (
        compute_reference_dice(network_input > 127, reference.apply((chest_phantom.lung[2] > 0) * np.uint8(255)) > 127)
        > 0.93
    )
    assert compute_reference_dice(transform.invert(network_input) > 127, lung[2] > 0) > 0.98
    np.testing.assert_array_equal(label_sides(np.uint8(lung > 0), scan), lung)


def test_roi_ignores_raised_arms_and_abdomen(chest_phantom):
    hu = pad_and_roll(chest_phantom.hu, 30, 0, -1000)
    arms, waist = np.full((2, 9, *hu.shape[1:]), -1000, np.int16)
    arms[:, 20:100, 5:185], waist[:, 75:110, 70:120] = 40, 40
    assert find_body_roi(np.concatenate([arms[:2], hu, waist])) == find_body_roi(hu)


def test_roi_of_cropped_or_empty_volume_is_whole_slice(chest_phantom):
    for hu in (chest_phantom.hu[:, 35:90, 20:108], np.full((3, 55, 88), -1000, np.int16)):
        roi = find_body_roi(hu)
        assert roi.box == (slice(0, 55), slice(0, 88))
        assert roi.angle == 0
