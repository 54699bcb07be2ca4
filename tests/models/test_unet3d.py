import jax
import numpy as np
import pytest
from jax import lax

from covid_jax.models import layers
from covid_jax.models.unet3d import stack_adjacent_slices


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (4, 2)])
def test_2d_convolution_of_stacked_slices_is_a_3d_convolution(size, stride):
    rng = np.random.default_rng(0)
    x, kernel = rng.standard_normal((2, 4, 8, 8, 3), np.float32), rng.standard_normal((3, size, size, 3, 5), np.float32)

    def convolve_native(x, kernel):
        dimension_numbers = ("NDHWC", "DHWIO", "NDHWC")
        y = lax.conv_general_dilated(x, kernel, (stride,) * 3, [(1, 1)] * 3, dimension_numbers=dimension_numbers)
        return lax.collapse(y, 0, 2)

    def convolve_stacked(x, kernel):
        stacked = stack_adjacent_slices(lax.collapse(x, 0, 2), 2, stride)
        return layers.convolve(stacked, jax.numpy.concatenate(kernel, axis=2), stride=stride, padding=1)

    def compute_output_and_gradients(convolve):
        y, vjp = jax.vjp(convolve, x, kernel)
        return y, *vjp(jax.numpy.sin(y))

    actual, expected = jax.jit(lambda: tuple(map(compute_output_and_gradients, (convolve_stacked, convolve_native))))()
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-3)
