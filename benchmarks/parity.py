"""Numerical parity with PyTorch libraries, which are too large to install for the tests."""

from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download

from benchmarks.processes import get_peer_command, measure_process
from covid_jax.backend import PyTree
from covid_jax.models.pretrained import load_pretrained_weights
from covid_jax.models.resnet import ARCHITECTURES, ResNetEncoder, ResNetUNet
from covid_jax.models.unet import VGG11, VggUNet


def check_vgg_features(directory: Path) -> None:
    """Asserts that `VGG11` computes timm's features from the same checkpoint of random weights."""
    measure_process(*get_peer_command("vgg_features.py"), directory)
    tensors = safetensors.numpy.load_file(directory / "vgg.safetensors")
    image, expected = (tensors[name].transpose(0, 2, 3, 1) for name in ("image", "expected"))
    variables = _load_variables(VggUNet(), str(directory / "vgg.safetensors"), image[..., :1])
    actual = jax.jit(VGG11(1.0).apply)({"params": variables["params"]["encoder"]}, image)[-1]
    relative_error = np.abs(actual - expected).max() / expected.max()
    assert relative_error < 1e-4, relative_error
    print(f"VGG-11 features differ from timm's by at most {relative_error:.1e} of the largest feature.")


def check_resnet_features(directory: Path) -> None:
    """Asserts that `ResNetEncoder` computes timm's five feature maps from each architecture's ImageNet weights."""
    checkpoints = {name: hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors") for name in ARCHITECTURES}
    arguments = (f"{name}={path}" for name, path in checkpoints.items())
    measure_process(*get_peer_command("resnet_features.py"), directory, *arguments)
    for name, checkpoint in checkpoints.items():
        tensors = safetensors.numpy.load_file(directory / f"{name}.safetensors")
        image, *expected_maps = (tensors[key].transpose(0, 2, 3, 1) for key in ("image", *"01234"))
        variables = _load_variables(ResNetUNet(encoder=name), checkpoint, image)
        encoder_variables = {collection: tree["resnet"] for collection, tree in variables.items()}
        actual_maps = jax.jit(partial(ResNetEncoder(name).apply, train=False))(encoder_variables, image)
        relative_error = max(
            np.abs(actual - expected).max() / expected.max()
            for actual, expected in zip(actual_maps, expected_maps, strict=True)
        )
        assert relative_error < 1e-4, (name, relative_error)
        print(f"{name} features differ from timm's by at most {relative_error:.1e} of their stage's largest feature.")


def _load_variables(network: nn.Module, source: str, image: np.ndarray) -> PyTree:
    """Returns the variables of `network` with the pretrained layers from `source`, and zeros elsewhere."""
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), image, train=False))
    return load_pretrained_weights(network, source, jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), shapes))
