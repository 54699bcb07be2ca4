"""Data augmentation of one slice or stack, on the device inside the training step. All its arrays are warped alike."""

import math
from functools import partial, reduce

import jax.numpy as jnp
from jax import Array, lax

from covid_jax import backend
from covid_jax.data.augmentation import Augmentation
from covid_jax.data.example import Example
from covid_jax.training.augmentation.lesion_synthesis import synthesize_lesions
from covid_jax.training.augmentation.sampler import RandomSampler, apply_gaussian_blur

BEND_SPACING = 32  # pixels between independent displacements of the elastic deformation


def augment_example(config: Augmentation, example: Example, key: Array, positions_mm: Array | None = None) -> Example:
    """Maps a square uint8 `example` to an augmented float32 one in [0, 1], of size `config.crop` if that is set.

    A stack needs the `positions_mm` of its slices.
    """
    size = example.image.shape[-1]
    sampler = RandomSampler(key, min(config.crop or size, size), positions_mm)
    example = _apply_random_affine(config, example, sampler)
    if (config.paint or config.haze or config.fat) and "lung" in example.masks:
        example = synthesize_lesions(config, example, sampler)
    if config.blur:
        sigma = jnp.where(sampler.bernoulli(0.5), sampler.uniform(0.1, config.blur), 0.1)
        example = example.map(partial(apply_gaussian_blur, sigma=sigma))
    if config.scanner:
        simulate = partial(_simulate_scanner, config, sampler)
        image = lax.cond(sampler.bernoulli(config.scanner), simulate, jnp.asarray, example.image)
        example = example._replace(image=image)
    return example


def _apply_random_affine(config: Augmentation, example: Example, sampler: RandomSampler) -> Example:
    """Rotates, shears, zooms, flips, deforms and crops to `sampler.size` in one resampling, by inverse mapping."""
    angle = sampler.symmetric_uniform(1)
    angle *= jnp.radians(jnp.where(sampler.bernoulli(config.any_angle), 180, config.rotation))
    log_zoom = sampler.uniform(*map(math.log, config.zoom))
    y_scale, x_scale = (jnp.exp(log_zoom + sampler.symmetric_uniform(config.stretch)) for _ in range(2))
    flip_sign = jnp.where(sampler.bernoulli(0.5 * config.flip), -1, 1)

    grid = jnp.arange(sampler.size) - (sampler.size - 1) / 2
    y = jnp.cos(angle) * grid[:, None] - jnp.sin(angle) * grid
    x = jnp.sin(angle) * grid[:, None] + jnp.cos(angle) * grid + sampler.symmetric_uniform(config.shear) * y
    coordinates = [y / y_scale, flip_sign * x / x_scale]
    if config.crop:
        offsets = _sample_crop_offsets(config, example, sampler.size / 2 / jnp.sqrt(y_scale * x_scale), sampler)
        coordinates = [axis + offset for axis, offset in zip(coordinates, offsets, strict=True)]
    if config.bend:
        fields = (_add_slice_axis(sampler.smooth_noise(BEND_SPACING, BEND_SPACING))[0] for _ in coordinates)
        coordinates = [axis + config.bend * field for axis, field in zip(coordinates, fields, strict=True)]
    return _resample_bilinear(example, jnp.stack(coordinates) + (example.image.shape[-1] - 1) / 2)


def _add_slice_axis(array: Array) -> Array:
    """Returns a slice or a stack as (slices, size, size)."""
    return array.reshape(-1, *array.shape[-2:])


def _resample_bilinear(example: Example, coordinates: Array) -> Example:
    """Samples at (2, height, width) `coordinates`, with zero padding. Twice as fast as `map_coordinates` on a CPU."""
    size = example.image.shape[-1]
    coverage = jnp.minimum(coordinates + 1, size - coordinates).clip(0, 1).prod(axis=0)
    corners = coordinates.clip(0, size - 2).astype(int)
    # Without the barrier, XLA recomputes these for each array and each neighbour.
    corner_indices, (dy, dx), coverage = lax.optimization_barrier(
        (corners[0] * size + corners[1], (coordinates - corners).clip(0, 1), coverage)
    )

    def resample_array(array: Array) -> Array:
        if array.ndim == 3:
            return backend.map_over_batch(resample_array, array)
        a, b, c, d = (
            array.ravel().at[corner_indices + offset].get(mode="promise_in_bounds", wrap_negative_indices=False) / 255
            for offset in (0, 1, size, size + 1)
        )
        return coverage * ((1 - dy) * (a + dx * (b - a)) + dy * (c + dx * (d - c)))

    return example.map(resample_array)


def _sample_crop_offsets(config: Augmentation, example: Example, radius: Array, sampler: RandomSampler) -> list[Array]:
    """Returns the (y, x) offset from the slice's centre of a crop that extends `radius` source pixels each way."""
    size = example.image.shape[-1]
    lesion = reduce(jnp.maximum, _add_slice_axis(example.masks["lesion"])) > 127  # `max(axis=0)` is slow on a CPU
    limit = jnp.maximum(size / 2 - 0.8 * radius, 0)  # the crop may extend past the slice, so that borders are trained
    is_focused = sampler.bernoulli(config.lesion_focus) & lesion.any()
    row = _sample_index(lesion.sum(axis=1), sampler)
    column = _sample_index(lesion[row], sampler)
    # A generator, so the samples of the two axes alternate.
    offsets = (index - (size - 1) / 2 + radius * sampler.symmetric_uniform(0.7) for index in (row, column))
    return [jnp.where(is_focused, shift.clip(-limit, limit), limit * sampler.symmetric_uniform(1)) for shift in offsets]


def _sample_index(weights: Array, sampler: RandomSampler) -> Array:
    return jnp.argmax(weights.cumsum() > sampler.uniform() * weights.sum())


def _simulate_scanner(config: Augmentation, sampler: RandomSampler, image: Array) -> Array:
    """Randomizes the reconstruction kernel (blur or unsharp mask), the noise level, the window and the gamma."""
    kernel_type = sampler.uniform()
    sharpening = jnp.select([kernel_type < 0.25, kernel_type < 0.5], [-1, sampler.uniform(0.3, 1.5)])
    image += sharpening * (image - apply_gaussian_blur(image, 0.5 + 1.3 * sampler.uniform() ** 2))
    noise_scale = sampler.bernoulli(0.4) * sampler.uniform(0, 0.09)
    image += noise_scale * apply_gaussian_blur(sampler.white_noise(), sampler.uniform(0.3, 0.8))
    air, tissue = sampler.uniform(*config.air), sampler.uniform(*config.tissue)
    image = air + (image - 1 / 6) * (tissue - air) / (0.85 - 1 / 6)  # the standard window has them at 1/6 and 0.85
    return image.clip(0, 1) ** jnp.exp(sampler.symmetric_uniform(config.gamma))
