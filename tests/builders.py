"""Builders of small input files in the supported formats, and helpers that run the command line."""

import contextlib
import csv
import io
import subprocess
import sys
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pydicom
from PIL import Image
from pydicom.encaps import encapsulate
from pydicom.uid import CTImageStorage, EnhancedCTImageStorage, ExplicitVRLittleEndian, generate_uid
from scipy import ndimage

REPOSITORY_ROOT = Path(__file__).parents[1]
PATIENT_IDENTIFIERS = {
    "PatientName": "Quixote",
    "PatientBirthDate": "19470929",
    "AccessionNumber": "ACC7731",
    "PatientID": "MRN99120",
}


def make_tiny_overrides(source, steps, **extra_overrides):
    """Returns config overrides under which `unet` trains in seconds. In keyword names, `__` stands for a dot."""
    overrides = {
        "data.source": str(source),
        "train.steps": steps,
        "model.width": 0.0625,
        "preprocess.size": 48,
        "train.validations": 2,
    }
    overrides |= {"optimizer.rate": 1e-2, "optimizer.schedule": "constant", "loss.dice": 1.0, "loss.weight_map": False}
    return overrides | {key.replace("__", "."): value for key, value in extra_overrides.items()}


def format_config_flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def launch_cli(*arguments, **options):
    command = [sys.executable, str(REPOSITORY_ROOT / "launch.py"), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def run_cli(*arguments):
    """Runs the command line in this process. Returns whether it succeeded, and its stdout and stderr."""
    from covid_jax import cli

    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            cli.main(list(map(str, arguments)))
        except SystemExit as exit_error:
            return not exit_error.code, f"{output.getvalue()}{exit_error.code}"
    return True, output.getvalue()


def save_image(path, values, mode=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(values)
    (image.convert(mode) if mode else image).save(path, **options)
    return path


def save_nifti(path, values, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4) if affine is None else affine), path)
    return path


def make_noise_image(seed, shape=(32, 32)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def make_rectangle_mask(shape=(32, 32), value=255):
    mask = np.zeros(shape, np.uint8)
    mask[8:20, 10:24] = value
    return mask


def make_blob_mask(seed, shape=(6, 24, 24)):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1)
    return field > np.quantile(field, 0.85)


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def compute_reference_dice(a, b):
    return 2 * np.sum((a > 0) & (b > 0)) / (np.sum(a > 0) + np.sum(b > 0))


def save_dicom_series(
    directory, hu, spacing=(5.0, 2.0, 3.0), *, names=None, flip=(1, 1), tilt=0.0, edit=None, heights=None, **tags
):
    """`hu` is axial, head first. `flip` reverses the stored columns and rows, as prone and feet-first scans do."""
    directory.mkdir(parents=True, exist_ok=True)
    shared = {
        "StudyInstanceUID": generate_uid(),
        "SeriesInstanceUID": generate_uid(),
        "FrameOfReferenceUID": generate_uid(),
    }
    paths = []
    for index, image in enumerate(hu):
        file = pydicom.Dataset()
        file.SOPClassUID, file.Modality, file.SeriesNumber = CTImageStorage, "CT", 2
        file.set_pixel_data((image[:: flip[1], :: flip[0]] + 1024).astype(np.int16), "MONOCHROME2", 16)
        file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        corner = [
            (length - 1) * step * (sign < 0)
            for length, step, sign in zip(image.shape[::-1], spacing[:0:-1], flip, strict=True)
        ]
        file.ImagePositionPatient = [corner[0], corner[1] + tilt * index, -spacing[0] * index]
        if heights is not None:
            file.ImagePositionPatient[2] = float(heights[index])
        file.ImageOrientationPatient = [flip[0], 0, 0, 0, flip[1], 0]
        file.PixelSpacing, file.SliceThickness = list(spacing[1:]), spacing[0]
        file.RescaleSlope, file.RescaleIntercept, file.InstanceNumber = 1, -1024, index + 1
        file.update(shared | PATIENT_IDENTIFIERS | tags)
        file.preamble = bytes(128)
        file.file_meta.MediaStorageSOPClassUID, file.file_meta.MediaStorageSOPInstanceUID = (
            CTImageStorage,
            generate_uid(),
        )
        if edit:
            edit(file)
        paths.append(directory / (names[index] if names else f"{index}.dcm"))
        file.save_as(paths[-1], implicit_vr=None if file.file_meta else True)
    return paths


def make_compression_edit(syntax, encode):
    """Returns an `edit` for `save_dicom_series` that stores each slice as 12 bits, compressed by `encode`."""

    def edit(file):
        frame = encode(file.pixel_array.clip(0, 4095).astype(np.uint16))
        file.BitsStored, file.HighBit, file.PixelRepresentation = 12, 11, 0
        file.file_meta.TransferSyntaxUID, file.PixelData = syntax, encapsulate([bytes(frame)])
        file["PixelData"].VR, file["PixelData"].is_undefined_length = "OB", True

    return edit


def save_enhanced_dicom(path, slices):
    """Saves the files `slices` from `save_dicom_series` as the frames of one Enhanced CT file."""

    def move_to_sequence(file, *keywords):
        item = pydicom.Dataset()
        item.update({keyword: file.pop(keyword).value for keyword in keywords})
        return [item]

    files, shared = [pydicom.dcmread(slice_path) for slice_path in slices], pydicom.Dataset()
    enhanced, frames = files[0], [pydicom.Dataset() for _ in files]
    for file, frame in zip(files, frames, strict=True):
        frame.PlanePositionSequence = move_to_sequence(file, "ImagePositionPatient")
        frame.PixelValueTransformationSequence = move_to_sequence(file, "RescaleSlope", "RescaleIntercept")
    shared.PixelMeasuresSequence = move_to_sequence(enhanced, "PixelSpacing", "SliceThickness")
    shared.PlaneOrientationSequence = move_to_sequence(enhanced, "ImageOrientationPatient")
    enhanced.SharedFunctionalGroupsSequence, enhanced.PerFrameFunctionalGroupsSequence = [shared], frames
    enhanced.SOPClassUID = enhanced.file_meta.MediaStorageSOPClassUID = EnhancedCTImageStorage
    enhanced.NumberOfFrames, enhanced.PixelData = len(files), b"".join(file.PixelData for file in files)
    path.parent.mkdir(parents=True, exist_ok=True)
    enhanced.save_as(path)
    return path


def save_itk(path, slices, spacing=(5.0, 2.0, 3.0), corner=(0, 0, 0), **fields):
    """Saves axial `slices` on the grid of `save_dicom_series`, starting at its voxel index `corner`."""
    import SimpleITK

    image = SimpleITK.GetImageFromArray(slices[::-1], isVector=slices.ndim == 4)
    image.SetSpacing(spacing[::-1])
    image.SetOrigin((corner[2] * spacing[2], corner[1] * spacing[1], -(corner[0] + len(slices) - 1) * spacing[0]))
    for key, value in fields.items():
        image.SetMetaData(key, str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    SimpleITK.WriteImage(image, str(path), useCompression=True)
    return path


def save_dicom_seg(path, series, segments, segmentation_type="BINARY"):
    """Saves a DICOM SEG with highdicom. `segments` maps names to masks of the files in `series`."""
    import highdicom
    from pydicom.sr.codedict import codes

    sources = [pydicom.dcmread(slice_path) for slice_path in series]
    for source in sources:
        source.update(dict.fromkeys(("PatientSex", "StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"), ""))
    descriptions = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in enumerate(segments, start=1)
    ]
    pixels, uids = np.stack(list(segments.values()), axis=-1).astype(np.uint8), (generate_uid(), 9, generate_uid(), 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    highdicom.seg.Segmentation(sources, pixels, segmentation_type, descriptions, *uids, *"abcd").save_as(path)
    return path


def save_zip(path, members):
    """`members` maps names in the archive to files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, file in members.items():
            archive.writestr(name, file.read_bytes())
    return path
