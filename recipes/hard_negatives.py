"""Relabels a teacher's likely false positives as background, because self-training would preserve them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from covid_jax.ct.io import image_files
from covid_jax.data.case import DatasetCase
from covid_jax.data.sources import find_cases
from covid_jax.data.targets import EFFUSION, LESION, LUNG, UNKNOWN
from covid_jax.utils import filesystem
from recipes.labelled_volumes import LabelledVolume
from recipes.pseudo_labels import compute_masked_density

MAX_FALSE_POSITIVE_FRACTION = 0.03  # of the lungs, in an image without COVID-19; more is another disease
MAX_HAZE_HU, HAZE_SIGMA_PIXELS = -600, 3.0  # fissures and dependent haze, in a chest without COVID-19


def write_hard_negatives(directory: Path, rows: Sequence[Mapping[str, str]], images: str) -> Path:
    """Writes a second manifest into `directory`, whose own has `rows`, unless it exists. Returns its path.

    `images` is the data source with the class labels of the model-labelled images.
    """
    if (manifest := directory / "hard_negatives.csv").exists():
        return manifest
    non_covid = {case.image.absolute() for case in find_cases(images) if case.label not in (None, "covid")}
    cases = {case.image: case for case in find_cases(str(directory), targets=[EFFUSION])}
    new_rows: list[Mapping[str, object]] = []
    for index, row in enumerate(rows):
        case = cases[directory / row["image"]]
        if case.image in non_covid:
            new_rows.append({**row, **_clear_small_lesions(case, directory, f"mask/negative_{index}.png")})
        elif row["mask"].endswith(".seg.nrrd"):  # only these have UNKNOWN voxels
            new_rows.append(clear_haze(LabelledVolume.from_case(case)).write_files(directory, f"negative_{index}"))
        else:
            new_rows.append(row)
    filesystem.write_csv(manifest, new_rows)
    return manifest


def clear_haze(chest: LabelledVolume) -> LabelledVolume:
    """Labels the faint ones of the UNKNOWN voxels of the lesion mask as background."""
    is_unknown = chest.masks[LESION.name] == UNKNOWN
    is_haze = is_unknown & (compute_masked_density(chest.hu, is_unknown, HAZE_SIGMA_PIXELS) < MAX_HAZE_HU)
    return chest.update_masks(lesion=chest.masks[LESION.name] * ~is_haze)


def _clear_small_lesions(case: DatasetCase, directory: Path, mask_path: str) -> dict[str, str]:
    """Writes an empty mask to `mask_path` if the image of `case` has little lesion. Returns the changed cells."""
    masks = case.read_ground_truth(case.read_scan(), [LESION, LUNG]).masks
    if not 0 < np.count_nonzero(masks[LESION.name]) < MAX_FALSE_POSITIVE_FRACTION * np.count_nonzero(masks[LUNG.name]):
        return {}
    filesystem.write_atomic(directory / mask_path, image_files.encode_png(0 * masks[LESION.name][0]))
    return {"mask": mask_path}
