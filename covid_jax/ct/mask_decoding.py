"""Converts a mask file's stored values to integer labels, whether they are labels, colours, alpha or probabilities.

A soft mask has intermediate values along its edges, from JPEG compression, interpolation or a network's output.
"""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from covid_jax.errors import UserError, format_list

MAX_SMALL_LABEL = 8  # values up to this are labels, since no program renders a soft edge with so few levels
LUMA_WEIGHTS = np.array([19595, 38470, 7471])  # in units of 2**-16, as in Pillow's conversion of RGB to grayscale
KERNEL_3X3 = np.ones((3, 3), np.uint8)
SOFT_LABELS_ERROR = (
    "The mask {} has several labels with soft edges, which cannot be separated. "
    "Save it as PNG or NIfTI, and resize it only with nearest-neighbour interpolation."
)


class DecodedLabels(NamedTuple):
    labels: np.ndarray  # unsigned (slices, rows, columns)
    soft_levels: tuple[float, ...] = ()  # if a soft mask was thresholded to 1: the values that a user may call it


def decode_labels(values: np.ndarray, path: Path, *, lossy: bool = False, exact: bool = False) -> DecodedLabels:
    """Decodes `values` (slices, rows, columns[, RGBA]) of the file `path`, or raises UserError if they are ambiguous.

    `lossy` means that the file is a JPEG. `exact` means that unsigned values are known to be labels.
    """
    if values.ndim == 4:
        return _decode_rgba(values[0], path, lossy)
    low, high = float(values.min()), float(values.max())
    if max(high, -low) < 1e-6:
        return DecodedLabels(np.zeros(values.shape, np.uint8))
    is_unsigned, is_small = values.dtype.kind == "u", high <= MAX_SMALL_LABEL
    if is_unsigned and not lossy and (exact or is_small or all(_is_binary(image, high) for image in values)):
        return DecodedLabels(values)
    if lossy and is_small:
        raise UserError(f"The mask {path} has values up to {high:g}, which JPEG does not preserve. Save it as PNG.")
    sample = _sample_slices(values, high)
    if low < -0.5 * high or _is_textured(sample, high):
        raise UserError(
            f"The mask {path} looks like an image: its values range from {low:g} to {high:g}, "
            "but a mask has 0 and a few positive labels. Check that images and masks are not swapped."
        )
    if lossy or _has_soft_edges(sample):
        return _threshold_soft_mask(values, sample, high, path)
    if is_unsigned:
        return DecodedLabels(values)
    # Rounding removes the quantization noise of scaled storage.
    levels = np.unique(np.concatenate([np.unique((image / high).round(2)) for image in values]))
    if np.isin(levels, (0, 1)).all():
        return DecodedLabels((values > high / 2).view(np.uint8), (high,))
    if len(levels) > MAX_SMALL_LABEL and 0.5 < high <= 1.5:  # probabilities
        return _threshold_soft_mask(values, sample, high, path)
    level_list = format_list(f"{level * high + 0:.3g}" for level in levels)
    raise UserError(f"The mask {path} contains the values {level_list}. Save its labels as integers from 0 to 65535.")


def _decode_rgba(image: np.ndarray, path: Path, lossy: bool) -> DecodedLabels:
    """A colour's label is its gray level, so that it has the same label in every file."""
    rgb, alpha = image[..., :3], image[..., 3]
    is_one_colour = (rgb == rgb[0, 0]).all() or not rgb[alpha > 0].any()
    if is_one_colour and (np.ptp(alpha) or not alpha.any()):
        return decode_labels(alpha[None], path)
    if np.ptp(alpha):
        rgb = np.rint(rgb * (alpha[..., None] / alpha.max())).astype(image.dtype)
    brightness = rgb.max(axis=-1)
    if (rgb == brightness[..., None]).all():
        return decode_labels(brightness[None], path, lossy=lossy)
    if not lossy and (brightness.max() <= MAX_SMALL_LABEL or not _has_soft_edges(brightness[None].astype(np.float32))):
        # The luma of a small label in one channel would round to 0.
        labels = np.where(brightness < 64, brightness, (rgb @ LUMA_WEIGHTS + 2**15) >> 16).astype(image.dtype)
        decoded = decode_labels(labels[None], path)
        if decoded.soft_levels or len(np.unique(labels)) == len(np.unique(rgb @ (1 << np.array([0, 16, 32])))):
            return decoded
        raise UserError(f"The mask {path} has different colours with the same gray level. Save its labels as integers.")
    # A soft mask must have one colour: project each pixel on it, and reject regions with a large residual.
    foreground = brightness > brightness.max() / 2
    interior = _erode(foreground, 5)
    colour = np.median(rgb[interior if interior.any() else foreground], axis=0)
    projection = rgb @ colour / max(colour @ colour, 1)
    residual = np.linalg.norm(rgb - projection[..., None] * colour, axis=-1)
    if _erode(residual > 0.3 * np.linalg.norm(colour), 5).any():
        raise UserError(SOFT_LABELS_ERROR.format(path))
    decoded = decode_labels(np.rint(projection * colour.max()).astype(np.float32)[None], path, lossy=True)
    return DecodedLabels(decoded.labels, (*decoded.soft_levels, colour @ LUMA_WEIGHTS / 2**16))


def _threshold_soft_mask(values: np.ndarray, sample: np.ndarray, high: float, path: Path) -> DecodedLabels:
    """Thresholds one soft label at half of its level, which is estimated from the flat regions of `sample`."""
    is_probability, support = high <= 1.5, sample > 0.15 * high
    full_scale = 1.0 if is_probability else 255.0 if high <= 300 else 65535.0
    gradient = np.stack([cv2.morphologyEx(image, cv2.MORPH_GRADIENT, KERNEL_3X3) for image in sample])
    is_flat = (gradient <= (1e-3 if is_probability else 0.06) * high) & support
    flat_values = sample[is_flat]
    top_values = flat_values[flat_values > 0.8 * min(flat_values.max(initial=0), full_scale)]
    plateau = float(np.median(top_values)) if len(top_values) >= 9 else None
    if is_probability and high <= 0.5 and not plateau:
        raise UserError(f"The mask {path} contains only values up to {high:.2g}. Save it with the values 0 and 1.")
    is_full_scale = high > full_scale / 2 if is_probability or not plateau else 0.9 < plateau / full_scale < 1.1
    level = full_scale if is_full_scale else plateau or high
    foreground = sample > level / 2
    interior = np.concatenate([image[_erode(mask, 7)] for image, mask in zip(sample, support, strict=True)])
    has_second_label = not is_probability and (
        np.sum(interior < 0.5 * level) > max(0.15 * len(interior), 8)
        or (plateau and high > 1.5 * plateau)
        or np.sum(is_flat & _drop_seeded_components(support, foreground)) > 8  # a blurred dot is dim, but not flat
    )
    if has_second_label or len(flat_values) - len(top_values) > max(0.02 * foreground.sum(), 16):
        raise UserError(SOFT_LABELS_ERROR.format(path))
    return DecodedLabels((values > level / 2).view(np.uint8), (1, 255, level) if is_full_scale else (level,))


def _drop_seeded_components(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Returns the 2D connected components of `mask` that contain no pixel of `seeds`."""
    components = (np.asarray(cv2.connectedComponents(image.view(np.uint8))[1]) for image in mask)
    return mask & ~np.stack([np.isin(ids, ids[seed]) for ids, seed in zip(components, seeds, strict=True)])


def _is_binary(image: np.ndarray, high: float) -> bool:
    return np.count_nonzero(image) == np.count_nonzero(image == int(high))


def _sample_slices(values: np.ndarray, high: float) -> np.ndarray:
    """Returns about 32 non-empty slices as float32, including the one with the maximum. Faint noise is set to 0."""
    maxima = values.max(axis=(1, 2))
    indices = np.flatnonzero(maxima > high / 1000)
    sample = values[np.union1d(indices[:: len(indices) // 32 + 1], [maxima.argmax()])].astype(np.float32)
    return sample * (sample > high / 1000)


def _is_textured(sample: np.ndarray, high: float) -> bool:
    """Returns True if many mid-gray pixels are local extrema along their row, as in image noise but not on an edge."""
    centre, is_mid_gray = sample[..., 1:-1], (sample > 0.15 * high) & (sample < 0.55 * high)
    extrema = ((centre - sample[..., :-2]) * (centre - sample[..., 2:]) > 0) & is_mid_gray[..., 1:-1]
    # The image may have been multiplied by a mask, so the nonzero interior is also tested alone.
    interior = np.stack([_erode(image > 0, 3) & (image > 0.15 * high) for image in sample])[..., 1:-1]
    return bool(extrema.sum() > 0.03 * sample.size or np.sum(extrema & interior) > max(0.1 * interior.sum(), 20))


def _has_soft_edges(sample: np.ndarray) -> bool:
    """Returns True if values increase inwards along much of the boundary. Labels do so only where two of them meet."""
    boundary = (sample > 0) & ~np.stack([_erode(image > 0, 3) for image in sample])
    is_increasing = np.stack([cv2.dilate(image, KERNEL_3X3) > image + 0.002 * image.max() for image in sample])
    if not boundary.any():  # probabilities need not reach 0
        return bool(sample.max() <= 1.5)
    level_count = len(np.unique(sample[sample > 0]))
    is_enumeration = sample.max() < 64 and level_count > sample.max() / 2 and not (sample % 1).any()
    return level_count > 2 and not is_enumeration and is_increasing[boundary].mean() > 0.4


def _erode(mask: np.ndarray, kernel_size: int) -> np.ndarray:
    return cv2.erode(mask.view(np.uint8), np.ones((kernel_size, kernel_size), np.uint8)).view(bool)
