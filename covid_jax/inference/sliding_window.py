"""Sliding-window inference with Gaussian weights for 3D networks. It streams: only a few slabs of slices are held."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import cv2
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from covid_jax.ct.geometry import find_nearest_indices
from covid_jax.data.stacks import stream_stacks
from covid_jax.errors import UserError
from covid_jax.settings import Config

SIGMA_FRACTION = 1 / 8  # the Gaussian's standard deviation over the window's length, as in nnU-Net


def plan_windows(length: int, window: int, overlap: float, divisor: int) -> tuple[np.ndarray, np.ndarray]:
    """Covers an axis of `length` with windows. Returns their starts, and (windows, `window`) weights that sum to 1.

    The starts are multiples of `divisor`, the network's total stride, so that every window is downsampled as a whole
    pass would be. The last window may therefore extend past `length`.
    """
    last_start = math.ceil(max(length - window, 0) / divisor)
    step = max(int(window * (1 - overlap) / divisor), 1)
    starts = divisor * np.linspace(0, last_start, math.ceil(last_start / step) + 1).round().astype(int)
    gaussian = np.exp(-0.5 * ((np.arange(window) - (window - 1) / 2) / (SIGMA_FRACTION * window)) ** 2)
    indices = starts[:, None] + np.arange(window)
    totals = np.bincount(indices.ravel(), np.tile(gaussian, len(starts)))
    return starts, (gaussian / totals[indices]).astype(np.float32)


def predict_slabs(
    predict_patches: Callable[[Array], Array], slabs: Array, class_count: int, starts: np.ndarray, weights: np.ndarray
) -> Array:
    """Tiles (N, slices, size, size, 1) `slabs` in-plane by the result of `plan_windows`, and blends the outputs."""
    window_shape = (*slabs.shape[:2], weights.shape[1], weights.shape[1], 1)

    def add_window(total: Array, index_pair: Array) -> tuple[Array, None]:
        corner = (0, 0, *jnp.asarray(starts)[index_pair], 0)
        output = predict_patches(lax.dynamic_slice(slabs, corner, window_shape))
        output *= jnp.outer(*jnp.asarray(weights)[index_pair])[..., None]
        return lax.dynamic_update_slice(total, lax.dynamic_slice(total, corner, output.shape) + output, corner), None

    index_pairs = jnp.array(list(np.ndindex(len(starts), len(starts))))
    return lax.scan(add_window, jnp.zeros((*slabs.shape[:-1], class_count)), index_pairs)[0]


def predict_volume(
    predict: Callable[[Iterable[np.ndarray]], Iterator[np.ndarray]],
    images: Iterable[np.ndarray],
    positions_mm: np.ndarray,
    patch: Config,
    depth_divisor: int,
) -> Iterator[np.ndarray]:
    """Yields uint8 (size, size, classes) probabilities for each of `images`, which lie at ascending `positions_mm`.

    `predict` maps slabs of `patch.depth` images to probabilities from 0 to 1. As in training, a slab has the nearest
    image every `patch.spacing_mm`. The outputs are interpolated linearly back to `positions_mm`.
    """
    if np.isnan(positions_mm).any():
        raise UserError("A 3D model needs a volume with voxel spacing. Pass --spacing for a volume, or use a 2D model.")
    coordinates = (positions_mm - positions_mm[0]) / patch["spacing_mm"]
    starts, weights = plan_windows(math.ceil(coordinates[-1]) + 1, patch["depth"], patch["overlap"], depth_divisor)
    stacks = map(partial(find_nearest_indices, coordinates), starts[:, None] + np.arange(weights.shape[1]))
    outputs = _blend_slabs(predict(map(np.stack, stream_stacks(images, stacks))), starts, weights)
    pairs = stream_stacks(outputs, ([math.floor(coordinate), math.ceil(coordinate)] for coordinate in coordinates))
    for (lower, upper), fraction in zip(pairs, coordinates % 1, strict=True):
        blended = cv2.addWeighted(lower, 255 * (1 - fraction), upper, 255 * fraction, 0, dtype=cv2.CV_8U)
        yield blended.reshape(lower.shape)


def _blend_slabs(slabs: Iterable[np.ndarray], starts: np.ndarray, weights: np.ndarray) -> Iterator[np.ndarray]:
    """Yields each slice's weighted sum over the overlapping `slabs`, as soon as no later slab covers it."""
    overlap = None
    for slab, slice_weights, step in zip(slabs, weights, [*np.diff(starts), weights.shape[1]], strict=True):
        total = slab * slice_weights[:, None, None, None]
        if overlap is not None:
            total[: len(overlap)] += overlap
        yield from total[:step]
        overlap = total[step:]
