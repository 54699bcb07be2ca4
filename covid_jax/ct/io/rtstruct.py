"""Rasterizes the contours of a DICOM RT Structure Set (RTSTRUCT) on a scan's grid."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom
from nibabel.affines import apply_affine

from covid_jax.ct.geometry import LPS_TO_RAS, Grid, find_nearest_indices
from covid_jax.ct.io.dicom_headers import decode_text
from covid_jax.ct.io.raw import RawMask, add_segment
from covid_jax.errors import UserError

MAX_SLICE_DISTANCE = 0.25  # of a contour's points from their slice, as a fraction of the slice spacing


def rasterize_structures(dataset: pydicom.Dataset, path: Path, scan_grid: Grid | None) -> RawMask:
    """Returns the voxels of `scan_grid` whose centres lie inside each ROI. A contour within another is a hole."""
    if scan_grid is None:
        raise UserError(f"{path} is an RTSTRUCT, which needs a 3D scan. Pass the series that it was drawn on.")
    grid = replace(scan_grid, affine=scan_grid.file_affine, original_affine=None)
    to_indices, offsets = np.linalg.solve(grid.axial_affine, LPS_TO_RAS), grid.axial_offsets
    roi_names = {int(roi.ROINumber): str(roi.get("ROIName") or "") for roi in dataset.StructureSetROISequence}
    # An ROINumber is any integer, but a label must be a positive uint16.
    values = {number: value for value, number in enumerate(roi_names, start=1)}
    layers = [np.zeros(grid.axial_shape, np.min_scalar_type(len(values)))]
    for roi in dataset.ROIContourSequence:
        number, foregrounds = int(roi.ReferencedROINumber), dict[int, np.ndarray]()
        for contour in roi.get("ContourSequence") or ():
            if not contour.ContourGeometricType.startswith("CLOSED"):  # points and open lines enclose nothing
                continue
            # pydicom would create an object for each of up to millions of coordinates.
            coordinates = np.array(decode_text(contour, "ContourData").split("\\"), float)
            points = apply_affine(to_indices, coordinates.reshape(-1, 3))
            index = int(find_nearest_indices(offsets, points[:, 0].mean(keepdims=True))[0])
            if not np.abs(points[:, 0] - offsets[index]).max() <= MAX_SLICE_DISTANCE:
                raise UserError(
                    f"A contour of '{roi_names[number]}' in {path} lies on no slice of the scan. "
                    "Pass the series that it was drawn on."
                )
            foregrounds[index] = _fill_polygon(points[:, 1:], grid.axial_shape[1:]) ^ foregrounds.get(index, False)
        for index, foreground in foregrounds.items():
            add_segment(layers, index, foreground, values[number], path)
    names = {values[number]: name for number, name in roi_names.items()}
    stored_values = {value: number for number, value in values.items()}
    return RawMask([grid.from_axial(layer).T for layer in layers], grid, names, stored_values=stored_values)


def _fill_polygon(vertices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the pixels whose centres are inside the (n, 2) `vertices` (row, column), by the even-odd rule.

    OpenCV and Pillow also fill the pixels that the outline touches, which inflates the volume.
    """
    starts = vertices.round(3)  # so that rounding noise does not decide about vertices on pixel centres
    ends, rows = np.roll(starts, -1, axis=0), np.arange(shape[0])[:, None]
    row_indices, edges = np.nonzero((starts[:, 0] <= rows) != (ends[:, 0] <= rows))
    (start_rows, start_columns), (heights, widths) = starts[edges].T, (ends - starts)[edges].T
    columns = np.ceil(start_columns + (row_indices - start_rows) * widths / heights).clip(0, shape[1]).astype(int)
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (row_indices, columns), True)
    return np.logical_xor.accumulate(crossings, axis=1)[:, :-1]
