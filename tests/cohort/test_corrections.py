"""Masks that are edited in place, and masks from other tools."""

import os

import cv2
import numpy as np
import pytest

import covid_jax
from covid_jax import cli
from covid_jax.ct.intensity import window
from covid_jax.data.sources import find_cases
from tests.builders import read_csv, save_image
from tests.chests import (
    VOXEL_ML,
    derive_masks,
    edit_mask,
    load_nifti_array,
    make_chest,
    read_case_summary,
    read_summary_table,
    save_axial_nifti,
    save_chest,
)

pytest_plugins = ["tests.chests"]
pytestmark = pytest.mark.usefixtures("segmented_volumes")


@pytest.fixture
def results(tmp_path):
    covid_jax.predict(save_chest(tmp_path / "a.nii"), tmp_path / "out")
    return tmp_path / "out"


@pytest.fixture
def ground_truth():
    masks = derive_masks(make_chest())
    slice_index, is_left = np.arange(20)[:, None, None], np.arange(60) >= 30
    return masks | {
        "lobes": np.uint8(
            masks["lung"] * np.where(is_left, 1 + (slice_index > 9), 3 + (slice_index > 7) + (slice_index > 11))
        )
    }


def test_edited_lesion_mask_is_kept_measured_and_exported_for_training(tmp_path, results, ground_truth):
    def apply_correction(mask):
        mask[:, :, 30:] = 0
        mask[10, 20:24, 50:55] = 2  # another label, and partly outside the lungs

    mask = edit_mask(results / "a/lesion.nii.gz", apply_correction) > 0
    saved_bytes = (results / "a/lesion.nii.gz").read_bytes()
    for redo in (False, False, True):
        (row,) = covid_jax.predict(tmp_path / "a.nii", results, redo=redo)
        assert (results / "a/lesion.nii.gz").read_bytes() == saved_bytes
        assert row["corrected"]
        assert row["lesion_ml"] == pytest.approx(VOXEL_ML * mask.sum())
        assert row["lung_ml"] == pytest.approx(VOXEL_ML * np.sum(mask | ground_truth["lung"]))
        for name, expected in (
            ("kinds", mask),
            ("lung", mask | ground_truth["lung"]),
            ("lobes", mask | ground_truth["lung"]),
        ):
            np.testing.assert_array_equal(load_nifti_array(results / f"a/{name}.nii.gz") > 0, expected)
    covid_jax.predict(save_chest(tmp_path / "b.nii", 20), results)
    (tmp_path / "a.nii").unlink()
    (case,) = find_cases(str(results))
    np.testing.assert_array_equal(case.read_scan().hu, make_chest())
    np.testing.assert_array_equal(load_nifti_array(results / read_csv(results / "manifest.csv")[0]["mask"]), mask)


def test_deleting_a_correction_restores_the_predicted_mask(tmp_path, results):
    expected = read_summary_table(results)
    edit_mask(results / "a/lesion.nii.gz", lambda mask: mask.fill(0))
    assert covid_jax.predict(tmp_path / "a.nii", results)[0]["lesion_percent"] == 0
    (results / "a/lesion.nii.gz").unlink()
    covid_jax.predict(tmp_path / "a.nii", results)
    assert read_summary_table(results) == expected
    assert not (results / "manifest.csv").exists()


@pytest.mark.parametrize("name", ["kinds", "lung", "lobes"])
def test_other_masks_are_made_consistent_with_the_edited_one(tmp_path, results, ground_truth, name):
    edit_mask(results / f"a/{name}.nii.gz", lambda mask: mask[12:].fill(0))
    covid_jax.predict(save_chest(tmp_path / "b.nii", 20), results)  # any call on the directory measures corrections
    ground_truth["lesion"][12:] = 0
    np.testing.assert_array_equal(load_nifti_array(results / "a/lesion.nii.gz"), ground_truth["lesion"])
    assert read_case_summary(results / "a")["lesion_pixels"] == ground_truth["lesion"].sum()
    assert read_summary_table(results)["a"]["corrected"] == "True"


def test_unmeasurable_correction_hides_the_outdated_measurements(tmp_path, results):
    edit_mask(results / "a/lesion.nii.gz", lambda mask: mask.fill(0))
    os.rename(tmp_path / "a.nii", tmp_path / "moved.nii")
    covid_jax.predict(save_chest(tmp_path / "b.nii", 20), results)
    assert read_summary_table(results)["a"]["status"] == "failed"
    assert read_summary_table(results)["a"]["lesion_percent"] == ""
    assert covid_jax.predict(tmp_path / "moved.nii", results)[0]["lesion_percent"] == 0
    (results / "a/lesion.nii.gz").write_bytes(b"half saved")
    (row,) = covid_jax.predict(tmp_path / "moved.nii", results, redo=True)
    assert row["case"] == "a"
    assert row["status"] == "failed"
    assert (results / "a/lesion.nii.gz").read_bytes() == b"half saved"


def test_deleting_mask_files_keeps_the_row(tmp_path, results):
    expected = read_summary_table(results)["a"]
    for path in results.glob("a/*.nii.gz"):
        path.unlink()
    covid_jax.predict(save_chest(tmp_path / "b.nii", 20), results)
    assert read_summary_table(results)["a"] == expected


def test_edited_png_mask_is_measured(tmp_path):
    hu, results = make_chest(), tmp_path / "out"
    for index in (7, 12):
        save_image(tmp_path / f"in/{index}.png", window(hu[index]))
    covid_jax.predict(tmp_path / "in", results)
    np.testing.assert_array_equal(cv2.imread(str(results / "in/kinds/7.png"), -1), derive_masks(hu[7])["kinds"])
    save_image(results / "in/lesion/7.png", np.zeros(hu[7].shape, np.uint8))
    covid_jax.predict(tmp_path / "in", results)
    assert read_case_summary(results / "in")["lesion_pixels"] == derive_masks(hu[12])["lesion"].sum()
    assert len(find_cases(str(results))) == 2


def test_measure_matches_predict_on_predicted_masks(tmp_path, results):
    cli.main(
        ["measure", str(tmp_path / "a.nii"), f"--lesion={results / 'a/lesion.nii.gz'}", f"--out={tmp_path / 'given'}"]
    )
    assert read_summary_table(tmp_path / "given")["a"] == read_summary_table(results)["a"] | {
        "model": "given",
        "threshold": "",
    }
    assert sorted(os.listdir(tmp_path / "given/a")) == sorted(os.listdir(results / "a"))


@pytest.mark.parametrize("tool", ["lungmask", "total", "total_v1", "directory", "manifest"])
def test_lobe_masks_from_other_tools(tmp_path, ground_truth, tool):
    lobes, scan = ground_truth["lobes"], save_chest(tmp_path / "a.nii")
    if tool == "directory":
        names = "upper_lobe_left", "lower_lobe_left", "upper_lobe_right", "middle_lobe_right", "lower_lobe_right"
        for label, name in enumerate(names, start=1):
            path = save_axial_nifti(tmp_path / f"lobes/lung_{name}.nii.gz", np.uint8(lobes == label)).parent
    else:
        label_offset = {"total": 9, "total_v1": 12}.get(tool, 0)
        labels = np.uint8(np.where(lobes, lobes + label_offset, 0))
        if label_offset:  # other organs, some with labels that lobes have in other tools
            labels[0, 20:24, 10:34] = np.repeat([1, 5, 10 if label_offset == 12 else 16, 100], 6)
        path = save_axial_nifti(tmp_path / "lobes.nii", labels)
    if tool == "manifest":
        (tmp_path / "list.csv").write_text("image,lobes\na.nii,lobes.nii")
        (row,) = covid_jax.predict(tmp_path / "list.csv", tmp_path / "out")
    else:
        (row,) = covid_jax.measure(
            scan, tmp_path / "out", lesion=save_axial_nifti(tmp_path / "m.nii", ground_truth["lesion"]), lobes=path
        )
    assert row["lobes_from"] == "given", row["error"]
    np.testing.assert_array_equal(load_nifti_array(tmp_path / "out/a/lobes.nii.gz"), lobes)


def test_external_lungs_are_sided_by_position_and_misordered_lobes_are_refused(tmp_path, ground_truth):
    scan, lesion = save_chest(tmp_path / "a.nii"), save_axial_nifti(tmp_path / "lesion.nii", ground_truth["kinds"])
    lungmask = np.uint8([0, 2, 2, 1, 1, 1])[ground_truth["lobes"]]
    lungmask[ground_truth["kinds"] == 2] = 0  # some tools exclude consolidation from the lung
    external_masks = {"lesion": lesion, "lung": save_axial_nifti(tmp_path / "lung.nii", lungmask), "kinds": lesion}
    assert "lesion_values" in covid_jax.measure(scan, tmp_path / "out", **external_masks)[0]["error"]
    (row,) = covid_jax.measure(scan, tmp_path / "out", **external_masks, lesion_values=(1, 2))
    assert row["left_lesion_ml"] == row["consolidation_ml"]
    assert row["consolidation_ml"] == pytest.approx(VOXEL_ML * np.sum(ground_truth["kinds"] == 2))
    assert row["lung_ml"] == pytest.approx(VOXEL_ML * ground_truth["lung"].sum())
    for label_map, is_refused in (([0, 4, 5, 1, 2, 3], True), ([0, 1, 1, 2, 2, 2], True), ([0, 0, 0, 3, 4, 5], False)):
        lobes = save_axial_nifti(tmp_path / "lobes.nii", np.uint8(label_map)[ground_truth["lobes"]])
        (row,) = covid_jax.measure(scan, tmp_path / "other", **external_masks, lesion_values="1,2", lobes=lobes)
        assert ("1 left upper" in row["error"]) == is_refused
        assert row["ct_score"] is None
