"""Synthetic pleural effusions, because only a few training scans have a real one."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from covid_jax.ct.scan import LEFT, RIGHT
from covid_jax.quantification.lungs import label_sides
from recipes.labelled_volumes import LabelledVolume

LUNG_FRACTION_RANGE = (0.025, 0.35)  # of one lung that the fluid replaces; sampled log-uniformly
MENISCUS_RANGE_MM = (30, 90)  # how far the fluid climbs the pleura
FLUID_LEVEL_RANGE = (0.55, 0.85)  # the fluid's attenuation, from 0 for fat to 1 for muscle
MIN_TISSUE_HU = -400
SLICE_FRACTION = 1 / 3  # of the scan that is kept, so that synthetic slices are a minority


def add_effusion(volume: LabelledVolume, rng: np.random.Generator) -> LabelledVolume:
    """Returns a slab of `volume` in which fluid replaces the dependent part of one or both lungs."""
    lung = volume.masks["lung"] > 0
    sides = np.asarray(label_sides(lung.astype(np.uint8), volume.scan))
    is_tissue = (volume.hu > MIN_TISSUE_HU) & ~lung
    fat_hu, muscle_hu = np.percentile(volume.hu[is_tissue], [20, 80])
    effusion = np.zeros_like(lung)
    for side in rng.permutation([LEFT, RIGHT])[: rng.integers(1, 3)]:
        # Partial volume leaves a dark rim outside the lung mask, which a real effusion does not have.
        rim = ndimage.binary_dilation(sides == side, np.ones((1, 5, 5))) & (volume.hu < fat_hu)
        effusion |= _sample_fluid_region((sides == side) | rim, volume.spacing, rng)

    noise = ndimage.gaussian_filter(rng.standard_normal(lung.shape, np.float32), (0, 0.6, 0.6))
    noise *= 1.5 * np.median(np.abs(np.diff(volume.hu, append=0)[is_tissue])) / noise.std() * rng.uniform(0.5, 1)
    fluid_hu = fat_hu + rng.uniform(*FLUID_LEVEL_RANGE) * (muscle_hu - fat_hu) + noise
    alpha = np.minimum(1.3 * ndimage.gaussian_filter(effusion.astype(np.float32), (0, 0.8, 0.8)), 1)
    hu = np.rint(volume.hu + alpha * (fluid_hu - volume.hu)).astype(np.int16)
    masks = {name: mask * ~effusion for name, mask in volume.masks.items()} | {"effusion": effusion.astype(np.uint8)}
    length = round(SLICE_FRACTION * len(hu))
    return replace(volume, hu=hu, masks=masks).sample_slab(effusion.sum(axis=(1, 2)), length, rng)


def _sample_fluid_region(cavity: np.ndarray, spacing: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the part of the boolean `cavity` below a fluid level that rises towards its walls and its base."""
    slices, rows, columns = np.ix_(*map(np.arange, cavity.shape))
    depth_mm = rows * spacing[1] + rng.uniform(-0.25, 0.25) * columns * spacing[2]
    depth_mm = depth_mm + rng.uniform(0, 0.25) * slices * spacing[0]
    interior = ndimage.uniform_filter(cavity.astype(np.float32), np.ceil(rng.uniform(25, 50) / spacing).astype(int))
    interior = ndimage.gaussian_filter(interior, (0, 5, 5))
    depth_mm = depth_mm - rng.uniform(*MENISCUS_RANGE_MM) * interior
    fraction = np.exp(rng.uniform(*np.log(LUNG_FRACTION_RANGE)))
    return cavity & (depth_mm > np.quantile(depth_mm[cavity], 1 - fraction))
