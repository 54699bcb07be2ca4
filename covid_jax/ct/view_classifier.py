"""A small CNN that tells axial CT slices from coronal and sagittal ones, and from projections such as radiographs.

It runs in NumPy, because compiling it would take longer than running it. `recipes.views` trains it.
"""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

if TYPE_CHECKING:
    import jax

Array = TypeVar("Array", np.ndarray, "jax.Array")

WEIGHTS_PATH = Path(__file__).parents[1] / "bundled" / "views.safetensors"
VIEWS = ("axial", "coronal", "sagittal", "projection")
INPUT_SIZE, KERNEL_SIZE = 64, 4
CHANNELS = (16, 16, 32, 64)  # of the convolutions, each of which halves the resolution


def classify_view(gray: np.ndarray) -> str:
    """Returns the one of VIEWS that the uint8 image `gray` shows. It is "axial" unless another one is almost sure."""
    weights = load_bundled_weights()
    logits = compute_logits(weights, preprocess_image(gray)[None], convolve_stride2)
    return VIEWS[1 + logits[0, 1:].argmax()] if compute_non_axial_log_odds(logits) > weights["threshold"] else VIEWS[0]


def preprocess_image(gray: np.ndarray) -> np.ndarray:
    """Resizes the uint8 image `gray` to float32 (INPUT_SIZE, INPUT_SIZE, 1), with zero mean and unit variance."""
    image = cv2.resize(gray, (INPUT_SIZE, INPUT_SIZE), interpolation=cv2.INTER_AREA)
    mean, stddev = (value.item() for value in cv2.meanStdDev(image))
    return (image[..., None].astype(np.float32) - mean) / (stddev + 1)


def compute_logits(weights: Mapping[str, Array], images: Array, convolve: Callable[[Array, Array], Array]) -> Array:
    """Maps a batch of preprocessed `images` to (N, VIEWS) logits. `convolve` is `convolve_stride2` or its JAX peer."""

    def apply_bias_and_relu(x: Array, layer: str) -> Array:
        x = x + weights[f"{layer}.bias"]
        return x * (x > 0)

    x = images
    for index in range(len(CHANNELS)):
        x = apply_bias_and_relu(convolve(x, weights[f"conv{index}.kernel"]), f"conv{index}")
    x = apply_bias_and_relu(x.reshape(len(x), -1) @ weights["hidden.kernel"], "hidden")
    return x @ weights["output.kernel"] + weights["output.bias"]


def compute_non_axial_log_odds(logits: np.ndarray) -> np.ndarray:
    """Returns log(P(not axial) / P(axial)) for each row of the (N, VIEWS) `logits`."""
    return np.logaddexp.reduce(logits[:, 1:], axis=1) - logits[:, 0]


def convolve_stride2(x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Convolves the NHWC array `x` with the 4 x 4 HWIO `kernel`, at stride 2 and with a zero padding of 1."""
    patches = sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), kernel.shape[:3], (1, 2, 3))
    return np.tensordot(patches[:, ::2, ::2, 0], kernel, 3)


@cache
def load_bundled_weights() -> dict[str, np.ndarray]:
    """Returns the layers' parameters, and as "threshold" the log-odds above which an image is not axial."""
    return load_file(WEIGHTS_PATH)
