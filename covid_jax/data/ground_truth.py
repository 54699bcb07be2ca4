"""Ground truth across a dataset: per-slice metadata, consistency of mask values, and streaming for evaluation."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from covid_jax.ct.body import BoundingBox
from covid_jax.ct.masks import check_single_label
from covid_jax.ct.scan import Scan
from covid_jax.data.case import DatasetCase, GroundTruth
from covid_jax.data.fingerprints import compute_fingerprint
from covid_jax.data.targets import LESION, Target
from covid_jax.errors import UserError, format_list
from covid_jax.utils.concurrency import prefetch_map

AnnotatedScan = tuple[DatasetCase, Scan, dict[str, np.ndarray]]  # the last item is `GroundTruth.masks`


class SliceMetadata(NamedTuple):
    """What splitting, sampling and inspection need without reading the slice. The cache stores it by position."""

    fingerprint: str
    lesion_pixels: int = 0
    cropped_lesion_pixels: int = 0  # lesion pixels outside the preprocessing's crop
    mask_hash: str = ""  # of all targets, so that any edit is detected
    assumed: Sequence[int] = ()  # this and `meanings` are copied from the case's `GroundTruth`
    meanings: Sequence[tuple[int, str]] = ()
    min_size: int = 0  # the shorter dimension before resizing, in pixels
    position_mm: float = math.nan  # from `get_slice_positions`
    pixel_mm: float = math.nan  # after resizing: the geometric mean of a pixel's height and width


def compute_slice_metadata(hu: np.ndarray, ground_truth: GroundTruth, index: int, crop: BoundingBox) -> SliceMetadata:
    """Describes the 2D slice `hu`, whose masks are at `index` in `ground_truth`."""
    masks, assumed, meanings = ground_truth
    mask_hash = hashlib.sha256(b"".join(name.encode() + mask[index].tobytes() for name, mask in masks.items()))
    lesion = masks[LESION.name][index] == 1 if LESION.name in masks else np.zeros(hu.shape, bool)
    lesion_pixels = int(np.count_nonzero(lesion))
    cropped = lesion_pixels - int(np.count_nonzero(lesion[crop]))
    return SliceMetadata(
        compute_fingerprint(hu), lesion_pixels, cropped, mask_hash.hexdigest()[:16], assumed, meanings, min(hu.shape)
    )


class MaskValueSummary:
    """Accumulates, for each source, how the values of its lesion masks were interpreted."""

    def __init__(self, items: Iterable[tuple[DatasetCase, SliceMetadata | GroundTruth]] = ()) -> None:
        self._assumed: dict[str, set[int]] = defaultdict(set)
        self._meanings: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
        self._has_explicit_values = False
        for case, mask_values in items:
            self.add(case, mask_values)

    def add(self, case: DatasetCase, mask_values: SliceMetadata | GroundTruth) -> None:
        self._has_explicit_values |= case.label_map.is_explicit
        self._assumed[case.source].update(mask_values.assumed)
        for value, meaning in mask_values.meanings:
            self._meanings[case.source][meaning].add(value)

    def find_errors(self, *, complete: bool = False) -> list[str]:
        """Returns the errors that no single mask reveals. `complete` states that all masks have been added."""
        errors, meanings = [], {meaning for by_meaning in self._meanings.values() for meaning in by_meaning}
        if complete and self._has_explicit_values and meanings - {"ignored"} == {"not lesion"}:
            errors.append(f"No mask contains any of lesion_values. {' '.join(self.format_lines())}")
        for source, values in self._assumed.items():
            try:
                check_single_label(values, source)
            except UserError as error:
                errors.append(str(error))
        return errors

    def format_lines(self) -> list[str]:
        """Returns a line for each source, such as `Mask values in ct: 2 as lesion; 1 as not lesion.`"""
        lines = []
        for source, meanings in self._meanings.items():
            parts = (f"{format_list(sorted(values), 20)} as {meaning}" for meaning, values in sorted(meanings.items()))
            lines.append(f"Mask values in {source}: {'; '.join(parts)}.")
        return lines


def read_annotated_scans(cases: Iterable[DatasetCase], targets: Sequence[Target]) -> Iterator[AnnotatedScan]:
    """Yields each of `cases` with its scan and its masks of `targets`, reading one case ahead."""
    summary = MaskValueSummary()

    def read_case(case: DatasetCase) -> AnnotatedScan:
        ground_truth = case.read_ground_truth(scan := case.read_scan(), targets)
        summary.add(case, ground_truth)
        if errors := summary.find_errors():
            raise UserError(errors[0])
        return case, scan, ground_truth.masks

    yield from prefetch_map(read_case, cases, worker_count=1)
    if errors := summary.find_errors(complete=True):
        raise UserError(errors[0])
