"""Pleural effusion as an output of `predict`: its mask, volume, overlay, follow-up and correction."""

import numpy as np
import pytest

import covid_jax
from covid_jax import cli
from tests import chests
from tests.builders import read_csv
from tests.chests import VOXEL_ML, edit_mask, load_nifti_array, read_case_summary, read_summary_table

pytest_plugins = ["tests.chests"]
FLUID_HU = 10


@pytest.fixture(autouse=True)
def segment_effusion(segmented_volumes, monkeypatch):
    derive_masks = chests.derive_masks
    monkeypatch.setattr(chests, "derive_masks", lambda hu: derive_masks(hu) | {"effusion": np.uint8(hu == FLUID_HU)})


def make_chest_with_effusion(slice_count):
    """The fluid has 20 voxels in each of `slice_count` slices, behind the lungs' bounding box."""
    hu = chests.make_chest()
    hu[8 : 8 + slice_count, 41:43, 20:30] = FLUID_HU
    return hu


def test_effusion_is_written_measured_drawn_and_followed_up(tmp_path):
    for name, slice_count in {"a": 5, "b": 2}.items():
        chests.save_axial_nifti(tmp_path / f"{name}.nii", make_chest_with_effusion(slice_count))
    (tmp_path / "scans.csv").write_text("image,patient,date\na.nii,p,2021-01-01\nb.nii,p,2021-01-09\n")
    cli.main(["predict", str(tmp_path / "scans.csv"), f"--out={(out := tmp_path / 'out')}"])

    np.testing.assert_array_equal(load_nifti_array(out / "a/effusion.nii.gz"), make_chest_with_effusion(5) == FLUID_HU)
    assert read_case_summary(out / "a")["effusion_ml"] == pytest.approx(100 * VOXEL_ML)
    assert float(read_summary_table(out)["b"]["effusion_ml"]) == pytest.approx(40 * VOXEL_ML)
    assert float(read_csv(out / "follow_up.csv")[0]["effusion_ml_change"]) == pytest.approx(-60 * VOXEL_ML)
    report = (out / "a/report.html").read_text()
    assert "<td>Pleural effusion</td><td>54 ml</td>" in report
    assert '"effusion": "M' in report
    assert "<td>22 ml</td>" in next(out.glob("follow_up/*.html")).read_text()


def test_corrected_effusion_replaces_lung_and_is_exported_for_training(tmp_path):
    scan, out = chests.save_axial_nifti(tmp_path / "a.nii", make_chest_with_effusion(5)), tmp_path / "out"
    (before,) = covid_jax.predict(scan, out)
    edit_mask(out / "a/effusion.nii.gz", lambda mask: mask[10, 30:35, 40:44].fill(1))
    (after,) = covid_jax.predict(scan, out)

    assert after["effusion_ml"] == pytest.approx(120 * VOXEL_ML)
    assert after["lung_ml"] == pytest.approx(before["lung_ml"] - 20 * VOXEL_ML)
    assert load_nifti_array(out / read_csv(out / "manifest.csv")[0]["effusion"]).sum() == 120


def test_result_has_the_effusion_mask():
    hu = make_chest_with_effusion(5)
    np.testing.assert_array_equal(covid_jax.load_model()(hu, spacing=chests.SPACING).effusion, hu == FLUID_HU)
