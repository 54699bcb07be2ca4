"""Voxel grids, conversion between a file's axes and axial slices, and user overrides of a file's header."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from nibabel import Nifti1Header, orientations

from covid_jax.ct.intensity import Rescale
from covid_jax.errors import UserError

# Axial order: slices run from head to feet, rows from anterior to posterior, columns from the patient's right to left.
AXIAL_AXIS_CODES = "IPL"
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # from DICOM and ITK coordinates to NIfTI coordinates

NumberList = str | Sequence[float] | None  # a flag's text, such as "0.7,0.7,5", or the numbers themselves


@dataclass(frozen=True)
class Grid:
    """The physical position of a volume's voxels. `affine` and `shape` use the file's own axis order."""

    affine: np.ndarray  # 4 x 4, from voxel indices to RAS mm
    shape: tuple[int, ...]
    header: Nifti1Header | None = None  # NIfTI only: output masks copy its geometry fields
    offsets: np.ndarray | None = None  # non-uniform spacing only: each slice's fractional index on the third axis
    has_orientation: bool = True  # False if neither the file nor the user specifies it
    has_spacing: bool = True
    has_user_orientation: bool = False  # the user specifies it
    original_affine: np.ndarray | None = None  # the file's affine, if the user overrode it

    @classmethod
    def from_axial_spacing(cls, spacing: Sequence[float], shape: tuple[int, ...]) -> Self:
        """Returns the grid of an array in axial order, with `spacing` in mm between its slices, rows and columns."""
        affine = np.eye(4)
        affine[:3, :3] = -np.flipud(np.diag(spacing))
        return cls(affine, shape)

    @classmethod
    def from_affine(
        cls, affine: np.ndarray, shape: tuple[int, ...], header: Nifti1Header | None = None, oriented: bool = True
    ) -> Self:
        """Returns a file's grid. Unit voxels at the origin are the default of libraries, so count as unspecified."""
        has_unit_voxels = bool(np.allclose(np.abs(affine[:3, :3]), np.eye(3)))
        is_default = has_unit_voxels and not (oriented and affine[:3, 3].any())
        return cls(affine, shape, header, has_orientation=oriented and not is_default, has_spacing=not is_default)

    def to_axial(self, volume: np.ndarray) -> np.ndarray:
        return reorient_axes(volume, self.axis_codes, AXIAL_AXIS_CODES)

    def from_axial(self, slices: np.ndarray) -> np.ndarray:
        return reorient_axes(slices, AXIAL_AXIS_CODES, self.axis_codes)

    def make_uniform(self) -> tuple[Self, np.ndarray]:
        """Returns a uniform grid fine enough to keep every slice, and the nearest original index of each new slice."""
        assert self.offsets is not None
        last_index = self.shape[2] - 1
        offsets = np.linspace(0, last_index, math.ceil(last_index / np.diff(self.offsets).min() - 1e-3) + 1)
        affine = self.affine @ np.diag([1, 1, offsets[1], 1])
        grid = replace(self, affine=affine, shape=(*self.shape[:2], len(offsets)), offsets=None)
        return grid, find_nearest_indices(self.offsets, offsets)

    @property
    def axis_codes(self) -> str:
        """The anatomical direction of each of the file's axes, such as "LPS"."""
        return "".join(orientations.aff2axcodes(self.affine))

    @property
    def is_overridden(self) -> bool:
        return self.original_affine is not None

    @property
    def file_affine(self) -> np.ndarray:
        """The affine stored in the file. Viewers use it, so masks are read and written with it despite overrides."""
        return self.affine if self.original_affine is None else self.original_affine

    @property
    def axial_affine(self) -> np.ndarray:
        return self.affine @ orientations.inv_ornt_aff(_get_transform(self.axis_codes, AXIAL_AXIS_CODES), self.shape)

    @property
    def axial_shape(self) -> tuple[int, ...]:
        return self.to_axial(np.broadcast_to(0, self.shape)).shape

    @property
    def slice_axis(self) -> int:
        """The index of the file's craniocaudal axis."""
        return self.axis_codes.replace("S", "I").index("I")

    @property
    def axial_offsets(self) -> np.ndarray:
        """Each axial slice's fractional index on the first axis of `axial_affine`: 0, 1, 2, ... on a uniform grid."""
        if self.offsets is None:
            return np.arange(self.shape[self.slice_axis], dtype=float)
        return self.offsets if self.axis_codes[2] == "I" else self.shape[2] - 1 - self.offsets[::-1]

    @property
    def spacing(self) -> np.ndarray:
        """The distance in mm between slices (their mean), rows and columns."""
        return np.linalg.norm(self.axial_affine[:3, :3], axis=0)

    @property
    def mean_voxel_volume_ml(self) -> float:
        """Uses the determinant, since gantry tilt shears the voxels."""
        return float(abs(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def positions(self) -> np.ndarray:
        """The DICOM z coordinate of each axial slice: mm towards the head."""
        affine = self.axial_affine
        return affine[2, 3] + affine[2, 0] * self.axial_offsets

    @property
    def voxel_volumes_ml(self) -> np.ndarray:
        """The volume of one voxel in each axial slice. A slice extends halfway to its neighbours."""
        offsets = self.axial_offsets
        return self.mean_voxel_volume_ml * (np.gradient(offsets) if len(offsets) > 1 else np.ones(1))

    @property
    def thicknesses(self) -> np.ndarray:
        """The effective thickness of each axial slice in mm."""
        return 1000 * self.voxel_volumes_ml / np.linalg.norm(np.cross(*self.axial_affine[:3, 1:3].T))


@dataclass(frozen=True)
class HeaderOverrides:
    """Values that the user supplies where a header is missing or wrong. Stored by position: keep the field order.

    Axes are those of the file or array. For image files they are (along a row, down a column, from file to file).
    """

    to_hu: Rescale = None
    orientation: str | None = None  # axis codes, such as "LPS"
    spacing: tuple[float, ...] | None = None  # mm along each axis

    @classmethod
    def parse(cls, to_hu: NumberList = None, orientation: str | None = None, spacing: NumberList = None) -> Self:
        """Validates the flags or keyword arguments of the same names."""
        rescale, spacing_mm = _parse_numbers(to_hu), _parse_numbers(spacing)
        if rescale is not None and (len(rescale) != 2 or not rescale[0]):
            raise UserError(f"to_hu is '{to_hu}'. Expected a slope and an intercept, such as 1,-1024.")
        if spacing_mm is not None and (len(spacing_mm) != 3 or not 1e-3 <= min(spacing_mm) <= max(spacing_mm) <= 1e3):
            raise UserError(f"spacing is '{spacing}'. Expected one positive value in mm per axis, such as 0.7,0.7,5.")
        axis_codes = "".join(orientation).strip().upper() if orientation else None
        if axis_codes and sorted(axis_codes.translate(str.maketrans("LPI", "RAS"))) != sorted("RAS"):
            raise UserError(
                f"orientation is '{orientation}'. Expected one direction per axis, such as LPS: "
                "L or R (the patient's left, right), A or P (anterior, posterior), and S or I (superior, inferior)."
            )
        return cls((rescale[0], rescale[1]) if rescale else None, axis_codes, spacing_mm)

    def apply(self, grid: Grid) -> Grid:
        """Returns `grid` with this orientation and spacing. The voxels are not reordered."""
        if not self.orientation and not self.spacing:
            return grid
        file_spacing = np.linalg.norm(grid.affine[:3, :3], axis=0)
        directions = grid.affine[:3, :3] / file_spacing
        if self.orientation and self.orientation != grid.axis_codes:
            axes, signs = orientations.axcodes2ornt(self.orientation).T
            directions = np.eye(3)[:, axes.astype(int)] * signs
        affine = grid.affine.copy()
        affine[:3, :3] = directions * (self.spacing or file_spacing)
        overridden = replace(
            grid,
            affine=affine,
            offsets=None if self.spacing else grid.offsets,
            has_orientation=grid.has_orientation or bool(self.orientation),
            has_spacing=grid.has_spacing or bool(self.spacing),
            has_user_orientation=bool(self.orientation),
            original_affine=grid.file_affine,
        )
        if overridden.offsets is not None and overridden.slice_axis != 2:
            raise UserError(f"orientation is '{self.orientation}', but this series is axial. End it with S or I.")
        return overridden


NO_OVERRIDES = HeaderOverrides()


def reorient_axes(volume: np.ndarray, source_codes: str, target_codes: str) -> np.ndarray:
    """Returns a view of `volume`, transposed and flipped from the axis codes `source_codes` to `target_codes`."""
    return orientations.apply_orientation(volume, _get_transform(source_codes, target_codes))


def reorient_slice(image: np.ndarray, source_codes: str, target_codes: str) -> np.ndarray:
    """Like `reorient_axes` for one 2D `image`, but C-contiguous. The first letter of both codes is the slice axis."""
    return np.ascontiguousarray(reorient_axes(image[None], source_codes, target_codes)[0])


def find_nearest_indices(sorted_values: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Returns the index of the nearest of the ascending `sorted_values` for each of `queries`."""
    return np.searchsorted((sorted_values[1:] + sorted_values[:-1]) / 2, queries)


def _get_transform(source_codes: str, target_codes: str) -> np.ndarray:
    return orientations.ornt_transform(orientations.axcodes2ornt(source_codes), orientations.axcodes2ornt(target_codes))


def _parse_numbers(value: NumberList) -> tuple[float, ...] | None:
    """Returns None if `value` is unset, and () if it is not a list of finite numbers."""
    if value is None or (isinstance(value, str) and not value):
        return None
    try:
        numbers = tuple(map(float, re.split(r"[,x]", value.strip("()[] ")) if isinstance(value, str) else value))
    except (ValueError, TypeError):
        return ()
    return numbers if np.isfinite(numbers).all() else ()
