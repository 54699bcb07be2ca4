from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from covid_jax.ct.geometry import Grid
from covid_jax.ct.phantom import make_phantom
from covid_jax.ct.scan import ImageStack, Volume
from covid_jax.quantification.lobes import LOBE_LABELS
from covid_jax.quantification.lungs import NO_LUNG_WARNING, PARTIAL_LUNGS_WARNING
from covid_jax.quantification.measures import (
    READER_ODDS_RATIO,
    classify_severity,
    compute_lobe_score,
    compute_reader_range,
)
from covid_jax.quantification.result import PredictionResult


def compute_summary(scan, **masks):
    masks = {name: np.uint8(mask) for name, mask in masks.items()}
    return PredictionResult.from_masks(scan, masks, "case", {}, []).summary


@pytest.fixture(scope="module")
def phantom():
    return make_phantom(3, size=96, depth=40)


def test_burden_matches_hand_computed_values():
    lung, lesion = np.zeros((2, 4, 10, 10), np.uint8)
    lung[1:3, :, 6:], lung[1:3, :, :5] = 1, 2
    lesion[1:3, :5, 6:], lesion[1, 9, 0] = 1, 1
    hu = np.where(lesion, -199, -700).astype(np.int16)
    hu[1, 9, 0], hu[2, 9, :3] = -200, (-699, -950, -951)
    summary = compute_summary(Volume(hu, Grid.from_axial_spacing((5, 2, 1), hu.shape)), lesion=lesion, lung=lung)
    expected = {"lesion_percent": 100 * 41 / 180, "lesion_ml": 0.41, "lung_ml": 1.8, "lesion_count": 1}
    expected |= {"well_aerated_ml": 1.37, "high_opacity_percent": 100 * 40 / 180, "peripheral_percent": 100}
    for key, value in expected.items():
        assert summary[key] == pytest.approx(value), key
    assert summary["left"]["lesion_percent"] == 50
    assert summary["right"]["lesion_percent"] == 1
    assert summary["lesion_area_by_slice"] == [0, 42, 40, 0]
    assert summary["warnings"] == [PARTIAL_LUNGS_WARNING.format("Only a few slices show the lungs.")]


@pytest.mark.parametrize("spacing", [(7.5, 3.75, 3.75), (4.0, 3.0, 2.0)])
def test_every_measure_matches_a_naive_implementation(phantom, spacing):
    hu, lesion, lung, voxel_ml = phantom.hu, phantom.lesion, phantom.lung > 0, np.prod(spacing) / 1000
    kinds = lesion * (1 + (hu > -480))
    index = np.arange(len(hu))[:, None, None]
    lobes = np.select([phantom.lung == 1, phantom.lung == 2], [1 + (index > 19), 3 + (index > 14) + (index > 22)])
    scan = Volume(hu, Grid.from_axial_spacing(spacing, hu.shape))
    summary = compute_summary(scan, lesion=lesion, lung=phantom.lung, kinds=kinds, lobes=lobes)
    aerated = (hu[lung] >= -950) & (hu[lung] <= -700)
    component_sizes = np.bincount(ndimage.label(lesion, np.ones((3, 3, 3)))[0][lesion])
    expected = {
        "lesion_percent": 100 * lesion[lung].mean(),
        "ground_glass_ml": voxel_ml * np.sum(kinds == 1),
        "ground_glass_percent": 100 * np.mean(kinds[lung] == 1),
        "consolidation_ml": voxel_ml * np.sum(kinds == 2),
        "consolidation_percent": 100 * np.mean(kinds[lung] == 2),
        "lung_mean_hu": hu[lung].mean(),
        "lesion_mean_hu": hu[lesion].mean(),
        "lung_weight_g": np.sum(voxel_ml * (1 + hu[lung] / 1000)),
        "well_aerated_ml": voxel_ml * aerated.sum(),
        "well_aerated_percent": 100 * aerated.mean(),
        "high_opacity_percent": 100 * np.sum(hu[lesion] > -200) / lung.sum(),
        "peripheral_percent": 100 * np.mean(ndimage.distance_transform_edt(lung, spacing)[lesion] <= 15),
        "lesion_count": np.sum(component_sizes * voxel_ml >= 0.25),
    }
    for key, value in expected.items():
        assert value != 0, key
        assert summary[key] == pytest.approx(value), key
    for name, label in LOBE_LABELS.items():
        lobe, expected_percent = summary["lobes"][name], 100 * lesion[lobes == label].mean()
        assert lobe["lesion_percent"] == pytest.approx(expected_percent)
        assert lobe["lesion_ml"] == pytest.approx(voxel_ml * lesion[lobes == label].sum())
        assert lobe["lung_ml"] == pytest.approx(voxel_ml * np.sum(lobes == label))
        assert lobe["score"] == np.digitize(expected_percent, [0.5, 5, 25, 50, 75])
    assert summary["ct_score"] == sum(lobe["score"] for lobe in summary["lobes"].values())
    assert summary["lobes_from"] == "given"


def test_nonuniform_slices_are_weighted_by_thickness():
    """Slices at 0, 2, 4, 10 and 16 mm are 2, 2, 4, 6 and 6 mm thick."""
    lung = np.zeros((5, 8, 8), np.uint8)
    lung[1:4, 2:6, 2:6] = 1
    lesion, hu = lung * (np.arange(5) == 3)[:, None, None], np.full(lung.shape, -800, np.int16)
    hu[3] = -200
    grid = Grid(np.diag([-10.0, -10, -4, 1]), (8, 8, 5), offsets=np.array([0, 2, 4, 10, 16]) / 4)
    summary = compute_summary(Volume(hu, grid), lesion=lesion, lung=lung)
    assert summary["lung_ml"] == pytest.approx(19.2)
    assert summary["lesion_percent"] == pytest.approx(50)
    assert summary["lung_mean_hu"] == pytest.approx(-500)
    assert summary["lung_weight_g"] == pytest.approx(9.6)


def test_measures_that_the_input_does_not_determine_are_null(phantom):
    masks = {"lesion": phantom.lesion, "lung": phantom.lung}
    volume = Volume(phantom.hu, phantom.grid)
    calibrated = compute_summary(volume, **masks)
    assert {key for key, value in calibrated.items() if value is None} == {
        "effusion_ml",
        *(f"{kind}_{unit}" for kind in ("ground_glass", "consolidation") for unit in ("ml", "percent")),
    }
    uncalibrated = compute_summary(replace(volume, calibrated=False), **masks)
    assert uncalibrated["lung_mean_hu"] is None
    assert uncalibrated["well_aerated_ml"] is None
    assert uncalibrated["ct_score"] == calibrated["ct_score"]
    image_stack = compute_summary(ImageStack(list(phantom.hu)), **masks)
    assert image_stack["lesion_percent"] == pytest.approx(calibrated["lesion_percent"])
    for key in ("lung_ml", "lobes", "peripheral_percent", "lesion_count"):
        assert image_stack[key] is None, key


def test_empty_masks(phantom):
    volume, empty = Volume(phantom.hu, phantom.grid), 0 * phantom.lung
    no_lung = compute_summary(volume, lesion=empty, lung=empty)
    assert no_lung["lesion_percent"] is None
    assert no_lung["severity"] is None
    assert no_lung["warnings"] == [NO_LUNG_WARNING]
    healthy = compute_summary(volume, lesion=empty, lung=phantom.lung)
    assert healthy["ct_score"] == 0
    assert healthy["lesion_count"] == 0
    assert healthy["lesion_mean_hu"] is None


@pytest.mark.parametrize("start", [6, 26])
def test_truncated_lungs_have_no_lobes_and_no_severity(phantom, start):
    hu = phantom.hu[start:]
    scan = Volume(hu, Grid.from_axial_spacing(phantom.grid.spacing, hu.shape))
    summary = compute_summary(scan, lesion=phantom.lesion[start:], lung=phantom.lung[start:])
    assert summary["lobes"] is None
    assert summary["ct_score"] is None
    assert summary["severity"] is None
    (warning,) = summary["warnings"]
    assert "past the first or last slice" in warning


def test_scores_at_their_boundaries():
    lobe_scores = {0.49: 0, 0.5: 1, 4.99: 1, 5: 2, 25: 2, 25.01: 3, 49.99: 3, 50: 4, 75: 4, 75.01: 5}
    for percent, expected in lobe_scores.items():
        assert compute_lobe_score(percent) == expected, percent
    for percent, expected in {0.49: "none", 0.5: "under 25%", 25: "25 to 50%", 60: "50 to 75%", 80: "over 75%"}.items():
        assert classify_severity(percent) == expected, percent


@given(st.floats(0.01, 99.99))
def test_reader_range_contains_the_percent_and_has_the_fitted_odds_ratio(percent):
    low, high = compute_reader_range(percent)
    assert 0 < low < percent < high < 100
    assert high / (100 - high) / (low / (100 - low)) == pytest.approx(READER_ODDS_RATIO)
