"""Matrix multiplication and transposition for XLA's CPU backend."""

import jax.numpy as jnp
from jax import Array, lax

from covid_jax import backend

MIN_BFLOAT16_DIMENSION = 64  # below it, casting the operands costs more than the faster multiplication saves


def matmul(left: Array, right: Array, *, transpose_right: bool = False) -> Array:
    """Returns `left @ right`. Large operands are cast to bfloat16 if the CPU supports it; sums stay in float32."""
    dtype = left.dtype
    if backend.cpu_supports_bfloat16() and min(left.size // left.shape[-1], *right.shape) >= MIN_BFLOAT16_DIMENSION:
        left, right = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    return jnp.tensordot(left, right, ((-1,), (int(transpose_right),)), preferred_element_type=dtype)


def matmul_transpose_left(left: Array, right: Array) -> Array:
    """Returns `left.T @ right`, the form of a kernel's gradient."""
    return matmul(transpose_unfused(left), right)


def transpose_unfused(matrices: Array) -> Array:
    """Returns `matrices.mT`, materialised: fused with adjacent operations, a transpose is twenty times slower."""
    transposed = lax.optimization_barrier(matrices).mT
    return lax.optimization_barrier(transposed.ravel()).reshape(transposed.shape)  # without `ravel`, XLA defers it
