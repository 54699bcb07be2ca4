"""The values that readers return, and their conversion to a scan. In-memory arrays take the same path."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from nibabel.affines import from_matvec
from nibabel.funcs import squeeze_image
from nibabel.spatialimages import SpatialImage
from numpy.typing import ArrayLike

from covid_jax.ct import intensity
from covid_jax.ct.geometry import LPS_TO_RAS, NO_OVERRIDES, Grid, HeaderOverrides
from covid_jax.ct.scan import ImageStack, Scan, Volume, check_size
from covid_jax.errors import UserError

if TYPE_CHECKING:
    import SimpleITK

    InMemoryImage = np.ndarray | SpatialImage | SimpleITK.Image

SLAB_DEPTH = 16  # slices
NO_ORIENTATION_WARNING = "The file specifies no orientation, so anterior/posterior and left/right are assumed."


@dataclass(frozen=True)
class RawImage:
    """A file's stored values. They are streamed once, in slabs, so that no float copy of the volume is allocated."""

    source: Path | str  # for error messages
    slabs: Iterable[np.ndarray]  # each (slices, axis 1, axis 0) of `grid`, or (1, rows, columns) for an image file
    grid: Grid | None = None  # None for an image file
    files: Sequence[Path] = ()  # DICOM only: the file of each slice
    instances: Sequence[int] = ()  # DICOM only: the instance number of each slice
    warnings: Sequence[str] = ()

    def to_volume(self, overrides: HeaderOverrides = NO_OVERRIDES, *, has_header: bool = True) -> Volume:
        """Consumes `slabs` and returns them as axial int16 HU. If `has_header`, masks keep the original affine."""
        assert self.grid
        grid, to_hu = overrides.apply(self.grid), overrides.to_hu
        grid = grid if has_header else replace(grid, original_affine=None)
        # Whether the values are HU or gray levels is known only at the end. Unwritten memory pages cost nothing.
        if_hu, if_gray = (np.empty(grid.axial_shape, np.int16) for _ in range(2))
        hu_view, gray_view = grid.from_axial(if_hu).T, grid.from_axial(if_gray).T
        samples, start = [], 0
        for slab in self.slabs:
            indices, start = slice(start, start + len(slab)), start + len(slab)
            samples.append(intensity.subsample_values(slab, 1e5 * len(slab) / grid.shape[2]))
            hu_view[indices] = intensity.quantize_hu(slab, to_hu)
            if not to_hu and samples[-1].min(initial=0) > -60:
                gray_view[indices] = intensity.convert_grayscale_to_hu(slab)
        calibrated = bool(to_hu) or intensity.is_hu(np.concatenate(samples), self.source)
        order = {"I": slice(None), "S": slice(None, None, -1)}.get(grid.axis_codes[2], slice(0))
        warnings = [*self.warnings] if grid.has_orientation else [*self.warnings, NO_ORIENTATION_WARNING]
        hu = if_hu if calibrated else if_gray
        return Volume(hu, grid, self.files[order], warnings, calibrated, self.instances[order])


@dataclass(frozen=True)
class RawMask:
    """A mask file's stored values. Overlapping segments are in separate layers, and each segment has its own value."""

    layers: Sequence[np.ndarray]  # each with the axes of a slab, plus a last RGBA axis for a colour image
    grid: Grid | None = None
    names: Mapping[int, str] = field(default_factory=dict)  # segment name by value
    cropped: bool = False  # the format may omit empty regions
    lossy: bool = False  # JPEG
    stored_values: Mapping[int, int] = field(default_factory=dict)  # by value, if the reader renumbered the segments


def make_scan_from_array(
    values: np.ndarray, header_overrides: HeaderOverrides = NO_OVERRIDES, affine: ArrayLike | None = None
) -> Scan:
    """Returns a Volume if `affine` (NIfTI convention) or a spacing is given, and otherwise an ImageStack.

    `values` are HU or gray levels. Without `affine` or an orientation, their axes are ([slices,] rows, columns),
    with the slices from head to feet.
    """
    assumes_slices_first = values.ndim == 3 and affine is None and not header_overrides.orientation
    if values.ndim not in (2, 3) or values.dtype.kind not in "iuf" or (assumes_slices_first and values.shape[-1] <= 4):
        raise UserError(
            f"The array has shape {values.shape} and dtype {values.dtype}. "
            "Expected grayscale (rows, columns) or (slices, rows, columns)."
        )
    check_size(values.shape, "The array")
    volume = values if values.ndim == 3 else values[None]
    depth, height, width = volume.shape
    if assumes_slices_first and (depth == height != width or 2 * width < min(depth, height)):  # slices are near square
        raise UserError(
            f"The array has shape {values.shape}, so its slices seem to be on the last axis. Pass `affine` or "
            '`orientation`: "LPS" means axes that point left, posterior and superior, and "IPL" means slices first.'
        )
    if affine is None:
        grid = Grid.from_axial_spacing((1, 1, 1), volume.shape)
    elif header_overrides.spacing:
        raise UserError("Pass either `affine` or `spacing`, not both.")
    elif values.ndim != 3 or np.shape(affine) != (4, 4) or not abs(np.linalg.det(np.asarray(affine, float))) > 0:
        raise UserError("`affine` must be an invertible 4 x 4 matrix, and requires a 3D array.")
    else:
        grid = Grid.from_affine(np.asarray(affine, float), volume.shape)
    scan = RawImage("The array", split_into_slabs(volume.T), grid).to_volume(header_overrides, has_header=False)
    if affine is None and not header_overrides.spacing:
        return ImageStack(scan.hu, calibrated=scan.calibrated, axis_codes=scan.grid.axis_codes)
    return scan


def convert_to_array(image: "InMemoryImage") -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the values and NIfTI affine of a nibabel or SimpleITK image. An array or a 2D image has no affine.

    The axes are those of the library's own array: `get_fdata()`, or `GetArrayFromImage`.
    """
    if isinstance(image, SpatialImage):
        values, affine = np.asarray(squeeze_image(image).dataobj), image.affine
    elif not isinstance(image, np.ndarray) and hasattr(image, "GetDirection"):
        import SimpleITK  # slow to import

        values, affine = SimpleITK.GetArrayFromImage(image), None
        if image.GetDimension() == 3:
            axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
            affine = LPS_TO_RAS @ from_matvec(axes[:, ::-1], image.GetOrigin())
    else:
        values, affine = np.asarray(image), None
    return values, affine if values.ndim == 3 else None


def split_into_slabs(slices: np.ndarray) -> Iterator[np.ndarray]:
    return (slices[start : start + SLAB_DEPTH] for start in range(0, len(slices), SLAB_DEPTH))


def downcast_labels(values: np.ndarray) -> np.ndarray:
    """Returns `values` as uint8 or uint16 if they are labels, even stored as 0.99999, and otherwise as float32."""
    if values.dtype == np.uint8:
        return values
    is_float = values.dtype.kind == "f"
    values = np.nan_to_num(values, posinf=0, neginf=0) if is_float else values
    rounded, high = np.rint(values) if is_float else values, float(values.max())
    in_range = rounded.min() >= 0 and high < 2**16 - 0.5
    if in_range and (not is_float or np.abs(values - rounded).max() <= min(high, 1) / 100):
        return rounded.astype(np.uint8 if high < 255.5 else np.uint16)
    return values.astype(np.float32)


def add_segment(layers: list[np.ndarray], index: int | slice, foreground: np.ndarray, value: int, path: Path) -> None:
    """Writes `value` to `foreground` of the slices `index`, in the first free one of `layers` or a new one."""
    layer = next((layer for layer in layers if not layer[index][foreground].any()), None)
    if layer is None:
        check_size((*layers[0].shape, len(layers) + 1), path)
        layers.append(layer := np.zeros(layers[0].shape, layers[0].dtype))
    layer[index][foreground] = value


def check_affine(affine: np.ndarray, path: Path) -> None:
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise UserError(f"{path} has a singular or non-finite affine. Convert it from the original scan again.")
