import jax
import numpy as np
import pytest
import safetensors.numpy
from scipy import signal

from covid_jax.errors import UserError
from covid_jax.models.pretrained import load_pretrained_weights
from covid_jax.models.unet import VGG11, VggUNet

# By index in torchvision's `features`: input and output channels at a width of 1/16.
CHANNELS = {0: (3, 4), 3: (4, 8), 6: (8, 16), 8: (16, 16), 11: (16, 32), 13: (32, 32), 16: (32, 32), 18: (32, 32)}


def make_variables(network):
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), np.zeros((1, 32, 32, 1), np.float32), train=False))
    return jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), shapes)


def test_vgg_features_match_a_scipy_reference(tmp_path):
    rng = np.random.default_rng(0)
    tensors, image = {}, rng.standard_normal((3, 16, 16), np.float32)
    expected = image
    for index, (in_channels, out_channels) in CHANNELS.items():
        weight = rng.standard_normal((out_channels, in_channels, 3, 3), np.float32) / in_channels**0.5
        bias = rng.standard_normal(out_channels, np.float32)
        tensors |= {f"features.{index}.weight": weight, f"features.{index}.bias": bias}
        if index in (3, 6, 11, 16):
            expected = expected.reshape(in_channels, expected.shape[1] // 2, 2, -1, 2).max(axis=(2, 4))
        padded = np.pad(expected, ((0, 0), (1, 1), (1, 1)))
        outputs = [signal.correlate(padded, w, "valid")[0] + b for w, b in zip(weight, bias, strict=True)]
        expected = np.maximum(outputs, 0)
    safetensors.numpy.save_file(tensors, tmp_path / "vgg.safetensors")
    network = VggUNet(width=1 / 16)
    variables = load_pretrained_weights(network, str(tmp_path / "vgg.safetensors"), make_variables(network))
    actual = VGG11(1 / 16).apply({"params": variables["params"]["encoder"]}, image.transpose(1, 2, 0)[None])[-1]
    np.testing.assert_allclose(actual[0].transpose(2, 0, 1), expected, atol=1e-4 * expected.max())


def test_error_for_missing_weights_suggests_training_from_scratch(tmp_path):
    network = VggUNet(width=1 / 16)
    with pytest.raises(UserError, match=r"--config\.pretrained=None"):
        load_pretrained_weights(network, str(tmp_path / "missing.safetensors"), make_variables(network))
