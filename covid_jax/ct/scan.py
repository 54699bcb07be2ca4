"""In-memory scans: axial slices in Hounsfield units (HU), with the mapping back to the input's orientation."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from covid_jax.ct.geometry import AXIAL_AXIS_CODES, Grid, reorient_axes, reorient_slice
from covid_jax.ct.intensity import window
from covid_jax.errors import UserError

LEFT, RIGHT = 1, 2  # label values of a lung mask
MAX_VOXELS = 2**31  # 1024 x 1024 x 2048
MAX_AXIS_LENGTH = 8192

# One (rows, columns) array per slice: a 3D array for a Volume, a list for an ImageStack, whose shapes may differ.
Slices = np.ndarray | list[np.ndarray]


@dataclass(frozen=True)
class Volume:
    """A 3D scan with physical geometry."""

    hu: np.ndarray  # int16 (slices, rows, columns), in axial order
    grid: Grid
    files: Sequence[Path] = ()  # DICOM only: the file of each slice
    warnings: Sequence[str] = ()
    calibrated: bool = True  # False if `hu` was reconstructed from 8-bit grayscale, assuming the lung window
    instances: Sequence[int] = ()  # DICOM only: the InstanceNumber or frame number of each slice

    @property
    def numbering(self) -> str:
        """The meaning of `slice_numbers`: DICOM "instance" or "frame" (from 1), or "index" in the file (from 0)."""
        if not self.instances:
            return "index"
        return "frame" if len(set(self.files)) < len(self.files) else "instance"

    @property
    def slice_numbers(self) -> list[int]:
        """The number that a viewer of the source file shows for each slice."""
        indices = list(range(len(self.hu)))
        return list(self.instances) or (indices if "I" in self.grid.axis_codes else indices[::-1])

    def get_slice_names(self) -> list[str]:
        return _make_slice_names(len(self.hu))

    def create_empty_mask(self) -> np.ndarray:
        return np.zeros(self.hu.shape, np.uint8)

    def to_input_orientation(self, slices: Slices) -> np.ndarray:
        """Returns a view of the axial `slices` in the axis order of the input file or array."""
        return self.grid.from_axial(np.asarray(slices))


@dataclass(frozen=True)
class ImageStack:
    """Axial 2D images without voxel spacing. They may differ in shape and need not be adjacent slices."""

    hu: Slices  # int16: a list for image files, or a 3D array for an input array
    files: Sequence[Path] = ()
    warnings: Sequence[str] = ()
    calibrated: bool = False  # as in Volume
    axis_codes: str = AXIAL_AXIS_CODES  # orientation of the input's (slices, rows, columns)

    def get_slice_names(self) -> list[str]:
        """Returns each file's stem, or its full name if the stem is not unique."""
        stem_counts = Counter(path.stem.casefold() for path in self.files)
        names = [path.stem if stem_counts[path.stem.casefold()] == 1 else path.name for path in self.files]
        return names or _make_slice_names(len(self.hu))

    def create_empty_mask(self) -> list[np.ndarray]:
        return [np.zeros(image.shape, np.uint8) for image in self.hu]

    def to_input_orientation(self, slices: Slices) -> Slices:
        """Returns the axial `slices` in the input's orientation: a list for files, a 3D array for an array."""
        if self.files:
            return [reorient_slice(image, AXIAL_AXIS_CODES, self.axis_codes) for image in slices]
        return reorient_axes(np.array(slices), AXIAL_AXIS_CODES, self.axis_codes)


Scan = Volume | ImageStack


def check_size(shape: Sequence[int], source: Path | str) -> None:
    """Raises UserError if the `shape` that `source` declares is empty or too large. Call it before allocating."""
    if math.prod(map(int, shape)) > MAX_VOXELS or max(shape) > MAX_AXIS_LENGTH or min(shape) < 1:
        raise UserError(
            f"{source} declares the shape {' x '.join(map(str, shape))}. The limit is {MAX_AXIS_LENGTH} per axis and "
            f"{MAX_VOXELS:,} voxels in total. Check the file, or crop the scan to the chest."
        )


def hash_slice(hu: np.ndarray) -> str:
    """Returns a hash that is equal for a slice and its 8-bit export, or "" for a constant slice, which is anyone's."""
    gray = window(hu)
    return hashlib.sha256(gray.tobytes()).hexdigest()[:16] if gray.min() < gray.max() else ""


def _make_slice_names(slice_count: int) -> list[str]:
    return [f"slice_{number}" for number in range(1, slice_count + 1)]
