"""Reads masks from the user or another tool, and merges them with predicted masks, over which they take precedence."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from covid_jax.ct.label_map import read_dataset_json
from covid_jax.ct.lung_labels import UNKNOWN_SIDE, check_lung_names, extract_lobes, extract_lung
from covid_jax.ct.masks import Mask, read_mask
from covid_jax.ct.scan import LEFT, RIGHT, Scan, Slices, Volume
from covid_jax.data.targets import KINDS
from covid_jax.quantification.lobes import SIDE_BY_LOBE
from covid_jax.quantification.lungs import label_sides
from covid_jax.quantification.morphology import propagate_labels

CONSOLIDATION_THRESHOLD_HU = -400
DATASET_MASK_DIRECTORIES = {"labelstr", "labelsts", "masks"}  # their dataset.json is one level up


def read_external_masks(paths: Mapping[str, Path], scan: Scan, lesion_values: str | None = None) -> dict[str, Slices]:
    """Reads masks onto the grid of `scan`, for `merge_masks`.

    `paths` has any of the keys lesion, kinds, lung, lobes and effusion. `lesion_values` selects labels of the lesion
    file. That file also provides the kinds, and any file the effusion, if it names them.
    """
    masks: dict[str, Slices] = {}
    for name, path in sorted(paths.items(), key=lambda item: (item[0] != "lesion", item[0] == "effusion")):
        mask = _attach_dataset_json(read_mask(path, scan), name)
        label_map = mask.resolve_label_map(lesion_values) if name == "lesion" else mask.label_map
        if label_map.effusion:
            masks["effusion"] = mask.select_labels(label_map.effusion)
        if name != "lesion":
            masks[name] = _extract_target(mask, name)
            continue
        masks[name] = mask.extract_lesion(lesion_values)
        if (kinds := mask.extract_kinds(lesion_values)) is not None:
            masks["kinds"] = kinds
    return masks


def read_edited_masks(paths: Mapping[str, Path], scan: Scan) -> dict[str, Slices]:
    """Reads masks that `predict` wrote and a user may have edited. One file of named segments may serve several keys.

    In the lesion file, every label is lesion unless it is named as something else.
    """
    files = {path: read_mask(path, scan) for path in set(paths.values())}
    return {name: _extract_target(files[path], name, is_correction=True) for name, path in paths.items()}


def merge_masks(
    scan: Scan, predicted: dict[str, Slices], external: dict[str, Slices], *, clip_lesion: bool = True
) -> tuple[dict[str, Slices], list[str]]:
    """Returns one consistent set of masks, and warnings. Modifies the arrays of both arguments in place.

    The lungs are extended to include an external lesion. A predicted one is clipped to the lungs if `clip_lesion`, as
    after a correction, and otherwise extends them too: other tools' lungs and lobes often omit dense disease.
    """
    masks, warnings = predicted | external, []
    if "lobes" in external and "lung" not in external:
        masks["lung"] = _remap_labels(external["lobes"], SIDE_BY_LOBE, scan)
    if "kinds" in external and "lesion" not in external:
        masks["lesion"] = _remap_labels(external["kinds"], np.array([0, 1, 1]), scan)
    is_lesion_external, outside_count = bool({"lesion", "kinds"} & external.keys()), 0
    if "effusion" in external:
        for name in ("lung",) if is_lesion_external else ("lung", "lesion"):
            _clear_overlap(masks[name], masks["effusion"])
    extends_lung = is_lesion_external or not clip_lesion
    for lesion, lung in zip(masks["lesion"], masks["lung"], strict=True):
        outside_lung = (lesion > 0) & (lung == 0)
        outside_count += int(np.count_nonzero(outside_lung))
        if extends_lung:
            lung[outside_lung] = UNKNOWN_SIDE
        else:
            lesion[outside_lung] = 0
    if extends_lung and (fraction := outside_count / max(_count_foreground(masks["lesion"]), 1)) > 0.1:
        warnings.append(f"{fraction:.0%} of the lesion lay outside the lung mask, and is counted as lung too.")
    _resolve_unknown_sides(masks["lung"], scan)
    if "effusion" in masks:
        _clear_overlap(masks["effusion"], masks["lung"])
    if "kinds" in masks:
        initial_count = _count_foreground(masks["kinds"])
        removed_count = sum(map(_match_kinds_to_lesion, masks["kinds"], masks["lesion"], scan.hu))
        if "kinds" in external and removed_count > 0.01 * initial_count:
            warnings.append("Part of the kinds mask lies outside the lesion mask, and is not counted.")
    if "lobes" in masks:
        _match_lobes_to_lung(masks["lobes"], masks["lung"], scan)
    return masks, warnings


def _attach_dataset_json(mask: Mask, name: str) -> Mask:
    """Returns `mask` with the label names of the dataset.json beside it, if they include the structure `name`."""
    directory = mask.path.absolute().parent
    root = directory.parent if directory.name.lower() in DATASET_MASK_DIRECTORIES else directory
    label_map = read_dataset_json(root / "dataset.json")
    is_described = getattr(label_map, {"lobes": "lung_parts", "kinds": "has_kinds"}.get(name, name))
    return replace(mask, dataset_label_map=label_map) if is_described else mask


def _extract_target(mask: Mask, name: str, *, is_correction: bool = False) -> Slices:
    """Returns the mask `name`. The lesion is read as a correction, in which unnamed labels count."""
    if name == "lung":
        return extract_lung(mask, is_correction=is_correction)
    if name == "lobes":
        return extract_lobes(mask)
    if name == "lesion":
        check_lung_names(mask)
        values = {*mask.label_map.lesion, *mask.pixel_counts.keys() - mask.label_map.recognized}
        return mask.relabel({1: values}, without=mask.label_map.effusion)
    return mask.extract_classes(name, KINDS.classes if name == KINDS.name else [name])


def _match_lobes_to_lung(lobes: Slices, lung: Slices, scan: Scan) -> None:
    """Clips `lobes` to their side of `lung` in place, and gives the rest of each lung to its nearest lobe."""
    for slice_lobes, sides in zip(lobes, lung, strict=True):
        slice_lobes *= SIDE_BY_LOBE[slice_lobes] == sides
    if isinstance(scan, Volume):
        for side in (LEFT, RIGHT):
            _fill_nearest_lobe(np.asarray(lobes), np.asarray(lung) == side, scan)
        return
    for slice_lobes, sides in zip(lobes, lung, strict=True):  # the images need not be adjacent
        slice_lobes[:] = sum(propagate_labels(slice_lobes * (sides == side), sides == side) for side in (LEFT, RIGHT))


def _fill_nearest_lobe(lobes: np.ndarray, lung: np.ndarray, scan: Volume) -> None:
    """Labels the unlabelled voxels of one boolean `lung` in place, by their distance in mm to its lobes."""
    labelled = lung & (lobes > 0)
    if not len(missing := np.argwhere(lung > labelled)) or not labelled.any():
        return
    from scipy import ndimage, spatial

    def to_millimetres(indices: np.ndarray) -> np.ndarray:
        return np.column_stack([scan.grid.positions[indices[:, 0]], indices[:, 1:] * scan.grid.spacing[1:]])

    surface = np.argwhere(labelled > ndimage.binary_erosion(labelled))
    nearest = spatial.KDTree(to_millimetres(surface)).query(to_millimetres(missing))[1]
    lobes[*missing.T] = lobes[*surface[nearest].T]


def _clear_overlap(mask: Slices, other: Slices) -> None:
    for mask_slice, other_slice in zip(mask, other, strict=True):
        mask_slice[other_slice > 0] = 0


def _resolve_unknown_sides(lung: Slices, scan: Scan) -> None:
    if any(mask.max() == UNKNOWN_SIDE for mask in lung):
        estimated_sides = label_sides(_remap_labels(lung, np.array([0, 1, 1, 1]), scan), scan)
        for mask, sides in zip(lung, estimated_sides, strict=True):
            np.copyto(mask, sides, where=mask == UNKNOWN_SIDE)


def _match_kinds_to_lesion(kinds: np.ndarray, lesion: np.ndarray, hu: np.ndarray) -> int:
    """Clips a slice's `kinds` to `lesion` and labels the remaining lesion by HU. Returns the clipped pixel count."""
    removed_count = np.count_nonzero(kinds[lesion == 0])
    kinds *= lesion
    if (unlabelled := lesion > kinds).any():
        kinds[unlabelled] = 1 + (cv2.blur(hu, (3, 3))[unlabelled] > CONSOLIDATION_THRESHOLD_HU)
    return int(removed_count)


def _remap_labels(labels: Slices, lookup_table: np.ndarray, scan: Scan) -> Slices:
    remapped = scan.create_empty_mask()
    for output, slice_labels in zip(remapped, labels, strict=True):
        output[:] = lookup_table.astype(np.uint8).take(slice_labels)
    return remapped


def _count_foreground(mask: Slices) -> int:
    return sum(map(np.count_nonzero, mask))
