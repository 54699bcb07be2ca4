"""Stratified assignment of slices to splits. It hashes patient ids, so it is the same for every seed and config."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from covid_jax.data.cache import PreparedDataset
from covid_jax.data.fingerprints import get_exact_hash
from covid_jax.data.patients import normalize_patient_id
from covid_jax.data.splits import leakage
from covid_jax.errors import UserError

HOLDOUT_FRACTION = 0.15  # for each of validation and test
UNUSED = "unused"  # the split of a source's predefined test patients during cross-validation


class PreviousAssignment(Protocol):
    """One image of a previous run, with the split and the fingerprint of each slice."""

    @property
    def image(self) -> str: ...
    @property
    def patient(self) -> str: ...
    @property
    def splits(self) -> Sequence[str]: ...
    @property
    def hashes(self) -> Sequence[str]: ...


def assign_splits(
    data: PreparedDataset,
    classes: Sequence[bool],
    *,
    by: str = "patient",
    fold: int | None = None,
    folds: int | None = None,
    previous: Sequence[PreviousAssignment] = (),
) -> np.ndarray:
    """Returns "train", "val", "test" or `UNUSED` for each slice of `data`.

    Args:
        data: The slices. Splits that their source defines are kept, except in cross-validation or a split by slice.
        classes: Each slice's class for stratification: whether it has a lesion, or the positive label.
        by: "patient" or "slice", the unit that is never divided. Duplicate slices are never divided either.
        fold: The index of the test fold in cross-validation.
        folds: The number of folds, or None for a 70/15/15 split.
        previous: A previous run's split. Its patients keep their splits unless the source now contradicts them.
    """
    source_splits = [case.split if by == "patient" else None for case in data.cases]
    predefined = [None] * len(source_splits) if folds else source_splits
    # A split that the source omits is drawn from its training patients.
    omitted = [name for name in ("test", "val") if name not in predefined]
    inherited = [
        old_split if split in (None, old_split) or (split == "train" and old_split in omitted) else None
        for split, old_split in zip(predefined, _find_previous_splits(data, previous, by), strict=True)
    ]
    fixed = [old_split or split for split, old_split in zip(predefined, inherited, strict=True)]
    owners = [
        case.patient if by == "patient" else f"{case.name}:{index}"
        for case, index in zip(data.cases, data.slice_indices, strict=True)
    ]
    duplicates = leakage.find_duplicate_pairs(data.fingerprints)
    leakage.check_split_overlap(data.cases, owners, duplicates, fixed)

    # From here on, whole groups of slices are assigned. None marks a group that is still unassigned.
    groups = leakage.group_linked_slices(owners, duplicates)
    assignment = {name: next(filter(None, (fixed[i] for i in indices)), None) for name, indices in groups.items()}
    frozen = {name for name, indices in groups.items() if any(inherited[i] for i in indices)}
    if folds:
        source_test = {name for name, indices in groups.items() if any(source_splits[i] == "test" for i in indices)}
        assignment |= dict.fromkeys(source_test - frozen, UNUSED)
    # Each stratum is sorted by source, so that evenly spaced samples cover every source.
    strata = defaultdict(list)
    for name in sorted(groups, key=lambda name: (data.cases[groups[name][0]].source, _compute_shuffle_key(name))):
        if assignment[name] != UNUSED:
            strata[any(classes[i] for i in groups[name])].append(name)

    unassigned = {name for name, split in assignment.items() if split is None}
    if folds:
        if len(ordered := strata[True] + strata[False]) < max(folds, 3):
            raise UserError(
                f"data.folds={folds} needs at least {max(folds, 3)} {by}s outside the source's test split, "
                f"but there are {len(ordered)}."
            )
        assignment |= dict.fromkeys([name for name in ordered if name in unassigned][fold::folds], "test")
    for split in ["val"] if folds else ["test", "val"]:
        eligible = unassigned | frozen
        if split in omitted:
            eligible |= {name for name, indices in groups.items() if predefined[indices[0]] == "train"}
        for stratum in strata.values():
            pool = [name for name in stratum if name in eligible]
            assignment |= dict.fromkeys(_select_holdout(pool, assignment, split, frozen), split)

    splits = np.empty(len(data.cases), "<U6")
    for name, indices in groups.items():
        splits[indices] = assignment[name] or "train"
    if empty := [name for name in ("train", "val", "test") if name not in splits]:
        raise UserError(
            f"Too few {by}s: with {len(groups)}, none is left for {' or '.join(empty)}. The training, validation and "
            f"test splits are disjoint, so provide at least three {by}s of one class."
        )
    return splits


def check_lesions_present(has_lesion: np.ndarray, splits: np.ndarray) -> None:
    """Raises UserError unless the training and validation splits each have a lesion. Both arrays are per slice."""
    if not has_lesion.any():
        raise UserError("No mask in this source marks any lesion. Check the masks, and data.lesion_values if set.")
    for name in ("train", "val"):
        if not has_lesion[splits == name].any():
            raise UserError(f"Too few patients have a lesion: the {name} split has none. Provide at least three.")


def _select_holdout(pool: list[str], assignment: dict[str, str | None], split: str, frozen: set[str]) -> list[str]:
    """Returns evenly spaced groups that bring `split` to its fraction of `pool`, and leave one for training."""
    training = [name for name in pool if assignment[name] in (None, "train")]
    movable = [name for name in training if name not in frozen]
    shortfall = max(round(HOLDOUT_FRACTION * len(pool)), 1) - sum(assignment[name] == split for name in pool)
    count = min(shortfall, len(training) - 1, len(movable))
    return [movable[int((index + 0.5) * len(movable) / count)] for index in range(count)]


def _find_previous_splits(data: PreparedDataset, previous: Sequence[PreviousAssignment], by: str) -> list[str | None]:
    """Looks each slice up in `previous` by its pixels, then by its image's name, then by its patient."""
    pairs = (pair for entry in previous for pair in zip(entry.hashes, entry.splits, strict=True))
    by_hash = {get_exact_hash(fingerprint): split for fingerprint, split in pairs if fingerprint}
    by_name = {(entry.image, index): split for entry in previous for index, split in enumerate(entry.splits)}
    by_patient = {normalize_patient_id(entry.patient): entry.splits[0] for entry in previous if by == "patient"}
    return [
        by_hash.get(get_exact_hash(fingerprint))
        or by_name.get((case.name, index))
        or by_patient.get(normalize_patient_id(case.patient))
        for case, index, fingerprint in zip(data.cases, data.slice_indices, data.fingerprints, strict=True)
    ]


def _compute_shuffle_key(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="surrogatepass")).digest()
