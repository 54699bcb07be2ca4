"""The 4x4 stride-2 convolution and its gradients with 9 multiplications instead of 16, by Winograd's F(2x2, 2x2).

On cells of 2x2 pixels, that layer is a 2x2 convolution. Along one axis, three cells a, b, c and two taps g, h give
two outputs from three products:

    a g + b h = (a - b) g + b (g + h)        b g + c h = b (g + h) + (c - b) h

A tile is 2x2 outputs. The layer's high-resolution side (`fine`), its low-resolution side (`coarse`) and the kernel are
each transformed into nine matrices, and each of the three is computed from nine products of the other two.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from covid_jax.models.cpu.matmul import matmul, matmul_transpose_left, transpose_unfused

Blocks = Sequence[Sequence[Array]]  # a 2x2 or 3x3 block matrix
TILES_PER_CHUNK = 1024  # the batch is processed in chunks that fit the CPU cache


def is_faster(batch_size: int, height: int, width: int, channels: int) -> bool:
    """Returns True if a `fine` array of this shape has enough tiles and channels to amortise the transforms."""
    return height % 4 == width % 4 == 0 and channels >= 64 and batch_size * height * width >= 16 * 128


def conv_stride2(fine: Array, kernel: Array) -> Array:
    """Maps (N, H, W, I) to (N, H / 2, W / 2, O) with a (4, 4, I, O) `kernel`."""
    batch_size, height, width, _ = fine.shape
    kernels = _transform_kernel(kernel)

    def convolve_chunk(chunk: Array) -> Array:
        products = [matmul(tiles, taps) for tiles, taps in zip(_transform_fine(chunk), kernels, strict=True)]
        return _interleave_blocks(_reduce_triples(products), (len(chunk) * height // 4, width // 4, -1))

    chunks = _split_batch(fine, height * width // 16)
    return lax.map(convolve_chunk, chunks).reshape(batch_size, height // 2, width // 2, -1)


def conv_transpose_stride2(coarse: Array, kernel: Array) -> Array:
    """Maps (N, H, W, O) to (N, 2 H, 2 W, I) with a (4, 4, I, O) `kernel`: the transpose of `conv_stride2`."""
    batch_size, height, width, _ = coarse.shape
    kernels, channels = _transform_kernel(kernel), kernel.shape[2]

    def convolve_chunk(chunk: Array) -> Array:
        products = [
            matmul(tiles, taps, transpose_right=True).reshape(len(chunk), height // 2, width // 2, 2, 2 * channels)
            for tiles, taps in zip(_transform_coarse(chunk), kernels, strict=True)
        ]
        cells = _apply_separable(lambda a, b, c: (a, b - a - c, c), _arrange_3x3(products))

        def overlap_add(row: int, column: int) -> Array:  # a tile's third cell is the next tile's first
            terms = [
                jnp.pad(cells[i][j], ((0, 0), (i // 2, 1 - i // 2), (j // 2, 1 - j // 2), (0, 0), (0, 0)))
                for i in range(row, 3, 2)
                for j in range(column, 3, 2)
            ]
            return lax.optimization_barrier(sum(terms[1:], terms[0]))

        sums = jnp.array([[overlap_add(row, column) for column in range(2)] for row in range(2)])
        padded = sums.transpose(2, 3, 0, 5, 4, 1, 6).reshape(len(chunk), 2 * height + 4, 2 * width + 4, channels)
        return padded[:, 1:-3, 1:-3]

    chunks = _split_batch(coarse, height * width // 4)
    return lax.map(convolve_chunk, chunks).reshape(batch_size, 2 * height, 2 * width, channels)


def compute_kernel_grad(fine: Array, coarse: Array) -> Array:
    """Returns the (4, 4, I, O) kernel gradient of either layer. One argument is its input, the other its cotangent."""
    in_channels, out_channels, tile_count = fine.shape[-1], coarse.shape[-1], coarse[0, ..., 0].size // 4
    swap = out_channels < 4 * in_channels  # XLA copies the left operand to transpose it, so it should be the smaller

    def accumulate_chunk(sums: list[Array], chunk: tuple[Array, Array]) -> tuple[list[Array], None]:
        terms = zip(sums, _transform_fine(chunk[0]), _transform_coarse(chunk[1]), strict=True)
        return [total + matmul_transpose_left(*((b, a) if swap else (a, b))) for total, a, b in terms], None

    zeros = jnp.zeros((out_channels, 4 * in_channels) if swap else (4 * in_channels, out_channels), fine.dtype)
    chunks = _split_batch(fine, tile_count), _split_batch(coarse, tile_count)
    sums, _ = lax.scan(accumulate_chunk, [zeros] * 9, chunks)
    taps = [[transpose_unfused(tap) if swap else tap for tap in row] for row in _reduce_triples(sums)]
    return _interleave_blocks(taps, (1, 2, -1)).reshape(4, 4, in_channels, out_channels)


def _transform_fine(fine: Array) -> list[Array]:
    batch_size, height, width, channels = fine.shape
    rows, columns = height // 4, width // 4  # of tiles
    # Fused into the slicing, padding would cost a bounds check per element.
    padded = lax.optimization_barrier(jnp.pad(fine, ((0, 0), (1, 3), (1, 3), (0, 0))))
    grid = padded.reshape(batch_size, rows + 1, 2, 2, columns + 1, 2, 2 * channels)
    cells = [
        [grid[:, i // 2 : i // 2 + rows, i % 2, :, j // 2 : j // 2 + columns, j % 2].swapaxes(2, 3) for j in range(3)]
        for i in range(3)
    ]
    return _flatten_blocks(_apply_separable(lambda a, b, c: (a - b, b, c - b), cells), 4 * channels)


def _transform_coarse(coarse: Array) -> list[Array]:
    return _expand_pairs(coarse.reshape(-1, 2, coarse.shape[2] // 2, 2, coarse.shape[3]), coarse.shape[3])


def _transform_kernel(kernel: Array) -> list[Array]:
    return _expand_pairs(kernel.reshape(1, 2, 2, 2, -1), kernel.shape[3])


def _expand_pairs(pairs: Array, column_count: int) -> list[Array]:
    """Maps (g, h) to (g, g + h, h) along axes 1 and 3 of `pairs`, and returns the nine results as matrices."""
    blocks = [[pairs[:, row, :, column] for column in range(2)] for row in range(2)]
    return _flatten_blocks(_apply_separable(lambda g, h: (g, g + h, h), blocks), column_count)


def _reduce_triples(products: Sequence[Array]) -> Blocks:
    """The transpose of `_expand_pairs`."""
    return _apply_separable(lambda a, b, c: (a + b, b + c), _arrange_3x3(products))


def _interleave_blocks(blocks: Blocks, shape: tuple[int, int, int]) -> Array:
    return jnp.stack([jnp.stack([block.reshape(shape) for block in row], axis=2) for row in blocks], axis=1)


def _apply_separable(transform: Callable[..., Sequence[Array]], blocks: Blocks) -> Blocks:
    columns = zip(*(transform(*row) for row in blocks), strict=True)
    return list(zip(*(transform(*column) for column in columns), strict=True))


def _arrange_3x3(matrices: Sequence[Array]) -> Blocks:
    return [matrices[:3], matrices[3:6], matrices[6:]]


def _flatten_blocks(blocks: Blocks, column_count: int) -> list[Array]:
    return [block.reshape(-1, column_count) for row in blocks for block in row]


def _split_batch(batch: Array, tiles_per_image: int) -> Array:
    chunk_size = math.gcd(len(batch), max(TILES_PER_CHUNK // tiles_per_image, 1))
    return batch.reshape(-1, chunk_size, *batch.shape[1:])
