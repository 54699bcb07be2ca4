"""Converts a slice in HU to a network input, and maps network outputs back to the slice's pixel grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from covid_jax.ct import body
from covid_jax.ct.body import BodyROI, BoundingBox, Contour
from covid_jax.ct.intensity import window
from covid_jax.ct.scan import Scan, Volume

AIR_GRAY_LEVEL = 42  # -1000 HU in the lung window
MAX_AIR_GRAY_LEVEL = 100  # in published images. An image with no pixel this dark contains no air.


@dataclass(frozen=True)
class SliceTransform:
    """The invertible geometry of preprocessing: rotate by `angle`, crop to `box`, then resize to (`size`, `size`)."""

    shape: tuple[int, int]  # of the original slice
    box: BoundingBox
    size: int
    body_contour: Contour = None  # kept for postprocessing
    angle: float = 0.0  # the roll to undo, in degrees

    def apply(self, image: np.ndarray, fill_value: int = 0) -> np.ndarray:
        """Transforms `image` of `shape`. Pixels that a rotated crop takes from outside the slice get `fill_value`."""
        if self.angle:
            cropped = cv2.warpAffine(image, self._crop_matrix, self._crop_size, borderValue=(fill_value,))
        else:
            cropped = image[self.box]
        # INTER_AREA avoids aliasing when downsampling, but is blocky when upsampling.
        interpolation = cv2.INTER_AREA if min(cropped.shape) >= self.size else cv2.INTER_LINEAR
        return cv2.resize(cropped, (self.size, self.size), interpolation=interpolation)

    def invert(self, image: np.ndarray, interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
        """Maps a square `image` back to `shape`, with 0 outside the crop."""
        cropped = cv2.resize(image, self._crop_size, interpolation=interpolation)
        if self.angle:
            flags = interpolation | cv2.WARP_INVERSE_MAP
            return cv2.warpAffine(cropped, self._crop_matrix, self.shape[::-1], flags=flags)
        restored = np.zeros(self.shape, image.dtype)
        restored[self.box] = cropped
        return restored

    @property
    def pixel_area(self) -> float:
        """The area of one network pixel, in pixels of the original slice."""
        return math.prod(self._crop_size) / self.size**2

    @property
    def _crop_size(self) -> tuple[int, int]:
        rows, columns = self.box
        return columns.stop - columns.start, rows.stop - rows.start

    @property
    def _crop_matrix(self) -> np.ndarray:
        rows, columns = self.box
        return body.make_rotation_matrix(self.angle, self.shape) - [[0, 0, columns.start], [0, 0, rows.start]]


@dataclass(frozen=True)
class Preprocessing:
    """The `preprocess.*` config: lung window, cleaning (Iyer et al.), then CLAHE, crop, min-max (Ngong and Baykan)."""

    size: int = 256
    clahe: bool = True
    crop: bool = True
    min_max: bool = True
    cleaning: str = "none"  # a key of CLEANING_METHODS
    context_mm: float | None = None  # scale of smoothing across a volume's slices; None treats them independently
    level_air: bool | None = None  # applies `normalize_air_level` to independent slices, whose window is unknown
    slice_offsets_mm: Sequence[float] | None = None  # 2.5D: further input channels, positive towards the feet

    @property
    def channel_offsets_mm(self) -> tuple[float, ...]:
        """For each input channel of the network, its slice's distance from the segmented slice."""
        return 0.0, *(self.slice_offsets_mm or ())

    def find_roi(self, scan: Scan) -> BodyROI | None:
        """Returns the ROI that all slices of `scan` share, or None if each slice is cropped independently."""
        if (self.context_mm is None and not self.slice_offsets_mm) or not isinstance(scan, Volume):
            return None
        return body.find_body_roi(scan.hu) if self.crop else BodyROI(body.compute_body_box(None, scan.hu.shape[1:]))

    def __call__(self, hu: np.ndarray, roi: BodyROI | None = None) -> tuple[np.ndarray, SliceTransform]:
        """Returns the uint8 (size, size) network input for `hu` (rows, columns), and the transform that made it."""
        gray = window(hu)
        contour = body.find_body_contour(gray)
        box, angle = roi or BodyROI(body.compute_body_box(contour if self.crop else None, hu.shape))
        transform = SliceTransform(hu.shape, box, self.size, contour, angle)
        if self.level_air and roi is None:
            gray = normalize_air_level(gray)
        gray = body.CLEANING_METHODS[self.cleaning](gray)
        if self.clahe:
            gray = cv2.createCLAHE(clipLimit=2.0, tileGridSize=(8, 8)).apply(gray)
        image = transform.apply(gray, AIR_GRAY_LEVEL)
        if self.min_max:
            image = cv2.normalize(image, image, 0, 255, cv2.NORM_MINMAX)
        return image, transform


def normalize_air_level(gray: np.ndarray) -> np.ndarray:
    """Stretches `gray` so that air is AIR_GRAY_LEVEL. In a brighter window, healthy lung resembles ground glass."""
    air_level = np.clip(np.percentile(cv2.blur(gray, (3, 3)), 1), AIR_GRAY_LEVEL, MAX_AIR_GRAY_LEVEL)
    lookup_table = 255 - np.arange(255, -1, -1) * (255 - AIR_GRAY_LEVEL) / (255 - air_level)
    return cv2.LUT(gray, np.rint(lookup_table.clip(0)).astype(np.uint8))
