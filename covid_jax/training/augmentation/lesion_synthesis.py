"""Synthetic severe disease in the lungs of a training slice or stack, since annotated datasets have few such cases.

An opacity replaces a fraction of the lung's air with soft tissue, so vessels remain visible in ground glass and vanish
in consolidation. All other properties are randomized, so that the network cannot learn artifacts of the synthesis.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from covid_jax.data.augmentation import Augmentation
from covid_jax.data.example import Example
from covid_jax.data.targets import KINDS
from covid_jax.training.augmentation.sampler import RandomSampler, apply_gaussian_blur

MAX_HAZE_OPACITY = 0.12  # what shallow inspiration or gravity causes in healthy lung
GROUND_GLASS_OPACITY, CONSOLIDATION_OPACITY = (0.23, 0.6), (0.72, 1.0)
LUNG_CONTRAST = 0.7  # 1 - lung intensity / soft tissue intensity, in the standard window
CLASS_BOUNDARY, CLASS_MARGIN = 0.6, 0.1  # the opacity between the two classes, and the unlabelled margin around it
SYNTHETIC_CLASS_WEIGHT = 0.3  # relative to annotated pixels, which are far fewer
MAX_LUNG_FRACTION_FOR_FAT = 0.07  # of the crop
SUBSAMPLE = jnp.s_[..., ::4, ::4]  # enough pixels for a quantile, which has to sort them


def synthesize_lesions(config: Augmentation, example: Example, sampler: RandomSampler) -> Example:
    """Adds at most one of fat, lesions and haze to a float32 `example` with a lung mask, at about 1 mm per pixel."""
    example = example._replace(masks={**dict.fromkeys(KINDS.classes, 0 * example.image), **example.masks})
    lung, selector = example.masks["lung"], sampler.uniform()
    is_lung = jnp.maximum(lung, example.masks["lesion"]) > 0.5
    has_lung_and_tissue = jnp.minimum(is_lung[SUBSAMPLE].sum(), (~is_lung & (example.image > 0.6))[SUBSAMPLE].sum()) > 3
    # The first true condition selects the branch, and the identity is the default. Disabled branches are not compiled.
    is_lung_unknown = jnp.max(example.unknown.get("lung", 0)) > 0.5
    branches: list[tuple[Array, Callable[..., Example]]] = [(is_lung_unknown, lambda example, _: example)]
    if config.fat:
        branches.append((sampler.bernoulli(config.fat) & (lung.mean() < MAX_LUNG_FRACTION_FOR_FAT), add_fat))
    if config.paint:
        branches.append(((selector < config.paint) & has_lung_and_tissue, add_lesions))
    if config.haze:
        branches.append(((selector >= config.paint) & (selector < config.paint + config.haze), add_haze))
    conditions, functions = zip(*branches, strict=True)
    return lax.switch(jnp.stack(conditions).argmax(), [partial(function, example, sampler) for function in functions])


def add_lesions(example: Example, sampler: RandomSampler) -> Example:
    """Adds opacities to the lungs, and labels them as lesion and as ground glass or consolidation."""
    image, lesion = example.image, example.masks["lesion"]
    lung = jnp.maximum(example.masks["lung"], lesion)
    is_lung = lung > 0.5
    region, opacity = _sample_region(is_lung, sampler), _sample_opacity(sampler)
    tissue = _compute_masked_quantile(image, ~is_lung & (image > 0.6), sampler.uniform(0.45, 0.85))
    # Limits the contrast: in a dark window, faint ground glass would look like healthy lung in a bright one.
    contrast = jnp.maximum(1 - _compute_masked_quantile(image, is_lung, 0.3) / tissue, LUNG_CONTRAST)
    image = tissue - (tissue - image) * LUNG_CONTRAST / contrast
    # Lung masks are off by a pixel or two. Without dilation, a dark rim outside them would reveal the lung's outline.
    extent = jnp.where(sampler.bernoulli(0.65), jnp.minimum(5.5 * apply_gaussian_blur(lung, 1.5), 1), lung)
    image += extent * region * _add_texture(opacity, sampler) * jnp.maximum(tissue - image, 0)
    image += sampler.bernoulli(0.6) * sampler.uniform(0.003, 0.025) * lung * region * sampler.scanner_noise()

    added, is_solid = lung * (2 * region - 0.5).clip(0, 1), region * opacity > CLASS_BOUNDARY
    # Only annotations define the class boundary. Ground glass on top of a real lesion may amount to either class.
    confidence = (jnp.abs(region * opacity - CLASS_BOUNDARY) / CLASS_MARGIN - 1).clip(0, 1)
    weight = SYNTHETIC_CLASS_WEIGHT * added * confidence
    classes = {"ground_glass": weight * ~is_solid * (1 - lesion), "consolidation": weight * is_solid}
    masks = {name: example.masks[name] * (1 - added) + mask for name, mask in classes.items()}
    return Example(image.clip(0, 1), {**example.masks, **masks, "lesion": jnp.maximum(lesion, added)}, example.unknown)


def add_haze(example: Example, sampler: RandomSampler) -> Example:
    """Adds a faint opacity to dark lungs and leaves the masks unchanged, as a hard negative for `add_lesions`."""
    image, lung, opacity = example.image, example.masks["lung"], sampler.uniform(0, MAX_HAZE_OPACITY)
    opacity *= 1 + sampler.uniform(0, 0.6) * sampler.linear_ramp() + 0.2 * sampler.smooth_noise(40, 40)
    return example._replace(image=image + lung * opacity.clip(0) * (2 * (0.55 - image)).clip(0, 0.6))


def add_fat(example: Example, sampler: RandomSampler) -> Example:
    """Adds abdominal or cervical fat, a hard negative with the density of nearly consolidated lung."""
    image, lung = example.image, example.masks["lung"]
    body = (image > 0.6) | (lung > 0.5)
    interior = body & (apply_gaussian_blur(body, sampler.uniform(2, 10)) > 0.9) & (apply_gaussian_blur(lung, 2) < 0.02)
    field = sampler.smooth_noise(25, 90) + sampler.uniform(0, 0.5) * sampler.smooth_noise(6, 20)
    tissue = _compute_masked_quantile(image, interior, 0.6)
    is_fat = interior & (field > _compute_masked_quantile(field, interior, sampler.uniform(0.1, 0.7)))
    is_fat &= apply_gaussian_blur(image, 1) < tissue + 0.06  # excludes bone
    is_fat &= sampler.smooth_noise(3, 8) < sampler.uniform(1.5, 3)  # leaves vessels
    intensity = tissue * sampler.uniform(0.85, 0.95) + sampler.uniform(0.002, 0.02) * sampler.scanner_noise()
    blended = image + apply_gaussian_blur(is_fat, sampler.uniform(0.5, 1.2)) * (intensity - image)
    return example._replace(image=jnp.where(interior[SUBSAMPLE].sum() > 30, blended, image))


def _sample_region(is_lung: Array, sampler: RandomSampler) -> Array:
    """Returns a soft mask of the disease: everywhere, one side, or a thresholded random field."""
    pattern, noise = sampler.uniform(), sampler.smooth_noise(15, 70)
    lobar = sampler.linear_ramp() + sampler.uniform(0, 0.25) * noise  # bounded by a fissure, or gravity-dependent
    subpleural = noise - sampler.uniform(3, 9) * apply_gaussian_blur(is_lung, 8)
    patchy = noise + sampler.uniform(0, 0.4) * sampler.smooth_noise(5, 12)
    field = jnp.select([pattern < 0.65, pattern < 0.75], [lobar, subpleural], patchy)
    thresholded = field >= _compute_masked_quantile(field, is_lung, sampler.uniform(0.03, 0.85))
    x = sampler.symmetric_uniform(1) * jnp.indices(is_lung.shape)[-1]
    unilateral = x >= x.mean(where=is_lung)
    sigma = jnp.where(sampler.bernoulli(0.5), sampler.uniform(0.3, 1), sampler.uniform(1, 4))
    return jnp.where(pattern < 0.3, 1, apply_gaussian_blur(jnp.where(pattern < 0.4, unilateral, thresholded), sigma))


def _sample_opacity(sampler: RandomSampler) -> Array:
    """Returns the fraction of air that is replaced: ground glass, consolidation, or a transition between them."""
    low, high = sampler.uniform(*GROUND_GLASS_OPACITY), jnp.minimum(sampler.uniform(*CONSOLIDATION_OPACITY) + 0.06, 1)
    pattern = sampler.uniform()
    trend = jnp.where(sampler.bernoulli(0.5), sampler.linear_ramp(), sampler.smooth_noise(15, 60))
    transition = (0.5 + sampler.uniform(0.5, 3) * trend).clip(0, 1)
    return low + (high - low) * jnp.select([pattern < 0.4, pattern < 0.75], [0, 1], transition)


def _add_texture(opacity: Array, sampler: RandomSampler) -> Array:
    mottle = sampler.bernoulli(0.6) * sampler.uniform(0, 0.35)
    mottle *= sampler.smooth_noise(2.5, 8) + sampler.smooth_noise(10, 40)
    opacity += mottle * opacity * (1.05 - opacity)
    septa = _trace_zero_crossings(sampler.smooth_noise(4, 9), 0.25)  # crazy paving
    opacity += sampler.bernoulli(0.2) * sampler.uniform(0.15, 0.5) * septa * (1 - opacity)
    # Air bronchograms: short curved tubes, and dots where a tube crosses the slice.
    bronchi = _trace_zero_crossings(sampler.smooth_noise(12, 20), 0.09)
    bronchi *= (4 * (sampler.smooth_noise(4, 7) - sampler.uniform(0.1, 1.3))).clip(0, 1)
    return (opacity * (1 - sampler.bernoulli(0.5) * sampler.uniform(0.5, 1) * bronchi)).clip(0, 1)


def _trace_zero_crossings(noise: Array, width: float) -> Array:
    return jnp.exp(-((noise / width) ** 2))


def _compute_masked_quantile(values: Array, mask: Array, quantile: ArrayLike) -> Array:
    ascending = jnp.where(mask, values, jnp.inf)[SUBSAMPLE].ravel().sort()
    return ascending[(quantile * mask[SUBSAMPLE].sum()).astype(int)]
