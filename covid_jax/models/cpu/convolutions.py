"""Convolutions reformulated, mostly as matrix multiplications, into operations that XLA runs fast on a CPU.

Inputs are NHWC and kernels HWIO. `layers.convolve` selects among these and `conv_native`.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from covid_jax import backend
from covid_jax.models.cpu import winograd_strided
from covid_jax.models.cpu.matmul import matmul, matmul_transpose_left, transpose_unfused

DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")
SIMD_LANES = 8  # float32 values in a vector register
ArrayPair = tuple[Array, Array]


def conv_native(x: Array, kernel: Array, stride: int, padding: int, dilation: int = 1) -> Array:
    """XLA's own convolution, with the same `stride`, `padding` and `dilation` along H and W."""
    paddings = [(padding, padding)] * 2
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, paddings, None, (dilation,) * 2, DIMENSION_NUMBERS)


def _pad_spatial(x: Array, padding: int) -> Array:
    return jnp.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0)))


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def conv_small_batch(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """`conv_native`, whose kernel gradient splits each image into strips, since XLA vectorises it over the batch."""
    return conv_native(x, kernel, stride, padding)


def _conv_small_batch_bwd(stride: int, padding: int, residuals: ArrayPair, cotangent: Array) -> ArrayPair:
    x, kernel = residuals
    strip_count = math.gcd(SIMD_LANES // math.gcd(len(x), SIMD_LANES), cotangent.shape[1])
    rows = cotangent.shape[1] // strip_count  # of the output, per strip
    padded = _pad_spatial(x, padding)
    starts, height = range(0, strip_count * rows * stride, rows * stride), (rows - 1) * stride + len(kernel)
    strips = lax.optimization_barrier(jnp.stack([padded[:, start : start + height] for start in starts], axis=1))
    x_vjp = jax.linear_transpose(lambda x: conv_native(x, kernel, stride, padding), x)
    kernel_vjp = jax.linear_transpose(lambda kernel: conv_native(lax.collapse(strips, 0, 2), kernel, stride, 0), kernel)
    return *x_vjp(cotangent), *kernel_vjp(cotangent.reshape(-1, rows, *cotangent.shape[2:]))


conv_small_batch.defvjp(lambda x, kernel, *args: (conv_native(x, kernel, *args), (x, kernel)), _conv_small_batch_bwd)


@jax.custom_vjp
def conv_pointwise(x: Array, matrix: Array) -> Array:
    """A 1x1 convolution with an (in, out) `matrix`. Its gradients use `matmul` too; autodiff's would be float32."""
    return matmul(x, matrix)


def _conv_pointwise_bwd(residuals: ArrayPair, cotangent: Array) -> ArrayPair:
    x, matrix = residuals
    x_gradient = matmul(cotangent, matrix, transpose_right=True)
    return x_gradient, matmul_transpose_left(lax.collapse(x, 0, -1), lax.collapse(cotangent, 0, -1))


conv_pointwise.defvjp(lambda *operands: (matmul(*operands), operands), _conv_pointwise_bwd)


@jax.custom_vjp
def conv_stride2(x: Array, kernel: Array) -> Array:
    """A 4x4 convolution with stride 2 and padding 1. Narrow layers use im2col only where a gradient reuses it."""
    if SIMD_LANES <= x.shape[-1] < 128 and min(x.shape[1:3]) >= 16 and not winograd_strided.is_faster(*x.shape):
        return conv_native(x, kernel, 2, 1)
    return _conv_stride2_matmul(x, kernel)


def _conv_stride2_matmul(x: Array, kernel: Array) -> Array:
    if winograd_strided.is_faster(*x.shape):
        return lax.optimization_barrier(winograd_strided.conv_stride2(x, kernel))
    return matmul(_extract_4x4_patches(x), kernel.reshape(-1, kernel.shape[-1]))


@jax.custom_vjp
def conv_transpose_stride2(x: Array, kernel: Array) -> Array:
    """The transpose of `conv_stride2` with the same `kernel`: one matmul to 4x4 patches, then overlap-add."""
    (batch_size, height, width, _), channels = x.shape, kernel.shape[2]
    if winograd_strided.is_faster(batch_size, 2 * height, 2 * width, channels):
        return lax.optimization_barrier(winograd_strided.conv_transpose_stride2(x, kernel))
    # A 4x4 patch is 2x2 cells of 2x2 pixels, and adjacent patches overlap by whole cells.
    patches = matmul(x, kernel.reshape(16 * channels, -1), transpose_right=True)
    cells = patches.reshape(batch_size, height, width, 2, 2, 2, -1)
    total = sum(
        jnp.pad(cells[:, :, :, row, :, column], ((0, 0), (row, 1 - row), (column, 1 - column), (0, 0), (0, 0)))
        for row, column in np.ndindex(2, 2)
    )
    padded = jnp.swapaxes(total, 2, 3).reshape(batch_size, 2 * height + 2, 2 * width + 2, channels)
    return lax.optimization_barrier(padded[:, 1:-1, 1:-1])


def _extract_4x4_patches(x: Array) -> Array:
    batch_size, height, width, channels = x.shape
    padded = lax.optimization_barrier(_pad_spatial(x, 1))  # fused, padding would cost a bounds check per element
    cells = padded.reshape(batch_size, height // 2 + 1, 2, width // 2 + 1, 2 * channels)
    taps = [
        cells[:, row // 2 : row // 2 + height // 2, row % 2, column : column + width // 2]
        for row, column in np.ndindex(4, 2)
    ]
    return jnp.stack(taps, axis=3).reshape(batch_size, height // 2, width // 2, 16 * channels)


def _compute_kernel_grad(fine: Array, coarse: Array) -> Array:
    """Returns the kernel gradient of either stride-2 layer, from its high- and low-resolution sides."""
    if winograd_strided.is_faster(*fine.shape):
        return winograd_strided.compute_kernel_grad(fine, coarse)
    patches, outputs = _extract_4x4_patches(fine).reshape(-1, 16 * fine.shape[-1]), coarse.reshape(-1, coarse.shape[-1])
    if outputs.shape[1] < min(len(outputs) / 2, patches.shape[1]):  # XLA copies the left operand to transpose it
        return transpose_unfused(matmul_transpose_left(outputs, patches)).reshape(4, 4, fine.shape[-1], -1)
    return matmul_transpose_left(patches, outputs).reshape(4, 4, fine.shape[-1], -1)


# Each stride-2 layer is the other's input gradient. The residuals are (x, kernel), and `dy` is the cotangent.
conv_stride2.defvjp(
    lambda x, kernel: (_conv_stride2_matmul(x, kernel), (x, kernel)),
    lambda residuals, dy: (conv_transpose_stride2(dy, residuals[1]), _compute_kernel_grad(residuals[0], dy)),
)
conv_transpose_stride2.defvjp(
    lambda x, kernel: (conv_transpose_stride2(x, kernel), (x, kernel)),
    lambda residuals, dy: (_conv_stride2_matmul(dy, residuals[1]), _compute_kernel_grad(dy, residuals[0])),
)


def is_im2col_faster(pixel_count: int, in_channels: int, out_channels: int, stride: int) -> bool:
    """In bfloat16, im2col beats a native strided convolution, and Winograd's where few pixels share a large kernel."""
    min_channels = 64 if stride > 1 else max(256, pixel_count / 1.5)
    return backend.cpu_supports_bfloat16() and min(in_channels, out_channels) >= min_channels


def conv_im2col(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """Gathers all patches of `x` and multiplies them by the flattened `kernel` in one matmul."""
    x, size = lax.optimization_barrier(_pad_spatial(x, padding)), len(kernel)
    pixel_indices = np.arange(math.prod(x.shape[:3])).reshape(x.shape[:3])
    indices = np.lib.stride_tricks.sliding_window_view(pixel_indices, (size, size), (1, 2))[:, ::stride, ::stride]
    patches = lax.collapse(x, 0, 3).at[indices.reshape(-1, size**2)].get(mode="promise_in_bounds")
    return conv_pointwise(patches.reshape(*indices.shape[:3], -1), lax.collapse(kernel, 0, 3))


def conv_single_output(x: Array, kernel: Array, padding: int) -> Array:
    """A stride-1 convolution to one channel: a matmul with one column per kernel tap, then a sum of shifted columns."""
    size = len(kernel)
    taps = _pad_spatial(x @ kernel.reshape(size**2, -1).T, padding)
    height, width = taps.shape[1] - size + 1, taps.shape[2] - size + 1
    shifted = [taps[:, i : i + height, j : j + width, i * size + j] for i, j in np.ndindex(size, size)]
    return jnp.asarray(sum(shifted))[..., None]
