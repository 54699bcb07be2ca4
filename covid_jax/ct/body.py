"""Body localization: a contour and crop per slice, background removal, and one region of interest (ROI) per volume.

The crop per slice follows Ngong and Baykan, and the cleaning methods follow Iyer et al. The ROI makes the network's
input independent of the field of view and of the patient's rotation about the craniocaudal axis (roll).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

BoundingBox = tuple[slice, slice]  # (rows, columns)
Contour = np.ndarray | None  # OpenCV's (points, 1, 2), on a square grid of CONTOUR_GRID_SIZE

TISSUE_HU, TISSUE_GRAY_LEVEL = -500, 128  # the same threshold, halfway between air and water
CONTOUR_GRID_SIZE = 128
ROI_SLICE_COUNT, ROI_GRID_SIZE = 24, 192  # the maximum resolution at which the ROI is estimated
ROI_MARGIN = 0.02  # fraction of the body's width
MIN_ROLL, MAX_ROLL = 8, 65  # degrees: a smaller roll is harmless, and a larger one indicates a wrong header
MIN_AXIS_RATIO = 1.15  # the roll of a rounder cross-section cannot be estimated


class BodyROI(NamedTuple):
    box: BoundingBox  # in the slice after the roll is undone; it can exceed the slice only if `angle` is nonzero
    angle: float = 0.0  # the roll in degrees, clockwise as displayed


def find_body_contour(gray: np.ndarray) -> Contour:
    """Returns the body's outer contour in the windowed slice `gray`, or None if the image is cropped to the lungs."""
    resized = cv2.resize(gray, (CONTOUR_GRID_SIZE, CONTOUR_GRID_SIZE), interpolation=cv2.INTER_AREA)
    tissue = _remove_thin_structures(resized > TISSUE_GRAY_LEVEL)
    ends = (slice(0, 6), slice(-6, None))
    tissue_corner_count = sum(bool(tissue[rows, columns].mean() > 0.3) for rows in ends for columns in ends)
    contour = max(_find_contours(tissue), key=cv2.contourArea, default=None)
    # In a cropped image, the corners are chest wall, or the wall does not enclose the lungs.
    if contour is None or tissue_corner_count >= 2:
        return None
    return contour if cv2.contourArea(contour) > 0.08 * tissue.size and _compute_solidity(contour) > 0.85 else None


def compute_body_box(contour: Contour, shape: tuple[int, int]) -> BoundingBox:
    """Returns the padded box of `contour` in a slice of `shape`. For None it is the whole slice, so no lung is cut."""
    if contour is None:
        return slice(0, shape[0]), slice(0, shape[1])
    left, top, width, height = cv2.boundingRect(contour)
    return _scale_interval(top, height, shape[0]), _scale_interval(left, width, shape[1])


def compute_background_mask(contour: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Returns a boolean array of `shape` that is True outside the convex hull of `contour`."""
    vertices = np.rint((cv2.convexHull(contour) + 0.5) * shape[::-1] / CONTOUR_GRID_SIZE).astype(np.int32)
    return cv2.fillConvexPoly(np.ones(shape, np.uint8), vertices, (0,)).view(bool)


def clean_by_body_mask(gray: np.ndarray) -> np.ndarray:
    """Zeroes `gray` outside the tissue contour that maximizes area times solidity."""
    if find_body_contour(gray) is None:
        return gray
    contours = _find_contours((gray > TISSUE_GRAY_LEVEL).astype(np.uint8))
    body = max(contours, key=lambda contour: cv2.contourArea(contour) * _compute_solidity(contour))
    return gray * cv2.drawContours(np.zeros_like(gray), [body], 0, (1,), cv2.FILLED)


def clean_by_region_growing(gray: np.ndarray) -> np.ndarray:
    """Zeroes the air connected to the border of `gray`. A morphological opening then removes the scanner table."""
    if find_body_contour(gray) is None:
        return gray
    regions = np.pad(gray > TISSUE_GRAY_LEVEL, 1).astype(np.uint8)
    cv2.floodFill(regions, np.zeros(np.add(regions.shape, 2), np.uint8), (0, 0), (2,))
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (max(gray.shape) // 32 | 1,) * 2)
    return gray * cv2.morphologyEx((regions[1:-1, 1:-1] != 2).astype(np.uint8), cv2.MORPH_OPEN, kernel)


CLEANING_METHODS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": lambda gray: gray,
    "body_mask": clean_by_body_mask,
    "mean_filter": lambda gray: cv2.blur(gray, (3, 3)),
    "region_growing": clean_by_region_growing,
}


def find_body_roi(hu: np.ndarray) -> BodyROI:
    """Returns one ROI for all slices of `hu` (slices, rows, columns) that encloses the body at lung level."""
    height, width = hu.shape[1:]
    scale = max(height, width, ROI_GRID_SIZE) / ROI_GRID_SIZE
    size = max(round(width / scale), 1), max(round(height / scale), 1)
    sampled = hu[:: -(-len(hu) // ROI_SLICE_COUNT)]
    hulls = [_compute_weighted_hull(cv2.resize(image, size, interpolation=cv2.INTER_AREA)) for image in sampled]
    votes = sum(weight * hull for hull, weight in hulls)
    chest = np.asarray(votes > 0.3 * sum(weight for _, weight in hulls)).astype(np.uint8)
    if chest.mean() < 0.01:
        return BodyROI((slice(0, height), slice(0, width)))
    angle = _estimate_roll(chest)
    points = (np.argwhere(chest)[:, ::-1] + 0.5) * (width / size[0], height / size[1]) - 0.5
    rotated = cv2.transform(points[None], make_rotation_matrix(angle, (height, width)))[0]
    margin = ROI_MARGIN * np.ptp(rotated[:, 0]) + scale
    low, high = np.rint(rotated.min(axis=0) - margin), np.rint(rotated.max(axis=0) + margin + 1)
    if not angle:
        low, high = low.clip(0), np.minimum(high, (width, height))
    return BodyROI((slice(int(low[1]), int(high[1])), slice(int(low[0]), int(high[0]))), angle)


def make_rotation_matrix(angle: float, shape: tuple[int, int]) -> np.ndarray:
    """Returns the 2 x 3 affine on (column, row) that undoes a roll of `angle` degrees about the centre of `shape`."""
    return cv2.getRotationMatrix2D(((shape[1] - 1) / 2, (shape[0] - 1) / 2), angle, 1)


def _compute_weighted_hull(hu: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the body's convex hull in one slice, weighted by the enclosed air so that arms and neck count little."""
    tissue = _remove_thin_structures(hu > TISSUE_HU)
    if not (contours := _find_contours(tissue)):
        return tissue, 0.0
    # A tight field of view splits the chest wall into several components. An arm is smaller than those.
    areas = np.array([cv2.contourArea(contour) for contour in contours])
    components = [contour for contour, area in zip(contours, areas, strict=True) if area >= 0.3 * areas.max()]
    filled = cv2.drawContours(np.zeros_like(tissue), components, -1, (1,), cv2.FILLED)
    hull = cv2.fillConvexPoly(np.zeros_like(tissue), cv2.convexHull(np.concatenate(components)), (1,))
    return hull, float(np.count_nonzero(filled > tissue) + 0.02 * areas.max())


def _estimate_roll(chest: np.ndarray) -> float:
    """Returns the angle in degrees of the major axis of the mask `chest`, or 0 if it is unreliable."""
    moments = cv2.moments(chest, binaryImage=True)
    variances, axes = np.linalg.eigh([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]])
    angle = (float(np.degrees(np.arctan2(axes[1, 1], axes[0, 1]))) + 90) % 180 - 90
    is_truncated = all(edge.any() for edge in (chest[0], chest[-1], chest[:, 0], chest[:, -1])) and chest.mean() > 0.85
    is_elongated = variances[1] > MIN_AXIS_RATIO**2 * variances[0]
    return angle if is_elongated and MIN_ROLL < abs(angle) < MAX_ROLL and not is_truncated else 0.0


def _remove_thin_structures(tissue: np.ndarray) -> np.ndarray:
    """Opens the mask `tissue`, so that the table, tubes and burned-in text neither count as body nor connect to it."""
    return cv2.morphologyEx(tissue.astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))


def _find_contours(mask: np.ndarray) -> Sequence[np.ndarray]:
    return cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]


def _compute_solidity(contour: np.ndarray) -> float:
    return cv2.contourArea(contour) / max(cv2.contourArea(cv2.convexHull(contour)), 1)


def _scale_interval(start: int, length: int, size: int, margin: int = 2) -> slice:
    """Pads an interval of the contour grid by `margin` and scales it to an axis of `size` pixels, rounding outwards."""
    start, stop = max(start - margin, 0), min(start + length + margin, CONTOUR_GRID_SIZE)
    return slice(start * size // CONTOUR_GRID_SIZE, -(-stop * size // CONTOUR_GRID_SIZE))
