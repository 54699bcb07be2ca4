"""Synthetic dependent consolidation, without which the network takes any dense posterior opacity for an effusion.

Unlike fluid, it keeps a trace of the vessels, and its boundary has no meniscus.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from covid_jax.ct.scan import LEFT, RIGHT
from covid_jax.data.sources import find_cases
from covid_jax.data.targets import EFFUSION
from covid_jax.quantification.lungs import label_sides
from covid_jax.utils import filesystem
from recipes.effusions import MIN_TISSUE_HU
from recipes.labelled_volumes import LabelledVolume

SLAB_LENGTH = 8  # slices that are kept of each volume, so that synthetic ones are a minority
LUNG_FRACTION_RANGE, OPACITY_RANGE = (0.15, 0.7), (0.8, 0.96)
SOLID_LUNG_PROBABILITY = 0.2


def write_consolidations(sources: Sequence[Path], output_directory: Path) -> Path:
    """Writes a consolidated slab of each training volume of `sources` that has no effusion. Returns the manifest."""
    if not (manifest := output_directory / "manifest.csv").exists():
        cases = [case for source in sources for case in find_cases(str(source), targets=[EFFUSION])]
        volumes = (LabelledVolume.from_case(c) for c in cases if c.split == "train" and EFFUSION.name in c.masks)
        rows = [
            add_consolidation(volume, np.random.default_rng(seed)).write_files(output_directory, str(seed))
            for seed, volume in enumerate(volumes)
            if not volume.masks[EFFUSION.name].any()
        ]
        filesystem.write_csv(manifest, rows)
    return manifest


def add_consolidation(volume: LabelledVolume, rng: np.random.Generator) -> LabelledVolume:
    """Returns a slab of `volume` in which the posterior part of both lungs, or all of one, is consolidated."""
    slab = volume.sample_slab(volume.masks["lung"].sum(axis=(1, 2)), SLAB_LENGTH, rng)
    lung = slab.masks["lung"] > 0
    if rng.random() < SOLID_LUNG_PROBABILITY:
        side = rng.choice([LEFT, RIGHT])
        region, opacity = np.asarray(label_sides(lung.astype(np.uint8), slab.scan)) == side, rng.uniform(0.9, 1)
    else:
        _, rows, columns = np.ix_(*map(np.arange, lung.shape))
        waves = ndimage.zoom(rng.standard_normal((1, 8, 8)), np.divide((1, *lung.shape[1:]), (1, 8, 8)))
        depth = rows + rng.uniform(-0.3, 0.3) * columns + rng.uniform(0, 0.03) * lung.shape[2] * waves
        depth = np.broadcast_to(depth, lung.shape)
        region = lung & (depth > np.quantile(depth[lung], 1 - rng.uniform(*LUNG_FRACTION_RANGE)))
        opacity = rng.uniform(*OPACITY_RANGE)
    tissue_hu = np.percentile(slab.hu[(slab.hu > MIN_TISSUE_HU) & ~lung], rng.uniform(55, 85))
    alpha = np.minimum(1.5 * ndimage.gaussian_filter(np.float32(region), (0, *[rng.uniform(0.2, 1.2)] * 2)), 1)
    hu = slab.hu + alpha * (opacity * (tissue_hu - slab.hu) + rng.normal(0, rng.uniform(5, 30), lung.shape))
    masks = {"lesion": slab.masks["lesion"] | region}
    if "kinds" in slab.masks:
        masks["kinds"] = slab.masks["kinds"] * ~region
    return replace(slab, hu=np.rint(hu).astype(np.int16)).update_masks(**masks)
