"""`--dicom_seg`, read back by dcmqi, by highdicom and by `measure`."""

import os
import shutil
import subprocess
import sys

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK

from covid_jax.ct.io.discovery import read_scan
from covid_jax.ct.masks import read_mask
from covid_jax.ct.output_segments import OUTPUT_SEGMENTS
from tests.builders import run_cli, save_dicom_series, save_enhanced_dicom
from tests.chests import SPACING, derive_masks, make_chest

pytest_plugins = ["tests.chests"]
pytestmark = pytest.mark.usefixtures("segmented_volumes")
HU = make_chest()
UNEVEN_HEIGHTS = -np.cumsum([15] * 8 + [11] * 12)
SERIES = {
    "plain": {},
    "negative spacing": {"SpacingBetweenSlices": -15},
    "wrong spacing": {"SpacingBetweenSlices": 3.75, "SliceThickness": 1},
    "tilted forwards": {"tilt": 3.0},
    "tilted backwards": {"tilt": -4.3, "flip": (-1, 1)},
    "uneven": {"heights": UNEVEN_HEIGHTS},
    "tilted and uneven": {"heights": -np.cumsum([15] * 10 + [12] * 10), "tilt": 1.0},
}


def write_seg(scan_path, tmp_path):
    succeeded, output = run_cli("predict", scan_path, f"--out={tmp_path / 'out'}", "--dicom_seg")
    assert succeeded, output
    return tmp_path / "out/series/segmentation.dcm"


def compute_expected_ml(options):
    """Returns the lesion's volume and the lungs'. A slice extends halfway to its neighbours."""
    thicknesses = -np.gradient(options.get("heights", -15.0 * np.arange(len(HU))))
    return [derive_masks(HU)[name].sum(axis=(1, 2)) @ thicknesses * 36 / 1000 for name in ("lesion", "lung")]


@pytest.mark.parametrize("name", SERIES)
def test_other_readers_measure_the_true_volume(name, tmp_path):
    save_dicom_series(tmp_path / "series", HU, SPACING, **SERIES[name])
    path, expected = write_seg(tmp_path / "series", tmp_path), compute_expected_ml(SERIES[name])
    np.testing.assert_array_equal(
        read_mask(path, read_scan(tmp_path / "series")).extract_kinds(), derive_masks(HU)["kinds"]
    )

    volume = highdicom.seg.segread(path).get_volume()
    lesion_ml, left_ml, right_ml = volume.array.sum(axis=(0, 1, 2))[:3] * volume.voxel_volume / 1000
    assert [lesion_ml, left_ml + right_ml] == pytest.approx(expected, rel=0.003)

    if not (program := shutil.which("segimage2itkimage", path=os.path.dirname(sys.executable))):
        pytest.skip("dcmqi is not installed")
    subprocess.run([program, "--inputDICOM", path, "--outputDirectory", tmp_path], check=True, capture_output=True)
    images = [SimpleITK.ReadImage(tmp_path / f"{number}.nrrd") for number in (1, 2, 3)]
    lesion_ml, left_ml, right_ml = (
        np.count_nonzero(SimpleITK.GetArrayViewFromImage(image)) * np.prod(image.GetSpacing()) / 1000
        for image in images
    )
    assert [lesion_ml, left_ml + right_ml] == pytest.approx(expected, rel=0.003)


def test_tilted_lesion_keeps_its_position(tmp_path):
    save_dicom_series(tmp_path / "series", HU, SPACING, tilt=4.3)
    volume = highdicom.seg.segread(write_seg(tmp_path / "series", tmp_path)).get_volume()
    index, row, column = np.argwhere(derive_masks(HU)["lesion"]).mean(axis=0)
    actual = volume.map_indices_to_reference(np.argwhere(volume.array[..., 0])).mean(axis=0)
    assert actual == pytest.approx([6 * column, 6 * row + 4.3 * index, -15 * index], abs=1)


@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎"),
        ("ISO 2022 IR 149", "홍^길동"),
        (["", "ISO 2022 IR 149"], "홍^길동"),
    ],
)
def test_patient_name_survives_the_character_set(character_set, name, tmp_path):
    save_dicom_series(tmp_path / "series", HU, SPACING, SpecificCharacterSet=character_set, PatientName=name)
    assert pydicom.dcmread(write_seg(tmp_path / "series", tmp_path)).PatientName == name


def test_series_without_instance_numbers_gets_coloured_segments(tmp_path):
    save_dicom_series(tmp_path / "series", HU, SPACING, InstanceNumber=None)
    segments = pydicom.dcmread(write_seg(tmp_path / "series", tmp_path)).SegmentSequence
    colours = [
        highdicom.color.CIELabColor.from_dicom_value(s.RecommendedDisplayCIELabValue).to_rgb(True) for s in segments
    ]
    assert colours[:5] == [segment.colour for segment in OUTPUT_SEGMENTS[:5]]


def test_enhanced_file_with_per_frame_geometry(tmp_path):
    path = save_enhanced_dicom(tmp_path / "series.dcm", save_dicom_series(tmp_path / "slices", HU, SPACING))
    dataset = pydicom.dcmread(path)
    for frame in dataset.PerFrameFunctionalGroupsSequence:
        frame.update(dataset.SharedFunctionalGroupsSequence[0])
    dataset.SharedFunctionalGroupsSequence = [pydicom.Dataset()]
    dataset.save_as(path)
    volume = highdicom.seg.segread(write_seg(path, tmp_path)).get_volume()
    assert volume.array[..., 0].sum() * volume.voxel_volume / 1000 == pytest.approx(compute_expected_ml({})[0])
