"""A training example: one preprocessed slice with its masks, and the border weights derived from a mask."""

from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

import cv2
import numpy as np

ArrayT = TypeVar("ArrayT")


class Example(NamedTuple, Generic[ArrayT]):
    """Arrays of shape (size, size), or (slices, size, size) for a stack.

    They are NumPy uint8 in the cache, and JAX floats from 0 to 1 after augmentation.
    """

    image: ArrayT
    masks: Mapping[str, ArrayT] = {}  # by class, the fraction of each pixel that it covers; absent if unlabelled
    unknown: Mapping[str, ArrayT] = {}  # by target, the unlabelled pixels; absent if there are none

    def map(self, transform: Callable[[ArrayT], ArrayT]) -> "Example[ArrayT]":
        """Applies `transform` to the image and to every mask."""
        masks = {name: transform(mask) for name, mask in self.masks.items()}
        unknown = {name: transform(mask) for name, mask in self.unknown.items()}
        return Example(transform(self.image), masks, unknown)


def compute_border_weights(mask: np.ndarray, sigma: float = 5.0) -> np.ndarray:
    """Returns U-Net's weight term for the gaps between the lesions of the 2D boolean `mask`, scaled to uint8.

    The term is exp(-(d1 + d2)^2 / (2 sigma^2)), where d1 and d2 are the distances in pixels to the two nearest lesions.
    It is 0 inside lesions, and everywhere if there are fewer than two.
    """
    component_count, components, boxes, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    nearest, second_nearest = np.full((2, *mask.shape), np.inf)
    margin = round(4 * sigma)  # beyond it the term rounds to 0
    for label in range(1, component_count):
        left, top, width, height = boxes[label, :4]
        roi = np.s_[max(top - margin, 0) : top + height + margin, max(left - margin, 0) : left + width + margin]
        background = (components[roi] != label).astype(np.uint8)
        distance = cv2.distanceTransform(background, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        # OpenCV's last bit varies with memory alignment. Squared distances are integers, so rounding is reproducible.
        distance = np.sqrt(np.rint(distance.astype(float) ** 2))
        second_nearest[roi] = np.minimum(second_nearest[roi], np.maximum(nearest[roi], distance))
        nearest[roi] = np.minimum(nearest[roi], distance)
    return np.rint(255 * ~mask * np.exp(-((nearest + second_nearest) ** 2) / (2 * sigma**2))).astype(np.uint8)
