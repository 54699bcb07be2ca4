"""Precision and compiler options for each JAX backend. docs/speed.md has the measurements behind them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

PyTree = Any  # nested dicts, lists and tuples of arrays, for which JAX has no static type
_USES_NATIVE_OPERATIONS = ContextVar("uses_native_operations", default=False)


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu" and not _USES_NATIVE_OPERATIONS.get()


@contextmanager
def use_native_operations() -> Iterator[None]:
    """Makes this thread trace networks as for an accelerator, since the CPU implementations suit only XLA."""
    token = _USES_NATIVE_OPERATIONS.set(True)
    try:
        yield
    finally:
        _USES_NATIVE_OPERATIONS.reset(token)


def get_compute_dtype() -> jax.typing.DTypeLike:
    """Returns the activation dtype for mixed-precision training. Parameters, statistics and losses stay float32."""
    return jnp.bfloat16 if _allows_bfloat16() and not is_cpu_backend() else jnp.float32


def cpu_supports_bfloat16() -> bool:
    """Returns True if the CPU supports AVX-512 BF16 and `jax_default_matmul_precision` is unset."""
    return _allows_bfloat16() and "avx512_bf16" in _read_cpu_features()


def _allows_bfloat16() -> bool:
    """`JAX_DEFAULT_MATMUL_PRECISION=float32` disables bfloat16 on any hardware."""
    return jax.default_matmul_precision.value is None


@cache
def _read_cpu_features() -> list[str]:
    return cpuinfo.read_text().split() if (cpuinfo := Path("/proc/cpuinfo")).exists() else []


def jit(function: Callable[..., PyTree], *, inference: bool = False, **jit_options: Any) -> jax.stages.Wrapped:
    """`jax.jit` with XLA options tuned for a CPU. They are experimental, so requirements.txt caps the JAX version."""
    # YNNPACK's matrix products are faster unfused. Its convolutions beat Eigen's, but their weight gradients take
    # twice as long, so they are enabled only with `inference`.
    operations = ["INDIVIDUAL_DOT", "REDUCE"] + ["INDIVIDUAL_CONVOLUTION"] * inference
    cpu_options = {
        "xla_cpu_experimental_ynn_fusion_type": ",".join(f"LIBRARY_FUSION_TYPE_{name}" for name in operations),
        # JAX 0.10 removes `optimization_barrier` before fusion, which is where the CPU layers need it.
        "xla_disable_hlo_passes": "cse_barrier_expander",
    }
    return jax.jit(function, compiler_options=cpu_options if is_cpu_backend() else None, **jit_options)


def map_over_batch(function: Callable[..., PyTree], *batches: PyTree) -> PyTree:
    """`jax.vmap(function)(*batches)`, but a loop on a CPU, where an example then runs only the branches it takes."""
    return jax.lax.map(lambda row: function(*row), batches) if is_cpu_backend() else jax.vmap(function)(*batches)


def make_init_key(seed: int) -> jax.Array:
    """Returns the key for parameter initialization. The default PRNG takes six times as long to compile per layer."""
    return jax.random.key(seed, impl="unsafe_rbg")
