"""Reads a mask, aligns it with its scan's axial slices, and decides which of its labels are lesion."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from pathlib import Path

import numpy as np

from covid_jax.ct import io
from covid_jax.ct.io import archives
from covid_jax.ct.io.discovery import get_stem
from covid_jax.ct.io.raw import add_segment
from covid_jax.ct.label_map import LabelMap
from covid_jax.ct.label_names import LOBE_LABELS, LUNG_STRUCTURES, classify_name
from covid_jax.ct.mask_alignment import align_mask
from covid_jax.ct.mask_decoding import decode_labels
from covid_jax.ct.scan import ImageStack, Scan, Slices, Volume
from covid_jax.errors import UserError, format_list, translate_read_errors

ROLE_SUFFIX = re.compile(r"[._-](masks?|seg|segmentation|labels?|lungs?|lesion|kinds)$", re.IGNORECASE)
BINARY_FOREGROUND_VALUES = {1, 255, 65535}
MAX_STRAY_VOXELS, MAX_STRAY_FRACTION = 30, 0.02  # an accidental click in an editor; of the labelled voxels
LESION_VALUES_HINT = "List the lesion labels, as in --lesion_values=1,2 (--config.data.lesion_values in training)."

LabelSpec = LabelMap | Sequence[int] | str | None  # a data set's label map, or the user's lesion_values


@dataclass(frozen=True)
class Mask:
    """Integer labels on a scan's axial slices. The methods return one (rows, columns) array per slice."""

    path: Path
    scan: Scan
    layers: Sequence[Slices]  # more than one only if segments overlap
    names: Mapping[int, str] = field(default_factory=dict)  # segment name by label value
    soft_levels: tuple[float, ...] = ()  # see DecodedLabels
    stored_values: Mapping[int, int] = field(default_factory=dict)  # see RawMask
    dataset_label_map: LabelMap = field(default_factory=LabelMap)  # in the file's own numbers, from a dataset.json

    @property
    def labels(self) -> Slices:
        """All layers merged. Where segments overlap, the first takes precedence."""
        merged = self.layers[0]
        for layer in self.layers[1:]:
            merged = np.where(np.greater(merged, 0), merged, layer)
        return merged

    @cached_property
    def pixel_counts(self) -> dict[int, int]:
        """The pixel count of each nonzero label value that occurs, in ascending order of value."""
        totals = Counter[int]()
        for image in (image for layer in self.layers for image in layer if image.any()):
            counts = np.bincount(image[image > 0])
            totals.update({value: int(counts[value]) for value in np.flatnonzero(counts).tolist()})
        return dict(sorted(totals.items()))

    @cached_property
    def label_map(self) -> LabelMap:
        """The meaning of this mask's values: from its segments' names if any is understood, else from its dataset."""
        return self._combine_names(self.dataset_label_map)

    def get_stored_value(self, value: int) -> int:
        """Returns the number that the file, and so the user, has for `value`."""
        return self.stored_values.get(value, value)

    def find_values(self, stored_values: Collection[int]) -> tuple[int, ...]:
        """The inverse of `get_stored_value`. Raises UserError if non-empty segments share one of `stored_values`."""
        if not self.stored_values:
            return tuple(stored_values)
        values = tuple(value for value, stored in self.stored_values.items() if stored in stored_values)
        counts = Counter(self.stored_values[value] for value in values if value in self.pixel_counts)
        if shared := [value for value in values if counts[self.stored_values[value]] > 1]:
            raise UserError(
                f"In the mask {self.path}, segments of different layers share a label value: "
                f"{self.format_labels(shared)}. Name the segments, as in 'lesion' and 'lung', and omit the numbers."
            )
        return values

    def list_unnamed_values(self, label_map: LabelMap | None = None) -> list[int]:
        """Returns the values that occur and that `label_map` (by default this mask's) leaves open, except stray ones.

        A single image has no stray values: a few pixels may be all that it shows of a lesion.
        """
        recognized, total_count = (label_map or self.label_map).recognized, sum(self.pixel_counts.values())
        max_stray_count = min(MAX_STRAY_VOXELS, MAX_STRAY_FRACTION * total_count) if len(self.scan.hu) > 1 else 0
        return [
            value for value, count in self.pixel_counts.items() if value not in recognized and count > max_stray_count
        ]

    def format_labels(self, values: Iterable[int] | None = None, label_map: LabelMap | None = None) -> str:
        """Lists `values` (by default all that occur) with their stored numbers and names, for an error message."""
        names = {**self.names, **dict((label_map or self.label_map).unrecognized)}
        labels = ((self.get_stored_value(value), names.get(value)) for value in values or self.pixel_counts)
        return format_list((f"{number} '{name}'" if name else number for number, name in labels), 20)

    def resolve_label_map(self, spec: LabelSpec = None) -> LabelMap:
        """Combines `spec` with this file's segment names and values. Raises UserError if the lesion is ambiguous."""
        given = spec if isinstance(spec, LabelMap) else self.dataset_label_map.apply_override(LabelMap.parse(spec))
        label_map = self._combine_names(given)
        values, lesion = [value for value in self.pixel_counts if value not in label_map.ignored], set(label_map.lesion)
        if not values:
            return label_map
        if self.soft_levels:
            return self._resolve_soft_label(label_map)
        if label_map.is_explicit:
            is_unlisted_binary = len(values) == 1 and values[0] in BINARY_FOREGROUND_VALUES - lesion
            if is_unlisted_binary and BINARY_FOREGROUND_VALUES & lesion and not self.stored_values:
                raise UserError(f"The mask {self.path} contains only {values[0]}. Add that value to lesion_values.")
            return label_map
        unknown = self.list_unnamed_values(label_map)
        if lesion and not unknown:
            return label_map
        if len(unknown) == 1 and lesion.isdisjoint(values) and label_map.has_one_label:
            self.check_not_inverted(unknown[0])
            return LabelMap(lesion=tuple(unknown), ignored=label_map.ignored)
        problem = "several labels" if label_map == LabelMap() else "labels that are not understood"
        problem = problem if unknown else "only labels that are not named as a lesion"
        labels = self.format_labels(unknown or values, label_map)
        raise UserError(f"The mask {self.path} contains {problem}: {labels}. {LESION_VALUES_HINT}")

    def relabel(self, groups: Mapping[int, Collection[int]], *, without: Collection[int] = ()) -> Slices:
        """Returns uint8 slices with each key of `groups` where any layer has one of its values, and 0 at `without`.

        Where segments overlap, the later key takes precedence, so the result does not depend on the order of layers.
        """
        ranks = np.zeros(2**16, np.uint8)
        for rank, values in enumerate((*groups.values(), without), start=1):
            ranks[[value for value in values if value in self.pixel_counts]] = rank
        label_by_rank, relabelled = np.array([0, *groups, 0], np.uint8), self.scan.create_empty_mask()
        for output, *images in zip(relabelled, *self.layers, strict=True):
            if layer_ranks := [ranks.take(image) for image in images if image.any()]:
                output[:] = label_by_rank.take(reduce(np.maximum, layer_ranks))
        return relabelled if isinstance(self.layers[0], list) else np.asarray(relabelled)

    def select_labels(self, values: Collection[int]) -> Slices:
        """Returns uint8 slices that are 1 where any layer has one of `values`."""
        return self.relabel({1: values})

    def extract_lesion(self, spec: LabelSpec = None) -> Slices:
        label_map = self.resolve_label_map(spec)
        return self.relabel({1: label_map.lesion}, without=label_map.effusion)

    def extract_kinds(self, spec: LabelSpec = None) -> Slices | None:
        """Returns 1 for ground glass and 2 for consolidation, or None if the lesion's labels state neither."""
        label_map = self.resolve_label_map(spec)
        if not (label_map.ground_glass or label_map.consolidation):
            return None
        return self.relabel({1: label_map.ground_glass, 2: label_map.consolidation}, without=label_map.effusion)

    def extract_classes(self, target: str, classes: Sequence[str]) -> Slices:
        """Reads this file as the mask of `target`, and returns the 1-based index of each of its `classes`.

        Segments are matched to `classes` by name. If none matches, a single class is all labels, and several classes
        are numbered from 1.
        """
        groups = {index: self._find_named_values(name) for index, name in enumerate(classes, start=1)}
        named_values = {value for values in groups.values() for value in values}
        unnamed = [value for value in self.list_unnamed_values() if value not in named_values]
        has_other_names = bool(self.label_map.recognized & self.pixel_counts.keys())
        if len(classes) == 1 and (named_values or not has_other_names or classify_name(classes[0]) in (None, "other")):
            return self.select_labels(named_values or self.pixel_counts)
        if named_values and not unnamed:
            return self.relabel(groups, without=set(self.label_map.effusion) - named_values)
        is_numbered = all(self.get_stored_value(value) in groups for value in unnamed)
        if named_values or self.soft_levels or not is_numbered or has_other_names:
            content = "interpolated values" if self.soft_levels else f"the values {self.format_labels()}"
            raise UserError(
                f"The {target} mask {self.path} contains {content}. "
                f"Name its segments, or number them from 1, in this order: {format_list(classes)}."
            )
        return self.relabel({index: self.find_values([index]) for index in groups})

    def _find_named_values(self, class_name: str) -> Collection[int]:
        structure = classify_name(class_name)
        if structure in ("ground_glass", "consolidation", "effusion"):
            return getattr(self.label_map, structure)
        key = structure if structure in LOBE_LABELS else class_name.replace("_", " ").casefold()
        return [v for v, name in self.names.items() if key in (classify_name(name), name.replace("_", " ").casefold())]

    def _combine_names(self, given: LabelMap) -> LabelMap:
        """Returns the label map of the segments' names, with `given` as the fallback or, if explicit, the override."""
        # An empty segment says nothing about the others, unless it shows that a finding was looked for.
        named = LabelMap.from_names(
            (name, [value])
            for value, name in self.names.items()
            if value in self.pixel_counts or classify_name(name) not in (None, "other", *LUNG_STRUCTURES)
        )
        if self.stored_values and (given.is_explicit or not named.recognized):
            given = given.convert_values(self.find_values)
        use_names = named.recognized or (self.names and not (given.recognized or given.is_explicit))
        return named.apply_override(given) if use_names else given

    def _resolve_soft_label(self, label_map: LabelMap) -> LabelMap:
        is_listed = any(abs(value - level) <= 0.1 * level for value in label_map.lesion for level in self.soft_levels)
        if not is_listed and (label_map.is_explicit or not label_map.has_one_label):
            raise UserError(
                f"The mask {self.path} has soft edges around the value {self.soft_levels[-1]:.4g}, which is not among "
                f"the lesion labels ({format_list(label_map.lesion) or 'none named'}). Save it with integer labels."
            )
        if not label_map.is_explicit:
            self.check_not_inverted(1)
        return LabelMap(lesion=(1,), is_explicit=label_map.is_explicit)

    def check_not_inverted(self, value: int) -> None:
        """Raises UserError if `value` marks the background."""
        covers_corners = all(image[[0, 0, -1, -1], [0, -1, 0, -1]].all() for image in self.layers[0])
        if covers_corners and self.pixel_counts[value] > sum(image.size for image in self.layers[0]) / 2:
            raise UserError(
                f"The mask {self.path} marks most of the image and all of its corners, so it seems to be inverted. "
                "Save it with 0 for the background."
            )


def read_mask(path: Path, scan: Scan) -> Mask:
    """Reads the mask of `scan` from a file, or a directory with one file per structure or, for an ImageStack, image."""
    if archives.is_directory(path):
        return _read_mask_directory(path, scan) if isinstance(scan, ImageStack) else _read_structures(path, scan)
    raw = io.read_raw_mask(path, scan.grid if isinstance(scan, Volume) else None)
    layers = (align_mask(layer, raw, scan, path) for layer in raw.layers)
    decoded = [decode_labels(layer, path, lossy=raw.lossy, exact=bool(raw.names)) for layer in layers]
    return Mask(path, scan, [layer.labels for layer in decoded], raw.names, decoded[0].soft_levels, raw.stored_values)


def match_masks(image_names: Iterable[str], masks: Iterable[tuple[str, Path]]) -> dict[str, list[Path]]:
    """Groups `masks`, given as (name, path), by the image that each is named after. Exact matches come first.

    A name is a stem or a relative POSIX path without extension. A mask's name may add a suffix such as `_mask`, omit
    nnU-Net's channel suffix `_0000`, or lie in a directory of the image's name, as a DICOM SEG often does. Images
    without a mask and masks without an image are omitted.
    """
    images, matches = set(image_names), defaultdict(list)
    for name, path in sorted(masks, key=lambda mask: mask[0] not in images):
        base = ROLE_SUFFIX.sub("", name)
        candidates = (name, base, f"{name}_0000", f"{base}_0000", name.rpartition("/")[0])
        if image := next(filter(images.__contains__, candidates), None):
            matches[image].append(path)
    return dict(matches)


def check_single_label(values: Collection[int], source: str) -> None:
    """Raises UserError if `values` are several labels: 1 and 2 are lesions in one public set and lungs in another."""
    if len({1 if value in BINARY_FOREGROUND_VALUES else value for value in values}) > 1:
        listing = format_list(sorted(values))
        raise UserError(f"The masks of {source} contain several labels: {listing}. {LESION_VALUES_HINT}")


def _read_structures(directory: Path, scan: Volume) -> Mask:
    """Reads binary masks that are named after their structures, as TotalSegmentator writes them."""
    with translate_read_errors(directory):
        paths = sorted(filter(io.is_volume_file, archives.list_directory(directory)))
    # Other organs never affect a result, and TotalSegmentator writes over a hundred.
    if not (paths := [path for path in paths if classify_name(get_stem(path)) != "other"]):
        raise UserError(f"{directory} has no NIfTI or NRRD mask of a lung, a lobe or a lesion. Pass the mask's file.")
    names = {value: get_stem(path) for value, path in enumerate(paths, start=1)}
    lobes = set(map(classify_name, names.values())) & LOBE_LABELS.keys()
    if lobes and (missing := [name for name in LOBE_LABELS if name not in lobes]):
        raise UserError(
            f"{directory} has no mask for the lobes {format_list(missing)}. An absent lobe needs an empty one."
        )
    layers = [np.zeros(scan.hu.shape, np.min_scalar_type(len(paths)))]
    for value, path in enumerate(paths, start=1):
        mask = read_mask(path, scan)
        add_segment(layers, slice(None), np.asarray(mask.select_labels(mask.pixel_counts)).view(bool), value, path)
    return Mask(directory, scan, layers, names)


def _read_mask_directory(directory: Path, scan: ImageStack) -> Mask:
    with translate_read_errors(directory):
        paths = list(filter(io.is_image_file, archives.list_directory(directory)))
    names = scan.get_slice_names()
    matches = match_masks(names, ((get_stem(path), path) for path in reversed(paths)))
    if missing := [name for name in names if name not in matches]:
        raise UserError(f"{directory} has no mask for {format_list(missing)}. Name each mask like its image.")
    images = (ImageStack([hu], axis_codes=scan.axis_codes) for hu in scan.hu)
    masks = [read_mask(matches[name][0], image) for name, image in zip(names, images, strict=True)]
    # In a directory of 0/255 masks, those with soft edges were decoded to 0/1.
    is_binary = {value for mask in masks for value in mask.pixel_counts} <= BINARY_FOREGROUND_VALUES
    slices = [(mask.labels[0] > 0).view(np.uint8) if is_binary else mask.labels[0] for mask in masks]
    return Mask(directory, scan, [slices], soft_levels=tuple(BINARY_FOREGROUND_VALUES) if is_binary else ())
