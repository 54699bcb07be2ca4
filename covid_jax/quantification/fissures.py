"""Moves the boundaries of estimated lobes onto the fissures that the scan shows.

Each lung is resampled, a slab around each estimated boundary is flattened, and `sheet_detection` searches that slab.
Coordinates are millimetres: x towards the patient's left, z towards the feet and y towards the back.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import cv2
import numpy as np

from covid_jax.ct.scan import LEFT, RIGHT
from covid_jax.quantification.sheet_detection import SAMPLE_SPACING_MM, SEARCH_OFFSETS_MM, SurfaceBasis, find_sheet

VOXEL_SIZE_MM = np.array([SAMPLE_SPACING_MM, 1, 1])  # of a resampled lung, along x, z and y
MAX_PIXEL_SPACING_MM = 2.0
MIN_LUNG_EXTENT_MM, MAX_LUNG_EXTENT_MM = 30, 500  # outside these, the mask or the spacing is wrong
MIN_INTERFACE_POINT_COUNT, INTERFACE_STDDEV_MM = 20, 5.0
# Vessels and noise reach an evidence of about 170. Thick slices blur them into steep sheets, and so need more.
MIN_EVIDENCE, MIN_EVIDENCE_PER_SLICE_MM = 220, 90
OBLIQUE_MARGIN_MM = 4  # keeps the oblique fissure out of the search for the horizontal one


class Fissure(NamedTuple):
    name: str
    labels_above: tuple[int, ...]
    label_below: int
    tilt_degrees: float  # typical angle to the axial plane
    max_slice_spacing_mm: float


LEFT_OBLIQUE = Fissure("left_oblique", (1,), 2, 45, 6.5)
RIGHT_OBLIQUE = Fissure("right_oblique", (3, 4), 5, 45, 6.5)
HORIZONTAL = Fissure("horizontal", (3,), 4, 0, 3.5)  # nearly parallel to the slices, so it is lost between them
FISSURES = (LEFT_OBLIQUE, RIGHT_OBLIQUE, HORIZONTAL)


class AxialLung(NamedTuple):
    """Views of a scan inside one lung's bounding box."""

    side: int
    hu: np.ndarray  # (slices, rows, columns), as are `sides` and `lobes`
    sides: np.ndarray
    lobes: np.ndarray
    z: np.ndarray  # of each slice; all three coordinates are 0 in the first voxel of the SagittalLung
    y: np.ndarray  # of each row
    x: np.ndarray  # of each column


class SagittalLung(NamedTuple):
    """One lung as sagittal slices of VOXEL_SIZE_MM, so that its size is independent of the scan's resolution."""

    hu: np.ndarray  # float32 (x, z, y)
    lobes: np.ndarray  # uint8 (x, z, y), 0 outside this lung


@dataclass(frozen=True)
class Boundary:
    """A surface as heights over a tilted plane. The plane's axes are x and u, which points up and back."""

    rotation: np.ndarray  # (2, 2), from z and y to height and u
    x: np.ndarray
    u: np.ndarray
    heights: np.ndarray  # (x, u)

    @classmethod
    def from_lobes(cls, lobes: np.ndarray, fissure: Fissure) -> Self | None:
        """Returns the smoothed interface at `fissure` in a SagittalLung's `lobes`, or None if there is hardly any."""
        strides = np.array([3, 1, 6])
        coarse = lobes[:: strides[0], :, :: strides[2]]
        indices = np.argwhere(np.isin(coarse[:, :-1], fissure.labels_above) & (coarse[:, 1:] == fissure.label_below))
        if len(indices) < MIN_INTERFACE_POINT_COUNT:
            return None
        cos, sin = np.cos(np.radians(fissure.tilt_degrees)), np.sin(np.radians(fissure.tilt_degrees))
        rotation = np.array([[cos, sin], [-sin, cos]])
        lung_u = np.argwhere(lobes.any(axis=0)) @ rotation[1]
        x = np.arange(len(lobes)) * SAMPLE_SPACING_MM
        u = np.arange(lung_u.min(), lung_u.max() + 2 * SAMPLE_SPACING_MM, SAMPLE_SPACING_MM)
        points = (indices * strides + (0, 0.5, 0)) * VOXEL_SIZE_MM
        point_heights, point_u = rotation @ points[:, 1:].T
        positions = np.column_stack([points[:, 0], point_u - u[0]])
        return cls(rotation, x, u, SurfaceBasis(x, u - u[0]).fit_surface(positions, point_heights, INTERFACE_STDDEV_MM))

    def fit_to_sheet(self, hu: np.ndarray, mask: np.ndarray, min_evidence: float) -> Self | None:
        """Returns the boundary moved onto a bright sheet inside the (x, z, y) `mask`, or None if there is none."""
        # Two samples 1 mm apart are averaged along u, which reduces noise without blurring the sheet.
        hu_slab = sum(replace(self, u=self.u + shift)._sample_slab(hu, cv2.INTER_LINEAR) for shift in (-0.5, 0.5)) / 2
        mask_slab = self._sample_slab(mask.view(np.uint8), cv2.INTER_NEAREST).view(bool)
        offsets = find_sheet(np.asarray(hu_slab), mask_slab, SurfaceBasis(self.x, self.u - self.u[0]), min_evidence)
        return None if offsets is None else replace(self, heights=self.heights + offsets)

    def compute_depths(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Returns the surface's z on the grid of `y` by `x`. An overhang becomes vertical."""
        curves = zip(*self._compute_curves(), strict=True)
        depths = np.stack([np.interp(y, np.maximum.accumulate(curve_y), curve_z) for curve_z, curve_y in curves], 1)
        return np.array([np.interp(x, self.x, row) for row in depths], np.float32)

    def _compute_curves(self) -> np.ndarray:
        """Returns z and y of the surface, as float32 (2, x, u)."""
        return np.tensordot(self.rotation.T, np.broadcast_arrays(self.heights, self.u), 1).astype(np.float32)

    def _sample_slab(self, volume: np.ndarray, interpolation: int) -> np.ndarray:
        """Returns the (x, z, y) `volume` at SEARCH_OFFSETS_MM from the surface, as (x, u, offsets)."""
        z_offsets, y_offsets = np.outer(self.rotation[0], SEARCH_OFFSETS_MM).astype(np.float32)
        sections = zip(volume, *self._compute_curves()[..., None], strict=True)
        return np.stack([cv2.remap(image, y + y_offsets, z + z_offsets, interpolation) for image, z, y in sections])


def fit_fissures(
    hu: np.ndarray, lung: np.ndarray, lobes: np.ndarray, positions_mm: np.ndarray, pixel_spacing_mm: np.ndarray
) -> list[Fissure]:
    """Moves the boundaries in `lobes` in place, and returns the fissures found. A lung without any is unchanged.

    Args:
        hu: The scan, as (slices, rows, columns) in axial order.
        lung: uint8, labelled with LEFT and RIGHT. Both must be present.
        lobes: The result of `estimate_lobes` for `lung`.
        positions_mm: Each slice's position, increasing towards the feet.
        pixel_spacing_mm: The spacing of rows and columns.
    """
    # Rounding removes the floating-point differences between files that store one scan in different axis orders.
    positions_mm, pixel_spacing_mm = (positions_mm - positions_mm[0]).round(3), pixel_spacing_mm.round(4)
    slice_spacing_mm = np.median(np.diff(positions_mm))
    resolvable = [fissure for fissure in FISSURES if slice_spacing_mm <= fissure.max_slice_spacing_mm]
    if not resolvable or pixel_spacing_mm.max() > MAX_PIXEL_SPACING_MM:
        return []
    # LEFT and RIGHT are distinct bits, so these projections keep both.
    sides_by_pixel, sides_by_slice = np.bitwise_or.reduce(lung, axis=0), np.bitwise_or.reduce(lung, axis=(1, 2))
    found, min_evidence = [], max(MIN_EVIDENCE, MIN_EVIDENCE_PER_SLICE_MM * float(slice_spacing_mm))
    for side in (LEFT, RIGHT):
        left, top, width, height = cv2.boundingRect(sides_by_pixel & side)
        first, last = np.flatnonzero(sides_by_slice & side)[[0, -1]]
        box = np.s_[first : last + 1, top : top + height, left : left + width]
        z = positions_mm[box[0]] - positions_mm[first]
        y = (np.arange(height) + 0.5) * pixel_spacing_mm[0] - VOXEL_SIZE_MM[2] / 2
        x = (np.arange(width) + 0.5) * pixel_spacing_mm[1] - VOXEL_SIZE_MM[0] / 2
        if all(MIN_LUNG_EXTENT_MM <= axis[-1] <= MAX_LUNG_EXTENT_MM for axis in (z, y, x)):
            axial = AxialLung(side, hu[box], lung[box], lobes[box], z, y, x)
            if side == LEFT:
                found += _fit_left_lung(axial, min_evidence)
            else:
                found += _fit_right_lung(axial, min_evidence, HORIZONTAL in resolvable)
    return found


def _fit_left_lung(axial: AxialLung, min_evidence: float) -> list[Fissure]:
    hu, lobes = _resample_lung(axial)
    estimate = Boundary.from_lobes(lobes, LEFT_OBLIQUE)
    if not (oblique := estimate and estimate.fit_to_sheet(hu, lobes > 0, min_evidence)):
        return []
    _relabel_lung(axial, {LEFT_OBLIQUE: oblique.compute_depths(axial.y, axial.x)})
    return [LEFT_OBLIQUE]


def _fit_right_lung(axial: AxialLung, min_evidence: float, search_horizontal: bool) -> list[Fissure]:
    """The horizontal fissure often continues the oblique one's upper part, so each search excludes the other."""
    hu, lobes = _resample_lung(axial)
    oblique, horizontal = Boundary.from_lobes(lobes, RIGHT_OBLIQUE), Boundary.from_lobes(lobes, HORIZONTAL)
    if not (oblique and horizontal):
        return []
    z, y, in_lung = np.arange(lobes.shape[1], dtype=np.float32)[:, None], np.arange(lobes.shape[2]), lobes > 0

    def compute_sagittal_depths(boundary: Boundary) -> np.ndarray:
        return boundary.compute_depths(y, boundary.x).T[:, None]

    # In the lung's anterior half, a sheet that is nearer to the estimated horizontal fissure belongs to that one.
    centroid_y = np.average(y, weights=in_lung.sum(axis=(0, 1)))
    bisector = 0.6 * compute_sagittal_depths(horizontal) + 0.4 * compute_sagittal_depths(oblique)
    if not (oblique := oblique.fit_to_sheet(hu, in_lung & ((y > centroid_y) | (z > bisector)), min_evidence)):
        return []
    above_oblique = in_lung & (z < compute_sagittal_depths(oblique) - OBLIQUE_MARGIN_MM)
    fitted = horizontal.fit_to_sheet(hu, above_oblique, min_evidence) if search_horizontal else None
    boundaries = {HORIZONTAL: fitted or horizontal, RIGHT_OBLIQUE: oblique}
    depths = {fissure: boundary.compute_depths(axial.y, axial.x) for fissure, boundary in boundaries.items()}
    # The horizontal fissure ends where it first meets the oblique one, even if their extrapolations part again.
    meets_oblique = depths[HORIZONTAL] > depths[RIGHT_OBLIQUE] - OBLIQUE_MARGIN_MM
    depths[HORIZONTAL][np.logical_or.accumulate(meets_oblique & (axial.y[:, None] > centroid_y))] = np.inf
    _relabel_lung(axial, depths)
    return [RIGHT_OBLIQUE, HORIZONTAL] if fitted else [RIGHT_OBLIQUE]


def _resample_lung(axial: AxialLung) -> SagittalLung:
    row_scale, column_scale = np.diff(axial.y)[0] / VOXEL_SIZE_MM[2], np.diff(axial.x)[0] / VOXEL_SIZE_MM[0]
    radii = np.maximum(np.gradient(axial.z), VOXEL_SIZE_MM[1])
    images, masks = [], []
    for z in np.arange(0, axial.z[-1], VOXEL_SIZE_MM[1]):
        distances = abs(axial.z - z)
        nearest = distances.argmin()
        # The triangular kernel interpolates between thick slices, and averages thin ones.
        weights = np.maximum(1.001 - distances / radii[nearest], 0).astype(np.float32)
        image = np.tensordot(weights[weights > 0] / weights.sum(), axial.hu[weights > 0].astype(np.float32), 1)
        images.append(cv2.resize(image, None, fx=column_scale, fy=row_scale, interpolation=cv2.INTER_AREA))
        mask = axial.lobes[nearest] * (axial.sides[nearest] == axial.side)
        masks.append(cv2.resize(mask, images[-1].shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT))
    return SagittalLung(*(np.stack(stack).transpose(2, 0, 1).copy() for stack in (images, masks)))


def _relabel_lung(axial: AxialLung, depths: dict[Fissure, np.ndarray]) -> None:
    """`depths` holds each fissure's (rows, columns) z. A lower lobe has a higher label, and takes precedence."""
    top_label = min(min(fissure.labels_above) for fissure in depths)
    for output, sides, z in zip(axial.lobes, axial.sides, axial.z.tolist(), strict=True):
        labels = np.full(output.shape, top_label, np.uint8)
        for fissure, depth in depths.items():
            np.maximum(labels, (depth < z) * np.uint8(fissure.label_below), out=labels)
        np.copyto(output, labels, where=sides == axial.side)
