"""The preprocessing cache: each case is preprocessed once, keyed on its files' content, and read back by slice."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from etils import epath

from covid_jax.ct.io import archives, get_format_suffix, list_content_files
from covid_jax.ct.preprocess import Preprocessing
from covid_jax.ct.scan import Volume
from covid_jax.data.cache.shards import PreparedSlices, ShardStore
from covid_jax.data.case import DatasetCase
from covid_jax.data.example import Example
from covid_jax.data.ground_truth import MaskValueSummary, SliceMetadata, compute_slice_metadata
from covid_jax.data.stacks import StackFinder, get_slice_positions
from covid_jax.data.targets import UNKNOWN, Target
from covid_jax.errors import UserError, translate_read_errors
from covid_jax.utils import filesystem
from covid_jax.utils.concurrency import prefetch_map
from covid_jax.utils.progress import track_progress

VERSION = 9  # increment when reading, preprocessing or the record format changes
MAX_REPORTED_ERRORS = 10

Result = TypeVar("Result")
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedDataset:
    """Cached slices. All sequences but `errors` have an item per slice, and `read(i)` loads slice `i`."""

    cases: list[DatasetCase]
    slice_indices: list[int]  # each slice's index within its case's scan
    metadata: list[SliceMetadata]
    errors: list[str]  # cases that failed have no slices
    read: Callable[[int], Example]
    classes: Sequence[Sequence[str]] = ()  # the keys of each slice's `Example.masks`
    unknown: Sequence[Sequence[str]] = ()  # the keys of each slice's `Example.unknown`

    @property
    def fingerprints(self) -> list[str]:
        return [metadata.fingerprint for metadata in self.metadata]

    def group_by_case(self, indices: Iterable[int]) -> dict[DatasetCase, list[int]]:
        """Returns, for each case, the positions within `indices` at which its slices occur."""
        positions = defaultdict(list)
        for position, index in enumerate(indices):
            positions[self.cases[index]].append(position)
        return dict(positions)

    def create_stack_finder(self, indices: Sequence[int] | np.ndarray) -> StackFinder:
        """Returns a `StackFinder` over the slices at the ascending `indices`, numbered by position in them."""
        return StackFinder(self.group_by_case(indices).values(), [self.metadata[i].position_mm for i in indices])

    def raise_errors(self) -> None:
        """Raises a UserError that lists `errors`, if there are any."""
        if self.errors:
            omitted_count = len(self.errors) - MAX_REPORTED_ERRORS
            footer = [f"and {omitted_count} more; the inspect command lists all."] if omitted_count > 0 else []
            raise UserError("\n".join(self.errors[:MAX_REPORTED_ERRORS] + footer))


def prepare_dataset(
    cases: Sequence[DatasetCase], preprocess_case: Callable[[DatasetCase], PreparedSlices], size: int, settings: object
) -> PreparedDataset:
    """Returns the slices of `cases`, calling `preprocess_case` only on cache misses. Failures are not cached.

    `preprocess_case` returns uint8 arrays of shape (`size`, `size`). The repr of `settings` is part of the cache key,
    so it must cover everything but the case that the result depends on.
    """
    settings_hash = hashlib.sha256(repr([VERSION, settings, size]).encode()).hexdigest()[:24]
    directory = _create_cache_root() / settings_hash
    store, keys = ShardStore(directory, size), list(prefetch_map(partial(_catch_error, _compute_cache_key), cases))
    errors = {index: str(key) for index, key in enumerate(keys) if isinstance(key, UserError)}

    def find_misses() -> dict[int, str]:
        store.refresh()
        return {index: key for index, key in enumerate(keys) if isinstance(key, str) and key not in store.records}

    def preprocess_misses(misses: dict[int, str]) -> Iterator[tuple[str, PreparedSlices]]:
        results = prefetch_map(partial(_catch_error, preprocess_case), (cases[index] for index in misses))
        for index, result in zip(misses, track_progress(results, "preparing", len(misses)), strict=True):
            if isinstance(result, UserError):
                errors[index] = str(result)
            else:
                yield misses[index], result

    if find_misses():
        with filesystem.create_directory_lock(directory):  # concurrent runs, such as folds, reuse the first one's work
            store.add(preprocess_misses(find_misses()))
    records_by_case = [(cases[i], store.records[str(key)]) for i, key in enumerate(keys) if i not in errors]
    records = [record for _, case_records in records_by_case for record in case_records]
    return PreparedDataset(
        cases=[case for case, case_records in records_by_case for _ in case_records],
        slice_indices=[index for _, case_records in records_by_case for index in range(len(case_records))],
        metadata=[record.metadata for record in records],
        errors=[errors[index] for index in sorted(errors)],
        read=lambda index: store.read(records[index]),
        classes=[record.masks for record in records],
        unknown=[record.unknown for record in records],
    )


def prepare_segmentation_slices(
    cases: Sequence[DatasetCase], preprocessing: Preprocessing, targets: Sequence[Target]
) -> PreparedDataset:
    """Returns the slices of `cases` with their masks of `targets`, and logs how mask values were interpreted."""
    preprocess_case = partial(_preprocess_annotated_case, preprocessing, targets)
    data = prepare_dataset(cases, preprocess_case, preprocessing.size, (preprocessing, targets))
    summary = MaskValueSummary(zip(data.cases, data.metadata, strict=True))
    data.errors.extend(summary.find_errors(complete=True))
    for line in summary.format_lines():
        logger.info(line)
    return data


def _preprocess_annotated_case(
    preprocessing: Preprocessing, targets: Sequence[Target], case: DatasetCase
) -> PreparedSlices:
    ground_truth = case.read_ground_truth(scan := case.read_scan(), targets)
    slices, roi = [], preprocessing.find_roi(scan)
    for index, (hu, position_mm) in enumerate(zip(scan.hu, get_slice_positions(scan).tolist(), strict=True)):
        image, transform = preprocessing(hu, roi)
        labels = {name: volume[index] for name, volume in ground_truth.masks.items()}
        masks = {
            name: transform.apply((labels[target.name] == class_index) * np.uint8(255))
            for target in targets
            if target.name in labels
            for class_index, name in enumerate(target.classes, start=1)
        }
        unknown = {
            name: transform.apply((mask == UNKNOWN) * np.uint8(255))
            for name, mask in labels.items()
            if mask.max() == UNKNOWN
        }
        metadata = compute_slice_metadata(hu, ground_truth, index, transform.box)
        if isinstance(scan, Volume):
            pixel_mm = float(transform.pixel_area * scan.grid.spacing[1:].prod()) ** 0.5
            metadata = metadata._replace(position_mm=position_mm, pixel_mm=pixel_mm)
        slices.append((Example(image, masks, unknown), metadata))
    return slices


def _create_cache_root() -> epath.Path:
    """Returns `$COVID_JAX_PREPARED`, whose permissions are its owner's choice, or else a directory in the cache."""
    root = os.environ.get("COVID_JAX_PREPARED") or filesystem.get_cache_directory("prepared")
    if "://" not in str(root):
        Path(root).expanduser().mkdir(0o770, parents=True, exist_ok=True)  # a group may share it, subject to the umask
    return filesystem.to_absolute_path(root)


def _catch_error(function: Callable[[DatasetCase], Result], case: DatasetCase) -> Result | UserError:
    try:
        return function(case)
    except UserError as error:
        return error


def _compute_cache_key(case: DatasetCase) -> str:
    """Hashes file content, not paths or timestamps, so that an edited mask misses and a copied dataset hits."""
    key = hashlib.sha256(repr((case.label_map, case.header_overrides)).encode())
    for role, path in (("image", case.image), *case.masks.items()):
        key.update(f"{role}{get_format_suffix(path)}".encode())
        with translate_read_errors(path):
            key.update(b"".join(map(archives.hash_member, list_content_files(path))))
    return key.hexdigest()[:32]
