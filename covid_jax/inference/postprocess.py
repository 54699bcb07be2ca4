"""Turns probabilities into masks on the scan's grid, identically for prediction, validation and pseudo-labelling."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from covid_jax.ct.preprocess import SliceTransform
from covid_jax.ct.scan import Scan, Slices, Volume
from covid_jax.data.targets import EFFUSION, LESION, LUNG, Target
from covid_jax.inference.predictor import SliceProbabilities
from covid_jax.quantification import lungs, morphology
from covid_jax.runs.validation import PostprocessParams

Masks = dict[str, Slices]  # by target name: uint8, with 0 for the background and the classes from 1
LUNG_MARGIN_PIXELS = 2  # how far a lesion may extend beyond the lung, on the network's grid

MIN_EFFUSION_ML = 5.0  # a healthy pleural cavity holds about as much fluid


class ProbabilityMaps(NamedTuple):
    """A scan's uint8 outputs by target name before thresholding, so that validation can try many thresholds."""

    probabilities: dict[str, Slices]  # of the most probable class; for the lungs, the final binary mask
    class_labels: dict[str, Slices]  # that class's label from 1, for targets with several classes
    transforms: list[SliceTransform]


def compute_masks(
    scan: Scan,
    probabilities: Iterable[SliceProbabilities],
    targets: Sequence[Target],
    params: Mapping[str, PostprocessParams],
) -> Masks:
    """Returns the mask of each target, thresholded and cleared of small components as `params[target.name]` says."""
    # The masks overwrite the probability maps, to save a volume of memory for each target.
    masks, class_labels, transforms = collect_probability_maps(scan, probabilities, targets)
    # The effusion comes first, so that what it leaves of a lesion is subject to the minimum size.
    for target in sorted(filter(has_tuned_threshold, targets), key=lambda target: target != EFFUSION):
        for mask, transform in zip(masks[target.name], transforms, strict=True):
            mask[:] = binarize_slice(mask, transform, params[target.name])
        min_volume_ml = get_min_volume_ml(target, params[target.name])
        if isinstance(scan, Volume) and min_volume_ml:
            morphology.remove_small_components(
                np.asarray(masks[target.name]), scan.grid.voxel_volumes_ml, min_volume_ml
            )
        if target == EFFUSION:
            exclude_effusion(masks)
        for parent_mask, mask in zip(masks.get(str(target.parent), ()), masks[target.name], strict=False):
            parent_mask |= mask  # the lungs include their lesions
    for target in (target for target in targets if target.name in class_labels):
        for labels, foreground in zip(class_labels[target.name], masks[target.parent or target.name], strict=True):
            labels *= foreground
    return masks | class_labels


def get_min_volume_ml(target: Target, params: PostprocessParams) -> float:
    """Returns the volume of the smallest 3D component that the mask of `target` keeps."""
    return max(params.speck_ml, MIN_EFFUSION_ML if target == EFFUSION else 0)


def exclude_effusion(masks: Masks) -> None:
    """Clears the pixels of the effusion mask from the lesion and the lungs, in place."""
    for name in {LESION.name, LUNG.name} & masks.keys():
        for mask, effusion in zip(masks[name], masks[EFFUSION.name], strict=True):
            mask *= effusion == 0


def has_tuned_threshold(target: Target) -> bool:
    """Returns True if validation tunes the threshold of `target`. The lungs keep 0.5, since others depend on them."""
    return target != LUNG and not target.partitions_parent


def collect_probability_maps(
    scan: Scan, probabilities: Iterable[SliceProbabilities], targets: Sequence[Target]
) -> ProbabilityMaps:
    """Reduces each target's classes to their maximum and argmax, and zeroes what lies too far outside the lungs."""
    maps = {target.name: scan.create_empty_mask() for target in targets if not target.partitions_parent}
    class_labels = {target.name: scan.create_empty_mask() for target in targets if len(target.classes) > 1}
    transforms = []
    for index, (by_class, transform) in enumerate(probabilities):
        transforms.append(transform)
        for target in targets:
            maximum, *other_classes = (by_class[name] for name in target.classes)
            if other_classes:
                class_labels[target.name][index][:] = 1
            for label, probability in enumerate(other_classes, start=2):
                labels = class_labels[target.name][index]
                np.maximum(labels, (probability > maximum) * np.uint8(label), out=labels)
                maximum = np.maximum(maximum, probability)
            if target.name in maps:
                maps[target.name][index][:] = (
                    maximum > PostprocessParams().threshold_uint8 if target == LUNG else maximum
                )
    if LUNG in targets:
        lungs.remove_false_lungs(maps[LUNG.name], scan, transforms)
        for target in (target for target in targets if target.parent == LUNG.name):
            for probability, lung, transform in zip(maps[target.name], maps[LUNG.name], transforms, strict=True):
                probability *= morphology.dilate_mask(lung, round(LUNG_MARGIN_PIXELS * transform.pixel_area**0.5))
    return ProbabilityMaps(maps, class_labels, transforms)


def binarize_slice(probability: np.ndarray, transform: SliceTransform, params: PostprocessParams) -> np.ndarray:
    """Thresholds a uint8 slice, and removes components of up to `params.speck` pixels of the network's grid."""
    mask = probability > params.threshold_uint8
    if params.speck:
        left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
        crop = mask[top : top + height, left : left + width]
        crop[crop.copy()] = compute_component_sizes(crop) > params.speck * transform.pixel_area
    return mask


def compute_component_sizes(mask: np.ndarray) -> np.ndarray:
    """Returns, for each foreground pixel of a 2D boolean `mask` in row-major order, its component's pixel count."""
    if not mask.size:
        return np.zeros(0, int)
    labels = morphology.label_components(mask)[mask]
    return np.bincount(labels)[labels]
