"""Visual explanations of a classifier's output: saliency maps, patch votes or capsule reconstructions."""

from collections.abc import Callable, Sequence
from functools import partial

import cv2
import jax
import numpy as np
from flax import linen as nn

from covid_jax import backend
from covid_jax.backend import PyTree
from covid_jax.models.capsnet import CapsNet

IMAGE_SIZE = 224
POSITIVE_BGR, NEGATIVE_BGR = (30, 40, 255), (255, 130, 30)
CHANNEL_TITLES = {"image": "the CT slice", "mask": "the lesion mask"}
Renderer = Callable[[PyTree, np.ndarray], np.ndarray]  # (variables, network input) -> BGR image
CompiledFunction = Callable[[PyTree, np.ndarray], PyTree]  # of (variables, one (size, size, channels) input)


def create_explainer(network: nn.Module, channels: Sequence[str]) -> tuple[str, Renderer]:
    """Returns the caption and the renderer of the explanation that suits `network`, whose inputs are `channels`."""
    input_caption = f"The classifier's input is {' beside '.join(CHANNEL_TITLES[name] for name in channels)}."

    def apply_network(variables: PyTree, inputs: jax.Array) -> PyTree:
        return network.apply(variables, inputs[None], train=False, mutable="heads")

    if isinstance(network, CapsNet):
        caption = f"{input_caption} On the right is its reconstruction from the longer capsule."
        return caption, partial(_render_reconstruction, backend.jit(apply_network))
    if getattr(network, "patch", None):
        caption = f"{input_caption} Each patch's vote: red for the positive class, blue against."
        return caption, partial(_render_patch_votes, backend.jit(apply_network))
    compute_gradient = jax.grad(lambda variables, inputs: apply_network(variables, inputs)[0].sum(), argnums=1)
    caption = f"{input_caption} Saliency: red where a change of the input would move the probability most."
    return caption, partial(_render_saliency, backend.jit(compute_gradient))


def _render_saliency(compute_gradient: CompiledFunction, variables: PyTree, inputs: np.ndarray) -> np.ndarray:
    magnitude = np.abs(np.asarray(compute_gradient(variables, inputs))).sum(axis=-1)
    heatmap = cv2.GaussianBlur(magnitude, (0, 0), len(inputs) / 64)
    return _overlay_heatmap(inputs, _resize_for_display(heatmap / max(heatmap.max(), 1e-12)) ** 2)


def _render_patch_votes(apply_network: CompiledFunction, variables: PyTree, inputs: np.ndarray) -> np.ndarray:
    logits = np.asarray(apply_network(variables, inputs)[0])
    votes = np.where(logits > 0, 0.5, -0.5).astype(np.float32).reshape(round(logits.size**0.5), -1)
    return _overlay_heatmap(inputs, _resize_for_display(votes, cv2.INTER_NEAREST))


def _render_reconstruction(apply_network: CompiledFunction, variables: PyTree, inputs: np.ndarray) -> np.ndarray:
    logits, collections = apply_network(variables, inputs)
    reconstruction = np.asarray(collections["heads"]["capsules"][0]["reconstructions"])[0, int(logits[0, 0] > 0)]
    images = [*np.moveaxis(inputs, -1, 0), reconstruction[..., -1]]
    row = np.hstack([_resize_for_display(image, cv2.INTER_NEAREST) for image in images])
    return np.dstack([255 * row] * 3).astype(np.uint8)


def _resize_for_display(image: np.ndarray, interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
    return cv2.resize(np.ascontiguousarray(image), (IMAGE_SIZE, IMAGE_SIZE), interpolation=interpolation)


def _overlay_heatmap(inputs: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Returns the channels of `inputs` side by side, tinted red where `heatmap` nears 1 and blue near -1."""
    background = 255 * np.hstack([_resize_for_display(channel) for channel in np.moveaxis(inputs, -1, 0)])[..., None]
    heatmap = np.tile(heatmap, inputs.shape[-1])
    color, opacity = np.where(heatmap[..., None] > 0, POSITIVE_BGR, NEGATIVE_BGR), 0.75 * np.abs(heatmap)[..., None]
    return ((1 - opacity) * background + opacity * color).astype(np.uint8)
