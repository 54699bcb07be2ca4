"""Groups DICOM slices into scans. The result depends only on their headers, never on file names or order.

One series may contain several passes over the body (such as contrast phases), and one pass may consist of several
acquisitions. Slice positions distinguish the two cases.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain, compress, pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np

from covid_jax.ct.io.dicom import POSITION_TOLERANCE_MM, find_missing_slices, hash_pixels, have_same_geometry
from covid_jax.ct.io.dicom_headers import ACQUISITION_KEYWORDS, DicomSlice
from covid_jax.utils.filesystem import natural_sort_key

Item = TypeVar("Item")
Stack = list[DicomSlice]
MAX_OVERLAP = 0.25  # fraction of the shorter of two acquisitions by which they may overlap and still form one pass


def group_by(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Returns the groups of `items` with equal `key`, in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def group_by_directory(slices: Stack) -> dict[Path, Stack]:
    """Groups `slices` by directory. A series that is spread over several is assigned to their common ancestor."""
    directories: dict[Path, Stack] = defaultdict(list)
    for series in group_by(slices, lambda item: (item.patient_and_series, item.series_uid)):
        parts = group_by(series, lambda item: item.path.parent)
        if len(parts) > 1 and series[0].series_uid and _are_complementary(parts):
            directories[Path(os.path.commonpath([part[0].path.parent for part in parts]))] += series
        else:
            for part in parts:
                directories[part[0].path.parent] += part
    return dict(directories)


def group_into_scans(slices: Stack) -> tuple[list[Stack], dict[Path, str]]:
    """Returns the scans among one directory's `slices`, each sorted by z, and the reason for each skipped file."""
    scans: list[Stack] = []
    skipped: dict[Path, str] = {}
    for series in _split_series(sorted(slices, key=_get_sort_key)):
        skipped |= {item.path: "not axial" for item in series if not _is_axial(item)}
        stacks = _split_by_geometry(list(filter(_is_axial, series)))
        for stack in [stack for stack in stacks if _count_positions(stack) == 1 and len(series) - len(stack) >= 3]:
            skipped |= {item.path: "reference image" for item in stack}
            stacks.remove(stack)
        if len(stacks) > 1 and series[0].series_uid == series[-1].series_uid != "" and _are_consecutive(stacks):
            scans.append(_sort_by_z(chain(*stacks)))  # one scan that changes geometry, which `read_series` reports
        else:
            scans += chain(*map(_split_passes, stacks))
    # A single position next to a full scan of the same study is assumed to be bolus tracking.
    studies = {_get_study_key(scan[0]) for scan in scans if _count_positions(scan) >= 3}
    for scan in list(scans):
        if _count_positions(scan) == 1 and (len(scan) > 1 or _get_study_key(scan[0]) in studies):
            skipped |= {item.path: "one position only" for item in scan}
            scans.remove(scan)
    return scans, skipped


def _split_series(slices: Stack) -> Iterator[Stack]:
    """Splits by patient, series number and series UID, except where an anonymizer gave every file its own UID."""
    for group in group_by(slices, lambda item: item.patient_and_series):
        by_uid = group_by(group, lambda item: item.series_uid)
        singletons = [series for series in by_uid if _count_positions(series) == 1]
        if len(singletons) > 1:
            yield list(chain(*singletons))
        yield from (series for series in by_uid if len(singletons) < 2 or _count_positions(series) > 1)


def _split_by_geometry(slices: Stack) -> list[Stack]:
    stacks: list[Stack] = []
    for group in group_by(slices, lambda s: (s.shape, s.spacing.tobytes(), s.directions.round(3).tobytes())):
        if stack := next((stack for stack in stacks if have_same_geometry(stack[0], group[0])), None):
            stack += group
        else:
            stacks.append(group)
    return stacks


def _split_passes(slices: Stack) -> list[Stack]:
    """Returns the passes in acquisition order, each sorted by z, without duplicate files."""
    groups = group_by(
        slices, lambda s: (s.acquisition_key, s.instance_number, s.acquisition_time, *s.position.round(2))
    )
    unique = [copies[0] for group in groups for copies in (group_by(group, hash_pixels) if len(group) > 1 else [group])]
    acquisitions = group_by(unique, lambda item: item.acquisition_key)
    acquisitions.sort(key=lambda stack: list(map(natural_sort_key, stack[0].acquisition_key)))
    if len(acquisitions) > len(unique) / 2:  # some scanners number every slice as an acquisition
        acquisitions = [unique]
    passes: list[Stack] = []
    z_ranges: list[np.ndarray] = []  # for each pass, the (min, max) z of each of its contiguous blocks
    for block in (block for stack in acquisitions for sweep in _split_sweeps(stack) for block in _split_at_gaps(sweep)):
        z = _compute_z(block)
        margin = POSITION_TOLERANCE_MM + (np.median(np.diff(z)) / 2.5 if len(z) > 1 else 0)
        for index in reversed(range(len(passes))):  # extend the latest pass that does not already cover this block
            low, high = z_ranges[index].T
            covered = ((z[:, None] > low - margin) & (z[:, None] < high + margin)).any(axis=1)
            if covered.sum() <= max(1, MAX_OVERLAP * min(len(z), len(passes[index]))):
                passes[index] += list(compress(block, ~covered)) or block
                z_ranges[index] = np.vstack([z_ranges[index], z[[0, -1]]])
                break
        else:
            passes.append(block)
            z_ranges.append(z[None, [0, -1]])
    return [_sort_by_z(stack) for group in group_by(passes, _get_pass_key) for stack in _merge_interleaved(group)]


def _get_pass_key(slices: Stack) -> Hashable:
    """Returns a key that is equal for passes in one file whose headers differ at most in StackID."""
    index, key = ACQUISITION_KEYWORDS.index("StackID"), slices[0].acquisition_key
    return slices[0].path, key[:index], key[index + 1 :]


def _merge_interleaved(passes: list[Stack]) -> list[Stack]:
    """Returns `passes` as one if their slices alternate on one evenly spaced grid, and otherwise unchanged."""
    slices = _sort_by_z(chain(*passes))
    gaps = np.diff(_compute_z(slices))
    return [slices] if passes[1:] and np.ptp(gaps) < 0.1 * gaps.mean() else passes


def _split_sweeps(slices: Stack) -> list[Stack]:
    """Splits `slices` into runs in which z is monotonic in the instance number."""
    numbers_repeat = len({item.instance_number for item in slices}) < len(slices)
    ordered = sorted(slices, key=lambda s: (s.acquisition_time if numbers_repeat else "", s.instance_number or 0))
    starts, direction = [0], 0.0
    for index, step in enumerate(np.diff(_compute_z(ordered)), start=1):
        if abs(step) < POSITION_TOLERANCE_MM or step * direction < 0:
            starts.append(index)
            step = 0.0
        direction = step
    runs = [ordered[start:end] for start, end in pairwise([*starts, len(ordered)])]
    is_order_unique = len({(item.acquisition_time, item.instance_number) for item in slices}) == len(slices)
    return runs if is_order_unique and min(map(len, runs)) >= 4 else [slices]  # shuffled numbers give short runs


def _split_at_gaps(slices: Stack) -> list[Stack]:
    """Splits where slices are missing, since another acquisition may fill the gap."""
    ordered = _sort_by_z(slices)
    gaps = np.diff(_compute_z(ordered))
    starts = find_missing_slices(gaps) + 1 if (gaps > POSITION_TOLERANCE_MM).all() else []
    return [ordered[start:end] for start, end in pairwise([0, *starts, len(ordered)])]


def _are_consecutive(parts: Sequence[Stack]) -> bool:
    z_ranges = sorted((z.min(), z.max()) for z in map(_compute_z, parts))
    return all(lower[1] < upper[0] + POSITION_TOLERANCE_MM for lower, upper in pairwise(z_ranges))


def _are_complementary(parts: Sequence[Stack]) -> bool:
    """Returns True if `parts` form one series, and False for copies or for subsampled series that are each complete."""

    def is_complete(slices: Stack) -> bool:
        return not len(find_missing_slices(np.diff(np.unique(_compute_z(slices).round(2)))))

    slices = list(chain(*parts))
    if _count_positions(slices) <= max(map(_count_positions, parts)) or not is_complete(slices):
        return False
    return _are_consecutive(parts) or (_count_positions(slices) == len(slices) and not all(map(is_complete, parts)))


def _compute_z(slices: Stack) -> np.ndarray:
    """Returns the z (mm) of each slice's centre, which unlike its corner is invariant to in-plane flips and tilt."""
    return np.array([s.position[2] + s.directions[:, 2] @ (s.spacing * s.shape)[::-1] / 2 for s in slices])


def _sort_by_z(slices: Iterable[DicomSlice]) -> Stack:
    stack = list(slices)
    return [stack[index] for index in np.argsort(_compute_z(stack), kind="stable")]


def _count_positions(slices: Stack) -> int:
    return len({tuple(item.position.round(2)) for item in slices})


def _is_axial(item: DicomSlice) -> bool:
    (a, b, _), (c, d, _) = item.directions
    return bool(abs(a * d - b * c) >= 0.75)  # the z component of the slice normal


def _get_study_key(item: DicomSlice) -> tuple[str, str]:
    return item.patient_and_series[0], item.acquisition_key[0]  # PatientID, StudyDate


def _get_sort_key(item: DicomSlice) -> tuple[str | float, ...]:
    patient, series_number = item.patient_and_series
    series_key = patient, series_number.zfill(12), item.series_uid
    return *series_key, item.instance_number or 0, *item.position, item.instance_uid, *item.spacing
