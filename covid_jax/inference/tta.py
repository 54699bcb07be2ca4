"""Test-time augmentation and smoothing across slices, in millimetres so that slice thickness does not change masks."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import cv2
import numpy as np

from covid_jax.ct.preprocess import SliceTransform
from covid_jax.ct.scan import Volume

SliceOutputs = Iterator[tuple[np.ndarray, SliceTransform]]  # per slice: uint8 (size, size, classes) probabilities
TRUNCATE_SIGMAS = 2.5  # radius of the Gaussian kernel
THICK_SLICE_RANGE_MM = (4, 12.5)  # too thick for smoothing to act, yet near enough to show the same lesions
LESION_CHANNEL, LUNG_CHANNEL = 0, 1


def apply_flip_tta(
    predict_images: Callable[[Iterable[np.ndarray]], Iterator[np.ndarray]],
    images: Iterable[np.ndarray],
    *,
    alternate: bool,
) -> Iterator[np.ndarray]:
    """Yields, for each (size, size, channels) image, the mean of the predictions for it and for its horizontal flip.

    With `alternate`, each image is predicted once and every second one is flipped. `smooth_across_slices` then averages
    both views at no extra cost.
    """
    if alternate:
        outputs = predict_images(_flip_image(image) if index % 2 else image for index, image in enumerate(images))
        for index, output in enumerate(outputs):
            yield _flip_image(output) if index % 2 else output
    else:
        outputs = predict_images(view for image in images for view in (image, _flip_image(image)))
        for original, flipped in zip(outputs, outputs, strict=True):
            yield cv2.addWeighted(original, 0.5, cv2.flip(flipped, 1), 0.5, 0).reshape(original.shape)


def smooth_across_slices(
    predict_slices: Callable[[Iterable[np.ndarray], np.ndarray], SliceOutputs], scan: Volume, sigma_mm: float
) -> SliceOutputs:
    """Averages thin slices into slabs, predicts those, and yields for each slice a Gaussian mean of the slabs' outputs.

    `sigma_mm` is the Gaussian's standard deviation. `predict_slices` takes slices in HU, which it must crop all alike,
    and their positions as `get_slice_positions` defines them.
    """
    positions_mm = scan.grid.axial_offsets * scan.grid.spacing[0]
    slabs = group_into_slabs(positions_mm, sigma_mm)
    centres_mm = np.array([positions_mm[slab].mean() for slab in slabs])
    known_centres_mm = np.where(scan.grid.has_spacing, centres_mm, np.nan)
    outputs = enumerate(predict_slices((_average_slices(scan.hu[slab]) for slab in slabs), known_centres_mm))
    window: dict[int, tuple[np.ndarray, SliceTransform]] = {}  # the outputs under the kernel, by slab index
    radius_mm = TRUNCATE_SIGMAS * sigma_mm
    for position_mm in positions_mm:
        start, stop = np.searchsorted(centres_mm, [position_mm - radius_mm, position_mm + radius_mm])
        window = {index: output for index, output in window.items() if index >= start}
        while stop - 1 not in window:
            window.update([next(outputs)])
        weights = np.exp(-0.5 * ((centres_mm[start:stop] - position_mm) / sigma_mm) ** 2)
        mean = np.zeros(window[start][0].shape, np.float32)
        for index, weight in enumerate(weights / weights.sum(), start=start):
            cv2.addWeighted(window[index][0], weight, mean, 1, 0, mean, cv2.CV_32F)
        yield cv2.convertScaleAbs(mean), window[start + weights.argmax()][1]


def suppress_partial_volume(outputs: SliceOutputs, scan: Volume) -> SliceOutputs:
    """Removes false lesions from thick slices through a lung's apex or base, where air and tissue mix to ground glass.

    Where the lung ends in one adjacent slice, the lesion probability is capped by that in the other adjacent slice.
    """
    thicknesses = scan.grid.thicknesses
    thick_slices = (THICK_SLICE_RANGE_MM[0] <= thicknesses) & (thicknesses <= THICK_SLICE_RANGE_MM[1])
    lagging, current, leading = itertools.tee(outputs, 3)
    previous = itertools.chain([None], lagging)
    following = itertools.chain(itertools.islice(leading, 1, None), [None])
    for above, (output, transform), below, is_thick in zip(previous, current, following, thick_slices, strict=False):
        if is_thick and above and below:
            output = output.copy()
            for outer, inner in ((above[0], below[0]), (below[0], above[0])):
                at_surface = (outer[..., LUNG_CHANNEL] < 128) & (inner[..., LUNG_CHANNEL] >= 128)
                limit = cv2.dilate(np.ascontiguousarray(inner[..., LESION_CHANNEL]), np.ones((7, 7), np.uint8))
                np.minimum(output[..., LESION_CHANNEL], limit, out=output[..., LESION_CHANNEL], where=at_surface)
        yield output, transform


def group_into_slabs(positions_mm: np.ndarray, thickness_mm: float) -> list[slice]:
    """Splits the ascending `positions_mm` into index ranges that each span less than `thickness_mm`."""
    slabs, start = [], 0
    while start < len(positions_mm):
        stop = int(np.searchsorted(positions_mm, positions_mm[start] + 0.99 * thickness_mm))
        slabs.append(slice(start, stop))
        start = stop
    return slabs


def _flip_image(image: np.ndarray) -> np.ndarray:
    return cv2.flip(image, 1).reshape(image.shape)  # OpenCV drops a channel axis of length 1


def _average_slices(slices: np.ndarray) -> np.ndarray:
    return slices[0] if len(slices) == 1 else slices.mean(axis=0, dtype=np.float32)
