"""Exports that are incomplete, damaged or unusually encoded, and in-memory images, through `predict`."""

import gzip
import zipfile

import imagecodecs
import jpeg_ls
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from pydicom import uid
from pydicom.encaps import encapsulate

import covid_jax
from covid_jax.ct.intensity import window
from covid_jax.ct.io.discovery import read_scan
from covid_jax.ct.quality_control import check_plausibility
from covid_jax.inference import model
from tests.builders import save_dicom_series, save_enhanced_dicom, save_image, save_zip
from tests.chests import SPACING, compute_lesion_percent, derive_masks, make_chest, save_axial_nifti, save_chest

pytest_plugins = ["tests.chests"]
pytestmark = pytest.mark.usefixtures("segmented_volumes")
CHEST = make_chest()


def predict_finished_rows(path):
    return [row for row in covid_jax.predict(path, path.parent / "out") if row["status"] == "done"]


@pytest.mark.parametrize("previews", ["IHE_PDI/IMAGES", "JPEG"])
def test_previews_on_a_patient_disc_are_no_case(tmp_path, previews):
    save_dicom_series(tmp_path / "disc/DICOM/ST0", CHEST, SPACING)
    save_image(tmp_path / "disc" / previews / "1.jpg", window(CHEST[10]))
    (row,) = predict_finished_rows(tmp_path / "disc")
    assert row["slice_count"] == len(CHEST)


@pytest.mark.parametrize(("second_stack", "expected_counts"), [(range(1, 20, 2), [20]), (range(0, 20, 2), [10, 10])])
def test_stacks_of_an_enhanced_file_are_one_scan_only_if_they_interleave(tmp_path, second_stack, expected_counts):
    slices = save_dicom_series(tmp_path / "slices", CHEST, SPACING)
    path = save_enhanced_dicom(tmp_path / "in/ct.dcm", [*slices[::2], *(slices[index] for index in second_stack)])
    dataset = pydicom.dcmread(path)
    for index, frame in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        frame.FrameContentSequence = [pydicom.Dataset()]
        frame.FrameContentSequence[0].StackID = str(1 + index // 10)
    dataset.save_as(path)
    assert [row["slice_count"] for row in predict_finished_rows(tmp_path / "in")] == expected_counts


def cut_by_circle(hu):
    rows, columns = np.indices(hu.shape[1:])
    return np.where(np.hypot(rows - 24, columns - 30) < 17, hu, -1024).astype(np.int16)


@pytest.mark.parametrize(
    ("hu", "reason"),
    [(CHEST[:, :, 12:48], "field of view"), (cut_by_circle(CHEST), "field of view"), (CHEST[[0, 6, 12, 19]], "few")],
)
def test_partly_imaged_lungs_have_a_percentage_and_no_score(tmp_path, hu, reason):
    (row,) = predict_finished_rows(save_axial_nifti(tmp_path / "ct.nii", hu))
    assert row["lesion_percent"] == pytest.approx(compute_lesion_percent(hu), abs=0.01)
    assert row["ct_score"] is None
    assert row["severity"] is None
    assert reason in row["warnings"]
    assert "of the imaged lung" in (tmp_path / "out/ct/report.html").read_text()


def test_a_few_image_files_have_no_severity_and_a_whole_stack_has(tmp_path):
    for index, hu in enumerate(CHEST):
        save_image(tmp_path / f"in/{index}.png", window(hu))
    assert predict_finished_rows(tmp_path / "in")[0]["severity"] == "under 25%"
    assert predict_finished_rows(tmp_path / "in/12.png")[0]["severity"] is None


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (
            uid.JPEG2000Lossless,
            lambda values: imagecodecs.jpeg2k_encode(values, 0, codecformat="j2k", bitspersample=12),
        ),
        (uid.JPEGLSLossless, lambda values: jpeg_ls.encode_buffer(values.tobytes(), *values.shape, 1, 12)),
    ],
)
def test_signed_streams_with_a_precision_below_bits_stored(tmp_path, syntax, encode):
    def compress(file):
        twos_complement = (file.pixel_array - 1024).view(np.uint16) & 0xFFF
        file.RescaleIntercept, file.file_meta.TransferSyntaxUID = 0, syntax
        file.PixelData = encapsulate([bytes(encode(twos_complement))])
        file["PixelData"].VR, file["PixelData"].is_undefined_length = "OB", True

    save_dicom_series(tmp_path, CHEST, SPACING, edit=compress)
    np.testing.assert_array_equal(read_scan(tmp_path).hu, CHEST)


def test_directories_that_link_to_each_other_are_listed_once(tmp_path):
    save_chest(tmp_path / "in/a/ct.nii")
    for name in "abcdefgh":
        (tmp_path / "in" / name).mkdir(exist_ok=True)
        for other in "abcdefgh":
            (tmp_path / "in" / name / other).symlink_to(f"../{other}")
    assert [row["status"] for row in covid_jax.predict(tmp_path / "in", tmp_path / "out")] == ["done"]


def test_each_damaged_file_is_named_and_fails_alone(tmp_path):
    save_chest(tmp_path / "in/intact.nii")
    header = nibabel.Nifti1Image(np.zeros((2, 2, 2), np.int16), np.diag([-0.7, -0.7, 1, 1])).header
    header.set_data_shape((8192, 8192, 31))
    header["vox_offset"] = 352
    (tmp_path / "in/short.nii").write_bytes(header.binaryblock + bytes(999))
    (tmp_path / "in/short_gzip.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(999)))
    for name, intact_bytes in (("zeros", 0), ("zero_tail", 512)):
        (path,) = save_dicom_series(tmp_path / "in" / name, CHEST[:1])
        path.write_bytes(path.read_bytes()[:intact_bytes] + bytes(2**25))  # 13 s, if parsed as elements
    archive = save_zip(tmp_path / "in/large.zip", {"ct.nii": tmp_path / "in/intact.nii"})
    content = bytearray(archive.read_bytes())
    content[content.index(zipfile.stringCentralDir) + 10] = 9  # the compression method
    archive.write_bytes(content)
    errors = {row["case"]: row["error"] for row in covid_jax.predict(tmp_path / "in", tmp_path / "out")}
    assert errors["intact"] == ""
    assert "truncated" in errors["short"]
    assert "truncated" in errors["short_gzip"]
    assert "no data" in errors["zeros"]
    assert "not a complete DICOM file" in errors["zero_tail"]
    assert "deflate64" in errors["large"]


def test_nibabel_and_simpleitk_images_keep_their_geometry_and_axis_order(tmp_path):
    path, predict_scan = tmp_path / "ct.nii", covid_jax.load_model()
    nibabel.save(nibabel.load(save_chest(path), mmap=False).as_reoriented([[2, -1], [0, 1], [1, -1]]), path)
    expected = predict_scan(path)
    from_nibabel, from_itk = predict_scan(nibabel.load(path)), predict_scan(SimpleITK.ReadImage(path))
    np.testing.assert_array_equal(from_nibabel.lobes, expected.lobes)
    np.testing.assert_array_equal(from_itk.lobes, expected.lobes.T)
    assert from_itk.summary["lung_ml"] == pytest.approx(expected.summary["lung_ml"])


def test_an_array_from_feet_to_head_is_rejected_until_its_orientation_is_stated(monkeypatch):
    monkeypatch.setattr(model, "check_plausibility", check_plausibility)
    is_lateral = abs(np.arange(60) - 29.5) > 7 + np.arange(20)[:, None, None]  # narrows the apices
    hu = np.where(is_lateral & derive_masks(CHEST)["lung"].astype(bool), 40, CHEST)
    predict_scan = covid_jax.load_model()
    with pytest.raises(covid_jax.UserError, match="orientation=SPL"):
        predict_scan(hu[::-1], spacing=SPACING)
    lobes = predict_scan(hu[::-1], spacing=SPACING, orientation="SPL").lobes
    np.testing.assert_array_equal(lobes[::-1], predict_scan(hu, spacing=SPACING).lobes)
