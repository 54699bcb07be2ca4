"""Export to ONNX, checked with ONNX Runtime."""

import json
import re
import subprocess
import sys
from functools import partial

import jax
import nibabel
import numpy as np
import onnx
import onnxruntime
import pytest

import covid_jax
from covid_jax import UserError, cli, models
from covid_jax.ct.phantom import make_phantom
from covid_jax.data.example import Example
from covid_jax.data.splits.leakage import TrainingDataIndex
from covid_jax.inference.classifier import create_class_predictor
from covid_jax.inference.predictor import Predictor
from covid_jax.runs.validation import PostprocessParams, ValidationResult
from covid_jax.runs.weights import Weights, load_weights
from covid_jax.settings import load_config
from tests.builders import REPOSITORY_ROOT, compute_reference_dice, save_nifti

(DOC_SCRIPT,) = re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/onnx.md").read_text(), re.DOTALL)


def read_metadata(path):
    return json.loads(onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["covid_jax"])


def run_onnx(path, images):
    return onnxruntime.InferenceSession(path).run(["probabilities"], {"images": images / np.float32(255)})[0]


def export_random_weights(config_name, overrides, images, directory):
    """Exports a network with He-normal kernels to `directory`/model.onnx, and returns its weights."""
    config, rng = load_config(config_name, {"data.source": "private/scans"} | overrides), np.random.default_rng(0)

    def init_leaf(leaf):
        if leaf.ndim == 1:
            return rng.uniform(0.2, 0.4, leaf.shape).astype(np.float32)
        return rng.standard_normal(leaf.shape, np.float32) * np.float32(2 / np.prod(leaf.shape[:-1])) ** 0.5

    shapes = jax.eval_shape(partial(models.build(config).init, train=False), jax.random.key(0), np.float32(images))
    validation = ValidationResult(0.5, cuts={"lesion": PostprocessParams(0.6, 8), "effusion": PostprocessParams(0.4)})
    weights = Weights(jax.tree.map(init_leaf, shapes), config.to_dict(), validation, TrainingDataIndex())
    weights.save(directory / "model.safetensors")
    cli.main(["export", str(directory / "model.safetensors"), f"--out={directory / 'model.onnx'}"])
    return weights


@pytest.fixture(scope="module")
def bundled_onnx_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    cli.main(["export", "bundled", f"--out={path}"])
    return path


def test_bundled_probabilities_match_for_any_batch_size(bundled_onnx_path, bundled_model):
    weights, metadata = load_weights(), read_metadata(bundled_onnx_path)
    size, channel_count = metadata["preprocess"]["size"], len(metadata["inputs"])
    hu = make_phantom(1, size=size, depth=3).hu
    images = np.uint8((hu.clip(max=250) + 1250) * 0.17)[..., None].repeat(channel_count, -1)
    expected = np.stack(list(Predictor(weights.config).predict_images(weights.variables, images))) / 255
    assert np.ptp(expected) > 0.9
    for batch_size in (1, 3):
        np.testing.assert_allclose(run_onnx(bundled_onnx_path, images[:batch_size]), expected[:batch_size], atol=0.01)
    assert metadata["model"] == bundled_model.model_id
    assert metadata["thresholds"]["lesion"]["threshold"] == bundled_model.threshold


def test_the_documented_script_reaches_the_mask_of_predict_without_jax(bundled_onnx_path, bundled_model, tmp_path):
    hu = make_phantom(1, size=192, depth=8).hu
    scan_path = save_nifti(tmp_path / "scan.nii", hu[::-1, ::-1].T, np.diag([-2.0, 2.0, 15.0, 1.0]))
    script = f"import sys; sys.modules.update(jax=None, covid_jax=None)\n{DOC_SCRIPT}"
    subprocess.run([sys.executable, "-c", script, bundled_onnx_path, scan_path, tmp_path / "lesion.nii"], check=True)
    expected = bundled_model(scan_path).lesion
    assert expected.sum() > 500
    assert compute_reference_dice(nibabel.load(tmp_path / "lesion.nii").get_fdata() > 0, expected) > 0.9


def test_cgan_unet_has_native_convolutions_and_describes_its_channels(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(2, 256, 256, 3), dtype=np.uint8)
    overrides = {"model.width": 1 / 16, "preprocess.slice_offsets_mm": (-5, 5), "loss.effusion": 1.0}
    weights = export_random_weights("cgan", overrides, images, tmp_path)
    expected = np.stack(list(Predictor(weights.config).predict_images(weights.variables, images))) / 255
    assert expected.std() > 0.1
    np.testing.assert_allclose(run_onnx(tmp_path / "model.onnx", images), expected, atol=0.01)

    operators = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert operators.count("Conv") == 8
    assert operators.count("ConvTranspose") == 8
    metadata = read_metadata(tmp_path / "model.onnx")
    assert metadata.keys() == {
        "model",
        "version",
        "synthetic",
        "preprocess",
        "inputs",
        "outputs",
        "patch",
        "targets",
        "thresholds",
    }
    assert [channel["offset_mm"] for channel in metadata["inputs"]] == [0, -5, 5]
    assert metadata["outputs"] == ["lesion", "effusion"]
    assert metadata["thresholds"] == {
        "lesion": {"threshold": 0.6, "speck": 8, "speck_ml": 0},
        "effusion": {"threshold": 0.4, "speck": 0, "speck_ml": 5},
    }
    for private_text in ("private/scans", str(REPOSITORY_ROOT)):
        assert private_text.encode() not in (tmp_path / "model.onnx").read_bytes()


def test_classifier_probabilities_match(tmp_path):
    images = np.random.default_rng(0).integers([[[[30]]], [[[256]]]], size=(2, 32, 32, 2), dtype=np.uint8)
    weights = export_random_weights("fast_classifier", {"model.width": 1 / 16, "preprocess.size": 32}, images, tmp_path)
    examples = [Example(image[..., 0], {"lesion": image[..., 1]}) for image in images]
    expected = create_class_predictor(weights.config)(weights.variables, examples)
    assert abs(expected[0] - expected[1]) > 1e-3
    np.testing.assert_allclose(run_onnx(tmp_path / "model.onnx", images), expected, atol=1e-4)
    assert [channel["content"] for channel in read_metadata(tmp_path / "model.onnx")["inputs"]] == ["image", "mask"]


def test_a_mistranslated_network_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *_: [np.float32([2, 2])])
    with pytest.raises(SystemExit):
        export_random_weights("cnn", {"model.width": 1 / 16, "preprocess.size": 32}, np.zeros((1, 32, 32, 1)), tmp_path)
    assert not (tmp_path / "model.onnx").exists()


def test_export_without_the_extra_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(UserError, match=r"pip install '\.\[onnx\]'"):
        covid_jax.export("bundled", tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
