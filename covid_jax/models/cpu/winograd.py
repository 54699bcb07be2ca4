"""Stride-1 Winograd convolution in 6x6 tiles, with a quarter of the multiplications (Lavin and Gray 2016).

Intermediate arrays are (positions in a tile, tiles, channels). The gradients are custom, because autodiff's transpose
these axes, which takes longer than the matrix multiplications.
"""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from covid_jax.models.cpu.matmul import transpose_unfused

TILE_SIZE = 6


def is_faster(pixel_count: int, in_channels: int, out_channels: int) -> bool:
    """Returns True if a layer has enough channels and pixels to amortise the transforms and their compilation."""
    is_wide = min(in_channels, out_channels) >= 64
    return is_wide and pixel_count >= 256 and pixel_count * in_channels * out_channels >= 8e6


def convolve(x: Array, kernel: Array, padding: int) -> Array:
    """Convolves the NHWC `x`, zero-padded by `padding` pixels, with a 3x3 or 4x4 HWIO `kernel`."""
    (batch_size, height, width, channels), size = x.shape, len(kernel)
    step = TILE_SIZE - size + 1  # outputs per tile along each axis
    input_matrix, kernel_matrix, output_matrix = _make_transform_matrices(size)
    out_height, out_width = height + 2 * padding - size + 1, width + 2 * padding - size + 1
    rows, columns = -(-out_height // step), -(-out_width // step)  # of tiles
    bottom, right = rows * step - out_height + padding, columns * step - out_width + padding
    padded = lax.optimization_barrier(jnp.pad(x, ((0, 0), (padding, bottom), (padding, right), (0, 0))))

    pixel_indices = np.arange(padded.size // channels).reshape(padded.shape[:3])
    windows = np.lib.stride_tricks.sliding_window_view(pixel_indices, (TILE_SIZE, TILE_SIZE), (1, 2))[:, ::step, ::step]
    tile_count = batch_size * rows * columns
    indices = np.resize(windows, (tile_count | 1, TILE_SIZE**2)).T  # an odd count avoids cache conflicts among the rows
    tiles = _apply_transform(input_matrix, padded.reshape(-1, channels).at[indices].get(mode="promise_in_bounds"))
    products = _multiply_tiles(tiles, _apply_transform(kernel_matrix, kernel.reshape(size**2, channels, -1)))
    y = _apply_transform(output_matrix, products)[:, :tile_count].reshape(step, step, batch_size, rows, columns, -1)
    y = y.transpose(2, 3, 0, 4, 1, 5).reshape(batch_size, rows * step, columns * step, -1)
    return y[:, :out_height, :out_width]


@cache
def _make_transform_matrices(kernel_size: int) -> list[np.ndarray]:
    """Returns the input, kernel and output transforms of Toom-Cook multiplication at five points and infinity."""

    def make_vandermonde(term_count: int) -> np.ndarray:
        return np.vstack([np.vander([0, 1, -1, 2, -0.5], term_count, increasing=True), np.eye(term_count)[-1]])

    inputs, kernel, outputs = map(make_vandermonde, (TILE_SIZE, kernel_size, TILE_SIZE - kernel_size + 1))
    return [np.kron(matrix, matrix).astype(np.float32) for matrix in (np.linalg.inv(inputs).T, kernel, outputs.T)]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply_transform(matrix: np.ndarray, x: Array) -> Array:
    transformed = matrix @ lax.optimization_barrier(x).reshape(len(x), -1)
    return lax.optimization_barrier(transformed.reshape(-1, *x.shape[1:]))


@jax.custom_vjp
def _multiply_tiles(tiles: Array, kernels: Array) -> Array:
    return tiles @ kernels


def _multiply_tiles_bwd(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    tiles, kernels = residuals
    return jnp.einsum("spo,sco->spc", cotangent, kernels), transpose_unfused(tiles) @ cotangent


_multiply_tiles.defvjp(lambda *operands: (_multiply_tiles(*operands), operands), _multiply_tiles_bwd)
_apply_transform.defvjp(
    lambda matrix, x: (_apply_transform(matrix, x), None),
    lambda matrix, _, cotangent: (_apply_transform(matrix.T, cotangent),),
)
