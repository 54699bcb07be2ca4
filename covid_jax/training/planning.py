"""Derives a 3D network's slice spacing, patch shape and strides from the geometry of a data set, as nnU-Net does."""

import logging
import math

import numpy as np
from ml_collections import ConfigDict

from covid_jax import models
from covid_jax.data.cache import PreparedDataset
from covid_jax.errors import UserError, format_list
from covid_jax.runs.run_directory import RunDirectory
from covid_jax.settings import DERIVED_KEYS, copy_derived_values, flatten_config
from covid_jax.training.fine_tuning import load_parent_weights

log = logging.getLogger(__name__)
MIN_SPACING_MM = 2.0  # about the pixel size after the network's first in-plane stride


def plan_patches(config: ConfigDict, run: RunDirectory, data: PreparedDataset) -> None:
    """Fills in the `DERIVED_KEYS` that are None in `config`, from the parent model or else from `data`.

    The source's own test patients are left out. Splits are not used, so that all folds get the same network.
    """
    _check_preprocessing(config)
    if parent := load_parent_weights(config, run):
        copy_derived_values(config, parent.config)

    def set_default(key: str, value: float) -> None:
        section, name = key.split(".")
        if config[section].get(name, 0) is None:
            config[section][name] = value

    spacing_mm, length_mm, pixel_mm = _measure_median_geometry(data)
    patch = config.patch
    set_default("patch.spacing_mm", max(round(spacing_mm, 2), MIN_SPACING_MM))
    set_default("model.planar_stages", max(round(math.log2(patch.spacing_mm / pixel_mm)), 1))
    network = models.build(config)
    depth_divisor, size_divisor = getattr(network, "depth_divisor", 1), getattr(network, "size_divisor", 1)
    cube_side_mm = (patch.voxels * patch.spacing_mm * pixel_mm**2) ** (1 / 3)
    depth = min(cube_side_mm, length_mm + patch.spacing_mm) / patch.spacing_mm
    set_default("patch.depth", _round_to_multiple(depth, depth_divisor))
    size = _round_to_multiple(math.sqrt(patch.voxels / patch.depth), size_divisor)
    set_default("patch.size", min(size, config.preprocess.size))
    if patch.depth % depth_divisor or patch.size % size_divisor or patch.size > config.preprocess.size:
        raise UserError(
            f"patch.depth is {patch.depth} and patch.size is {patch.size}. The network {config.model.name} needs "
            f"multiples of {depth_divisor} and {size_divisor}, and patch.size must not exceed preprocess.size."
        )
    values = flatten_config(config.to_dict())
    planned = ", ".join(f"{key}={values[key]}" for key in DERIVED_KEYS if key in values)
    log.info(f"Median slice spacing {spacing_mm:.2f} mm, network pixel {pixel_mm:.2f} mm: {planned}.")


def _check_preprocessing(config: ConfigDict) -> None:
    if config.preprocess.context_mm != 0 or config.preprocess.slice_offsets_mm or config.augment.get("crop"):
        raise UserError(
            "A 3D network reads patches of patch.depth slices and patch.size pixels. It needs "
            "preprocess.context_mm=0, preprocess.slice_offsets_mm=None and augment.crop=None."
        )


def _measure_median_geometry(data: PreparedDataset) -> tuple[float, float, float]:
    """Returns the median over scans of the slice spacing, the length and the network's pixel size, all in mm."""
    scans = {
        case: [data.metadata[i] for i in rows] for case, rows in data.group_by_case(range(len(data.cases))).items()
    }
    if names := [case.name for case, slices in scans.items() if math.isnan(slices[0].position_mm)]:
        raise UserError(
            f"A 3D network needs volumes with voxel spacing, and these images have none: {format_list(names)}. "
            "Use NIfTI or DICOM volumes, or a 2D config such as fast."
        )
    rows = [
        (slices[-1].position_mm / (len(slices) - 1), slices[-1].position_mm, slices[0].pixel_mm)
        for case, slices in scans.items()
        if case.split != "test" and len(slices) > 1
    ]
    if not rows:
        raise UserError("A 3D network needs training volumes of several slices. Use a 2D config such as fast.")
    spacing_mm, length_mm, pixel_mm = np.median(rows, axis=0).tolist()
    return spacing_mm, length_mm, pixel_mm


def _round_to_multiple(value: float, divisor: int) -> int:
    return divisor * max(round(value / divisor), 1)
