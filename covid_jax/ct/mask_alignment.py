"""Aligns a mask file's voxels with its scan's axial slices."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from covid_jax.ct.geometry import AXIAL_AXIS_CODES, Grid, find_nearest_indices, reorient_axes
from covid_jax.ct.io.dicom_seg_geometry import round_pixel_shifts
from covid_jax.ct.io.nifti import remove_shear
from covid_jax.ct.io.raw import RawMask
from covid_jax.ct.scan import ImageStack, Scan
from covid_jax.errors import UserError


def align_mask(layer: np.ndarray, mask: RawMask, scan: Scan, path: Path) -> np.ndarray:
    """Returns `layer` of `mask` as (slices, rows, columns[, RGBA]) like `scan`. Reorients and pads, never resamples."""
    shape, scan_grid = (len(scan.hu), *scan.hu[0].shape), None if isinstance(scan, ImageStack) else scan.grid
    if isinstance(scan, ImageStack):
        slices = mask.grid.to_axial(layer.T) if mask.grid else reorient_axes(layer, scan.axis_codes, AXIAL_AXIS_CODES)
    elif mask.grid is None:  # an image file as the mask of a single-slice volume
        slices = layer
    else:
        if (aligned := _align_volume(layer, mask, scan.grid)) is not None:
            return aligned
        slices = _move_to_scan_space(mask.grid, scan.grid.file_affine, scan.grid).to_axial(layer.T)
        if mask.cropped or slices.shape == shape:
            raise UserError(
                f"The mask {path} is on another grid than its image: affine {mask.grid.affine[:3].round(2).tolist()} "
                f"against {scan.grid.file_affine[:3].round(2).tolist()}. Resample the mask to the image's grid."
            )
    if slices.shape[:3] != shape:
        actual, expected = _format_shape(slices.shape[:3], mask.grid), _format_shape(shape, scan_grid)
        raise UserError(f"The mask {path} is {actual} but its image is {expected}. Resample it to the image's grid.")
    return np.ascontiguousarray(slices)


def _align_volume(layer: np.ndarray, mask: RawMask, scan_grid: Grid) -> np.ndarray | None:
    """Returns `layer` on `scan_grid`, or None if its voxels are not the scan's under any of the scan's affines."""
    mask_grid = mask.grid
    assert mask_grid
    is_cropped = mask.cropped or _is_plausible_crop(mask_grid, scan_grid)
    # A DICOM SEG, whose grid has offsets, is wider than a tilted scan if it was resampled in patient space.
    is_wider = any(np.greater(mask_grid.axial_shape, scan_grid.axial_shape)[1:])
    is_resampled = is_wider and mask_grid.offsets is not None
    affines = [scan_grid.file_affine] if is_resampled else _list_viewer_affines(scan_grid)
    # Where a qform mirrors the sform, both fit. The editor used the one whose axes the mask has.
    affines.sort(key=lambda affine: not np.allclose(affine[:3, :3], mask_grid.affine[:3, :3], atol=1e-3))
    grids = [_move_to_scan_space(mask_grid, affine, scan_grid) for affine in affines]
    aligners = [_GridAligner(grid.to_axial(layer.T), grid, scan_grid) for grid in grids]
    # Only a segmentation format, which always omits empty regions, is rounded to the nearest pixel.
    for max_shift_error in [None] + [0.1] * is_cropped + [1.0] * mask.cropped:
        for aligner in aligners:
            if (aligned := aligner.align(max_shift_error)) is not None:
                return aligned
    return None


def _is_plausible_crop(mask_grid: Grid, scan_grid: Grid) -> bool:
    """Returns False for a mask of the scan's shape, and for resized slices under a default or copied affine."""
    has_copied_affine = np.allclose(mask_grid.affine, scan_grid.file_affine, atol=1e-3)
    is_resized = has_copied_affine and mask_grid.axial_shape[1:] != scan_grid.axial_shape[1:]
    return mask_grid.has_spacing and mask_grid.axial_shape != scan_grid.axial_shape and not is_resized


def _list_viewer_affines(grid: Grid) -> list[np.ndarray]:
    """Returns the affines that programs read from a file on `grid`. ITK may prefer the qform, and drops any shear."""
    qforms = [grid.header.get_qform()] if grid.header is not None and grid.header["qform_code"] else []
    return [grid.file_affine, *qforms, remove_shear(grid.file_affine)]


def _move_to_scan_space(mask_grid: Grid, viewer_affine: np.ndarray, scan_grid: Grid) -> Grid:
    """Converts the grid of a mask that was drawn on the scan under `viewer_affine`, so header overrides apply to it."""
    return replace(mask_grid, affine=scan_grid.affine @ np.linalg.solve(viewer_affine, mask_grid.affine))


class _GridAligner:
    """Places a mask's axial `slices` on an image's grid. Each strategy returns None if it does not apply."""

    def __init__(self, slices: np.ndarray, mask_grid: Grid, image_grid: Grid) -> None:
        self._slices, self._mask_grid, self._image_grid = slices, mask_grid, image_grid
        self._shape = image_grid.axial_shape
        self._to_image = np.linalg.solve(image_grid.axial_affine, mask_grid.axial_affine)  # mask to image indices
        # The first pixel of each slice, in image indices.
        self._origins = self._to_image[:3, 3] + np.outer(mask_grid.axial_offsets, self._to_image[:3, 0])
        self._image_origins = np.outer(image_grid.axial_offsets, [1, 0, 0])

    def align(self, max_shift_error: float | None) -> np.ndarray | None:
        """`max_shift_error` is a cropped mask's tolerated offset from the image's pixels. None disallows cropping."""
        in_plane_drift = np.abs(self._to_image[:3, 1:3] - np.eye(3)[:, 1:]) @ self._slices.shape[1:]
        if not self._is_negligible(in_plane_drift):
            return None
        if max_shift_error is None:
            return self._align_upsampled() if (aligned := self._align_equal()) is None else aligned
        return self._align_cropped(max_shift_error)

    def _align_equal(self) -> np.ndarray | None:
        """The same grid, or a tilted or non-uniform one that an ITK program regularized from one of its ends."""
        if self._slices.shape != self._shape:
            return None
        directions = self._image_grid.axial_affine[:3, :3] / self._image_grid.spacing
        is_sheared = not np.allclose(directions.T @ directions, np.eye(3), atol=1e-3)
        matches = self._is_negligible(self._origins - self._image_origins)
        is_regularized = (is_sheared or self._image_grid.offsets is not None) and self._mask_grid.offsets is None
        is_aligned = matches.all() or (is_regularized and matches[[0, -1]].any())
        return np.ascontiguousarray(self._slices) if is_aligned else None

    def _align_upsampled(self) -> np.ndarray | None:
        """A finer uniform grid over a non-uniform series, as `nifti.write_volume` produces."""
        is_finer = len(self._slices) > self._shape[0] and self._slices.shape[1:] == self._shape[1:]
        has_same_ends = self._is_negligible(self._origins[[0, -1]] - self._image_origins[[0, -1]]).all()
        if self._image_grid.offsets is None or not is_finer or not has_same_ends:
            return None
        return self._slices[find_nearest_indices(self._origins[:, 0], self._image_grid.axial_offsets)]

    def _align_cropped(self, max_shift_error: float) -> np.ndarray | None:
        """A sub-grid: every foreground pixel coincides with an image pixel, and the mask skips no image slice."""
        grid, aligned = self._image_grid, np.zeros(self._shape, self._slices.dtype)
        if not len(mask_indices := np.flatnonzero(self._slices.any(axis=(1, 2)))):
            return aligned
        z, offsets = self._origins[:, 0], grid.axial_offsets
        image_indices = find_nearest_indices(offsets, z[mask_indices])
        relative_thickness = grid.voxel_volumes_ml[image_indices] / grid.mean_voxel_volume_ml
        z_error = np.abs(z[mask_indices] - offsets[image_indices]) / relative_thickness
        step = np.diff(z).min(initial=np.inf)
        is_upsampled = grid.offsets is not None and step < 1.01 * np.diff(offsets).min()
        are_uniform = self._mask_grid.offsets is None and grid.offsets is None and len(self._slices) > 1
        has_other_spacing = are_uniform and abs(self._to_image[0, 0] - 1) > 0.1
        if has_other_spacing or z_error.max() > (1 if is_upsampled else 0.25):
            return None
        if is_upsampled:  # each image slice takes the mask slice that contains its centre
            nearest = find_nearest_indices(z, offsets)
            image_indices = np.flatnonzero(
                (np.abs(z[nearest] - offsets) < 0.51 * step) & np.isin(nearest, mask_indices)
            )
            mask_indices = nearest[image_indices]
        shifts = -round_pixel_shifts(-self._origins[:, 1:])
        if np.abs(self._origins[:, 1:] - shifts)[mask_indices].max(initial=0) > max_shift_error:
            return None
        for mask_index, image_index in zip(mask_indices, image_indices, strict=True):
            pixels = np.argwhere(self._slices[mask_index])
            shifted = pixels + shifts[mask_index]
            if shifted.min() < 0 or (shifted >= self._shape[1:]).any():
                return None
            aligned[image_index][*shifted.T] = self._slices[mask_index][*pixels.T]
        return aligned

    def _is_negligible(self, displacements: np.ndarray) -> np.ndarray:
        """Tests whether `displacements` (..., 3), in image indices, are within half of the smallest voxel spacing."""
        return np.abs(displacements * self._image_grid.spacing).max(axis=-1) <= self._image_grid.spacing.min() / 2


def _format_shape(shape: tuple[int, ...], grid: Grid | None) -> str:
    return " x ".join(map(str, grid.shape if grid else shape[:0:-1]))
