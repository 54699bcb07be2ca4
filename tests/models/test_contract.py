"""The contract of every network. A new entry in `models.NETWORKS` fails here until it has a row in `SPECS`."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
from etils import epath

from covid_jax import backend, models
from covid_jax.runs import checkpoints
from covid_jax.training.tasks.task import apply_network

# The parameter count at the published width, the input size for that count, and the input size for training here.
SPECS = {
    "cgan_unet": (54_408_385, 256, 256),
    "unet": (31_036_481, 256, 32),
    "unetpp": (9_045_348, 256, 32),
    "segnet": (29_434_497, 256, 64),
    "pspnet": (49_064_514, 256, 48),
    "hrnet": (29_536_225, 256, 64),
    "vgg_unet": (25_366_465, 256, 64),
    "resnet_unet": (12_074_529, 256, 32),
    "fast_unet": (1_181_409, 256, 64),
    "unet3d": (1_630_915, 64, 32),
    "cnn": (1_302_129, 256, 32),
    "capsnet": (6_970_384, 28, 28),
    "resnet18": (11_177_025, 192, 64),
}


def get_spatial_shape(network, size):
    return (network.depth_divisor, size, size) if hasattr(network, "depth_divisor") else (size, size)


def get_variable_shapes(network, size):
    init = partial(network.init, train=False, mutable=["params", "batch_stats"])
    return jax.eval_shape(init, jax.random.key(0), np.zeros((1, *get_spatial_shape(network, size), 1), np.float32))


def init_on_host(network, size, rng):
    """Compiling a large network's own initialisers would take longer than the rest of its test."""

    def init_leaf(path, leaf):
        if leaf.ndim > 1:
            return rng.standard_normal(leaf.shape, np.float32) / np.float32(np.prod(leaf.shape[:-1]) ** 0.5)
        return np.full(leaf.shape, {"scale": 0.5, "variance": 1}.get(path[-1].key, 0.05), np.float32)

    return jax.tree.map_with_path(init_leaf, get_variable_shapes(network, size))


@pytest.mark.parametrize("name", models.NETWORKS)
def test_parameter_count_at_published_width(name):
    expected_count, size, _ = SPECS[name]
    params = get_variable_shapes(models.NETWORKS[name](), size)["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == expected_count


@pytest.mark.parametrize("name", models.SEGMENTERS)
def test_segmenter_supports_any_input_and_output_channel_count(name):
    network = models.NETWORKS[name](width=0.125, outputs=3)
    x = np.zeros((1, *get_spatial_shape(network, 256), 5), np.float32)
    logits, _ = jax.eval_shape(partial(network.init_with_output, train=False), jax.random.key(0), x)
    assert logits.shape == (*x.shape[:-1], 3)


@pytest.mark.parametrize("name", models.NETWORKS)
def test_network_overfits_one_batch_and_round_trips_through_a_checkpoint(name, tmp_path):
    network, size, is_segmenter = models.NETWORKS[name](width=0.125), SPECS[name][2], name in models.SEGMENTERS
    rng = np.random.default_rng(0)
    masks = np.zeros((2, *get_spatial_shape(network, size), 1), np.float32)
    masks[0, ..., : size // 2, :, :], masks[1, ..., : size // 4, :] = 1, 1
    x = 0.6 * masks + 0.3 * rng.random(masks.shape, np.float32)
    labels = masks if is_segmenter else np.array([[1], [0]], np.float32)
    variables = init_on_host(network, size, rng)

    def compute_loss(params, variables):
        logits, heads, batch_stats = apply_network(network, variables, params, x, jax.random.key(0))
        loss = optax.sigmoid_binary_cross_entropy(logits, np.broadcast_to(labels, logits.shape)).mean()
        return loss + 1e-3 * sum((head**2).mean() for head in jax.tree.leaves(heads)), batch_stats

    compute_gradients = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))
    losses = []
    for step in range(20):
        (loss, batch_stats), gradients = jax.device_get(compute_gradients(variables["params"], variables))
        if step == 0:
            assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
            assert all(leaf.any() for leaf in jax.tree.leaves(gradients))
        params = jax.tree.map(lambda p, g: p - np.float32(6e-3) * np.sign(g), variables["params"], gradients)
        variables = {"params": params, **batch_stats}
        losses.append(loss)
    assert min(losses) < 0.8 * losses[0]

    writer = checkpoints.CheckpointWriter(epath.Path(tmp_path), keep=1)
    writer.save(1, variables, {})
    writer.close()
    restored_variables, _ = checkpoints.load_checkpoint(epath.Path(tmp_path) / "1")
    predict = backend.jit(partial(network.apply, train=False))
    logits = predict(variables, x)
    assert logits.shape == labels.shape
    np.testing.assert_array_equal(predict(restored_variables, x), logits)
    # In inference, an example's logits do not depend on the rest of its batch.
    np.testing.assert_array_equal(predict(variables, np.stack([x[0], 0 * x[1]]))[0], logits[0])
