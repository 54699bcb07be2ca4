"""Corrections as editors save them, and the round trip with 3D Slicer."""

import nrrd
import numpy as np
import pytest
import SimpleITK
import slicerio

from covid_jax.inference import model
from tests.builders import run_cli, save_dicom_series
from tests.chests import (
    SPACING,
    VOXEL_ML,
    derive_masks,
    edit_mask,
    load_nifti_array,
    make_chest,
    run_predict,
    save_axial_nifti,
    save_chest,
)

pytest_plugins = ["tests.chests"]
pytestmark = pytest.mark.usefixtures("segmented_volumes", "tmp_working_directory")
MASKS = derive_masks(make_chest())
SEGMENTATION = "out/a/segmentation.seg.nrrd"


def save_cropped_lesion(name):
    """Saves the lower half of the predicted lesion mask, which is its consolidation, with ITK."""
    SimpleITK.WriteImage(SimpleITK.ReadImage("out/a/lesion.nii.gz")[10:], f"out/a/{name}")


def get_segment_voxels(segmentation, name):
    segment = slicerio.segment_from_name(segmentation, name)
    return segmentation["voxels"][segment["layer"]] == segment["labelValue"]


@pytest.mark.parametrize("name", ["lesion.seg.nrrd", "lesion.nii.gz.seg.nrrd", "Lesion.nii", "lesion.mhd"])
def test_correction_in_another_format_is_measured_and_kept(tmp_path, name):
    run_predict(save_chest(tmp_path / "a.nii"))
    save_cropped_lesion(name)
    content = (tmp_path / "out/a" / name).read_bytes()
    (row,) = run_predict("a.nii")
    assert float(row["lesion_ml"]) == pytest.approx(VOXEL_ML * MASKS["lesion"][10:].sum())
    assert load_nifti_array(tmp_path / "out/a/lesion.nii.gz").sum() == MASKS["lesion"][10:].sum()
    assert run_predict("a.nii", "--redo") == [row]
    assert (tmp_path / "out/a" / name).read_bytes() == content


def test_competing_corrections_fail_and_other_mask_files_are_named(tmp_path):
    (expected,) = run_predict(save_chest(tmp_path / "a.nii"))
    save_cropped_lesion("lesion_v2.nrrd")
    assert "Not measured: lesion_v2.nrrd" in run_cli("predict", "a.nii", "--out=out")[1]
    (row,) = run_predict("a.nii")
    assert "lesion_v2.nrrd" in row["warnings"]
    assert row["lesion_ml"] == expected["lesion_ml"]
    save_cropped_lesion("lesion.seg.nrrd")
    edit_mask(tmp_path / "out/a/lesion.nii.gz", lambda mask: mask.fill(0))
    assert "corrections of the lesion mask: lesion.nii.gz, lesion.seg.nrrd" in run_predict("a.nii")[0]["error"]
    (tmp_path / "out/a/lesion.seg.nrrd").unlink()
    assert run_predict("a.nii")[0]["lesion_ml"] == "0.0"


def test_custom_target_survives_corrections_and_can_be_corrected(tmp_path, monkeypatch):
    nodule = MASKS["kinds"]
    monkeypatch.setattr(model.Segmenter, "__call__", lambda *_: derive_masks(make_chest()) | {"lung_nodule": nodule})
    run_predict(save_chest(tmp_path / "a.nii"))
    save_cropped_lesion("lesion.nii")
    run_predict("a.nii")
    np.testing.assert_array_equal(load_nifti_array(tmp_path / "out/a/lung_nodule.nii.gz"), nodule)
    corrected = edit_mask(tmp_path / "out/a/lung_nodule.nii.gz", lambda mask: mask[:10].fill(0))
    run_predict("a.nii", "--redo")
    np.testing.assert_array_equal(load_nifti_array(tmp_path / "out/a/training/lung_nodule.nii.gz"), corrected)


def test_slicer_segments_are_named_coloured_and_aligned_with_the_ct(tmp_path):
    save_dicom_series(tmp_path / "a", make_chest(), SPACING, flip=(-1, 1))
    (row,) = run_predict("a", "--slicer")
    segmentation, ct = slicerio.read_segmentation(SEGMENTATION), SimpleITK.ReadImage("out/a/ct.nii.gz")
    assert slicerio.segment_names(segmentation) == ["Left lung", "Right lung", "Ground glass", "Consolidation"]
    assert len({tuple(segment["color"]) for segment in segmentation["segments"]}) == 4
    ijk_to_lps = segmentation["ijkToLPS"]
    np.testing.assert_allclose(ijk_to_lps[:3, :3], np.reshape(ct.GetDirection(), (3, 3)) * ct.GetSpacing(), atol=1e-4)
    np.testing.assert_allclose(ijk_to_lps[:3, 3], ct.GetOrigin(), atol=1e-4)
    expected = SimpleITK.GetArrayFromImage(ct).T == -550
    np.testing.assert_array_equal(get_segment_voxels(segmentation, "Ground glass"), expected)
    assert run_predict("a") == [row]


@pytest.mark.parametrize(
    "geometry", [{}, {"tilt": 2.0}, {"heights": np.cumsum([-15] * 10 + [-7.5] * 10)}], ids=["plain", "tilted", "uneven"]
)
def test_resaved_segmentation_measures_the_same(tmp_path, geometry):
    save_dicom_series(tmp_path / "a", make_chest(), SPACING, **geometry)
    (expected,) = run_predict("a", "--slicer")
    slicerio.write_segmentation(SEGMENTATION, slicerio.read_segmentation(SEGMENTATION))
    assert run_predict("a") == [expected | {"corrected": "True"}]


def test_segmentation_saved_in_place_is_the_correction(tmp_path):
    save_chest(tmp_path / "a.nii"), save_axial_nifti(tmp_path / "mask.nii", MASKS["lesion"])
    run_cli("measure", "a.nii", "--lesion=mask.nii", "--slicer", "--out=out")
    segmentation = slicerio.read_segmentation(SEGMENTATION)
    consolidation = slicerio.segment_from_name(segmentation, "Consolidation")
    lungs, kinds = segmentation["voxels"]
    kinds[:8] = 0
    kinds[kinds == 2], consolidation["labelValue"] = 7, 7
    kinds[10, 20:24, 50:55] = 7  # partly outside the lungs
    lungs[17:] = 0
    segmentation["segments"].reverse()
    slicerio.write_segmentation(SEGMENTATION, segmentation)
    row = run_predict(save_chest(tmp_path / "b.nii", 20))[0]
    assert float(row["ground_glass_ml"]) == pytest.approx(VOXEL_ML * np.sum(kinds == 1))
    assert float(row["consolidation_ml"]) == pytest.approx(VOXEL_ML * np.sum(kinds == 7))
    assert float(row["lung_ml"]) == pytest.approx(VOXEL_ML * np.count_nonzero(lungs | kinds))
    np.testing.assert_array_equal(load_nifti_array(tmp_path / "out/a/lesion.nii.gz"), kinds > 0)
    np.testing.assert_array_equal(nrrd.read(SEGMENTATION)[0], segmentation["voxels"])

    consolidation["name"] = "Segment_5"
    slicerio.write_segmentation(SEGMENTATION, segmentation)
    assert "unknown names: Segment_5" in run_predict("b.nii")[0]["error"]
    kinds.fill(0)
    del segmentation["segments"][:2]
    slicerio.write_segmentation(SEGMENTATION, segmentation)
    assert run_predict("b.nii")[0]["lesion_ml"] == "0.0"
