from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import lax

from covid_jax import backend
from covid_jax.models import layers
from covid_jax.models.capsnet import route_by_agreement
from covid_jax.models.cpu.matmul import matmul
from covid_jax.models.pix2pix import PatchGAN


def sample_normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def compute_value_and_vjp(function, *inputs):
    def run_forward_and_backward(*inputs):
        output, vjp = jax.vjp(function, *inputs)
        return output, *vjp(sample_normal(*output.shape))

    return backend.jit(run_forward_and_backward)(*inputs)


def assert_all_close(actual_arrays, expected_arrays, tolerance=1e-4):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("function", "input_shape", "kernel_shape"),
    [
        (partial(layers.convolve, stride=2, padding=1), (2, 12, 8, 3), (4, 4, 3, 5)),
        (partial(layers.convolve, stride=2, padding=1), (1, 2, 2, 6), (4, 4, 6, 5)),
        (partial(layers.convolve, stride=2, padding=1), (6, 96, 72, 64), (4, 4, 64, 5)),
        (partial(layers.convolve, stride=2, padding=1), (1, 16, 16, 8), (4, 4, 8, 64)),
        (layers.convolve, (2, 8, 6, 64), (1, 1, 64, 72)),
        (partial(layers.convolve, stride=2), (2, 8, 6, 3), (1, 1, 3, 5)),
        (partial(layers.convolve, padding=1), (2, 22, 25, 128), (3, 3, 128, 130)),
        (partial(layers.convolve, padding=1), (2, 7, 6, 256), (3, 3, 256, 260)),
        (partial(layers.convolve, stride=2, padding=1), (3, 11, 10, 64), (3, 3, 64, 65)),
        (partial(layers.convolve, padding=1), (1, 32, 32, 128), (4, 4, 128, 128)),
        (partial(layers.convolve, padding=1), (2, 9, 7, 6), (4, 4, 6, 1)),
        (partial(layers.convolve, padding=4, dilation=4), (2, 10, 8, 3), (3, 3, 3, 5)),
        (partial(layers.convolve, padding=1), (1, 16, 7, 3), (3, 3, 3, 5)),
        (partial(layers.convolve, stride=2, padding=3), (3, 12, 10, 3), (7, 7, 3, 5)),
        (partial(layers.convolve, stride=2), (2, 20, 17, 8), (9, 9, 8, 5)),
        (partial(layers.convolve, padding=1), (2, 2, 1, 3), (3, 3, 3, 5)),
        (layers.convolve_transposed, (2, 6, 4, 5), (4, 4, 3, 5)),
        (layers.convolve_transposed, (3, 16, 22, 260), (4, 4, 64, 260)),
        (layers.convolve_transposed, (1, 1, 1, 5), (4, 4, 3, 5)),
    ],
)
@pytest.mark.parametrize("bfloat16", [False, True])
def test_cpu_convolutions_match_native_values_and_gradients(function, input_shape, kernel_shape, bfloat16, monkeypatch):
    monkeypatch.setattr(backend, "cpu_supports_bfloat16", lambda: bfloat16)
    inputs = sample_normal(*input_shape), sample_normal(*kernel_shape)
    actual = compute_value_and_vjp(function, *inputs)
    monkeypatch.setattr(backend, "is_cpu_backend", lambda: False)
    assert_all_close(actual, compute_value_and_vjp(function, *inputs), 1e-2 if bfloat16 else 1e-4)


@pytest.mark.parametrize(
    ("row_count", "precision", "factor"), [(64, None, 1), (63, None, 1 + 2**-9), (64, "float32", 1 + 2**-9)]
)
def test_matmul_uses_bfloat16_only_for_large_operands_at_default_precision(row_count, precision, factor, monkeypatch):
    monkeypatch.setattr(backend, "_read_cpu_features", lambda: ["avx512_bf16"])
    with jax.default_matmul_precision(precision):
        result = matmul(np.full((row_count, 512), 1 + 2**-9, np.float32), np.ones((512, 64), np.float32))
    assert (result == 512 * factor).all()


@pytest.mark.parametrize(("precision", "expected_dtype"), [(None, "bfloat16"), ("float32", "float32")])
def test_matmul_precision_selects_the_accelerator_compute_dtype(precision, expected_dtype, monkeypatch):
    monkeypatch.setattr(backend, "is_cpu_backend", lambda: False)
    with jax.default_matmul_precision(precision):
        assert np.dtype(backend.get_compute_dtype()).name == expected_dtype


def test_optimization_barrier_prevents_fusion():
    compiled = (
        backend.jit(lambda x: lax.optimization_barrier(jax.numpy.sin(x)) + 1).lower(sample_normal(4096)).compile()
    )
    assert compiled.as_text().count(" fusion(") == 2


def test_2x2_transposed_convolution_matches_native():
    native = partial(lax.conv_transpose, strides=(2, 2), padding="VALID", transpose_kernel=True)
    inputs = sample_normal(2, 3, 4, 5), sample_normal(2, 2, 6, 5)
    assert_all_close(compute_value_and_vjp(layers.convolve_transposed, *inputs), compute_value_and_vjp(native, *inputs))


@pytest.mark.parametrize(("pool", "window", "padding"), [(layers.max_pool, 2, 0), (layers.max_pool_3x3, 3, 1)])
def test_pooling_matches_flax(pool, window, padding):
    reference = partial(nn.max_pool, window_shape=(window,) * 2, strides=(2, 2), padding=[(padding,) * 2] * 2)
    assert_all_close(
        compute_value_and_vjp(pool, sample_normal(2, 8, 6, 3)),
        compute_value_and_vjp(reference, sample_normal(2, 8, 6, 3)),
    )


def test_max_unpool_and_pooling_gradient_select_the_first_maximum():
    x = np.array([[1, 2, 5, 5], [4, 3, 5, 0]], np.float32)[None, ..., None]
    assert layers.max_unpool(*layers.max_pool_with_indices(x))[0, ..., 0].tolist() == [[0, 0, 5, 0], [4, 0, 0, 0]]
    assert jax.grad(lambda x: layers.max_pool(x).sum())(x)[0, ..., 0].tolist() == [[0, 0, 1, 0], [1, 0, 0, 0]]


def test_average_pooling_overlaps_where_bins_do_not_divide():
    x = np.arange(9, dtype=np.float32).reshape(1, 3, 3, 1)
    assert layers.adaptive_average_pool(x, 2)[0, ..., 0].tolist() == [[2, 3], [5, 6]]


def test_batch_norm_matches_flax():
    x = 3 * sample_normal(2, 4, 4, 3) + 1
    norm, reference = layers.Norm(), nn.BatchNorm(use_running_average=False, momentum=0.9)
    actual, actual_stats = norm.apply(norm.init(jax.random.key(0), x, train=True), x, train=True, mutable="batch_stats")
    expected, expected_stats = reference.apply(reference.init(jax.random.key(0), x), x, mutable="batch_stats")
    assert_all_close([actual, *jax.tree.leaves(actual_stats)], [expected, *jax.tree.leaves(expected_stats)])


def test_patchgan_receptive_field_is_70_by_70():
    network, x = PatchGAN(width=0.125, init_deviation=0.1), sample_normal(1, 256, 256, 2)
    variables = backend.jit(partial(network.init, train=False))(jax.random.key(0), x)
    grads = backend.jit(jax.grad(lambda x: network.apply(variables, x, train=False)[0, 15, 15, 0]))(x)
    assert (np.ptp(np.argwhere(np.abs(grads[0]).sum(-1)), axis=0) + 1).tolist() == [70, 70]


def test_routing_matches_a_numpy_reference():
    votes = sample_normal(2, 7, 2, 4)
    for example, actual in zip(votes, route_by_agreement(votes), strict=True):
        logits = np.zeros((7, 2))
        for _ in range(3):
            coupling = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
            sums = [sum(coupling[i, j] * example[i, j] for i in range(7)) for j in range(2)]
            expected = [s @ s / (1 + s @ s) * s / np.linalg.norm(s) for s in sums]
            logits += [[example[i, j] @ expected[j] for j in range(2)] for i in range(7)]
        np.testing.assert_allclose(actual, expected, atol=1e-5)
