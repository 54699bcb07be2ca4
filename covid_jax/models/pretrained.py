"""Loads ImageNet weights in timm's layout, from the Hugging Face Hub or a safetensors file."""

from collections.abc import Iterable
from pathlib import Path

import flax.linen as nn
import numpy as np
import safetensors
from flax import traverse_util

from covid_jax.backend import PyTree
from covid_jax.errors import UserError, format_error

TORCH_NAMES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}
RGB_CHANNEL_COUNT = 3


class ArchitectureError(ValueError):
    """A checkpoint's layers or shapes differ from the network's."""


def load_pretrained_weights(network: nn.Module, source: str, variables: PyTree) -> PyTree:
    """Returns `variables` with the layers in `network.get_timm_names()` read from `source`, a Hub id or a file."""
    if not hasattr(network, "get_timm_names"):
        raise UserError(f"pretrained is '{source}', but {type(network).__name__} defines no get_timm_names().")
    timm_names = network.get_timm_names()
    flat_variables = traverse_util.flatten_dict(variables)
    try:
        with safetensors.safe_open(_resolve_checkpoint_path(source), "numpy") as checkpoint:
            _check_architecture(checkpoint.keys(), set(timm_names.values()))
            for path, initial in flat_variables.items():
                if layer_name := timm_names.get("/".join(path[1:-1])):
                    tensor = checkpoint.get_tensor(f"{layer_name}.{TORCH_NAMES[path[-1]]}")
                    flat_variables[path] = _convert_tensor(tensor, initial)
    except ArchitectureError as error:
        raise UserError(
            f"The pretrained weights '{source}' do not match the network's encoder: {error}. "
            "Give weights of the architecture that model.name and model.encoder select."
        ) from error
    except Exception as error:  # the exceptions of the Hub client and of safetensors share no narrower base class
        raise UserError(
            f"Cannot load the pretrained weights '{source}' ({format_error(error)}). Give a local "
            "safetensors file as --config.pretrained=FILE, or train from scratch with --config.pretrained=None."
        ) from error
    return traverse_util.unflatten_dict(flat_variables)


def _check_architecture(tensor_names: Iterable[str], expected_layers: set[str]) -> None:
    """Rejects surplus layers in the network's stages too, or ResNet-18 would load a subset of ResNet-34."""
    stages = {name.split(".")[0] for name in expected_layers}
    stored_layers = {name.rpartition(".")[0] for name in tensor_names if name.split(".")[0] in stages}
    if missing_layers := expected_layers - stored_layers:
        raise ArchitectureError(f"they lack the layer {min(missing_layers)}")
    if surplus_layers := stored_layers - expected_layers:
        raise ArchitectureError(f"they have the additional layer {min(surplus_layers)}")


def _resolve_checkpoint_path(source: str) -> str:
    if source.endswith(".safetensors") or Path(source).is_file():
        return source
    from huggingface_hub import hf_hub_download

    return hf_hub_download(source, "model.safetensors")


def _convert_tensor(tensor: np.ndarray, initial: np.ndarray) -> np.ndarray:
    """Fits a PyTorch `tensor` to the shape of `initial`: keeps its first filters, and zero-fills inputs after RGB."""
    has_too_few_inputs = tensor.ndim == 4 and RGB_CHANNEL_COUNT != tensor.shape[1] < initial.shape[2]
    if tensor.ndim == 4:  # OIHW to HWIO. With fewer input channels, scaling preserves the layer's gain.
        tensor = tensor.transpose(2, 3, 1, 0) * max(tensor.shape[1] / initial.shape[2], 1) ** 0.5
    if has_too_few_inputs or initial.shape[-1] > tensor.shape[-1] or initial.shape[:-2] != tensor.shape[:-2]:
        raise ArchitectureError(f"a tensor of shape {tensor.shape} does not fit a parameter of shape {initial.shape}")
    overlap = tuple(slice(min(sizes)) for sizes in zip(tensor.shape, initial.shape, strict=True))
    converted = np.zeros_like(initial)
    converted[overlap] = tensor[overlap]
    return converted
