"""Reads DICOM Segmentation (SEG) objects. Frames are located by position, since anonymizers break their references."""

from pathlib import Path

import numpy as np
import pydicom

from covid_jax.ct.geometry import Grid
from covid_jax.ct.io import dicom, dicom_headers
from covid_jax.ct.io.dicom_headers import Fields, parse_numbers
from covid_jax.ct.io.raw import RawMask, add_segment, check_affine
from covid_jax.ct.label_names import resolve_coded_name
from covid_jax.ct.scan import check_size
from covid_jax.errors import UserError

MODIFIER_KEYWORD = "SegmentedPropertyTypeModifierCodeSequence"
SNOMED_MEANINGS = {  # a CodeMeaning may be translated, but a CodeValue is not
    **{"39607008": "lung", "44029006": "left lung", "3341006": "right lung", "7771000": "left", "24028007": "right"},
    **{"45653009": "upper lobe", "72481006": "middle lobe", "90572001": "lower lobe", "44714003": "left upper lobe"},
    **{"52988006": "lesion", "60046008": "pleural effusion"},
}


def decode_segments(dataset: pydicom.Dataset, path: Path) -> RawMask:
    """Decodes a BINARY, FRACTIONAL (thresholded at one half) or LABELMAP segmentation. Values are segment numbers."""
    names = {int(segment.SegmentNumber): _get_segment_name(segment) for segment in dataset.SegmentSequence}
    frames = list(dicom_headers.extract_frame_fields(dataset))
    grid, slice_indices = _make_grid(frames, (int(dataset.Columns), int(dataset.Rows)), path)
    layers = [np.zeros(grid.shape[::-1], np.min_scalar_type(max(names)))]
    threshold = (dataset.get("MaximumFractionalValue") or 1) / 2
    for fields, index, values in zip(frames, slice_indices, dicom.decode_frames(dataset, path), strict=True):
        if dataset.get("SegmentationType") == "LABELMAP":
            layers[0][index] = values
        else:
            add_segment(layers, index, values > threshold, int(fields["ReferencedSegmentNumber"]), path)
    return RawMask(layers, grid, names, cropped=True)


def _get_segment_name(segment: pydicom.Dataset) -> str:
    """Returns the SegmentLabel, completed by the coded property type and its laterality modifier."""
    types = list(segment.get("SegmentedPropertyTypeCodeSequence") or ())
    modifiers = [code for item in (segment, *types) for code in item.get(MODIFIER_KEYWORD) or ()]
    meanings = (
        SNOMED_MEANINGS.get(code.get("CodeValue")) or code.get("CodeMeaning") or "" for code in types + modifiers
    )
    return resolve_coded_name(str(segment.get("SegmentLabel") or ""), " ".join(meanings))


def _make_grid(frames: list[Fields], size: tuple[int, int], path: Path) -> tuple[Grid, np.ndarray]:
    """Returns the grid of the positions that have a frame, and each frame's slice index in it."""
    directions = parse_numbers(frames[0], "ImageOrientationPatient", 6).reshape(2, 3)
    positions = np.array([parse_numbers(fields, "ImagePositionPatient", 3) for fields in frames])
    normal, thickness = np.cross(*directions), dicom_headers.parse_optional_number(frames[0], "SliceThickness")
    z, first_frames, slice_indices = np.unique((positions @ normal).round(2), return_index=True, return_inverse=True)
    check_size((*size, len(z)), path)
    origin = positions[first_frames[0]]
    step = (positions[first_frames[-1]] - origin) / (len(z) - 1) if len(z) > 1 else normal * abs(thickness or 1)
    affine = dicom.make_affine(directions, parse_numbers(frames[0], "PixelSpacing", 2), step, origin)
    check_affine(affine, path)
    grid = Grid(affine, (*size, len(z)), offsets=(z - z[0]) / (step @ normal))
    if grid.slice_axis != 2:
        raise UserError(f"The frames of {path} are not axial. Resample the mask to the image's grid.")
    return grid, slice_indices
