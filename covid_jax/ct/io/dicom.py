"""Reads a DICOM series whose slices are already known: its metadata, its grid and its pixel data."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import generate_frames
from pydicom.pixels import get_decoder
from pydicom.pixels.utils import get_j2k_parameters

from covid_jax.ct.geometry import LPS_TO_RAS, Grid
from covid_jax.ct.intensity import MIN_HU
from covid_jax.ct.io import dicom_headers
from covid_jax.ct.io.dicom_headers import CONTENT_ERRORS, DicomSlice, decode_text, read_dataset
from covid_jax.ct.io.raw import RawImage, check_affine
from covid_jax.ct.scan import check_size
from covid_jax.errors import UserError, format_list, translate_read_errors
from covid_jax.utils.concurrency import prefetch_map

POSITION_TOLERANCE_MM = 0.02
MAX_12_BIT_HU = 3071
PLACEHOLDER = re.compile(  # what anonymizers write in place of a patient ID
    r"[\W_0]*(an+on[a-z]*|de-?identified|removed|redacted|unknown|none|null|n/?a|no ?id|x+|id|patient ?(id)?)?[\W_0]*",
    re.IGNORECASE,
)
UNITS_PER_YEAR = {"D": 365.25, "W": 365.25 / 7, "M": 12, "Y": 1}  # by the suffix of a DICOM age string
JPEG_END_MARKER, JPEG_LS_FRAME_MARKER = b"\xff\xd9", b"\xff\xf7"
# imagecodecs supports all of these, releases the GIL, and unlike GDCM never aborts the process on a damaged stream.
CODEC_BY_SYNTAX: dict[str, str] = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg8"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k"),  # includes HTJ2K
    **dict.fromkeys(("1.2.840.10008.1.2.4.110", "1.2.840.10008.1.2.4.112"), "jpegxl"),
}


@dataclass(frozen=True)
class SeriesMetadata:
    """Empty for formats other than DICOM. The fields from `patient` on reach the output only with --ids."""

    series: str = ""  # SeriesNumber
    description: str = ""
    kernel: str = ""
    manufacturer: str = ""
    slice_mm: float | None = None  # SliceThickness
    slice_count: int = 0
    patient: str = ""  # PatientID, or "" if it is a PLACEHOLDER
    date: str = ""  # StudyDate as YYYY-MM-DD
    study_uid: str = ""
    series_uid: str = ""
    age: str = ""  # in years at the scan
    sex: str = ""  # M, F or O


def read_series_metadata(slices: Sequence[DicomSlice]) -> SeriesMetadata:
    middle = slices[len(slices) // 2]
    dataset = read_dataset(middle.path)
    with translate_read_errors(middle.path, *CONTENT_ERRORS):
        fields = next(dicom_headers.extract_frame_fields(dataset))
        date = re.fullmatch(r"([12]\d{3})\D?([01]\d)\D?([0-3]\d)", fields.get("StudyDate", ""))
        return SeriesMetadata(
            series=re.sub(r"\D", "", fields.get("SeriesNumber", "")),
            description=decode_text(dataset, "SeriesDescription"),
            kernel=fields.get("ConvolutionKernel", "").replace("\\", " "),
            manufacturer=decode_text(dataset, "Manufacturer"),
            slice_mm=dicom_headers.parse_optional_number(fields, "SliceThickness"),
            slice_count=len(slices),
            patient=get_patient_id(dataset),
            date="-".join(date.groups()) if date else "",
            study_uid=decode_text(dataset, "StudyInstanceUID"),
            series_uid=middle.series_uid,
            age=_parse_age(dataset),
            sex=sex if (sex := decode_text(dataset, "PatientSex").upper()) in {"M", "F", "O"} else "",
        )


def _parse_age(dataset: pydicom.Dataset) -> str:
    """Returns PatientAge in years, or "". An age of 0 is what anonymizers write."""
    match = re.fullmatch(r"0*([1-9][0-9]{0,2}) ?([DWMY]?)", decode_text(dataset, "PatientAge").upper())
    return f"{round(int(match[1]) / UNITS_PER_YEAR[match[2] or 'Y'], 3):g}" if match else ""


def get_patient_id(dataset: pydicom.Dataset) -> str:
    patient_id = decode_text(dataset, "PatientID")
    return "" if PLACEHOLDER.fullmatch(patient_id) else patient_id


def read_series(slices: Sequence[DicomSlice]) -> RawImage:
    """Sorts `slices` along their normal and returns them in HU. Raises UserError unless they form one complete grid."""
    first, directory = slices[0], slices[0].path.parent
    if outlier := next((item for item in slices if not have_same_geometry(item, first)), None):
        raise UserError(
            f"The series in {directory} changes its size, pixel spacing or tilt between {first.name} and {outlier.name}"
            ". Export a reconstruction with one field of view, or put each part in its own directory."
        )
    normal = np.cross(*first.directions)
    slices, warnings = _drop_repeated_positions(sorted(slices, key=lambda item: float(item.position @ normal)), normal)
    check_size((*first.shape, len(slices)), directory)
    grid, shift_mm = _make_grid(slices, normal)
    check_affine(grid.affine, directory)
    if shift_mm > max(1, *slices[0].spacing):
        warnings.append(f"Some slices are shifted in-plane by up to {shift_mm:.0f} mm, which mask files cannot show.")
    numbers = [item.instance_number for item in slices if item.instance_number is not None]
    instances = numbers if len(numbers) == len(slices) and len(set(numbers)) > len(slices) / 2 else ()
    return RawImage(directory, _read_slabs(slices), grid, [item.path for item in slices], instances, warnings)


def have_same_geometry(a: DicomSlice, b: DicomSlice) -> bool:
    """Returns True if `a` and `b` fit one grid. Writers round spacings and directions to as few as two digits."""
    same_spacing = (np.abs(a.spacing - b.spacing) <= 0.01 * a.spacing).all()
    return a.shape == b.shape and bool(same_spacing and np.abs(a.directions - b.directions).max() <= 0.01)


def hash_pixels(item: DicomSlice) -> bytes:
    if item.frame_index is not None:  # decoding the whole file for each frame would be too slow
        return item.instance_uid.encode()
    return hashlib.sha256(next(_read_slabs([item])).tobytes()).digest()


def find_missing_slices(gaps: np.ndarray) -> np.ndarray:
    """Returns the indices of the `gaps` (mm) that lack slices. Four larger gaps (three at an end) are a new spacing."""
    expected = []
    for index in range(len(gaps)):
        sides = gaps[max(index - 3, 0) : index], gaps[index + 1 : index + 4]
        expected.append(max((sorted(side)[(len(side) - 1) // 2] for side in sides if len(side)), default=np.inf))
    return np.flatnonzero(gaps > 1.4 * np.array(expected) + POSITION_TOLERANCE_MM)


def make_affine(directions: np.ndarray, spacing: np.ndarray, step: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Returns the RAS affine of (column, row, slice), from DICOM's LPS geometry and the `step` between slices."""
    affine = np.eye(4)
    affine[:3] = np.column_stack([*(directions * spacing[::-1, None]), step, origin])
    return LPS_TO_RAS @ affine


def decode_frames(dataset: pydicom.Dataset, path: Path) -> Iterator[np.ndarray]:
    """Yields the stored values (rows, columns) of each frame of `dataset`, which was read from `path`."""
    syntax, count = dataset.file_meta.TransferSyntaxUID, int(dataset.get("NumberOfFrames") or 1)
    check_size((dataset.Columns, dataset.Rows), path)
    if "PixelData" not in dataset:
        raise ValueError("it has no PixelData")
    if syntax in CODEC_BY_SYNTAX:
        return (_decode_jpeg(frame, dataset) for frame in generate_frames(dataset.PixelData, number_of_frames=count))
    try:
        return (frame for frame, _ in get_decoder(syntax).iter_array(dataset))
    except NotImplementedError:
        raise UserError(
            f"{path} has the unsupported transfer syntax {syntax.name}. "
            "Export the series uncompressed, or as lossless JPEG or JPEG 2000."
        ) from None


def _drop_repeated_positions(slices: Sequence[DicomSlice], normal: np.ndarray) -> tuple[list[DicomSlice], list[str]]:
    """Returns the first of the sorted `slices` at each position, and warnings. Many repeats indicate a second pass."""
    gaps = np.diff([item.position @ normal for item in slices])
    min_gap = max(POSITION_TOLERANCE_MM, np.quantile(gaps, 0.25) / 10 if len(gaps) else 0)
    repeats = (np.flatnonzero(gaps < min_gap) + 1).tolist()
    if len(repeats) > max(1, len(slices) / 10):
        raise UserError(
            f"{slices[repeats[0] - 1].path} and {slices[repeats[0]].name} are at the same position, and no DICOM tag "
            "distinguishes their acquisitions. Put each acquisition in its own directory."
        )
    warning = f"Ignored as a second slice at one position: {format_list(slices[index].name for index in repeats)}."
    return [item for index, item in enumerate(slices) if index not in repeats], [warning] if repeats else []


def _make_grid(slices: Sequence[DicomSlice], normal: np.ndarray) -> tuple[Grid, float]:
    """Returns the grid of the sorted `slices`, and the largest in-plane distance in mm of a slice from that grid."""
    positions, last_index = np.array([item.position for item in slices]), len(slices) - 1
    gaps = np.diff(positions @ normal)
    for index in find_missing_slices(gaps)[:1]:
        raise UserError(
            f"There is a gap of {gaps[index]:.4g} mm between {slices[index].path} and {slices[index + 1].name}, where "
            f"the spacing is {np.median(np.delete(gaps, index)):.4g} mm. Slices are missing: export the series again."
        )
    # With gantry tilt, the step between slices is not along their normal.
    step = (positions[-1] - positions[0]) / last_index if last_index else normal * slices[0].thickness
    offsets = (positions - positions[0]) @ normal / (step @ normal)
    # Of spacings that differ only in rounding, the one with the most digits is the most precise.
    spacing = max((item.spacing for item in slices), key=lambda spacing: len(str(spacing[0])))
    affine = make_affine(slices[0].directions, spacing, step, positions[0])
    is_uniform = np.abs(offsets - np.arange(len(slices))).max() < 0.2
    grid = Grid(affine, (*slices[0].shape[::-1], len(slices)), offsets=None if is_uniform else offsets)
    return grid, float(np.linalg.norm(positions - positions[0] - np.outer(offsets, step), axis=1).max())


def _read_slabs(slices: Sequence[DicomSlice]) -> Iterator[np.ndarray]:
    """Yields each slice in HU as (1, rows, columns). Slices are decoded in threads, and multi-frame files once."""
    multi_frame = {path: _read_frames(path) for path in {item.path for item in slices if item.frame_index is not None}}

    def read_hu(item: DicomSlice) -> np.ndarray:
        with translate_read_errors(item.path, *CONTENT_ERRORS):
            frames, padding = multi_frame.get(item.path) or _read_frames(item.path)
            stored, (slope, intercept) = frames[item.frame_index or 0].reshape(1, *item.shape), item.rescale
        is_integer = slope == 1 and intercept.is_integer() and stored.dtype.itemsize <= 2
        hu = stored + np.int32(intercept) if is_integer else stored * np.float32(slope) + np.float32(intercept)
        # Padding below air is clipped to air anyway, and a padding value in the tissue range is a header error.
        if padding and padding[0] * slope + intercept >= MAX_12_BIT_HU:
            hu[(stored >= padding[0]) & (stored <= padding[1])] = MIN_HU
        if stored.dtype == np.uint16 and slope == 1:  # undeclared negative padding, wrapped around in an unsigned type
            hu[(stored >= 2**16 - 4096) & (hu > 2**15)] = MIN_HU
        return hu.clip(-(2**15), 2**15 - 1, out=hu).astype(np.int16) if is_integer else hu

    yield from prefetch_map(read_hu, slices) if len(slices) > 1 else map(read_hu, slices)


def _read_frames(path: Path) -> tuple[list[np.ndarray], tuple[int, ...]]:
    """Returns the stored values of each frame, and the (min, max) stored value that marks padding, or ()."""
    dataset = read_dataset(path, pixels=True)
    with translate_read_errors(path, *CONTENT_ERRORS):
        # Writers confuse signed and unsigned here, so the bits are reinterpreted like those of the pixels.
        limits = [dataset.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
        bits = np.array([limit % 2**16 for limit in limits if isinstance(limit, int)], np.uint16)
        padding = (bits.view(np.int16) if dataset.get("PixelRepresentation") else bits).tolist()
        return list(decode_frames(dataset, path)), (min(padding), max(padding)) if padding else ()


def _decode_jpeg(frame: bytes, dataset: pydicom.Dataset) -> np.ndarray:
    import imagecodecs

    codec = CODEC_BY_SYNTAX[dataset.file_meta.TransferSyntaxUID]
    if codec != "jpegxl" and JPEG_END_MARKER not in frame.rstrip(b"\0")[-8:]:  # the codec would fill in missing rows
        raise ValueError("the JPEG stream is truncated")
    buffer = bytearray(2 * dataset.Rows * dataset.Columns)  # caps the size that the stream's own header can claim
    values = getattr(imagecodecs, f"{codec}_decode")(frame, out=buffer).reshape(dataset.Rows, dataset.Columns)
    shift = 16 - min(dataset.BitsStored, _read_precision(frame, codec))  # clears or sign-extends the unused bits
    return values.astype(np.int16 if dataset.PixelRepresentation else np.uint16, copy=False) << shift >> shift


def _read_precision(frame: bytes, codec: str) -> int:
    """Returns the stream's bits per sample, whose highest is the sign of signed data even if BitsStored is larger."""
    if codec == "jpeg2k":
        return min(int(get_j2k_parameters(frame).get("precision", 16)), 16)
    return frame[frame.index(JPEG_LS_FRAME_MARKER) + 4] if codec == "jpegls" else 16
