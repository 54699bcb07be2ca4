import gdcm
import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from pydicom import uid
from pydicom.uid import ImplicitVRLittleEndian, generate_uid

from covid_jax.ct.geometry import HeaderOverrides
from covid_jax.ct.io import nifti
from covid_jax.ct.io.discovery import NotAxialCTError, find_scans, read_scan
from covid_jax.ct.masks import read_mask
from covid_jax.errors import UserError
from tests.builders import make_compression_edit, make_noise_image, save_dicom_series, save_enhanced_dicom, save_image


def compress_with_gdcm(path, syntax):
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(syntax))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID.is_compressed


def set_implicit_vr(file):
    file.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian


def remove_preamble(file):
    set_implicit_vr(file)
    file.preamble = None


def remove_file_meta(file):
    remove_preamble(file)
    file.file_meta = pydicom.dataset.FileMetaDataset()


def assign_unique_uids(file):
    file.SeriesInstanceUID, file.StudyInstanceUID = generate_uid(), generate_uid()


VARIANTS = {
    "plain": {},
    "implicit VR": {"edit": set_implicit_vr},
    "shuffled, no extension": {"names": ["IM4", "IM1", "IM6", "IM2", "IM5", "IM3"]},
    "no preamble": {"edit": remove_preamble},
    "prone": {"flip": (-1, -1)},
    "feet first": {"flip": (-1, 1)},
    "empty UIDs": {"SeriesInstanceUID": "", "StudyInstanceUID": "", "SOPInstanceUID": "", "SOPClassUID": ""},
    "mangled UIDs": {"SeriesInstanceUID": "anon-X", "SOPInstanceUID": "anon-X"},
    "a UID a file": {"edit": assign_unique_uids},
    "no modality": {"edit": lambda file: file.pop("Modality")},
    "no preamble, named by UIDs": {"edit": remove_file_meta, "names": [f"1.2.840.{number}" for number in range(6)]},
    "deflated": {"edit": lambda file: setattr(file.file_meta, "TransferSyntaxUID", uid.DeflatedExplicitVRLittleEndian)},
    "an acquisition a slice": {"edit": lambda file: setattr(file, "AcquisitionNumber", file.InstanceNumber * 5 % 7)},
    "tilted": {"tilt": 1.5},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("variant", VARIANTS)
def test_series_is_sorted_and_oriented_by_position(variant, chest_phantom, tmp_path):
    save_dicom_series(tmp_path, chest_phantom.hu, **VARIANTS[variant])
    (tmp_path / "notes.txt").write_text("stray")
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    save_image(tmp_path / "preview.jpg", make_noise_image(0))
    scan = read_scan(tmp_path)
    np.testing.assert_array_equal(scan.hu, np.maximum(chest_phantom.hu, -1024))
    assert scan.grid.mean_voxel_volume_ml == pytest.approx(0.03)
    # Slice 2, row 10, column 20 lies 60 mm to the left, 20 mm to the back and 10 mm down.
    np.testing.assert_allclose(
        scan.grid.axial_affine @ [2, 10, 20, 1], [-60, -20 - 3 * (variant == "tilted"), -10, 1], atol=1e-6
    )


@pytest.mark.parametrize("syntax", ["JPEGLosslessProcess14_1", "JPEG2000Lossless", "JPEGLSLossless", "RLELossless"])
@pytest.mark.parametrize("padded", [False, True])
def test_compressed_series_is_decoded(syntax, padded, chest_phantom, tmp_path):
    hu = np.where(padded & (np.arange(128) < 8), -3024, chest_phantom.hu)  # which makes stored values negative
    for path in save_dicom_series(tmp_path, hu):
        compress_with_gdcm(path, getattr(gdcm.TransferSyntax, syntax))
    np.testing.assert_array_equal(read_scan(tmp_path).hu, np.maximum(hu, -1024))


def test_jpeg_decoder_matches_gdcm_and_rejects_truncated_stream(chest_phantom, tmp_path):
    path = save_dicom_series(tmp_path, chest_phantom.hu - 500)[0]
    compress_with_gdcm(path, gdcm.TransferSyntax.JPEGLosslessProcess14_1)
    expected = pydicom.pixels.pixel_array(path, decoding_plugin="gdcm") - 1024
    np.testing.assert_array_equal(read_scan(tmp_path).hu[0], np.maximum(expected, -1024))
    file = pydicom.dcmread(path)
    file.PixelData = pydicom.encaps.encapsulate([next(pydicom.encaps.generate_frames(file.PixelData))[:2000]])
    file.save_as(path)
    with pytest.raises(UserError, match=r"0\.dcm"):
        read_scan(tmp_path)


@pytest.mark.parametrize("second_tags", [{"SeriesNumber": 3}, {}, {"SeriesInstanceUID": "", "AcquisitionNumber": 2}])
def test_each_axial_series_is_one_scan_and_other_files_are_reported(second_tags, chest_phantom, tmp_path):
    save_dicom_series(tmp_path, chest_phantom.hu, **{key: "" for key in second_tags if key == "SeriesInstanceUID"})
    save_dicom_series(tmp_path, chest_phantom.hu[:4, ::-1], names=[f"b{index}" for index in range(4)], **second_tags)
    save_dicom_series(tmp_path, chest_phantom.hu[:1], names=["scout"], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    save_dicom_series(tmp_path, chest_phantom.hu[:1], names=["coronal"], ImageOrientationPatient=[1, 0, 0, 0, 0, -1])
    sources = find_scans([tmp_path])
    assert sorted(len(scan.read(HeaderOverrides()).hu) for scan in sources) == [4, 6]
    assert sources[0].skipped == ["coronal (not axial)", "scout (scout)"]


def test_directory_of_scouts_raises_not_axial_error(chest_phantom, tmp_path):
    save_dicom_series(tmp_path, chest_phantom.hu[:1], ImageType=["LOCALIZER"])
    with pytest.raises(NotAxialCTError, match="scout"):
        read_scan(tmp_path)


def test_missing_slice_error_names_the_gap(chest_phantom, tmp_path):
    save_dicom_series(tmp_path, chest_phantom.hu)[2].unlink()
    with pytest.raises(UserError, match=r"gap of 10 mm between .*3\.dcm and 1\.dcm"):
        read_scan(tmp_path)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("byte_count", [0, 140, 400, 3000])
def test_truncated_last_slice_error_names_the_file(byte_count, compressed, chest_phantom, tmp_path):
    path = save_dicom_series(tmp_path, chest_phantom.hu)[-1]
    if compressed:
        compress_with_gdcm(path, gdcm.TransferSyntax.JPEGLosslessProcess14_1)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(UserError, match=r"5\.dcm"):
        read_scan(tmp_path)


def test_oversized_header_is_rejected_before_allocation(chest_phantom, tmp_path):
    save_dicom_series(tmp_path, chest_phantom.hu, Rows=60000, Columns=60000)
    with pytest.raises(UserError, match="The limit"):
        read_scan(tmp_path)


@pytest.mark.parametrize(
    ("syntax", "encode", "error"),
    [
        (uid.JPEGExtended12Bit, lambda image: imagecodecs.jpeg8_encode(image, level=100, bitspersample=12), 2),
        (uid.HTJ2KLossless, lambda image: imagecodecs.htj2k_encode(image, reversible=True), 0),
    ],
)
def test_syntaxes_unsupported_by_pydicom_are_decoded(syntax, encode, error, chest_phantom, tmp_path):
    save_dicom_series(tmp_path, chest_phantom.hu, edit=make_compression_edit(syntax, encode))
    assert np.abs(read_scan(tmp_path).hu - chest_phantom.hu).max() <= error


def test_unsupported_transfer_syntax_is_not_reported_as_damage(chest_phantom, tmp_path):
    save_dicom_series(tmp_path, chest_phantom.hu, edit=make_compression_edit(uid.MPEG2MPML, bytes))
    with pytest.raises(UserError, match="transfer syntax MPEG2") as raised:
        read_scan(tmp_path)
    assert "damaged" not in str(raised.value)


@pytest.mark.parametrize(("value", "is_declared"), [(63536, True), (63536, False), (8000, True)])
def test_padding_above_tissue_range_is_read_as_air(value, is_declared, chest_phantom, tmp_path):
    def add_padding(file):
        stored = np.where(np.arange(128) < 30, value, file.pixel_array.astype(np.uint16))
        file.PixelRepresentation, file.PixelData = 0, stored.astype(np.uint16).tobytes()
        if is_declared:
            file.add_new("PixelPaddingValue", "US", value)

    save_dicom_series(tmp_path, chest_phantom.hu, edit=add_padding)
    np.testing.assert_array_equal(read_scan(tmp_path).hu, np.where(np.arange(128) < 30, -1024, chest_phantom.hu))


def test_enhanced_ct_applies_rescale_per_frame(chest_phantom, tmp_path):
    def set_frame_intercept(file):
        file.PixelData = (file.pixel_array + np.int16(file.InstanceNumber)).tobytes()
        file.RescaleIntercept = -1024 - file.InstanceNumber

    slices = save_dicom_series(tmp_path / "slices", chest_phantom.hu, edit=set_frame_intercept)
    scan = read_scan(save_enhanced_dicom(tmp_path / "whole.dcm", slices[::-1]))
    np.testing.assert_array_equal(scan.hu, chest_phantom.hu)
    assert scan.numbering == "frame"
    assert scan.slice_numbers == [6, 5, 4, 3, 2, 1]
    np.testing.assert_allclose(scan.grid.affine, read_scan(tmp_path / "slices").grid.affine)


@pytest.mark.parametrize("flip", [(1, 1), (-1, 1)])
def test_non_uniform_spacing_sets_thicknesses_and_masks_round_trip(flip, tmp_path):
    heights = -np.cumsum([0, 2, 2, 2, 2, 5, 5, 5, 5])
    save_dicom_series(
        tmp_path / "in",
        np.stack([make_noise_image(seed) * np.int16(4) - 900 for seed in range(9)]),
        heights=heights,
        flip=flip,
    )
    scan = read_scan(tmp_path / "in")
    assert scan.numbering == "instance"
    assert scan.slice_numbers == list(range(1, 10))
    np.testing.assert_allclose(scan.grid.positions, heights, atol=1e-9)
    np.testing.assert_allclose(scan.grid.thicknesses, [2, 2, 2, 2, 3.5, 5, 5, 5, 5])
    np.testing.assert_allclose(scan.grid.voxel_volumes_ml, scan.grid.thicknesses * 6 / 1000)

    labels = np.zeros(scan.hu.shape, np.uint8)
    labels[:, 4:12, 4:20] = np.arange(1, 10)[:, None, None]
    nifti.write_volume(tmp_path / "mask.nii.gz", labels, scan.grid)
    written = SimpleITK.ReadImage(str(tmp_path / "mask.nii.gz"))
    assert [
        written[written.TransformPhysicalPointToIndex((30.0, 16.0, float(z)))] for z in heights
    ] == scan.slice_numbers
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.nii.gz", scan).labels, labels)


def test_masks_of_tilted_series_round_trip_through_itk(chest_phantom, tmp_path):
    save_dicom_series(tmp_path / "in", chest_phantom.hu, ImageOrientationPatient=[1, 0, 0, 0, 0.96, -0.28])
    scan = read_scan(tmp_path / "in")
    nifti.write_volume(tmp_path / "mask.nii.gz", chest_phantom.lung, scan.grid)
    np.testing.assert_allclose(nibabel.load(tmp_path / "mask.nii.gz").affine, scan.grid.affine, atol=1e-5)
    opened = SimpleITK.ReadImage(str(tmp_path / "mask.nii.gz"))
    assert np.prod(opened.GetSpacing()) == pytest.approx(3 * 2 * 5 * 0.96)
    SimpleITK.WriteImage(opened, str(tmp_path / "edited.nrrd"))
    np.testing.assert_array_equal(read_mask(tmp_path / "edited.nrrd", scan).labels, chest_phantom.lung)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_series_metadata_is_parsed_and_placeholders_are_dropped(chest_phantom, tmp_path):
    save_dicom_series(
        tmp_path / "a", chest_phantom.hu, ConvolutionKernel="B70f", StudyDate="20200317", SeriesDescription="Lung"
    )
    save_dicom_series(tmp_path / "b", chest_phantom.hu, PatientID="ANONYMOUS", StudyDate="00000000")
    identified, anonymized = (scan.header for scan in find_scans([tmp_path]))
    assert identified.series == "2"
    assert identified.description == "Lung"
    assert identified.kernel == "B70f"
    assert identified.slice_mm == 5
    assert identified.patient == "MRN99120"
    assert identified.date == "2020-03-17"
    assert anonymized.patient == ""
    assert anonymized.date == ""
