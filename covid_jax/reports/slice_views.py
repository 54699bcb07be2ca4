"""Slices encoded for HTML: a JPEG, with masks as SVG outlines that stay sharp when zoomed and can be toggled."""

import base64
from collections.abc import Mapping
from typing import NotRequired, TypedDict

import cv2
import numpy as np

from covid_jax.ct.label_names import LOBE_LABELS

THUMBNAIL_SIZE = 112  # pixels, on the longer side
LOBE_ABBREVIATIONS = {label: f"{name[0]}{name.split('_')[1][0]}L".upper() for name, label in LOBE_LABELS.items()}
ANCHOR_GRID_STRIDE = 8  # pixels between the candidate positions of a lobe's label
MIN_ANCHOR_DISTANCE = 2  # in grid cells from the lobe's edge; a thinner cross-section gets no label


class SliceView(TypedDict):
    """One encoded slice. Run and results directories store these keys."""

    width: int
    height: int
    image: str  # base64 JPEG
    outlines: dict[str, str]  # SVG path data, keyed by the CSS class that colours it
    labels: NotRequired[dict[str, list[int]]]  # the (x, y) of each text


def create_slice_view(
    image: np.ndarray, masks: Mapping[str, np.ndarray] | None = None, size: int | None = None, pixel_aspect: float = 1.0
) -> SliceView:
    """Encodes a uint8 grayscale or BGR `image` and the outlines of its binary `masks`.

    The longer side of the view has `size` pixels, or stays as it is if `size` is None. `pixel_aspect` is a pixel's
    height divided by its width.
    """
    width, height = _compute_output_size(image.shape, size or max(image.shape[:2]), pixel_aspect)

    is_resized = (height, width) != image.shape[:2]

    def resize_array(array: np.ndarray) -> np.ndarray:
        is_downscaled = width < 0.6 * array.shape[1] and height < array.shape[0]
        return cv2.resize(array, (width, height), interpolation=cv2.INTER_AREA if is_downscaled else cv2.INTER_LINEAR)

    outlines = {
        name: _trace_outline(resize_array(mask * np.uint8(255)) > 100 if is_resized else mask)
        for name, mask in (masks or {}).items()
        if mask.any()
    }
    jpeg = _encode_jpeg(resize_array(image) if is_resized else image)
    return SliceView(width=width, height=height, image=jpeg, outlines=outlines)


def add_lobes(view: SliceView, lobes: np.ndarray) -> None:
    """Adds the boundaries between the `lobes`, a 2D uint8 label map, and a label inside each lobe to `view`."""
    if not lobes.any():
        return
    size = np.array([view["width"], view["height"]])
    is_boundary = (cv2.dilate(lobes, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))) != lobes) & (lobes > 0)
    view["outlines"]["fissures"] = _trace_outline(is_boundary, size / lobes.shape[::-1], tolerance=1.2)
    grid = cv2.resize(lobes, (size // ANCHOR_GRID_STRIDE + 1).tolist(), interpolation=cv2.INTER_NEAREST)
    view["labels"] = {}
    for label, abbreviation in LOBE_ABBREVIATIONS.items():
        _, distance, _, anchor = cv2.minMaxLoc(cv2.distanceTransform((grid == label).view(np.uint8), cv2.DIST_L2, 3))
        if distance >= MIN_ANCHOR_DISTANCE:
            view["labels"][abbreviation] = [ANCHOR_GRID_STRIDE * coordinate for coordinate in anchor]


def create_thumbnail(image: np.ndarray, lung: np.ndarray, lesion: np.ndarray, pixel_aspect: float) -> str:
    """Returns a base64 JPEG of about 2 kB: the grayscale `image` cropped to `lung`, with both masks blended in."""
    left, top, width, height = cv2.boundingRect(lung) if lung.any() else (0, 0, *lung.shape[::-1])
    crop = np.s_[
        max(top - height // 8, 0) : top + height + height // 8, max(left - width // 8, 0) : left + width + width // 8
    ]
    size = _compute_output_size(image[crop].shape, THUMBNAIL_SIZE, pixel_aspect)
    blended = cv2.resize(image[crop], size, interpolation=cv2.INTER_AREA)[..., None].astype(np.float32)
    for mask, bgr, opacity in ((lung, (255, 184, 77), 0.25), (lesion, (60, 90, 255), 0.7)):
        alpha = opacity * cv2.resize((mask[crop] > 0).astype(np.float32), size, interpolation=cv2.INTER_AREA)[..., None]
        blended = (1 - alpha) * blended + alpha * bgr
    return _encode_jpeg(blended.astype(np.uint8))


def _compute_output_size(shape: tuple[int, ...], size: int, pixel_aspect: float) -> tuple[int, int]:
    """Returns the (width, height) with square pixels whose longer side is `size`."""
    height, width = shape[0] * pixel_aspect, shape[1]
    return max(round(width * size / max(height, width)), 1), max(round(height * size / max(height, width)), 1)


def _encode_jpeg(image: np.ndarray) -> str:
    return base64.b64encode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 72])[1].data).decode()


def _trace_outline(mask: np.ndarray, scale: np.ndarray | None = None, tolerance: float = 0.6) -> str:
    """Returns SVG path data with one closed polygon for each contour of the boolean `mask`.

    A polygon deviates by up to `tolerance` pixels of `mask`. Its x and y are then multiplied by `scale`.
    """
    left, top, width, height = cv2.boundingRect(mask := mask.view(np.uint8))
    cropped = mask[top : top + height + 1, left : left + width + 1]
    contours = cv2.findContours(cropped, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top))[0]
    polygons = [cv2.approxPolyDP(contour, tolerance, True) for contour in contours]
    if scale is not None:
        polygons = [((polygon + 0.5) * scale).astype(int) for polygon in polygons]
    return "".join(f"M{' '.join(map(str, polygon.ravel().tolist()))}Z" for polygon in polygons)
