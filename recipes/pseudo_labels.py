"""Builds each stage's additional training data with a teacher ensemble. Pseudo-labels are model-labelled.

Unlabelled images add patients. Thin-slice volumes are averaged into thick slices, whose partial volume effect makes the
lung apices and the diaphragm resemble ground glass.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from covid_jax.ct.io import image_files
from covid_jax.data.case import DatasetCase
from covid_jax.data.sources import find_cases
from covid_jax.data.targets import LESION, LUNG
from covid_jax.inference.segmenter import Segmenter
from covid_jax.runs.weights import load_weights
from covid_jax.utils import filesystem
from recipes.labelled_volumes import LabelledVolume, ManifestRow

SLABS_MM = {"train": ((1, 4), (2, 4), (5, 5), (8, 5), (10, 6)), "val": ((1, 1), (8, 8))}  # slice thickness and spacing
MAX_GROUND_GLASS_HU, MIN_CONSOLIDATION_HU = -400, -200  # on the validation patients, the boundary is at -300 HU
PSEUDO_PATIENT_COUNT = 4  # the images are sampled as this many patients, so as not to outweigh the radiologists' masks


def write_pseudo_labels(teacher_runs: Sequence[Path], volumes: str, images: str, output_directory: Path) -> None:
    """Writes a data set from the data sources `volumes` and `images`, unless its manifest already exists."""
    if not (manifest := output_directory / "manifest.csv").exists():
        teacher = Segmenter(*map(load_weights, teacher_runs))
        rows = [
            *_write_thick_volumes(teacher, find_cases(volumes), output_directory),
            *_write_image_masks(teacher, find_cases(images), output_directory),
        ]
        filesystem.write_csv(manifest, rows)


def _write_image_masks(teacher: Segmenter, cases: Sequence[DatasetCase], directory: Path) -> Iterator[ManifestRow]:
    for index, case in enumerate(case for case in cases if case.split == "train"):
        prediction = teacher(case.read_scan())
        masks = {"mask": prediction["lesion"][0], "lung": prediction["lung"][0]}
        paths = {column: f"{column}/{index}.png" for column in masks}
        for column, path in paths.items():
            filesystem.write_atomic(directory / path, image_files.encode_png(masks[column] * np.uint8(255)))
        patient = f"model_labelled_{index % PSEUDO_PATIENT_COUNT}"
        yield {"image": case.image.absolute(), **paths, "patient": patient, "split": "train"}


def _write_thick_volumes(teacher: Segmenter, cases: Sequence[DatasetCase], directory: Path) -> Iterator[ManifestRow]:
    """The lesion masks are the ground truth's, and only the lung masks come from `teacher`. None has an effusion."""
    for index, case in enumerate(cases):
        if case.split not in SLABS_MM:
            continue
        thin = LabelledVolume.from_case(case)
        lung = teacher(thin.scan)[LUNG.name] | thin.masks[LESION.name]
        thin = thin.update_masks(lung=lung, effusion=np.zeros_like(lung))
        for thickness_mm, spacing_mm in SLABS_MM[case.split]:
            thick = thin.reslice(*(max(round(mm / thin.spacing[0]), 1) for mm in (thickness_mm, spacing_mm)))
            thick = thick.update_masks(kinds=label_kinds_by_density(thick.hu, thick.masks[LESION.name]))
            yield thick.write_files(directory, f"{index}_{thickness_mm}mm")


def label_kinds_by_density(hu: np.ndarray, lesion: np.ndarray) -> np.ndarray:
    """Labels `lesion` voxels 1 (ground glass) or 2 (consolidation) where `hu` is unambiguous, and all others 0.

    Nearly all ground truth for the kinds is on 8-bit images, which have no Hounsfield units.
    """
    density = compute_masked_density(hu, lesion, 1.5)
    conditions = [lesion == 0, density < MAX_GROUND_GLASS_HU, density > MIN_CONSOLIDATION_HU]
    return np.select(conditions, [0, 1, 2]).astype(np.uint8)


def compute_masked_density(hu: np.ndarray, mask: np.ndarray, sigma: float) -> np.ndarray:
    """Returns the in-plane Gaussian mean of `hu` over `mask` alone, without the chest wall. `sigma` is in pixels."""
    weight, total = (ndimage.gaussian_filter(np.float32(values), (0, sigma, sigma)) for values in (mask, mask * hu))
    return total / np.maximum(weight, 1e-6)
