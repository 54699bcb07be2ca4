"""Grouping of DICOM files into scans."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid

from covid_jax.ct.geometry import HeaderOverrides
from covid_jax.ct.io.discovery import find_scans, read_scan
from covid_jax.errors import UserError
from tests.builders import make_noise_image, save_dicom_series

HU = np.stack([make_noise_image(seed, (8, 8)) * np.int16(4) - 900 for seed in range(12)])
Z_POSITIONS = -5.0 * np.arange(12)
SHARED_UID = {"SeriesInstanceUID": "1.2.3"}


def set_secondary_capture(file):
    file.SOPClassUID = file.file_meta.MediaStorageSOPClassUID = uid.SecondaryCaptureImageStorage


def remove_geometry(file):
    del file.ImagePositionPatient, file.ImageOrientationPatient, file.PixelSpacing


CORONAL = {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}
AUXILIARY_FILES = {
    "scout": [(1, {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]})],
    "dose screen": [(1, {"edit": remove_geometry})],
    "screen save": [(2, {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]})],
    "capture": [(3, {"edit": set_secondary_capture})],
    "MIP": [(4, {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "CT_SOM5 MIP"]})],
    "MIP by name": [(4, {"ImageType": ["DERIVED", "SECONDARY"], "SeriesDescription": "Ax_MIP 10mm"})],
    "reformat": [(4, CORONAL | {"SeriesInstanceUID": "1.9"}), (1, {"SeriesInstanceUID": "1.9"})],
    "bolus tracking": [(4, {"heights": [-20] * 4})],
    "reference image in the series": [(1, SHARED_UID | {"SeriesNumber": 2, "PixelSpacing": [1, 1]})],
    "PET": [
        (
            3,
            {
                "Modality": "PT",
                "edit": lambda file: setattr(file.file_meta, "MediaStorageSOPClassUID", "1.2.3.4.5.6.7.8.9"),
            },
        )
    ],
}


def save_slices(directory, name, indices, shift=0.0, hu=HU, **tags):
    names = [f"{name}{index}" for index in range(12)]
    return save_dicom_series(
        directory, hu[indices], heights=Z_POSITIONS[indices] + shift, names=names, **SHARED_UID | tags
    )


def read_all_scans(directory):
    return [source.read(HeaderOverrides()).hu for source in find_scans([directory])]


@given(st.randoms(), st.sets(st.sampled_from(list(AUXILIARY_FILES))), st.lists(st.integers(0, 11), max_size=14))
def test_scan_is_invariant_to_file_order_duplicates_and_auxiliary_files(
    tmp_path_factory, random, auxiliary_files, copies
):
    directory = tmp_path_factory.mktemp("series")
    slices = save_slices(directory, "a", slice(None))
    for number, index in enumerate(copies):
        shutil.copy(slices[index], directory / f"copy{number}")
    count = 0
    for number, name in enumerate(sorted(auxiliary_files)):
        for length, tags in AUXILIARY_FILES[name]:
            names = [f"side{count + index}" for index in range(length)]
            save_dicom_series(directory, -HU[:length], names=names, **{"SeriesNumber": 100 + number} | tags)
            count += length
    paths = sorted(directory.iterdir())
    for number, path in enumerate(random.sample(paths, len(paths))):
        path.rename(directory / str(number))
    (source,) = find_scans([directory])
    np.testing.assert_array_equal(source.read(HeaderOverrides()).hu, HU)
    assert len(source.skipped) == count


def offset_instance_number(file):
    file.InstanceNumber += 100


@pytest.mark.parametrize(
    ("start", "tags"),
    [
        (6, {"AcquisitionNumber": 2}),
        (7, {"AcquisitionNumber": 2}),
        (6, {"edit": offset_instance_number}),
        (6, {}),
        (7, {"ConvolutionKernel": "other", "SliceThickness": 4}),
        (7, {"PixelSpacing": [2.004, 2.99], "ImageOrientationPatient": [1, 0, 0, 0, 0.999999, 0.001]}),
    ],
)
def test_consecutive_acquisitions_form_one_scan(start, tags, tmp_path):
    save_slices(tmp_path, "a", slice(7))
    save_slices(tmp_path, "b", slice(start, None), **tags)
    np.testing.assert_array_equal(read_all_scans(tmp_path), [HU])


@pytest.mark.parametrize("shift", [0, 1, 2.5])
@pytest.mark.parametrize(
    "tags", [{"AcquisitionNumber": 2}, {"edit": offset_instance_number}, {"AcquisitionTime": "120130"}]
)
def test_two_phases_form_two_scans(shift, tags, tmp_path):
    save_slices(tmp_path, "b", slice(None), AcquisitionTime="120000")
    save_slices(tmp_path, "a", slice(None), shift, HU + 1, **{"AcquisitionTime": "120000"} | tags)
    np.testing.assert_array_equal(read_all_scans(tmp_path), [HU, HU + 1])
    assert len({(source.name, source.compute_fingerprint()) for source in find_scans([tmp_path])}) == 2


def test_two_phases_of_several_acquisitions_form_two_scans(tmp_path):
    for number in range(6):
        start = number % 3 * 4
        save_slices(tmp_path, f"{number}_", slice(start, start + 4), hu=HU + number // 3, AcquisitionNumber=number + 7)
    np.testing.assert_array_equal(read_all_scans(tmp_path), [HU, HU + 1])


@pytest.mark.parametrize(
    ("second_indices", "tags", "message"),
    [(slice(7), {}, "same position"), (slice(7, None), {"PixelSpacing": [1, 1]}, "changes its size, pixel spacing")],
)
def test_ambiguous_series_is_rejected(second_indices, tags, message, tmp_path):
    save_slices(tmp_path, "a", slice(7))
    save_slices(tmp_path, "b", second_indices, hu=HU + 1, **tags)
    with pytest.raises(UserError, match=message):
        read_scan(tmp_path)


# A known limit: these gaps are not detected. The remaining slices must still keep their true positions.
THREE_GAPS_AT_AN_END = [{1, 3, 5}, {1, 3, 6}, {5, 8, 10}, {6, 8, 10}]


@pytest.mark.parametrize("missing", THREE_GAPS_AT_AN_END)
def test_three_larger_gaps_at_an_end_are_read_as_spacing_change(missing, tmp_path):
    indices = sorted({*range(12)} - missing)
    save_slices(tmp_path, "a", indices)
    np.testing.assert_allclose(read_scan(tmp_path).grid.positions, Z_POSITIONS[indices], atol=1e-9)


@given(st.sets(st.integers(1, 10), min_size=1, max_size=3).filter(lambda missing: missing not in THREE_GAPS_AT_AN_END))
def test_missing_slices_are_not_read_as_spacing_change(tmp_path_factory, missing):
    save_slices(directory := tmp_path_factory.mktemp("series"), "a", sorted({*range(12)} - missing))
    with pytest.raises(UserError, match="Slices are missing"):
        read_scan(directory)


def test_series_spanning_directories_is_one_scan_and_its_copy_is_another(tmp_path):
    save_slices(tmp_path / "spread/0001", "a", slice(5))
    save_slices(tmp_path / "spread/0002", "a", slice(5, None))
    assert [source.path.name for source in find_scans([tmp_path / "spread"])] == ["spread"]
    np.testing.assert_array_equal(read_all_scans(tmp_path / "spread"), [HU])
    for name in "pq":
        save_slices(tmp_path / "twice" / name, "a", slice(None))
    np.testing.assert_array_equal(read_all_scans(tmp_path / "twice"), [HU, HU])
