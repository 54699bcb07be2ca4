import shutil
from pathlib import Path

import cv2
import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import covid_jax
from benchmarks.cohorts import check_killed_predictions
from covid_jax import UserError, cli
from covid_jax.ct.intensity import window
from covid_jax.ct.io.discovery import read_scan
from covid_jax.ct.masks import read_mask
from covid_jax.inference.model import Model
from covid_jax.quantification.lungs import NO_LUNG_WARNING
from covid_jax.runs.weights import BUNDLED_WEIGHTS_PATH
from tests.builders import (
    PATIENT_IDENTIFIERS,
    compute_reference_dice,
    read_csv,
    save_dicom_series,
    save_enhanced_dicom,
    save_image,
    save_nifti,
)
from tests.chests import SPACING, derive_masks, make_chest, read_case_summary, save_chest

pytest_plugins = ["tests.chests"]


@pytest.fixture(scope="module")
def reference(bundled_model, chest_phantom):
    return bundled_model(chest_phantom.hu, spacing=(50, 2.5, 3))


def test_bundled_model_is_small_and_segments_phantom_lungs(reference, chest_phantom):
    assert BUNDLED_WEIGHTS_PATH.stat().st_size < 15e6
    assert min(compute_reference_dice(reference.lung == side, chest_phantom.lung == side) for side in (1, 2)) > 0.85
    assert reference.lung[reference.lesion > 0].all()
    assert reference.summary["lung_ml"] == pytest.approx(np.count_nonzero(reference.lung) * 0.375)
    assert reference.summary["lesion_percent"] == pytest.approx(
        100 * reference.lesion.sum() / np.count_nonzero(reference.lung)
    )


@settings(max_examples=12)
@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([1, -1])] * 3))
def test_any_orientation_gives_the_same_masks_on_the_input_grid(
    bundled_model, reference, chest_phantom, tmp_path, axes, signs
):
    def reorient(volume):
        return nibabel.Nifti1Image(volume, reference.scan.grid.affine).as_reoriented(np.column_stack([axes, signs]))

    nibabel.save(reorient(chest_phantom.hu), tmp_path / "scan.nii")
    result = bundled_model(tmp_path / "scan.nii")
    result.save(tmp_path)
    for name in ("lesion", "lung"):
        written, expected = nibabel.load(tmp_path / f"{name}.nii.gz"), reorient(getattr(reference, name))
        np.testing.assert_array_equal(written.dataobj, expected.dataobj)
        np.testing.assert_allclose(written.affine, expected.affine, atol=1e-4)
    assert result.summary["left"] == pytest.approx(reference.summary["left"])


def test_images_keep_their_sizes_and_have_no_volumes(bundled_model, chest_phantom, tmp_path):
    image = window(chest_phantom.hu[3])
    save_image(tmp_path / "case/2.png", image, "RGBA")
    save_image(tmp_path / "case/10.tif", cv2.resize(image, (300, 200)))
    covid_jax.predict(tmp_path / "case", tmp_path / "out")
    np.testing.assert_array_equal(
        cv2.imread(str(tmp_path / "out/case/lesion/2.png"), -1), 255 * bundled_model(image).lesion
    )
    assert cv2.imread(str(tmp_path / "out/case/lung/10.png"), -1).shape == (200, 300)
    summary = read_case_summary(tmp_path / "out/case")
    assert summary["lesion_ml"] is None
    assert summary["left"]["lung_ml"] is None
    assert summary["lesion_area_unit"] == "pixels"
    assert summary["lung_pixels"] > 0


def test_probabilities_range_from_0_to_1_and_threshold_applies(reference, chest_phantom, tmp_path):
    path = save_nifti(tmp_path / "a.nii", chest_phantom.hu, reference.scan.grid.affine)
    cli.main(["predict", str(path), f"--out={tmp_path / 'out'}", "--probabilities", "--threshold=0.9"])
    written = nibabel.load(tmp_path / "out/a/probability.nii.gz").get_fdata()
    lesion = np.asarray(nibabel.load(tmp_path / "out/a/lesion.nii.gz").dataobj) > 0
    assert 0.899 < written[lesion].min() < written.max() < 1.001
    assert reference.probability.dtype == np.float32
    np.testing.assert_allclose(written[lesion], reference.probability[lesion], atol=1e-6)


def test_scan_without_lung_has_no_percentage(bundled_model, chest_phantom):
    dilated_lung = cv2.dilate(chest_phantom.lung.transpose(1, 2, 0), np.ones((5, 5))).transpose(2, 0, 1)
    result = bundled_model(np.where(dilated_lung, 40, chest_phantom.hu), spacing=(5, 2.8, 2.8))
    assert result.summary["lesion_percent"] is None
    assert result.summary["warnings"] == [NO_LUNG_WARNING]
    assert not result.lesion.any()


@pytest.mark.parametrize("array", [np.zeros((64, 64, 3)), np.zeros(5), np.zeros((2, 2, 2, 2))])
def test_arrays_of_invalid_shape_are_refused(bundled_model, array):
    with pytest.raises(UserError, match="shape"):
        bundled_model(array)


def test_bad_inputs_and_name_collisions_get_their_own_rows(segmented_volumes, tmp_path):
    save_chest(tmp_path / "a/=scan.nii", 30)
    save_chest(tmp_path / "a/=SCAN.nii.gz", 40)
    (tmp_path / "a/broken.nii").write_bytes(b"cut")
    with pytest.raises(SystemExit, match="2 of 4 cases failed"):
        cli.main(["predict", *(str(tmp_path / name) for name in ("a", "absent")), f"--out={tmp_path / 'out'}"])
    rows = read_csv(tmp_path / "out/summary.csv")
    assert [row["case"][:7].lower() for row in rows] == ["'=scan", "'=scan_", "absent", "broken"]
    assert [row["status"] for row in rows] == ["done", "done", "failed", "failed"]
    assert "broken.nii" in rows[3]["error"]


def test_killed_process_resumes_to_the_same_table(tmp_path, capsys):
    check_killed_predictions(tmp_path, kill_count=1)
    assert "byte-identical" in capsys.readouterr().out


def test_interrupted_call_keeps_its_finished_cases(segmented_volumes, tmp_path, monkeypatch):
    save_chest(tmp_path / "in/a.nii", 30)
    save_chest(tmp_path / "in/b.nii", 40)
    predict_scan = Model.predict_scan

    def interrupt_second_case(self, scan, name, *masks, **options):
        if name == "b":
            raise KeyboardInterrupt
        return predict_scan(self, scan, name, *masks, **options)

    monkeypatch.setattr(Model, "predict_scan", interrupt_second_case)
    with pytest.raises(KeyboardInterrupt):
        covid_jax.predict(tmp_path / "in", tmp_path / "out")
    assert [row["case"] for row in read_csv(tmp_path / "out/summary.csv")] == ["a"]
    masks = {f"{name}.nii.gz" for name in ("lesion", "lung", "kinds", "lobes")}
    assert {path.name for path in (tmp_path / "out").glob("[!.]*/[!.]*")} == {*masks, "report.html", "summary.json"}


@pytest.mark.parametrize("flip", [(1, 1), (-1, 1)])
def test_dicom_seg_aligns_with_its_source_and_no_other_output_identifies_the_patient(
    flip, reference, chest_phantom, tmp_path, capfd, recwarn
):
    paths = save_dicom_series(tmp_path / "series", chest_phantom.hu, (50, 2.5, 3), names=list("fbdace"), flip=flip)
    cli.main(["predict", str(tmp_path / "series"), f"--out={tmp_path / 'out'}", "--dicom_seg"])
    seg = highdicom.seg.segread(tmp_path / "out/series/segmentation.dcm")
    sources = [pydicom.dcmread(path) for path in paths]
    frames = seg.get_pixels_by_source_instance(
        [source.SOPInstanceUID for source in sources], assert_missing_frames_are_empty=True
    )
    np.testing.assert_array_equal(
        frames[:, :, :: flip[0], :3], np.stack([reference.lesion, reference.lung == 1, reference.lung == 2], -1)
    )
    assert seg.StudyInstanceUID == sources[0].StudyInstanceUID
    assert seg.PatientName == PATIENT_IDENTIFIERS["PatientName"]
    texts = [
        (tmp_path / "out" / name).read_text() for name in ("summary.csv", "series/summary.json", "series/report.html")
    ]
    all_output = "".join([*texts, *capfd.readouterr(), *map(str, [*recwarn, *(tmp_path / "out").rglob("*")])])
    assert not [value for value in PATIENT_IDENTIFIERS.values() if value in all_output]


@pytest.mark.parametrize(
    "tags",
    [
        dict.fromkeys(("SeriesInstanceUID", "SOPInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID"), ""),
        {"PatientSex": "U", "PatientBirthDate": "00000000", "StudyDate": "ANON", "StudyTime": "99", "PatientAge": "x"},
        {"PatientName": "", "PatientID": None, "Modality": "", "SliceThickness": None, "SpacingBetweenSlices": -15},
    ],
)
@pytest.mark.filterwarnings("ignore:Invalid value")
def test_anonymised_series_gets_a_dicom_seg_with_all_segments(segmented_volumes, tmp_path, tags):
    save_dicom_series(tmp_path / "series", make_chest(), SPACING, **tags)
    (row,) = covid_jax.predict(tmp_path / "series", tmp_path / "out", dicom_seg=True)
    assert row["error"] == ""
    assert ("new ones" in row["warnings"]) == ("SOPInstanceUID" in tags)
    seg = highdicom.seg.segread(tmp_path / "out/series/segmentation.dcm")
    assert [segment.segmented_property_type.value for segment in seg.SegmentSequence[1:3]] == ["44029006", "3341006"]
    assert [segment.segment_label for segment in seg.SegmentSequence[3:]] == ["Ground glass", "Consolidation"]


@pytest.mark.parametrize("series_type", ["zip", "uneven", "enhanced"])
def test_dicom_seg_round_trips_for_each_series_type(segmented_volumes, tmp_path, series_type):
    hu, path = make_chest(), tmp_path / "series"
    if series_type == "enhanced":
        path = save_enhanced_dicom(tmp_path / "series.dcm", save_dicom_series(tmp_path / "slices", hu, SPACING))
    else:
        heights = -np.cumsum([15] * 10 + [10] * 10) if series_type == "uneven" else None
        save_dicom_series(path, hu, SPACING, heights=heights)
        path = Path(shutil.make_archive(path, "zip", path)) if series_type == "zip" else path
    (row,) = covid_jax.predict(path, tmp_path / "out", dicom_seg=True)
    assert row["error"] == ""
    mask = read_mask(tmp_path / "out/series/segmentation.dcm", read_scan(path))
    np.testing.assert_array_equal(mask.extract_kinds(), derive_masks(hu)["kinds"])


def test_real_scans(bundled_model, real_data_directory):
    covid, cancer, abdomen = (
        bundled_model(real_data_directory / "scans" / name).summary
        for name in ("ricord_covid", "lung_cancer_8mm", "abdomen")
    )
    assert min(covid[side]["lesion_percent"] for side in ("left", "right")) > 2
    assert all(700 < scan[side]["lung_ml"] < 3500 for scan in (covid, cancer) for side in ("left", "right"))
    assert abdomen["lesion_ml"] < 1
    below_the_lungs = read_scan(real_data_directory / "scans/ricord_covid").hu[-12:]
    assert bundled_model(below_the_lungs, spacing=(2.5, 0.7, 0.7)).summary["lesion_percent"] is None


@pytest.mark.slow
def test_bundled_model_on_real_test_patients(real_data_directory, tmp_path):
    metrics = covid_jax.evaluate(real_data_directory / "lesions", tmp_path)
    assert metrics["patients"] == 7
    assert metrics["left_out"] == []
    assert metrics["dice"] == pytest.approx(0.801, abs=0.005)  # as its model card says
    assert metrics["lung_dice"] > 0.96
    assert metrics["lesion_free_slices_percent"] < 0.3
