"""File formats. Readers return the stored values of scans and masks alike, without interpreting them."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from covid_jax.ct.geometry import Grid
from covid_jax.ct.io import archives, dicom, dicom_headers, dicom_seg, image_files, itk, nifti, rtstruct
from covid_jax.ct.io.raw import RawImage, RawMask
from covid_jax.errors import TransientError, UserError, translate_read_errors


class Reader(NamedTuple):
    read_image: Callable[[Path], RawImage]
    read_mask: Callable[[Path], RawMask]
    list_data_files: Callable[[Path], list[Path]] = lambda path: []  # the files that a detached header refers to


NIFTI_READER = Reader(nifti.read_image, nifti.read_mask, nifti.list_data_files)
ITK_READER = Reader(itk.read_image, itk.read_mask, itk.list_data_files)
IMAGE_READER = Reader(image_files.read_image, image_files.read_mask)
# DICOM is absent: its files need no suffix, and one scan consists of many files.
READERS = {
    **dict.fromkeys((".nii", ".nii.gz", ".hdr"), NIFTI_READER),
    **dict.fromkeys((".nrrd", ".seg.nrrd", ".nhdr", ".mha", ".mhd"), ITK_READER),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp"), IMAGE_READER),
}
# Files that may contain a scan, and so are reported with a remedy instead of being ignored.
UNSUPPORTED_FORMATS = {
    **dict.fromkeys((".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".7z", ".rar", ".iso"), "Extract it."),
    **dict.fromkeys((".dcm.gz", ".nii.bz2", ".img.gz", ".hdr.gz"), "Decompress it."),
    **dict.fromkeys((".npy", ".npz", ".h5", ".hdf5"), "Load it in Python, and pass the array to a model."),
    **dict.fromkeys((".mnc", ".mgz", ".mgh", ".vtk", ".vti", ".gipl", ".mrb"), "Save the scan as NIfTI or NRRD."),
    **dict.fromkeys((".img", ".raw", ".zraw"), "Put its header file in the same directory."),
}


def get_format_suffix(path: Path) -> str:
    """Returns the longest key of READERS that `path` ends with, ignoring case, or ""."""
    return max(filter(path.name.lower().endswith, READERS), key=len, default="")


def is_volume_file(path: Path) -> bool:
    return READERS.get(get_format_suffix(path)) in (NIFTI_READER, ITK_READER)


def is_image_file(path: Path) -> bool:
    return READERS.get(get_format_suffix(path)) is IMAGE_READER


def get_header_path(path: Path) -> Path:
    """Returns the .hdr file of an Analyze .img file, since users name either one. Other paths are unchanged."""
    header = path.with_suffix(".HDR" if path.suffix == ".IMG" else ".hdr") if path.suffix.lower() == ".img" else path
    return header if header is path or archives.is_file(header) else path


def list_content_files(path: Path) -> list[Path]:
    """Returns the files that determine the content of `path`, in a stable order. A zip file counts as one file."""
    files = []
    for file in archives.walk_directory(path, lambda d: not archives.is_zip(d) and (d == path or not d.is_symlink())):
        if file == path or not file.is_symlink() or file.is_file():
            reader = READERS.get(get_format_suffix(header := get_header_path(file)))
            files += [header, *reader.list_data_files(header)] if reader else [header]
    return files


def read_raw_mask(path: Path, scan_grid: Grid | None = None) -> RawMask:
    """Reads the mask file `path`: one with a suffix in READERS, a DICOM SEG, or an RTSTRUCT drawn on `scan_grid`."""
    if suffix := get_format_suffix(path := get_header_path(path)):
        return READERS[suffix].read_mask(path)
    with translate_read_errors(path):
        if archives.is_directory(path) or not dicom_headers.is_dicom(path):
            raise UserError(f"{path} is not in a supported mask format: DICOM SEG, RTSTRUCT, {', '.join(READERS)}.")
    dataset = dicom_headers.read_dataset(path, pixels=True)
    with translate_read_errors(path, AttributeError, *dicom_headers.CONTENT_ERRORS):
        if "SegmentSequence" in dataset:
            return dicom_seg.decode_segments(dataset, path)
        if "StructureSetROISequence" in dataset:
            return rtstruct.rasterize_structures(dataset, path, scan_grid)
    raise UserError(f"{path} is not a DICOM SEG or RTSTRUCT. Save the mask as one of those, or as NIfTI or NRRD.")


def read_patient_ids(path: Path) -> set[str]:
    """Returns the PatientIDs of the first and last DICOM file that has one, in each directory at or under `path`."""
    files_by_directory = defaultdict(list)
    for file in archives.walk_directory(path, lambda _: True, on_error=lambda _, error: _raise_if_transient(error)):
        files_by_directory[file.parent].append(file)
    ends = (ordered[:8] for files in files_by_directory.values() for ordered in (files, files[::-1]))
    return {next(filter(None, map(_read_patient_id, files)), "") for files in ends} - {""}


def _read_patient_id(path: Path) -> str:
    try:
        with translate_read_errors(path):
            if not get_format_suffix(path) and dicom_headers.is_dicom(path):
                return dicom.get_patient_id(dicom_headers.read_dataset(path, tags=["PatientID"]))
    except UserError as error:
        _raise_if_transient(error)
    return ""


def _raise_if_transient(error: UserError) -> None:
    """Reading the scan reports damage. After a transient error it may be readable, and be split from its patient."""
    if isinstance(error, TransientError):
        raise error
