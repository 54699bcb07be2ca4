"""One annotated image or volume of a dataset, and reading its ground truth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from covid_jax.ct.geometry import NO_OVERRIDES, HeaderOverrides
from covid_jax.ct.io.discovery import read_scan
from covid_jax.ct.label_map import LabelMap
from covid_jax.ct.lung_labels import extract_lung
from covid_jax.ct.masks import Mask, read_mask
from covid_jax.ct.scan import ImageStack, Scan
from covid_jax.data.targets import EFFUSION, KINDS, LESION, LUNG, UNKNOWN, Target
from covid_jax.errors import UserError

SPLIT_ALIASES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_ALIASES |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")


class GroundTruth(NamedTuple):
    masks: dict[str, np.ndarray]  # by target: uint8 (slices, rows, columns) of 0, a class index or UNKNOWN
    assumed: Sequence[int] = ()  # the mask values that were read as lesion although no label map says so
    meanings: Sequence[tuple[int, str]] = ()  # how each value in the lesion mask's file was interpreted


@dataclass(frozen=True)
class DatasetCase:
    name: str  # the image's path relative to its source
    image: Path
    patient: str
    masks: Mapping[str, Path] = field(default_factory=dict, hash=False)  # by target
    label: str | None = None  # the class, for classifiers
    scan: str | None = None  # the scan id, which groups 2D images
    split: str | None = None  # set only if the source defines it
    source: str = ""
    patient_is_guess: bool = False  # a 2D image without an id, which may share its patient with any other
    aliases: tuple[str, ...] = field(default=(), repr=False)  # further patient ids, which are never displayed
    label_map: LabelMap = field(default_factory=LabelMap, hash=False)  # of the lesion mask
    header_overrides: HeaderOverrides = NO_OVERRIDES

    @property
    def mask(self) -> Path | None:
        """The path of the lesion mask."""
        return self.masks.get(LESION.name)

    def read_scan(self) -> Scan:
        """Reads `image`, which must be one volume or one 2D image."""
        scan = read_scan(self.image, self.header_overrides)
        if isinstance(scan, ImageStack) and len(scan.hu) > 1:
            raise UserError(f"{self.image} is a directory of 2D images. List each image in its own manifest row.")
        return scan

    def read_ground_truth(self, scan: Scan, targets: Sequence[Target]) -> GroundTruth:
        """Reads the annotated ones of `targets`, aligned with `scan`. The lesion mask may add kinds and effusion."""
        ground_truth = GroundTruth({})
        if self.mask and LESION in targets:
            ground_truth = self._decode_lesion_mask(read_mask(self.mask, scan), targets)
        masks = ground_truth.masks | {
            target.name: _decode_classes(read_mask(self.masks[target.name], scan), target)
            for target in targets
            if target != LESION and target.name in self.masks
        }
        # The mask hash depends on this order.
        ordered = {target.name: masks[target.name] for target in targets if target.name in masks}
        return ground_truth._replace(masks=ordered)

    def _decode_lesion_mask(self, mask: Mask, targets: Sequence[Target]) -> GroundTruth:
        label_map = mask.resolve_label_map(self.label_map)
        masks = {LESION.name: np.asarray(mask.extract_lesion(self.label_map))}
        if KINDS in targets and label_map.has_kinds:
            masks[KINDS.name] = np.asarray(mask.extract_kinds(self.label_map))
        if label_map.effusion and EFFUSION in targets:
            masks[EFFUSION.name] = np.asarray(mask.select_labels(label_map.effusion))
        if mask.pixel_counts.keys() & label_map.ignored:
            ignored = np.asarray(mask.select_labels(label_map.ignored), bool)
            for labels in masks.values():
                labels[ignored] = UNKNOWN
        is_unnamed = self.label_map == LabelMap() and not mask.names
        # A high value on a few pixels may be the residue of an interpolated edge.
        counts = {value: count for value, count in mask.pixel_counts.items() if value in label_map.lesion}
        assumed = [value for value, count in counts.items() if is_unnamed and (value <= 8 or count > 4)]
        meanings = [(mask.get_stored_value(value), label_map.describe_label(value)) for value in mask.pixel_counts]
        return GroundTruth(masks, assumed, meanings)


def _decode_classes(mask: Mask, target: Target) -> np.ndarray:
    """Returns the uint8 class indices of `target`, which is any target but the lesion."""
    if target == LUNG:
        return np.minimum(np.asarray(extract_lung(mask)), 1)
    return np.asarray(mask.extract_classes(target.name, target.classes))
