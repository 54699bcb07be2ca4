"""Random scalars and noise fields for augmenting one example."""

import itertools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

MAX_SCALAR_COUNT = 96  # for one example
WHITE_NOISE_SPACING_MM = 0.1  # below any slice spacing


class RandomSampler:
    """Serves all samples, in call order, from two calls to `jax.random`, as each takes 0.3 s to compile on a CPU.

    As in `jax.random`, methods are named after their distribution. Fields have the shape (`size`, `size`).
    Given the `positions_mm` of a stack's slices, they are 3D fields sampled at those positions, (slices, size, size),
    in which a pixel counts as 1 mm. So a repeated slice gets the same values, as it does in a real input.
    """

    def __init__(self, key: Array, size: int, positions_mm: Array | None = None) -> None:
        keys = jax.random.split(key)
        self.size, self._positions_mm = size, positions_mm
        self._scalars = iter(jax.random.uniform(keys[0], (MAX_SCALAR_COUNT,)))
        shape = (size, size) if positions_mm is None else (len(positions_mm), size, size)
        self._white_noise, self._shifts = jax.random.normal(keys[1], shape), itertools.count(0, 13)

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Array:
        return low + (high - low) * next(self._scalars)

    def symmetric_uniform(self, limit: float) -> Array:
        return self.uniform(-limit, limit)

    def bernoulli(self, probability: float) -> Array:
        return self.uniform() < probability

    def white_noise(self) -> Array:
        """Returns one standard normal field, shifted on each call so that no pixel gets the same value twice."""
        return self._correlate_slices(self._shift_noise(), WHITE_NOISE_SPACING_MM)

    def scanner_noise(self) -> Array:
        """Returns slightly correlated noise with a standard deviation of 1."""
        noise = apply_gaussian_blur(self.white_noise(), self.uniform(0.3, 0.9))
        return noise / noise.std()

    def smooth_noise(self, min_spacing: float, max_spacing: float) -> Array:
        """Returns unit-variance noise, interpolated from a grid whose spacing in pixels is uniform in this range."""
        count, spacing = math.ceil(self.size / min_spacing) + 2, self.uniform(min_spacing, max_spacing)
        weights = _build_gaussian_matrix(jnp.arange(self.size) / spacing + 1, count, 0.5)
        weights /= jnp.linalg.norm(weights, axis=1, keepdims=True)
        return _apply_separable_filter(
            weights, self._correlate_slices(self._shift_noise()[..., :count, :count], spacing)
        )

    def linear_ramp(self) -> Array:
        """Returns a ramp from -1 to 1 across the field, which most often rises in the posterior direction."""
        angle = self.symmetric_uniform(1) * jnp.where(self.bernoulli(0.5), 0.5, jnp.pi)
        coordinates = jnp.linspace(-1, 1, self.size)
        ramp = jnp.cos(angle) * coordinates[:, None] + jnp.sin(angle) * coordinates
        if self._positions_mm is None:
            return ramp
        slice_coordinates = (self._positions_mm - self._positions_mm.mean()) * 2 / self.size
        return ramp + self.symmetric_uniform(1) * slice_coordinates[:, None, None]

    def _shift_noise(self) -> Array:
        return jnp.roll(self._white_noise, next(self._shifts), (-2, -1))

    def _correlate_slices(self, noise: Array, spacing_mm: ArrayLike) -> Array:
        """Mixes the independent slices of unit-variance `noise`, so that it varies over `spacing_mm` across them."""
        if self._positions_mm is None:
            return noise
        weights = jnp.exp(-2 * ((self._positions_mm[:, None] - self._positions_mm) / spacing_mm) ** 2)
        return jnp.tensordot(weights / jnp.linalg.norm(weights, axis=1, keepdims=True), noise, 1, precision="highest")


def apply_gaussian_blur(image: Array, sigma: ArrayLike) -> Array:
    """Blurs each square slice by two matrix products, whose shapes do not depend on the traced `sigma` (in pixels)."""
    weights = _build_gaussian_matrix(jnp.arange(image.shape[-1]), image.shape[-1], sigma)
    return _apply_separable_filter(weights / weights.sum(axis=1, keepdims=True), image)


def _build_gaussian_matrix(centres: Array, column_count: int, sigma: ArrayLike) -> Array:
    return jnp.exp(-0.5 * ((centres[:, None] - jnp.arange(column_count)) / sigma) ** 2)


def _apply_separable_filter(weights: Array, image: Array) -> Array:
    return jnp.einsum("ah,...hw,bw->...ab", weights, image, weights, precision="highest")
