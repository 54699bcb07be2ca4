"""Parses a DICOM header into the CT slices that the file contains, or the reason why it contains none."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import pydicom
from pydicom import charset, uid
from pydicom.filereader import read_partial
from pydicom.tag import BaseTag, Tag, TagListType

from covid_jax.ct.io import archives
from covid_jax.errors import UserError, translate_read_errors

CT_SOP_CLASSES = {uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage}
EXCLUDED_IMAGE_TYPES = {  # skip reason: whole words of ImageType
    "scout": r"LOCALIZER|SCOUT|TOPOGRAM",
    "projection": r"MIP|MINIP|MIN IP|MAXIMUM|MINIMUM|PJN|PROJECTION|VRT|VOLREN",
    "screen capture": r"SCREEN|SCREENSHOT|DOSE|PROT",
}
ACQUISITION_KEYWORDS = (  # tags that may distinguish two passes within one series
    *("StudyDate", "AcquisitionNumber", "FrameAcquisitionNumber", "TemporalPositionIdentifier"),
    *("TemporalPositionIndex", "StackID", "ConvolutionKernel"),
)
KEYWORDS = (
    *("SOPClassUID", "SOPInstanceUID", "Modality", "ImageType", "FrameType", "SeriesDescription", "PatientID"),
    *("SeriesInstanceUID", "SeriesNumber", "InstanceNumber", "AcquisitionTime", *ACQUISITION_KEYWORDS),
    *("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SliceThickness", "SpacingBetweenSlices"),
    *("RescaleSlope", "RescaleIntercept", "ReferencedSegmentNumber", "NumberOfFrames"),
)
KEYWORD_BY_TAG = {Tag(keyword): keyword for keyword in KEYWORDS}
BINARY_KEYWORDS = {"TemporalPositionIndex", "FrameAcquisitionNumber", "ReferencedSegmentNumber"}
FUNCTIONAL_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
HEADER_TAGS = [*KEYWORD_BY_TAG, *map(Tag, ("Rows", "Columns", "SamplesPerPixel", *FUNCTIONAL_GROUPS))]
PIXEL_TAGS = {int(Tag(keyword)) for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")}
CONTENT_ERRORS = (LookupError, TypeError)  # raised by our own code when an element is missing, empty or multi-valued

Fields = dict[str, str]  # the non-empty values of KEYWORDS, as text


@dataclass(frozen=True, slots=True, eq=False)
class DicomSlice:
    """One CT slice: a single-frame file, or one frame of a multi-frame file."""

    path: Path
    frame_index: int | None  # None in a single-frame file
    patient_and_series: tuple[str, str]  # PatientID, SeriesNumber
    series_uid: str
    acquisition_key: tuple[str, ...]  # the values of ACQUISITION_KEYWORDS, then the thickness
    acquisition_time: str
    instance_number: int | None
    instance_uid: str
    shape: tuple[int, int]
    position: np.ndarray  # LPS mm of the first pixel
    directions: np.ndarray  # (2, 3) unit vectors: along a row, then down a column
    spacing: np.ndarray  # mm between rows, then between columns
    thickness: float
    rescale: tuple[float, float]  # slope, intercept

    @property
    def name(self) -> str:
        return self.path.name if self.frame_index is None else f"{self.path.name} frame {self.frame_index + 1}"


def is_dicom(path: Path) -> bool:
    if path.suffix.lower() in {".dcm", ".ima", ".dicom"}:
        return True
    with archives.open_file(path) as file:
        start = file.read(132)
    # Without a preamble, a file starts with an early element of group 2 or 8, followed by its VR or a short length.
    return start[128:] == b"DICM" or bool(re.match(rb"[\x02\x08]\0[\0-\x20]\0([A-Z]{2}|[^\0]\0\0\0)", start))


def read_dataset(path: Path, *, pixels: bool = False, tags: TagListType | None = None) -> pydicom.Dataset:
    """Reads the header of `path`, or only `tags`, and the pixel data if `pixels`. The preamble is optional."""
    # pydicom would parse the zeros that an interrupted copy leaves as millions of elements with the tag 0.
    stop_tags = {0} if pixels else {0, *PIXEL_TAGS}
    with translate_read_errors(path), archives.open_file(path) as file:
        # pydicom calls tell() for each element, which releases the GIL on a real file and so slows the threads.
        source = io.BytesIO(file.read()) if pixels else cast(BinaryIO, file)
        if not any(source.read(256)[132:]):
            raise ValueError("it has no data after the preamble")
        source.seek(0)
        selected_tags: list[BaseTag | int] | None = list(map(Tag, tags)) if tags else None
        dataset = read_partial(source, lambda tag, *_: int(tag) in stop_tags, force=True, specific_tags=selected_tags)
        if not dataset.file_meta.get("TransferSyntaxUID"):
            dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return dataset


def read_slices(path: Path) -> list[DicomSlice] | str:
    """Returns the CT slices in the file `path`, or the reason to skip it. Raises UserError if it is truncated."""
    dataset = read_dataset(path, tags=HEADER_TAGS)
    with translate_read_errors(path, *CONTENT_ERRORS):
        fields = _extract_fields(dataset)
        sop_class = str(dataset.file_meta.get("MediaStorageSOPClassUID") or fields.get("SOPClassUID", ""))
        has_type = sop_class.count(".") > 7 or sop_class == uid.MediaStorageDirectoryStorage or "Modality" in fields
        if "Columns" not in dataset and (sop_class in CT_SOP_CLASSES or not has_type):
            raise UserError(f"{path} is not a complete DICOM file. Copy it again, or remove it from the directory.")
        if sop_class.startswith(uid.SecondaryCaptureImageStorage) and sop_class.split(".")[9] == "7":
            return "secondary capture"
        modality = fields.get("Modality", "" if sop_class.startswith("1.2.840.10008.") else "CT")
        if "Columns" not in dataset or (sop_class not in CT_SOP_CLASSES and modality != "CT"):
            return "not a CT slice"
        if (dataset.get("SamplesPerPixel") or 1) > 1:
            return "colour image"
        frames = list(extract_frame_fields(dataset))
        if len(frames) != int(fields.get("NumberOfFrames", 1)):
            return "frames without positions"
        shape, is_multi_frame = (int(dataset.Rows), int(dataset.Columns)), FUNCTIONAL_GROUPS[1] in dataset
        results = [_parse_slice(path, i if is_multi_frame else None, shape, frame) for i, frame in enumerate(frames)]
    return [result for result in results if isinstance(result, DicomSlice)] or str(results[0])


def decode_text(dataset: pydicom.Dataset, keyword: str) -> str:
    """Decodes an element with the file's character set. pydicom's conversion would quote bad values in warnings."""
    value = dataset.get_item(keyword).value if keyword in dataset else None
    if isinstance(value, bytes):
        value = charset.decode_bytes(value, charset.convert_encodings(dataset.get("SpecificCharacterSet")), set())
    return str(value or "").strip(" \0")


def extract_frame_fields(dataset: pydicom.Dataset) -> Iterator[Fields]:
    """Yields each frame's fields. Per-frame functional groups override shared ones, which override the top level."""

    def merge_groups(groups: pydicom.Dataset) -> Fields:
        items = (group.value[0] for group in groups if group.VR == "SQ" and group.value and not group.is_private)
        return {keyword: value for item in items for keyword, value in _extract_fields(item).items()}

    shared, frames = (dataset.get(keyword) or [pydicom.Dataset()] for keyword in FUNCTIONAL_GROUPS)
    common_fields = _extract_fields(dataset) | merge_groups(shared[0])
    return (common_fields | merge_groups(frame) for frame in frames)


def parse_numbers(fields: Fields, keyword: str, count: int) -> np.ndarray:
    """Returns the `count` values of `keyword`, or raises ValueError. Accepts the decimal comma of some exports."""
    try:
        values = np.array([float(part) for part in fields[keyword].replace(",", ".").split("\\")])
    except (KeyError, ValueError):
        values = np.empty(0)
    if len(values) != count or not (np.abs(values) < 1e9).all():
        raise ValueError(f"it has no valid {keyword}")
    return values


def parse_optional_number(fields: Fields, keyword: str) -> float | None:
    try:
        return float(parse_numbers(fields, keyword, 1)[0])
    except ValueError:
        return None


def _extract_fields(dataset: pydicom.Dataset) -> Fields:
    """Skips pydicom's value conversion, which is three times slower and fails on an anonymizer's invalid values."""
    fields = {}
    for tag in KEYWORD_BY_TAG.keys() & dataset.keys():
        value = dataset[tag].value if KEYWORD_BY_TAG[tag] in BINARY_KEYWORDS else dataset.get_item(tag).value
        if text := value.decode("latin-1").strip(" \0") if isinstance(value, bytes) else str(value or ""):
            fields[KEYWORD_BY_TAG[tag]] = text
    return fields


def _parse_slice(path: Path, frame_index: int | None, shape: tuple[int, int], fields: Fields) -> DicomSlice | str:
    image_type = fields.get("FrameType") or fields.get("ImageType", "")
    for reason, words in EXCLUDED_IMAGE_TYPES.items():
        if re.search(rf"\b({words})\b", image_type.replace("_", " ")):
            return reason
    is_named_mip = re.search(r"(?<![a-z])(mip|minip)s?(?![a-z])", fields.get("SeriesDescription", "").lower())
    if is_named_mip and not image_type.startswith("ORIGINAL"):
        return "projection"
    if not {"ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"} <= fields.keys():
        return "no position or spacing"
    instance_number = parse_optional_number(fields, "InstanceNumber") if frame_index is None else frame_index + 1
    defaults = {"RescaleSlope": "1", "RescaleIntercept": "0"}
    slope, intercept = (float(parse_numbers(defaults | fields, keyword, 1)[0]) for keyword in defaults)
    thickness = abs(parse_optional_number(fields, "SliceThickness") or 1)
    return DicomSlice(
        path=path,
        frame_index=frame_index,
        patient_and_series=(fields.get("PatientID", ""), fields.get("SeriesNumber", "")),
        series_uid=fields.get("SeriesInstanceUID", ""),
        acquisition_key=(*(fields.get(keyword, "") for keyword in ACQUISITION_KEYWORDS), f"{thickness:.1f}"),
        acquisition_time=fields.get("AcquisitionTime", ""),
        instance_number=None if instance_number is None else int(instance_number),
        instance_uid=fields.get("SOPInstanceUID", ""),
        shape=shape,
        position=parse_numbers(fields, "ImagePositionPatient", 3),
        directions=parse_numbers(fields, "ImageOrientationPatient", 6).reshape(2, 3),
        spacing=parse_numbers(fields, "PixelSpacing", 2),
        thickness=thickness,
        rescale=(slope or 1, intercept),
    )
