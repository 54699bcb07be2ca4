"""Checks a data set before training: what it contains, and which errors would stop `train`."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import cv2
import numpy as np

from covid_jax.ct.preprocess import Preprocessing
from covid_jax.ct.scan import ImageStack, Scan, Slices
from covid_jax.data.cache import PreparedDataset, prepare_segmentation_slices
from covid_jax.data.case import DatasetCase
from covid_jax.data.ground_truth import MaskValueSummary
from covid_jax.data.sources import filter_annotated_cases
from covid_jax.data.splits.assignment import assign_splits, check_lesions_present
from covid_jax.data.targets import BUILT_IN_TARGETS, LESION, LUNG
from covid_jax.errors import UserError, format_list
from covid_jax.utils.progress import track_progress

PREPROCESSING = Preprocessing()
MIN_IMAGE_SIZE = 96  # pixels per side; the bundled model cannot segment the lungs of a smaller image
MIN_LESION_PIXELS = 30  # at the network's resolution; a smaller lesion may be a sliver at the diaphragm
LungSegmenter = Callable[[Scan], Slices]


@dataclass(frozen=True)
class Inspection:
    dataset: PreparedDataset
    splits: np.ndarray  # of each slice; if they cannot be assigned, the source's own split or ""
    has_masks: bool
    mask_values: list[str]  # sentences on which values count as lesion
    outside_lungs: dict[DatasetCase, int]  # cases with a misaligned mask, and the index of a slice that shows it
    notes: list[str]
    errors: list[str]  # each would stop training


def inspect_cases(cases: list[DatasetCase], segment_lungs: LungSegmenter) -> Inspection:
    """Preprocesses and splits `cases` as `train` would. `segment_lungs` is called for images without a lung mask."""
    has_masks = any(case.mask for case in cases)
    cases, notes = filter_annotated_cases("mask" if has_masks else "label", cases)
    dataset = prepare_segmentation_slices(cases, PREPROCESSING, tuple(BUILT_IN_TARGETS.values()))
    slices = list(zip(dataset.cases, dataset.metadata, strict=True))
    labels = sorted({case.label for case in dataset.cases if case.label})
    is_positive = [metadata.lesion_pixels > 0 if has_masks else case.label == labels[0] for case, metadata in slices]
    errors = list(dataset.errors)
    if not has_masks and len(labels) == 1:
        errors.append(f"The source has only one class, {format_list(labels)}. A classifier needs two.")
    splits = np.array([case.split or "" for case in dataset.cases], str)
    try:
        splits = assign_splits(dataset, is_positive)
        if has_masks:
            check_lesions_present(np.array(is_positive), splits)
    except UserError as error:
        errors.append(str(error))
    key_slices = select_key_slices(dataset)
    outside_lungs = {
        dataset.cases[index]: index
        for index in track_progress(key_slices, "checking masks", len(key_slices))
        if _is_outside_lungs(dataset, index, segment_lungs)
    }
    if outside_lungs:
        notes.append(
            "These masks lie mostly outside the lungs, so they may be flipped, rotated or paired with the wrong image: "
            f"{format_list((case.mask for case in outside_lungs), 100)}."
        )
    return Inspection(dataset, splits, has_masks, MaskValueSummary(slices).format_lines(), outside_lungs, notes, errors)


def select_key_slices(
    dataset: PreparedDataset, key: Callable[[DatasetCase], Hashable] = lambda case: case
) -> list[int]:
    """Returns, for each group of cases with one `key`, the slice with the largest lesion or else the middle slice."""
    groups = defaultdict(list)
    for index, case in enumerate(dataset.cases):
        groups[key(case)].append(index)
    return [
        max([indices[len(indices) // 2], *indices], key=lambda index: dataset.metadata[index].lesion_pixels)
        for indices in groups.values()
    ]


def _is_outside_lungs(dataset: PreparedDataset, index: int, segment_lungs: LungSegmenter) -> bool:
    """Returns True if most of the lesion in slice `index` lies outside its lung mask, given or predicted."""
    metadata = dataset.metadata[index]
    if not metadata.lesion_pixels or (LUNG.name not in dataset.classes[index] and metadata.min_size < MIN_IMAGE_SIZE):
        return False
    masks = dataset.read(index).masks
    if (lesion := masks[LESION.name] > 127).sum() < MIN_LESION_PIXELS:
        return False
    if (lung := masks.get(LUNG.name)) is None:
        hu = dataset.cases[index].read_scan().hu[dataset.slice_indices[index]]
        lung = PREPROCESSING(hu)[1].apply((segment_lungs(ImageStack([hu]))[0] > 0) * np.uint8(255))
    # Lung masks often exclude dense lesions at the pleura.
    dilated_lung = cv2.dilate(lung, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (11, 11))) > 127
    return bool(dilated_lung[lesion].mean() < 0.5)
