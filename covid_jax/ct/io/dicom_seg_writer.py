"""Encodes masks as a DICOM Segmentation (SEG) object. Import this module lazily: highdicom is slow to load."""

import io
from collections.abc import Mapping, Sequence

import highdicom
import numpy as np
import pydicom
from highdicom.sr import CodedConcept
from pydicom.sr.codedict import codes
from pydicom.valuerep import DA, TM

from covid_jax.ct.io import dicom_headers
from covid_jax.ct.io.dicom_headers import Fields, parse_numbers
from covid_jax.ct.io.dicom_seg_geometry import plan_frames
from covid_jax.ct.output_segments import OUTPUT_SEGMENTS, OutputSegment
from covid_jax.ct.scan import Slices, Volume
from covid_jax.errors import UserError

TYPE_2_KEYWORDS = (  # must be present, but may be empty
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
PARSERS = {"PatientSex": highdicom.PatientSexValues, "PatientBirthDate": DA, "StudyDate": DA, "StudyTime": TM}
SHARED_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
NEW_UIDS_WARNING = "The series has empty or invalid UIDs, so its DICOM SEG has new ones. Match them by position."
ABNORMAL = CodedConcept("49755003", "SCT", "Morphologically abnormal structure")
CODES_BY_SEGMENT = {  # (category, type); a segment without an entry is not written
    **dict.fromkeys(("Lesion", "Ground glass", "Consolidation"), (ABNORMAL, ABNORMAL)),
    "Left lung": (codes.SCT.AnatomicalStructure, CodedConcept("44029006", "SCT", "Left lung")),
    "Right lung": (codes.SCT.AnatomicalStructure, CodedConcept("3341006", "SCT", "Right lung")),
    "Pleural effusion": (ABNORMAL, codes.SCT.PleuralEffusion),
}


def encode_dicom_seg(scan: Volume, masks: Mapping[str, Slices], model: str, *, edited: bool) -> tuple[bytes, list[str]]:
    """Returns the SEG file of the axial `masks` of a DICOM `scan`, and warnings. `edited` marks it SEMIAUTOMATIC."""
    sources, slice_fields = _read_sources(scan)
    segments = [
        segment for segment in OUTPUT_SEGMENTS if segment.name in CODES_BY_SEGMENT and segment.mask_name in masks
    ]
    slices = [scan.to_input_orientation(masks[segment.mask_name]).T for segment in segments]
    directions = parse_numbers(slice_fields[0], "ImageOrientationPatient", 6)
    pixel_spacing = np.linalg.norm(scan.grid.file_affine[:3, 1::-1], axis=0)
    layout = plan_frames(
        np.array([parse_numbers(fields, "ImagePositionPatient", 3) for fields in slice_fields]),
        directions.reshape(2, 3)[::-1] * pixel_spacing[:, None],
        np.array([[np.sum(image == s.value) for image in images] for s, images in zip(segments, slices, strict=True)]),
        abs(dicom_headers.parse_optional_number(slice_fields[0], "SliceThickness") or 1),
    )
    row_count, column_count = slices[0].shape[1:]
    frame_shape = layout.corners.max(axis=0) + slices[0].shape[1:]
    pixels = np.zeros((len(layout.positions), *frame_shape, len(segments)), np.uint8)
    for frame, index, (row, column) in zip(pixels, layout.slice_indices, layout.corners, strict=True):
        for channel, (segment, images) in enumerate(zip(segments, slices, strict=True)):
            frame[row : row + row_count, column : column + column_count, channel] = images[index] == segment.value
    has_new_uids = _repair_headers(sources)
    measures = _share_geometry(sources, directions, pixel_spacing, layout.spacing_mm)
    descriptions = [
        _describe_segment(number, segment, model, edited) for number, segment in enumerate(segments, start=1)
    ]
    buffer, patient_name = io.BytesIO(), str(sources[0].PatientName or "")
    sources[0].PatientName = ""  # highdicom would quote a non-standard name in a warning
    try:
        segmentation = highdicom.seg.Segmentation(
            source_images=sources,
            pixel_array=pixels,
            segmentation_type="BINARY",
            segment_descriptions=descriptions,
            series_instance_uid=highdicom.UID(),
            series_number=900,
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            manufacturer="covid_jax",
            manufacturer_model_name="covid_jax",
            software_versions=model[-64:],
            device_serial_number="none",
            series_description="Lung lesions, research use only",
            pixel_measures=measures,
            plane_positions=[highdicom.PlanePositionSequence("PATIENT", position) for position in layout.positions],
            specific_character_set="ISO_IR 192",  # UTF-8, since highdicom rejects some that scanners use
        )
        segmentation.PatientName = patient_name
        segmentation.save_as(buffer)
    except (ValueError, TypeError, AttributeError, KeyError) as error:  # its message may quote patient data
        raise UserError(
            f"The headers in {scan.files[0].parent} violate the DICOM standard, so a SEG cannot refer to them. "
            "The NIfTI masks are written; run without --dicom_seg."
        ) from error
    return buffer.getvalue(), [NEW_UIDS_WARNING] if has_new_uids else []


def _read_sources(scan: Volume) -> tuple[list[pydicom.Dataset], list[Fields]]:
    """Returns the headers of the files of `scan`, and the fields of each slice, in the order of its grid."""
    order = scan.grid.from_axial(np.arange(len(scan.files)).reshape(-1, 1, 1)).ravel()
    sources = {path: dicom_headers.read_dataset(path) for path in dict.fromkeys(scan.files[index] for index in order)}
    frames = {path: list(dicom_headers.extract_frame_fields(source)) for path, source in sources.items()}
    frame_numbers = scan.slice_numbers if scan.numbering == "frame" else [1] * len(order)
    return list(sources.values()), [frames[scan.files[index]][frame_numbers[index] - 1] for index in order]


def _describe_segment(
    number: int, segment: OutputSegment, model: str, edited: bool
) -> highdicom.seg.SegmentDescription:
    return highdicom.seg.SegmentDescription(
        number,
        segment.name,
        *CODES_BY_SEGMENT[segment.name],
        algorithm_type="SEMIAUTOMATIC" if edited else "AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            "covid_jax", codes.DCM.ArtificialIntelligence, model[-64:]
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*segment.colour),
    )


def _share_geometry(
    sources: Sequence[pydicom.Dataset], directions: np.ndarray, pixel_spacing: np.ndarray, spacing_mm: float
) -> highdicom.PixelMeasuresSequence:
    """Gives all `sources` one orientation and the SEG's measures in place, and returns the measures.

    highdicom requires the first, and copies the second from the source, whose SpacingBetweenSlices may be wrong.
    """
    orientation = highdicom.PlaneOrientationSequence("PATIENT", directions.tolist())
    spacing_mm = round(float(spacing_mm), 8)
    measures = highdicom.PixelMeasuresSequence(pixel_spacing.round(8).tolist(), spacing_mm, spacing_mm)
    for source in sources:
        if "PerFrameFunctionalGroupsSequence" in source:
            source.SharedFunctionalGroupsSequence = source.get("SharedFunctionalGroupsSequence") or [pydicom.Dataset()]
            shared = source.SharedFunctionalGroupsSequence[0]
            shared.PlaneOrientationSequence, shared.PixelMeasuresSequence = orientation, measures
        else:
            source.update(orientation[0])
            source.update(measures[0])
    return measures


def _repair_headers(sources: Sequence[pydicom.Dataset]) -> bool:
    """Restores in place what anonymizers remove or invalidate. Returns True if new UIDs were generated."""
    has_new_uids = False
    for keyword in (*SHARED_UIDS, "SOPInstanceUID"):
        uids = {pydicom.uid.UID(str(source.get(keyword) or "")) for source in sources}
        shared_uid = highdicom.UID() if keyword in SHARED_UIDS else None
        if len(uids) != (1 if shared_uid else len(sources)) or not all(uid.is_valid for uid in uids):
            has_new_uids = True
            for source in sources:
                setattr(source, keyword, shared_uid or highdicom.UID())
    for source in sources:
        for keyword in (*PARSERS, "PatientSize", "PatientWeight"):
            try:
                if value := source.get(keyword):
                    PARSERS.get(keyword, float)(value)
            except (ValueError, TypeError):  # such as the sex U, the date 00000000 or the weight ANONYMIZED
                del source[keyword]
        for keyword in TYPE_2_KEYWORDS:
            source.setdefault(keyword, None)
        source.Modality = "CT"
        if "PerFrameFunctionalGroupsSequence" not in source:
            source.SOPClassUID = pydicom.uid.CTImageStorage
    return has_new_uids
