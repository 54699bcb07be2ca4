import numpy as np
import pytest

from covid_jax.ct.geometry import Grid
from covid_jax.ct.preprocess import Preprocessing, SliceTransform
from covid_jax.ct.scan import LEFT, RIGHT, ImageStack, Volume
from covid_jax.quantification.lungs import label_sides, remove_false_lungs

IDENTITY = SliceTransform((128, 128), (slice(0, 128),) * 2, 128)


def test_sides_of_separate_single_and_joined_lungs(chest_phantom):
    def label_slice(lung):
        return label_sides([np.uint8(lung)], ImageStack([chest_phantom.hu[2]]))[0]

    expected = chest_phantom.lung[2]
    np.testing.assert_array_equal(label_slice(expected > 0), expected)
    for side in (LEFT, RIGHT):
        np.testing.assert_array_equal(label_slice(expected == side), expected * (expected == side))
    joined = expected > 0
    joined[70:72, 40:90] = True
    np.testing.assert_array_equal(label_slice(joined)[expected > 0], expected[expected > 0])


def test_a_small_detached_component_is_removed(chest_phantom):
    lung = np.pad(chest_phantom.lung > 0, ((0, 3), (0, 0), (0, 0)))
    expected = lung.copy()
    lung[-1, 50:60, 50:60] = True
    scan = Volume(np.zeros(lung.shape), Grid.from_axial_spacing((50, 2.8, 2.8), lung.shape))
    remove_false_lungs(lung, scan, [IDENTITY] * 9)
    np.testing.assert_array_equal(lung, expected)


def test_a_large_component_above_the_lungs_is_removed(chest_phantom):
    lung = np.pad(chest_phantom.lung > 0, ((2, 0), (0, 0), (0, 0)))
    expected = lung.copy()
    lung[0, 20:110, 10:40] = True
    scan = Volume(np.full(lung.shape, -900, np.int16), Grid.from_axial_spacing((50, 2.8, 2.8), lung.shape))
    remove_false_lungs(lung, scan, [IDENTITY] * 8)
    np.testing.assert_array_equal(lung, expected)


def test_air_outside_the_body_is_removed(chest_phantom):
    lung = chest_phantom.lung > 0
    lung[:, :14, :30] = True
    transforms = [Preprocessing()(hu)[1] for hu in chest_phantom.hu]
    remove_false_lungs(lung, Volume(chest_phantom.hu, chest_phantom.grid), transforms)
    np.testing.assert_array_equal(lung, chest_phantom.lung > 0)


@pytest.mark.parametrize("spacing_mm", [1, 5])
def test_consolidated_lung_is_kept_and_abdominal_tissue_is_removed(spacing_mm):
    hu, lung = np.full((100, 128, 128), 30, np.int16), np.zeros((100, 128, 128), np.uint8)
    lung[:30, 30:100, 20:60], lung[30:60, 80:100, 20:60] = 1, 1
    hu[:30][lung[:30] > 0] = -850  # the base stays consolidated
    lung[10:45, 40:100, 70:110] = 1  # as does all of the other lung
    expected = lung.copy()
    lung[75:, 30:100, 70:110] = 1
    hu, lung, expected = (volume[::spacing_mm].copy() for volume in (hu, lung, expected))
    scan = Volume(hu, Grid.from_axial_spacing((spacing_mm, 2.8, 2.8), hu.shape))
    remove_false_lungs(lung, scan, [IDENTITY] * len(hu))
    np.testing.assert_array_equal(lung, expected)


def test_a_small_lung_in_a_2d_image_needs_surrounding_tissue():
    hu, lung = np.full((2, 128, 128), -1000, np.int16), np.zeros((2, 128, 128), np.uint8)
    hu[0, 20:100], hu[1, 50:100], lung[:, 30:50, 40:60] = 40, 40, 1
    hu[lung > 0] = -900
    remove_false_lungs(lung, ImageStack(hu), [IDENTITY] * 2)
    assert lung[0].sum() == 400
    assert lung[1].sum() == 0
