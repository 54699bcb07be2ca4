import numpy as np
import pytest
from scipy import ndimage

from covid_jax.ct.geometry import Grid
from covid_jax.ct.scan import Volume
from covid_jax.inference.tta import apply_flip_tta, group_into_slabs, smooth_across_slices, suppress_partial_volume


def smooth_profile(profile, spacing_mm, sigma_mm=2.0):
    """Smooths one value per slice under an identity network. Returns the result and the number of forward passes."""
    hu = np.int16(profile)[:, None, None] * np.ones((4, 4), np.int16)
    network_inputs = []

    def predict_slices(slices, positions_mm):
        for image in slices:
            network_inputs.append(image)
            yield np.dstack([np.rint(image).astype(np.uint8)] * 2), None

    scan = Volume(hu, Grid.from_axial_spacing((spacing_mm, 1, 1), hu.shape))
    outputs = smooth_across_slices(predict_slices, scan, sigma_mm)
    return np.array([output[0, 0, 0] for output, _ in outputs], float), len(network_inputs)


def test_smoothing_matches_a_gaussian_filter_in_millimetres():
    profile = np.random.default_rng(0).integers(256, size=30)
    smoothed, pass_count = smooth_profile(profile, 2.0)
    np.testing.assert_allclose(smoothed[3:-3], ndimage.gaussian_filter1d(profile * 1.0, 1)[3:-3], atol=3)
    assert pass_count == 30


@pytest.mark.parametrize(("spacing_mm", "expected_pass_count"), [(0.5, 20), (1.0, 20), (2.0, 20), (8.0, 5)])
def test_thin_slices_share_a_forward_pass_and_lesion_height_is_preserved(spacing_mm, expected_pass_count):
    positions_mm = (np.arange(40 / spacing_mm) + 0.5) * spacing_mm
    smoothed, pass_count = smooth_profile(255 * (abs(positions_mm - 20) < 12), spacing_mm)
    assert (smoothed > 127).sum() * spacing_mm == 24
    assert pass_count == expected_pass_count


def test_slabs_follow_nonuniform_spacing():
    slabs = group_into_slabs(np.array([0, 1, 2, 3, 8, 13]), 2.0)
    assert slabs == [slice(0, 2), slice(2, 4), slice(4, 5), slice(5, 6)]


def test_smoothing_leaves_a_single_slice_unchanged():
    assert smooth_profile([77], 1.0)[0].tolist() == [77]


@pytest.mark.parametrize(
    ("spacing_mm", "lung", "lesion", "expected"),
    [
        (8, "01110", "01010", "00000"),  # only at the apex and the base
        (8, "01110", "01110", "01110"),
        (8, "01110", "00100", "00100"),
        (8, "00100", "00100", "00100"),
        (8, "11111", "10001", "10001"),  # the scan ends before the lung does
        (2, "01110", "01010", "01010"),
        (30, "01110", "01010", "01010"),
    ],
)
def test_partial_volume_is_suppressed_only_in_thick_slices(spacing_mm, lung, lesion, expected):
    outputs = [(np.full((4, 4, 2), 255 * np.uint8(pair)), None) for pair in zip(lesion, lung, strict=True)]
    scan = Volume(np.zeros((5, 4, 4), np.int16), Grid.from_axial_spacing((spacing_mm, 1, 1), (5, 4, 4)))
    suppressed = suppress_partial_volume(iter(outputs), scan)
    assert "".join(str(output[0, 0, 0] // 255) for output, _ in suppressed) == expected


@pytest.mark.parametrize(("alternate", "expected"), [(True, [[21, 5], [1, 25], [21, 5]]), (False, [[11, 15]] * 3)])
def test_flip_tta_restores_the_original_orientation(alternate, expected):
    def brighten_left_column(images):
        return (image[..., None] + np.uint8([[[20], [0]]]) for image in images)

    outputs = apply_flip_tta(brighten_left_column, [np.uint8([[1, 5]])] * 3, alternate=alternate)
    assert [output[0, :, 0].tolist() for output in outputs] == expected
