"""Converts a trained network to ONNX, with the metadata that another program needs to apply it. See docs/onnx.md."""

import json
import logging
import pkgutil
from collections.abc import Callable
from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, cast
from unittest import mock

import jax
import numpy as np

from covid_jax import __version__, backend, models
from covid_jax.ct.intensity import LUNG_WINDOW_HU
from covid_jax.ct.preprocess import Preprocessing
from covid_jax.data.targets import get_channel_names, get_targets
from covid_jax.errors import UserError, format_error
from covid_jax.inference.classifier import INPUT_CHANNELS
from covid_jax.inference.postprocess import get_min_volume_ml
from covid_jax.models.cnn import aggregate_votes
from covid_jax.runs.migrations import JsonDict
from covid_jax.runs.weights import Weights
from covid_jax.utils import filesystem

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET = 21
INPUT_NAME, OUTPUT_NAME = "images", "probabilities"
MAX_PROBABILITY_ERROR = 0.01
Predict = Callable[[jax.Array], jax.Array]


def save_onnx(weights: Weights, path: filesystem.PathLike) -> None:
    """Writes a model that maps float32 `images` in [0, 1] to `probabilities`, for any batch size."""
    if not find_spec("jax2onnx"):
        raise UserError("Export to ONNX needs the extra 'onnx'. In the project's directory, run: pip install '.[onnx]'")
    network, metadata = models.build(weights.config), build_metadata(weights)

    def predict(images: jax.Array) -> jax.Array:
        logits = cast(jax.Array, network.apply(weights.variables, images, train=False))
        return aggregate_votes(logits) if weights.is_classifier else jax.nn.sigmoid(logits)

    patch, size = metadata.get("patch"), metadata["preprocess"]["size"]
    spatial_shape = (patch["depth"], patch["size"], patch["size"]) if patch else (size, size)
    input_shape = *spatial_shape, len(metadata["inputs"])
    try:
        with backend.use_native_operations():
            model = _convert_function(predict, input_shape)
            model.metadata_props.add(key="covid_jax", value=json.dumps(metadata))
            content = model.SerializeToString()
            _check_agreement(content, predict, input_shape)
    except Exception as error:  # the exceptions of jax2onnx and ONNX Runtime share no narrower base class
        raise UserError(f"Cannot convert the model '{weights.name}' to ONNX: {format_error(error)}") from error
    filesystem.write_atomic(path, content)


def _convert_function(predict: Predict, input_shape: tuple[int, ...]) -> "ModelProto":
    """Converts `predict`. `input_shape` excludes the batch axis."""
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # it warns about optional type annotations
    from jax2onnx import to_onnx
    from jax2onnx.converter import conversion_api
    from jax2onnx.plugins.jax import core, lax
    from jax2onnx.plugins.jax.numpy.pad import JnpPadPlugin

    # By default, jax2onnx imports all its plugins and replaces much of `jax.numpy` and Flax with them, which breaks
    # SegNet, CapsNet and `jax.image.resize`. JAX's own primitives convert, except `lax.pad` with a dynamic batch.
    for package in (core, lax):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            import_module(module.name)
    with mock.patch.object(conversion_api, "_activate_plugin_worlds", JnpPadPlugin.plugin_binding):
        shapes = [("batch", *input_shape)]
        model = to_onnx(predict, shapes, opset=OPSET, input_names=[INPUT_NAME], output_names=[OUTPUT_NAME])
    # jax2onnx 0.13 drops the stride of `lax.conv_transpose`, which is 2 in `layers.convolve_transposed`.
    for node in model.graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name, attribute.ints) == ("ConvTranspose", "strides", [1, 1]):
                attribute.ints[:] = 2, 2
    return model


def _check_agreement(content: bytes, predict: Predict, input_shape: tuple[int, ...]) -> None:
    """Runs the serialized model on random images, since jax2onnx can mistranslate an operation without an error."""
    from onnxruntime import InferenceSession

    images = np.random.default_rng(0).random((2, *input_shape), np.float32)
    (actual,) = InferenceSession(content, providers=["CPUExecutionProvider"]).run(None, {INPUT_NAME: images})
    with jax.default_matmul_precision("float32"):
        error = np.abs(actual - np.asarray(jax.jit(predict)(images))).max()
    if not error <= MAX_PROBABILITY_ERROR:
        raise ValueError(f"ONNX Runtime's probabilities differ from JAX's by {error:.2g}")


def build_metadata(weights: Weights) -> JsonDict:
    """Describes the inputs and outputs. The file is for sharing, so nothing here identifies the training data."""
    config = weights.config
    preprocessing = Preprocessing(**config["preprocess"])
    metadata = {
        "model": weights.model_id,
        "version": __version__,
        "synthetic": weights.is_synthetic,
        "preprocess": {"window_hu": LUNG_WINDOW_HU, **asdict(preprocessing)},
    }
    if weights.is_classifier:
        label = config["data"]["positive_label"]
        inputs = [{"content": content, "offset_mm": 0.0} for content in INPUT_CHANNELS[config["data"]["input"]]]
        return metadata | {"inputs": inputs, "outputs": [label], "thresholds": {label: {"threshold": 0.5}}}
    targets = get_targets(config)
    thresholds = {
        target.name: {
            "threshold": params.threshold,
            "speck": params.speck,
            "speck_ml": get_min_volume_ml(target, params),
        }
        for target in targets
        if not target.partitions_parent and (params := weights.validation.cuts.get(target.name))
    }
    return metadata | {
        "inputs": [{"content": "image", "offset_mm": offset} for offset in preprocessing.channel_offsets_mm],
        "outputs": get_channel_names(targets),
        "patch": config.get("patch"),
        "targets": [asdict(target) for target in targets],
        "thresholds": thresholds,
    }
