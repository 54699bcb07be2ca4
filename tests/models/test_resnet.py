"""The ResNet encoders, from random checkpoints in timm's layout at a width of 1/16."""

import re
from functools import cache, partial

import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view

from covid_jax import models
from covid_jax.errors import UserError
from covid_jax.models.pretrained import load_pretrained_weights
from covid_jax.models.resnet import ResNet18, ResNetEncoder, ResNetUNet
from covid_jax.settings import load_config
from tests.builders import REPOSITORY_ROOT

IMAGE = np.random.default_rng(0).random((1, 32, 32, 3), np.float32)  # a slice and two neighbours
BLOCK_COUNTS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3), "resnet50": (3, 4, 6, 3)}


def extract_windows(x, size, stride):
    padded = np.pad(x, ((0, 0), (size // 2,) * 2, (size // 2,) * 2))
    return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]


def compute_reference(architecture):
    """Returns random tensors by timm's names, and the (C, H, W) feature maps that they give for `IMAGE`."""
    rng, tensors = np.random.default_rng(0), {}

    def apply_layer(x, conv_name, norm_name, features, size, stride=1):
        weight = rng.standard_normal((features, len(x), size, size), np.float32) / np.float32(size * len(x) ** 0.5)
        scale, bias, mean, variance = statistics = rng.uniform(0.5, 1, (4, features)).astype(np.float32)
        tensors[f"{conv_name}.weight"] = weight
        for name, values in zip(("weight", "bias", "running_mean", "running_var"), statistics, strict=True):
            tensors[f"{norm_name}.{name}"] = values
        y = np.einsum("ihwab,oiab->hwo", extract_windows(x, size, stride), weight)
        return ((y - mean) / np.sqrt(variance + 1e-5) * scale + bias).transpose(2, 0, 1)

    rgb = ((IMAGE[0, ..., :1] - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)
    feature_maps = [apply_layer(rgb, "conv1", "bn1", 4, 7, 2).clip(0)]
    x = extract_windows(feature_maps[0], 3, 2).max(axis=(3, 4))
    for stage, block_count in enumerate(BLOCK_COUNTS[architecture]):
        for block in range(block_count):
            name, features, stride = f"layer{stage + 1}.{block}", 4 << stage, 2 if stage and not block else 1
            basic, bottleneck = (
                [(features, 3, stride), (features, 3)],
                [(features, 1), (features, 3, stride), (4 * features, 1)],
            )
            y = x
            for number, arguments in enumerate(bottleneck if architecture == "resnet50" else basic, start=1):
                y = apply_layer(y.clip(0), f"{name}.conv{number}", f"{name}.bn{number}", *arguments)
            if x.shape != y.shape:
                x = apply_layer(x, f"{name}.downsample.0", f"{name}.downsample.1", len(y), 1, stride)
            x = (x + y).clip(0)
        feature_maps.append(x)
    return tensors, feature_maps


def save_checkpoint(architecture, directory):
    path = str(directory / f"{architecture}.safetensors")
    safetensors.numpy.save_file(compute_reference(architecture)[0] | {"fc.bias": np.zeros(1000, np.float32)}, path)
    return path


@cache
def make_variables(network):
    shapes = jax.eval_shape(partial(network.init, train=False), jax.random.key(0), IMAGE)
    return jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), shapes)


@pytest.mark.parametrize("architecture", BLOCK_COUNTS)
def test_encoder_features_match_a_numpy_reference_that_ignores_further_channels(architecture, tmp_path):
    network = ResNetUNet(1 / 16, encoder=architecture)
    variables = load_pretrained_weights(network, save_checkpoint(architecture, tmp_path), make_variables(network))
    encode = jax.jit(partial(ResNetEncoder(architecture, 1 / 16).apply, train=False))
    feature_maps = encode({collection: tree["resnet"] for collection, tree in variables.items()}, IMAGE)
    for actual, expected in zip(feature_maps, compute_reference(architecture)[1], strict=True):
        np.testing.assert_allclose(actual[0].transpose(2, 0, 1), expected, atol=1e-4 * expected.max())


def test_the_documented_custom_network_loads_pretrained_weights(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/extending.md").read_text(), re.DOTALL)
    (tmp_path / "fcn.py").write_text(next(example for example in examples if "ResNetEncoder" in example))
    network = models.build(load_config(str(tmp_path / "fcn.py"), {"model.width": 1 / 16}))
    variables = load_pretrained_weights(network, save_checkpoint("resnet18", tmp_path), make_variables(network))
    expected = compute_reference("resnet18")[0]["layer4.1.bn2.running_var"]
    np.testing.assert_array_equal(variables["batch_stats"]["backbone"]["Residual_7"]["Norm_0"]["variance"], expected)


def test_the_classifier_keeps_its_released_parameter_paths():
    expected = {"stem", "Dense_0", *(f"Residual_{index}" for index in range(8))}
    assert make_variables(ResNet18(1 / 16))["params"].keys() == expected


@pytest.mark.parametrize(
    ("encoder", "checkpoint", "message"),
    [
        ("resnet18", "resnet34", "additional layer layer1.2.bn1"),
        ("resnet50", "resnet34", "lack the layer layer1.0.bn3"),
    ],
)
def test_weights_of_another_architecture_are_rejected(encoder, checkpoint, message, tmp_path):
    network = ResNetUNet(1 / 16, encoder=encoder)
    with pytest.raises(UserError, match=rf"{message}\. .*model\.encoder"):
        load_pretrained_weights(network, save_checkpoint(checkpoint, tmp_path), make_variables(network))


def test_an_unknown_encoder_is_rejected():
    with pytest.raises(UserError, match="resnet18, resnet34, resnet50"):
        make_variables(ResNetUNet(encoder="resnet101"))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "timm/resnet50.a1_in1k"),
        ({"pretrained": "timm/resnet50.tv_in1k"}, "timm/resnet50.tv_in1k"),
        ({"pretrained": "None"}, None),
        ({"data.source": "phantom"}, None),
    ],
)
def test_pretrained_follows_the_encoder_by_default(overrides, expected):
    config = load_config("resnet_unet", {"data.source": "scans"} | overrides | {"model.encoder": "resnet50"})
    assert config.pretrained == expected
