"""End-to-end tests of input formats, mask formats and dataset layouts through the command line."""

import json
import os
import re
import shutil

import cv2
import imagecodecs
import nibabel
import numpy as np
import pytest
from pydicom import uid

from covid_jax.ct.intensity import window
from covid_jax.ct.io.discovery import read_scan
from covid_jax.ct.lung_labels import extract_lung
from covid_jax.ct.masks import read_mask
from covid_jax.ct.phantom import make_phantom
from covid_jax.data.sources import find_cases
from covid_jax.data.targets import KINDS, LESION, UNKNOWN
from covid_jax.runs.run_directory import RunDirectory
from tests.builders import (
    PATIENT_IDENTIFIERS,
    format_config_flags,
    make_compression_edit,
    make_noise_image,
    make_rectangle_mask,
    make_tiny_overrides,
    read_csv,
    run_cli,
    save_dicom_seg,
    save_dicom_series,
    save_enhanced_dicom,
    save_image,
    save_itk,
    save_nifti,
    save_zip,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SPACING = (25.0, 3.75, 3.75)


@pytest.fixture(scope="module")
def phantom():
    return make_phantom(100, size=96, depth=12)


def test_every_input_format_gives_the_same_result(phantom, tmp_path):
    hu, root, same_series = phantom.hu, tmp_path / "in", {"SeriesInstanceUID": "1.2.3"}
    names, heights = [f"b{index}" for index in range(12)], -25 * np.arange(12)
    slices = save_dicom_series(root / "clean", hu, SPACING)
    save_itk(root / "nrrd.nrrd", hu, SPACING)
    save_itk(root / "mha.mha", hu, SPACING)
    save_zip(
        root / "zip.zip", {f"DICOM/{path.name}": path for path in save_dicom_series(tmp_path / "loose", hu, SPACING)}
    )
    save_enhanced_dicom(root / "enhanced/a.dcm", slices)
    save_dicom_series(
        root / "htj2k",
        hu,
        SPACING,
        edit=make_compression_edit(uid.HTJ2KLossless, lambda pixels: imagecodecs.htj2k_encode(pixels, reversible=True)),
    )
    save_dicom_series(root / "no_modality", hu, SPACING, edit=lambda file: file.pop("Modality"))
    save_dicom_series(root / "with_mip", hu, SPACING)
    save_dicom_series(root / "with_mip", hu + 300, SPACING, names=names, ImageType=["DERIVED", "SECONDARY", "MIP"])
    shutil.copy(save_dicom_series(root / "joined", hu[:7], SPACING, **same_series)[2], root / "joined/2 (1).dcm")
    save_dicom_series(
        root / "joined", hu[6:], SPACING, names=names, heights=heights[6:], AcquisitionNumber=2, **same_series
    )
    save_dicom_series(root / "phases", hu, SPACING, AcquisitionNumber=1, **same_series)
    save_dicom_series(
        root / "phases", hu, SPACING, names=names, heights=heights + 5, AcquisitionNumber=2, **same_series
    )
    succeeded, output = run_cli("predict", root, f"--out={tmp_path / 'out'}")
    rows = read_csv(tmp_path / "out/summary.csv")
    assert succeeded, output
    assert len(rows) == 11
    assert len({(row["lesion_ml"], row["lung_ml"]) for row in rows}) == 1
    assert float(rows[0]["lesion_ml"]) > 0


def test_dicom_seg_and_masks_of_a_nonuniform_series_round_trip(phantom, tmp_path):
    heights = -np.cumsum([0] + [20] * 5 + [30] * 6)
    save_dicom_series(tmp_path / "in", phantom.hu, SPACING, heights=heights)
    succeeded, output = run_cli("predict", tmp_path / "in", f"--out={tmp_path / 'out'}", "--dicom_seg")
    assert succeeded, output
    scan = read_scan(tmp_path / "in")
    seg, lesion, lung = (
        read_mask(tmp_path / "out/in" / name, scan) for name in ("segmentation.dcm", "lesion.nii.gz", "lung.nii.gz")
    )
    np.testing.assert_array_equal(seg.extract_lesion(), lesion.extract_lesion())
    np.testing.assert_array_equal(extract_lung(seg), extract_lung(lung))
    expected_ml = lesion.extract_lesion().sum((1, 2)) @ ([20] * 5 + [25] + [30] * 6) * 3.75**2 / 1000
    assert float(read_csv(tmp_path / "out/summary.csv")[0]["lesion_ml"]) == pytest.approx(expected_ml, abs=0.01)
    assert expected_ml > 0


def split_into_kinds(mask):
    return (mask * (1 + (np.arange(mask.shape[-1]) < mask.shape[-1] // 2))).astype(np.uint8)


def evaluate_binary_masks(tmp_path, *options):
    """Returns the Dice of the binary masks against the dataset's ground truth, or the error message."""
    succeeded, output = run_cli(
        "evaluate",
        f"--data={tmp_path / 'data'}",
        f"--masks={tmp_path / 'binary'}",
        f"--out={tmp_path / 'out'}",
        *options,
    )
    return json.loads((tmp_path / "out/metrics.json").read_text())["dice"] if succeeded else output


def test_every_mask_format_gives_the_same_dice(phantom, tmp_path):
    lesion, data = phantom.lesion.astype(np.uint8), tmp_path / "data"
    pixels, image = lesion[lesion.sum((1, 2)).argmax()], window(phantom.hu[6])
    for name in ("float", "slicer", "seg"):
        save_itk(tmp_path / f"binary/{name}.nii.gz", lesion, SPACING)
        series = save_dicom_series(data / f"images/{name}", phantom.hu, SPACING)
    save_itk(data / "masks/float.mha", lesion * np.float32(10.92), SPACING)
    save_itk(data / "masks/slicer.seg.nrrd", lesion[:, 5:], SPACING, (0, 5, 0), Segment0_Name="Segment_1")
    save_dicom_seg(data / "masks/seg.dcm", series, {"Lungs": phantom.lung > 0, "Lesion": lesion})
    color_masks = {
        "alpha.png": np.dstack([pixels * 0 + 255] * 3 + [pixels * 255]),
        "red.jpg": np.dstack([pixels * 255, pixels * 0, pixels * 0]),
    }
    for name, mask in color_masks.items():
        save_image(data / f"masks/{name}", mask, quality=90)
        save_image(data / f"images/{name[:-4]}.png", image)
        save_image(tmp_path / f"binary/{name[:-4]}.png", pixels)
    assert evaluate_binary_masks(tmp_path) > 0.98


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        ({"background": 0, "lung": [1, 2, 3], "infection": [2, 3], "consolidation": 3}, [], 1),
        ({"background": 0, "lung": 1, "GGO": 2, "ignore": 3}, [], 1),
        ({"background": 0, "non-infected lung": 1, "infection": [2, 3]}, [], "1 'non-infected lung'.*lesion_values"),
        ({"background": 0, "lung": 1, "GGO": 2, "crazy paving": 3}, [], "3 'crazy paving'"),
        ({"background": 0, "lung": 1, "GGO": 2, "crazy paving": 3}, ["--lesion_values=2-3"], 1),
        ({"background": 0, "lung": 1, "lesion": 2}, [], "not understood: 3"),
    ],
)
def test_nnunet_label_names(labels, options, expected, phantom, tmp_path):
    save_nifti(tmp_path / "data/imagesTr/a_0000.nii", phantom.hu, phantom.grid.affine)
    save_nifti(
        tmp_path / "data/labelsTr/a.nii", (phantom.lung > 0) + split_into_kinds(phantom.lesion), phantom.grid.affine
    )
    save_nifti(tmp_path / "binary/a.nii", phantom.lesion.astype(np.uint8), phantom.grid.affine)
    (tmp_path / "data/dataset.json").write_text(json.dumps({"labels": labels}))
    actual = evaluate_binary_masks(tmp_path, *options)
    assert actual == 1 if expected == 1 else re.search(expected, actual)


def test_a_predicted_mask_with_only_lungs_has_no_lesion(phantom, tmp_path):
    for name, lesion in (("diseased", phantom.lesion), ("healthy", False)):
        save_nifti(tmp_path / f"data/images/{name}.nii", phantom.hu, phantom.grid.affine)
        for directory in ("data/masks", "binary"):
            save_nifti(tmp_path / f"{directory}/{name}.nii", (phantom.lung > 0) + np.uint8(lesion), phantom.grid.affine)
    assert evaluate_binary_masks(tmp_path, "--lesion_values=2") == 1
    assert all(float(row["dice"] or 1) == 1 for row in read_csv(tmp_path / "out/patients.csv"))


@pytest.mark.parametrize("kinds_source", ["names", "flag", "directory"])
def test_kinds_and_ignored_pixels_reach_the_ground_truth(kinds_source, phantom, tmp_path):
    kinds, ignored = split_into_kinds(phantom.lesion), np.arange(12)[:, None, None] % 2 == 1
    labels = {"ignore": 9} | (
        {"ground glass": 1, "consolidation": 2} if kinds_source == "names" else {"lesion": [1, 2]}
    )
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    volumes = {"images": phantom.hu, "masks": np.where(ignored, 9, kinds)} | (
        {"kinds": kinds} if kinds_source == "directory" else {}
    )
    for directory, values in volumes.items():
        save_nifti(tmp_path / f"{directory}/a.nii", values, phantom.grid.affine)
    (case,) = find_cases(str(tmp_path), "ground_glass=1,consolidation=2" if kinds_source == "flag" else None)
    masks = case.read_ground_truth(case.read_scan(), [LESION, KINDS]).masks
    np.testing.assert_array_equal(masks["lesion"], np.where(ignored, UNKNOWN, phantom.lesion.astype(np.uint8)))
    np.testing.assert_array_equal(masks["kinds"][::2], kinds[::2])


def run_inspect(directory):
    succeeded, output = run_cli("inspect", directory / "data", f"--out={directory / 'out'}")
    return succeeded, output, (directory / "out/inspection.html").read_text()


def test_inspect_shows_every_patient_and_reports_the_lesion_values(tmp_path):
    for index in range(43):
        save_image(tmp_path / f"data/images/patient{index}/a.png", make_noise_image(index))
        save_image(tmp_path / f"data/masks/patient{index}/a.png", make_rectangle_mask())
    succeeded, output, html = run_inspect(tmp_path)
    assert succeeded
    assert "255 as lesion" in output
    assert set(re.findall(r"<b>(\w+)</b>", html)) == {f"patient{index}" for index in range(43)}


@pytest.mark.parametrize("with_lungs", [False, True])
def test_inspect_names_masks_outside_the_lungs_and_inverted_ones(with_lungs, chest_phantom, tmp_path):
    index = chest_phantom.lesion.sum((1, 2)).argmax()
    lesion = chest_phantom.lesion[index]
    for name, mask in {"right": lesion, "misplaced": make_rectangle_mask(lesion.shape), "inverted": ~lesion}.items():
        save_image(tmp_path / f"data/images/{name}.png", window(chest_phantom.hu[index]))
        save_image(tmp_path / f"data/masks/{name}.png", mask)
        if with_lungs:
            save_image(tmp_path / f"data/lungs/{name}.png", chest_phantom.lung[index])
    succeeded, output, _ = run_inspect(tmp_path)
    assert not succeeded
    assert re.search(r"inverted\.png marks most", output)
    assert re.findall(r"(\w+)\.png", re.search(r"outside the lungs.*", output)[0]) == ["misplaced"]


def test_a_patient_in_two_split_directories_is_rejected_and_splits_are_still_counted(tmp_path):
    directories = ["train/covid/p1", "train/covid/p2", "train/normal/p3", "val/covid/p4", "testing/covid/p1"]
    for seed, directory in enumerate(directories):
        save_image(tmp_path / f"data/{directory}/a.png", make_noise_image(seed))
    succeeded, output, _ = run_inspect(tmp_path)
    assert not succeeded
    assert re.search(r"two splits: \S*p1 ", output)
    assert "train 3, val 1, test 1" in output


@pytest.mark.parametrize("leak", ["PatientID", "reformatted id", "copy"])
def test_leakage_between_manifest_splits_is_rejected_by_name(leak, chest_phantom, tmp_path):
    data, rows = tmp_path / "data", ["image_path,diagnosis,subject_id,subset"]
    for index, split in enumerate(["train", "train", "val", "test"]):
        dicom_id = (
            PATIENT_IDENTIFIERS["PatientID"] if index == 0 or (index == 3 and leak == "PatientID") else f"other{index}"
        )
        save_dicom_series(data / f"s{index}", chest_phantom.hu[index + 1][None], PatientID=dicom_id)
        patient = "1.0" if index == 3 and leak == "reformatted id" else f"00{index + 1}"
        rows.append(f"s{index},{'ab'[index % 2]},{patient},{split}")
    if leak == "copy":
        save_image(data / "s3.jpg", cv2.resize(window(chest_phantom.hu[1]), (200, 200))[:, ::-1])
        rows[-1] = rows[-1].replace("s3", "s3.jpg")
    (data / "manifest.csv").write_text("\n".join(rows))
    succeeded, output, html = run_inspect(tmp_path)
    assert not succeeded
    assert re.search(r"two splits: .*s0.*s3", output)
    assert PATIENT_IDENTIFIERS["PatientID"] not in output + html


def test_inspect_accepts_real_slices_without_warnings(real_data_directory, tmp_path):
    rows = read_csv(real_data_directory / "lesions/manifest.csv")[::12]
    lines = [
        ",".join(
            [str(real_data_directory / "lesions" / row[key]) if row[key] else "" for key in ("image", "mask", "lung")]
            + [row["patient"], row["split"]]
        )
        for row in rows
    ]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/manifest.csv").write_text("\n".join(["image,mask,lung,patient,split", *lines]))
    succeeded, output, _ = run_inspect(tmp_path)
    assert succeeded
    assert "outside the lungs" not in output


def test_file_names_are_escaped_in_any_encoding(tmp_path):
    for seed, name in enumerate(["<i>x", os.fsdecode(b"M\xfcller"), "=1+1"]):
        save_image(tmp_path / f"data/images/{name}/a.png", make_noise_image(seed))
        save_image(tmp_path / f"data/masks/{name}/a.png", make_rectangle_mask())
    succeeded, output, html = run_inspect(tmp_path)
    assert succeeded
    assert "3 patients" in output
    assert "&lt;i&gt;x" in html
    assert "<i>" not in html


def test_resuming_detects_a_shifted_mask_of_equal_area(tiny_run, phantom_dataset, tmp_path):
    run, data = shutil.copytree(tiny_run, tmp_path / "run"), shutil.copytree(phantom_dataset, tmp_path / "data")
    mask = nibabel.load(path := data / "masks/phantom_00.nii.gz")
    save_nifti(path, np.roll(mask.dataobj, 1, axis=2), mask.affine)
    succeeded, output = run_cli(f"--workdir={run}", f"--config.data.source={data}")
    assert not succeeded
    assert re.search(r"differs .* in images/phantom_00\.nii\.gz\. ", output)


def test_split_from_reuses_a_previous_split(tiny_run, phantom_dataset, tmp_path):
    rows = read_csv(phantom_dataset / "manifest.csv")
    lines = [f"{phantom_dataset / row['image']},{phantom_dataset / row['mask']},{row['patient']}" for row in rows]
    (tmp_path / "unsplit.csv").write_text("\n".join(["image,mask,patient", *lines]))
    overrides = make_tiny_overrides(tmp_path / "unsplit.csv", 2, data__split_from=tiny_run)
    succeeded, output = run_cli("--config=unet", f"--workdir={tmp_path / 'run'}", *format_config_flags(overrides))
    assert succeeded
    assert "1 as lesion" in output
    assert [entry.splits[0] for entry in RunDirectory(tmp_path / "run").read_split()] == [row["split"] for row in rows]
