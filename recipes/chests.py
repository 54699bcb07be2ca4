"""Builds the volumes that only the last two stages train on: routine chests, stacked slices and synthetic effusions.

Their lung masks are model-labelled, and so are the lesion masks of the chests.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from covid_jax.data.case import DatasetCase
from covid_jax.data.sources import find_cases
from covid_jax.data.targets import EFFUSION, KINDS, LESION, LUNG, UNKNOWN
from covid_jax.inference.segmenter import Segmenter
from covid_jax.runs.weights import load_weights
from covid_jax.utils import filesystem
from recipes.effusions import add_effusion
from recipes.labelled_volumes import LabelledVolume

MIN_DENSE_HU, MIN_DENSE_ML = -200, 20  # a dense opacity; smaller ones may be the diaphragm or a vessel
UNCERTAIN_MARGIN = np.ones((1, 9, 9), bool)  # around such an opacity, where the teacher's boundary is not trusted
MIN_STACK_LENGTH = 20  # a scan with fewer slices is a selection of unrelated ones
NOMINAL_SLICE_SPACING_MM, NOMINAL_FIELD_OF_VIEW_MM = 5, 350  # of stacked slices, which have no spacing


def write_chest_volumes(
    teacher_run: Path, lesions: str, chests: str, pseudo_labels: Path, output_directory: Path
) -> None:
    """Writes a data set of training patients, unless its manifest already exists.

    `lesions` and `chests` are data sources, and `pseudo_labels` is the output of `write_pseudo_labels`.
    """
    if (manifest := output_directory / "manifest.csv").exists():
        return
    teacher = Segmenter(load_weights(teacher_run))
    thick_cases = [case for case in _find_training_cases(str(pseudo_labels)) if "effusion" in case.masks]
    has_volume = {case.patient for case in thick_cases}
    slice_cases = [case for case in _find_training_cases(lesions) if case.patient not in has_volume]
    volumes = list(stack_slices(teacher, slice_cases))
    for case in _find_training_cases(chests):
        chest = label_chest(teacher, LabelledVolume.from_case(case))
        # Thick slices blur the diaphragm into an opacity. Averaging two masks would enlarge a thin effusion.
        volumes += [chest] if chest.masks["effusion"].any() else [chest, chest.reslice(2, 2)]
    hosts = [volume for volume in volumes if not volume.masks["effusion"].any()]
    hosts += map(LabelledVolume.from_case, thick_cases)
    volumes += [add_effusion(host, np.random.default_rng(seed)) for seed, host in enumerate(hosts)]
    filesystem.write_csv(manifest, [volume.write_files(output_directory, str(i)) for i, volume in enumerate(volumes)])


def _find_training_cases(source: str) -> list[DatasetCase]:
    return [case for case in find_cases(source, targets=[EFFUSION]) if case.split == "train"]


def label_chest(teacher: Segmenter, chest: LabelledVolume) -> LabelledVolume:
    """Adds lung and lesion masks to a `chest` without COVID-19.

    One without an effusion mask is a nodule scan, with no lesion. In the others, large dense opacities are lesion, and
    whatever else `teacher` segments is UNKNOWN.
    """
    prediction = {name: np.asarray(mask) > 0 for name, mask in teacher(chest.scan).items()}
    if "effusion" not in chest.masks:
        empty = np.zeros_like(prediction["lung"])
        return chest.update_masks(lesion=empty, lung=prediction["lung"], effusion=empty)
    effusion = chest.masks["effusion"] > 0
    lung = prediction["lung"] & ~effusion
    dense = lung & (ndimage.gaussian_filter(chest.hu, (0, 1, 1)) > MIN_DENSE_HU)
    labels, _ = ndimage.label(ndimage.binary_opening(dense, np.ones((1, 5, 5))))
    volumes_ml = np.bincount(labels.ravel()) * chest.spacing.prod() / 1000
    lesion = (labels > 0) & (volumes_ml > MIN_DENSE_ML)[labels]
    is_uncertain = (prediction["lesion"] | ndimage.binary_dilation(lesion, UNCERTAIN_MARGIN)) & lung
    return chest.update_masks(lesion=np.select([lesion, is_uncertain], [1, UNKNOWN]), lung=lung)


def stack_slices(teacher: Segmenter, cases: Sequence[DatasetCase]) -> Iterator[LabelledVolume]:
    """Yields a volume for each whole scan in `cases`, which list its slices from feet to head and have no effusion.

    The network then sees these patients with neighbouring slices too. `teacher` fills in the missing lung masks.
    """
    by_scan = defaultdict(list)
    for case in reversed(cases):
        by_scan[case.patient, case.scan].append(case)
    for (patient, _), scan_cases in by_scan.items():
        if len(scan_cases) < MIN_STACK_LENGTH:
            continue
        scans = [case.read_scan() for case in scan_cases]
        slice_masks = [
            case.read_ground_truth(scan, [LESION, LUNG, KINDS]).masks
            for case, scan in zip(scan_cases, scans, strict=True)
        ]
        for scan, masks in zip(scans, slice_masks, strict=True):
            if LUNG.name not in masks:
                masks[LUNG.name] = np.asarray(teacher(scan)[LUNG.name])
            masks[LUNG.name] = masks[LUNG.name] | masks[LESION.name]
        hu = np.concatenate([scan.hu for scan in scans])
        spacing = np.array([NOMINAL_SLICE_SPACING_MM, *[NOMINAL_FIELD_OF_VIEW_MM / hu.shape[2]] * 2])
        stacked = {name: np.concatenate([masks[name] for masks in slice_masks]) for name in slice_masks[0]}
        yield LabelledVolume(patient, "train", hu, spacing, stacked).update_masks(effusion=np.zeros_like(hu))
