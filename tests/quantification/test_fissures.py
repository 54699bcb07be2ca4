"""Synthetic fissures: known planes in a phantom with noise and vessel-like blobs."""

import functools

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from covid_jax.ct.geometry import Grid
from covid_jax.ct.io.discovery import read_scan
from covid_jax.ct.scan import LEFT, RIGHT, Volume
from covid_jax.quantification.fissures import FISSURES, HORIZONTAL, LEFT_OBLIQUE, RIGHT_OBLIQUE
from covid_jax.quantification.lobes import SIDE_BY_LOBE, estimate_lobes, segment_lobes
from covid_jax.quantification.result import PredictionResult
from recipes.fissures import compute_boundary_distances

SHAPE, SPACING_MM = (150, 120, 160), 1.5
Z, Y, X = np.meshgrid(*((np.arange(n) - (n - 1) / 2) * SPACING_MM for n in SHAPE), indexing="ij", sparse=True)
LUNG = ((Z / 110) ** 2 + (Y / 86) ** 2 + ((abs(X) - 60) / 56) ** 2 < 1) * np.where(X > 0, LEFT, RIGHT).astype(np.uint8)
# Signed distances in mm, positive below each plane.
DISTANCES = {
    LEFT_OBLIQUE: 0.6 * Z + 0.8 * Y + 0.1 * (X - 60) - 12,
    RIGHT_OBLIQUE: 0.7 * Z + 0.7 * Y - 0.15 * (X + 60) - 18,
    HORIZONTAL: Z + 0.1 * Y + 0.1 * (X + 60) - 4,
}
EXPECTED_LOBES = np.select(
    [LUNG == LEFT, LUNG == RIGHT],
    [1 + (DISTANCES[LEFT_OBLIQUE] > 0), np.where(DISTANCES[RIGHT_OBLIQUE] > 0, 5, 3 + (DISTANCES[HORIZONTAL] > 0))],
)


@functools.cache
def make_parenchyma():
    rng = np.random.default_rng(0)
    texture = ndimage.gaussian_filter(rng.standard_normal(SHAPE, np.float32), 1.2)
    return -850 + 20 * rng.standard_normal(SHAPE, np.float32) + 400 * (texture > 2 * texture.std())


def make_hu(fissures):
    hu = make_parenchyma().copy()
    for fissure in fissures:
        is_adjacent = np.isin(EXPECTED_LOBES, (*fissure.labels_above, fissure.label_below))
        hu += 70 * np.exp(-((DISTANCES[fissure] / 1.2) ** 2)) * is_adjacent
    return np.where(LUNG, hu, 40).astype(np.int16)


def make_volume(hu, slice_spacing_mm=SPACING_MM):
    return Volume(hu, Grid.from_axial_spacing((slice_spacing_mm, SPACING_MM, SPACING_MM), hu.shape))


def estimate_from_shape(lung=LUNG, slice_spacing_mm=SPACING_MM):
    return estimate_lobes(lung, slice_spacing_mm * np.arange(len(lung)), np.full(2, SPACING_MM))


def compute_mean_error_mm(lobes, fissure):
    """Returns the mean distance to the known plane of the lobe's voxels that have the other lobe directly above."""
    is_boundary = np.isin(lobes[:-1], fissure.labels_above) & (lobes[1:] == fissure.label_below)
    return abs(DISTANCES[fissure][1:] + DISTANCES[fissure][:-1])[is_boundary].mean() / 2


@pytest.fixture(scope="module")
def fitted():
    masks = {"lung": LUNG, "lesion": np.zeros_like(LUNG)}
    return PredictionResult.from_masks(make_volume(make_hu(FISSURES)), masks, "case", {}, [])


@pytest.mark.parametrize("fissure", FISSURES, ids=lambda fissure: fissure.name)
def test_boundaries_follow_synthetic_fissures(fitted, fissure):
    assert compute_mean_error_mm(estimate_from_shape(), fissure) > 4
    assert compute_mean_error_mm(fitted.masks["lobes"], fissure) < 1


def test_fitted_lobes_partition_their_lungs(fitted):
    assert fitted.summary["lobes_from"] == "fissures"
    np.testing.assert_array_equal(SIDE_BY_LOBE[fitted.masks["lobes"]], LUNG)
    assert (fitted.masks["lobes"] == EXPECTED_LOBES)[LUNG > 0].mean() > 0.98


def test_lobes_are_independent_of_the_file_axis_order(fitted, tmp_path):
    image = nibabel.Nifti1Image(fitted.scan.hu, fitted.scan.grid.affine)
    nibabel.save(image.as_reoriented(np.array([[1, -1], [2, 1], [0, -1]])), tmp_path / "scan.nii")
    lobes = segment_lobes(read_scan(tmp_path / "scan.nii"), LUNG)
    np.testing.assert_array_equal(lobes.labels, fitted.masks["lobes"])


def test_a_lung_without_fissures_keeps_the_shape_estimate():
    lobes, source = segment_lobes(make_volume(make_hu([RIGHT_OBLIQUE])), LUNG)
    estimated = estimate_from_shape()
    assert source == "mixed"
    np.testing.assert_array_equal(lobes[LUNG == LEFT], estimated[LUNG == LEFT])
    assert compute_mean_error_mm(lobes, RIGHT_OBLIQUE) < 1
    assert (lobes == estimated)[np.isin(lobes, (3, 4)) & np.isin(estimated, (3, 4))].mean() > 0.98


def test_a_fissure_is_continued_through_consolidation(fitted):
    is_consolidated = (Z - 20) ** 2 + Y**2 + (X - 60) ** 2 < 35**2
    lobes = segment_lobes(make_volume(np.where(is_consolidated, np.int16(0), fitted.scan.hu)), LUNG).labels
    assert compute_mean_error_mm(lobes * is_consolidated, LEFT_OBLIQUE) < 1.5


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_scan_without_fissures_keeps_the_shape_estimate(is_constant):
    hu = np.where(LUNG, -850, 40).astype(np.int16) if is_constant else make_hu([])
    lobes, source = segment_lobes(make_volume(hu), LUNG)
    assert source == "estimated"
    np.testing.assert_array_equal(lobes, estimate_from_shape())


def test_thick_slices_keep_the_shape_estimate(fitted):
    hu, lung = fitted.scan.hu.reshape(-1, 5, *SHAPE[1:]).mean(axis=1).astype(np.int16), LUNG[2::5]
    lobes, source = segment_lobes(make_volume(hu, 5 * SPACING_MM), lung)
    assert source == "estimated"
    np.testing.assert_array_equal(lobes, estimate_from_shape(lung, 5 * SPACING_MM))


def test_boundary_distances_are_in_millimetres():
    lobes = np.ones((6, 3, 3), np.uint8)
    lobes[4:] = 2
    distances = compute_boundary_distances(lobes, LEFT_OBLIQUE, np.array([[1, 1, 1], [3.5, 2, 0]]), np.array([2, 1, 1]))
    np.testing.assert_allclose(distances, [5, 0])
