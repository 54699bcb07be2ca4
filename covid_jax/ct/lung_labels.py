"""Extracts lungs and lobes from a mask: by its segments' names, or else by the numbering of common tools."""

from collections.abc import Collection

import numpy as np

from covid_jax.ct.label_names import LOBE_LABELS, SIDE_BY_STRUCTURE, is_ambiguous_lung_name
from covid_jax.ct.masks import Mask
from covid_jax.ct.scan import LEFT, RIGHT, Slices
from covid_jax.errors import UserError

UNKNOWN_SIDE = 3  # a lung label beside LEFT and RIGHT, for voxels whose side the mask does not state
FIRST_LOBE_VALUES = (10, 13)  # in TotalSegmentator's multi-label file; 13 in its version 1
MIN_LUNG_SEPARATION = 0.15  # between the lungs' centroids, as a fraction of the slice's width
AERATED_HU = -300  # most voxels of a lung or lobe are below this, and few of any other organ
NAMING_HINT = "Name the segments as in 'left lung' or 'right upper lobe'."
NUMBERING_HINT = "Unnamed lobes are 1 left upper, 2 left lower, 3 right upper, 4 right middle and 5 right lower."


def extract_lung(mask: Mask, *, is_correction: bool = False) -> Slices:
    """Returns uint8 slices of LEFT, RIGHT and UNKNOWN_SIDE. They include named lesions, and exclude named effusion.

    `is_correction` states that `mask` was edited from a lung mask, so that all of its unnamed labels are lung.
    """
    check_lung_names(mask)
    label_map = mask.label_map
    if label_map.lung:
        sides = [(value, SIDE_BY_STRUCTURE[part]) for value, part in label_map.lung_parts]
        groups = {side: [value for value, other in sides if other == side] for side in (LEFT, RIGHT)}
        return mask.relabel({UNKNOWN_SIDE: label_map.lung + label_map.lesion, **groups}, without=label_map.effusion)
    values = mask.list_unnamed_values()
    if mask.pixel_counts and not values:
        raise UserError(f"The mask {mask.path} has no lung among {mask.format_labels()}. {NAMING_HINT}")
    if len(values) == 1:
        mask.check_not_inverted(values[0])
    if len(values) > 2:
        if lobes := _find_numbered_lobes(mask):
            groups = {LEFT: [], RIGHT: []}
            for name, lobe_values in lobes.items():
                groups[SIDE_BY_STRUCTURE[name]] += lobe_values
            return mask.relabel(groups)
        if not is_correction and not all(_is_aerated(mask, value) for value in values):
            raise UserError(
                f"The mask {mask.path} has labels that are not lung: {mask.format_labels()}. Keep only the lungs, or "
                f"name the segments. {NUMBERING_HINT}"
            )
    return mask.relabel({UNKNOWN_SIDE: (*values, *label_map.lesion), **_find_sides_by_position(mask, values)})


def extract_lobes(mask: Mask) -> Slices:
    """Returns uint8 slices that are labelled as in LOBE_LABELS."""
    check_lung_names(mask)
    label_map = mask.label_map
    lobes = {name: [value for value, part in label_map.lung_parts if part == name] for name in LOBE_LABELS}
    if label_map.lung:
        # A whole lung may accompany its lobes, but a segment such as "upper lobe" would be lost.
        named_values = {value for values in lobes.values() for value in values}
        unplaced = [value for value in label_map.lung if value not in named_values and value in mask.pixel_counts]
        if not named_values or any("lobe" in mask.names.get(value, "").casefold() for value in unplaced):
            raise UserError(f"The mask {mask.path} names no lobe by {mask.format_labels(unplaced)}. {NAMING_HINT}")
    elif not (lobes := _find_numbered_lobes(mask)):
        raise UserError(f"{mask.path} holds no lobes as lungmask or TotalSegmentator label them. {NUMBERING_HINT}")
    return mask.relabel({LOBE_LABELS[name]: values for name, values in lobes.items()}, without=label_map.effusion)


def check_lung_names(mask: Mask) -> None:
    """Raises UserError if a non-empty segment has a name that mentions a lung or a lobe and is not understood."""
    label_names = mask.label_map.unrecognized
    if values := [value for value, name in label_names if is_ambiguous_lung_name(name) and value in mask.pixel_counts]:
        raise UserError(
            f"The mask {mask.path} has names that mention a lung and are not understood: {mask.format_labels(values)}. "
            f"{NAMING_HINT}"
        )


def _find_numbered_lobes(mask: Mask) -> dict[str, list[int]]:
    """Returns each lobe's values in the numbering of lungmask or TotalSegmentator, or {} if the anatomy contradicts it.

    There must be two or more lobes, grouped by lung and on the correct side. One lung may be absent.
    """
    unnamed = mask.list_unnamed_values()
    is_multi_organ = max(map(mask.get_stored_value, unnamed), default=0) > len(LOBE_LABELS)
    numberings = [
        {name: [v for v in mask.find_values([first + index]) if v in unnamed] for index, name in enumerate(LOBE_LABELS)}
        for first in (FIRST_LOBE_VALUES if is_multi_organ else (1,))
    ]
    lobes = max(numberings, key=lambda lobes: sum(mask.pixel_counts[v] for values in lobes.values() for v in values))
    centroids = {name: _compute_centroid_x(mask, values) for name, values in lobes.items() if values}
    left, right = ([x for name, x in centroids.items() if SIDE_BY_STRUCTURE[name] == side] for side in (LEFT, RIGHT))
    is_grouped = all(max(side) - min(side) < MIN_LUNG_SEPARATION for side in (left, right) if side)
    return lobes if len(centroids) > 1 and is_grouped and min(left, default=1) > max(right, default=0) else {}


def _find_sides_by_position(mask: Mask, values: Collection[int]) -> dict[int, list[int]]:
    """Returns the values by side if they are two lungs, and otherwise {}. Tools disagree on which one is left."""
    if len(values) != 2:
        return {}
    (right_x, right), (left_x, left) = sorted((_compute_centroid_x(mask, [value]), value) for value in values)
    smaller_count, larger_count = sorted(mask.pixel_counts[value] for value in values)
    are_lungs = left_x - right_x > MIN_LUNG_SEPARATION and smaller_count > 0.1 * larger_count
    return {LEFT: [left], RIGHT: [right]} if are_lungs else {}


def _is_aerated(mask: Mask, value: int) -> bool:
    pairs = zip(mask.select_labels([value]), mask.scan.hu, strict=True)
    aerated_count = sum(np.count_nonzero(hu[selected > 0] < AERATED_HU) for selected, hu in pairs)
    return bool(aerated_count > mask.pixel_counts[value] / 2)


def _compute_centroid_x(mask: Mask, values: Collection[int]) -> float:
    """Returns the mean column of the non-empty `values`, from 0 at the patient's right to 1."""
    pixel_count = position_sum = 0.0
    for selected in mask.select_labels(values):
        column_counts = np.count_nonzero(selected, axis=0)
        pixel_count += column_counts.sum()
        position_sum += column_counts @ np.linspace(0, 1, len(column_counts))
    return position_sum / pixel_count
