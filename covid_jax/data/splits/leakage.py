"""Data leakage checks: a patient, and any duplicate of their slices, must be in only one split."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from covid_jax.data.case import DatasetCase
from covid_jax.data.fingerprints import DuplicateIndex, compute_fingerprint
from covid_jax.data.patients import group_linked_names, normalize_patient_id
from covid_jax.errors import UserError, format_list
from covid_jax.utils.concurrency import prefetch_map

logger = logging.getLogger(__name__)
SEEN_SPLITS = ("train", "val")
NO_PATIENT_IDS_WARNING = (
    "These images have no patient ids, so one patient's slices may be in both the training and the test split: leakage "
    "cannot be ruled out. Give each patient a subdirectory, or add a manifest with a patient column."
)
SPLIT_BY_SLICE_WARNING = (
    "Split by slice: the model was trained on slices of the test patients, so these scores are leaking and too high."
)


def hash_patient_id(patient: str) -> str:
    """Returns the form of the id `patient` in a run directory. Guessing reverses it, so it must not be exported."""
    return hashlib.sha256(normalize_patient_id(patient).encode(errors="surrogatepass")).hexdigest()[:16]


@dataclass(frozen=True)
class TrainingDataIndex:
    """The slices and patients that a model was trained or validated on, as sets of ("train" or "val", value)."""

    fingerprints: frozenset[tuple[str, str]] = frozenset()
    private_id_hashes: frozenset[tuple[str, str]] = frozenset()  # stored only in run directories
    public_ids: frozenset[tuple[str, str]] = frozenset()  # normalized case names of public datasets
    lacks_ids: bool = False  # private ids were removed, so only `fingerprints` recognize those patients

    @classmethod
    def from_slices(cls, slices: Iterable[tuple[str, str, str]]) -> "TrainingDataIndex":
        """Builds the index from each slice's (split, patient hash, fingerprint), ignoring test slices."""
        seen = [row for row in slices if row[0] in SEEN_SPLITS]
        fingerprints = frozenset((split, fingerprint) for split, _, fingerprint in seen if fingerprint)
        return cls(fingerprints, frozenset((split, patient) for split, patient, _ in seen))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "TrainingDataIndex":
        fingerprints, private_id_hashes, public_ids = (
            frozenset((split, value) for split, values in stored[name].items() for value in values)
            for name in ("fingerprints", "private_id_hashes", "public_ids")
        )
        return cls(fingerprints, private_id_hashes, public_ids, stored["lacks_ids"])

    def to_dict(self) -> dict[str, object]:
        names = ("fingerprints", "private_id_hashes", "public_ids")
        return {name: _group_by_split(getattr(self, name)) for name in names} | {"lacks_ids": self.lacks_ids}

    def __or__(self, other: "TrainingDataIndex") -> "TrainingDataIndex":
        return TrainingDataIndex(
            self.fingerprints | other.fingerprints,
            self.private_id_hashes | other.private_id_hashes,
            self.public_ids | other.public_ids,
            self.lacks_ids or other.lacks_ids,
        )

    def publish_ids(self, ids: Iterable[str]) -> "TrainingDataIndex":
        """Makes those of `ids` that the index contains public, so that an exported model keeps them."""
        id_by_hash = {hash_patient_id(patient): normalize_patient_id(patient) for patient in ids}
        published = {(split, value) for split, value in self.private_id_hashes if value in id_by_hash}
        public_ids = self.public_ids | {(split, id_by_hash[value]) for split, value in published}
        return replace(self, private_id_hashes=self.private_id_hashes - published, public_ids=public_ids)

    def remove_private_ids(self) -> "TrainingDataIndex":
        """Returns the part that may be shared, against which no private id can be tested."""
        return replace(self, private_id_hashes=frozenset(), lacks_ids=self.lacks_ids or bool(self.private_id_hashes))

    def leaks_into(self, split: str, case: DatasetCase, fingerprints: Iterable[str], *, by_id: bool = True) -> bool:
        """Returns True if scoring `case` as part of `split` would be biased by this data.

        The case is recognized by its slices' `fingerprints` and, if `by_id`, by its patient id and aliases.
        """
        ids = (case.patient, *case.aliases) if by_id and not case.patient_is_guess else ()
        queries = list(fingerprints)
        return any(
            any(self._has_id(name, patient) for patient in ids)
            or any(self._duplicate_indexes[name].find_matches(queries))
            for name in {"val": ("train",), "test": ("train", "val")}.get(split, ())
        )

    def _has_id(self, split: str, patient: str) -> bool:
        is_public = (split, normalize_patient_id(patient)) in self.public_ids
        return is_public or (split, hash_patient_id(patient)) in self.private_id_hashes

    @cached_property
    def _duplicate_indexes(self) -> dict[str, DuplicateIndex]:
        return {split: DuplicateIndex(values) for split, values in _group_by_split(self.fingerprints).items()}


def _group_by_split(pairs: frozenset[tuple[str, str]]) -> dict[str, list[str]]:
    return {name: sorted(value for split, value in pairs if split == name) for name in SEEN_SPLITS}


def find_leaking_patients(
    seen: TrainingDataIndex, cases: Sequence[DatasetCase], fingerprints: Sequence[str], splits: Iterable[str]
) -> list[str]:
    """Returns the validation and test patients that `seen` leaks into. The other arguments have an item per slice."""
    grouped = defaultdict(list)
    for case, fingerprint, split in zip(cases, fingerprints, splits, strict=True):
        grouped[case, split].append(fingerprint)
    return sorted({case.patient for (case, split), group in grouped.items() if seen.leaks_into(split, case, group)})


def find_seen_patients(cases: list[DatasetCase], seen: TrainingDataIndex, split: str, unrelated_ids: bool) -> list[str]:
    """As `find_leaking_patients`, but reads the `cases` of one `split`. With `unrelated_ids`, only pixels count."""
    if seen.lacks_ids and not unrelated_ids:
        logger.warning(
            "An exported model has no patient ids, so other scans of its training patients are not excluded. "
            "To exclude them by id, pass its run directory as --model."
        )

    def is_seen(case: DatasetCase) -> bool:
        fingerprints = map(compute_fingerprint, case.read_scan().hu)
        return seen.leaks_into("val" if split == "val" else "test", case, fingerprints, by_id=not unrelated_ids)

    return sorted({case.patient for case, leaks in zip(cases, prefetch_map(is_seen, cases), strict=True) if leaks})


def find_duplicate_pairs(fingerprints: Sequence[str]) -> list[tuple[int, int]]:
    """Returns the sorted index pairs of slices that are equal up to re-encoding, resizing or flipping."""
    pairs = DuplicateIndex(fingerprints).find_matches(fingerprints)
    return sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]})


def group_linked_slices(owners: Sequence[str], duplicates: Sequence[tuple[int, int]]) -> dict[str, list[int]]:
    """Groups slice indices that share an owner or are linked by `duplicates`. A group's key is its smallest owner."""
    groups = group_linked_names(owners, ((owners[first], owners[second]) for first, second in duplicates))
    return {min(owners[index] for index in indices): indices for indices in groups}


def check_split_overlap(
    cases: Sequence[DatasetCase],
    owners: Sequence[str],
    duplicates: Sequence[tuple[int, int]],
    splits: Sequence[str | None],
) -> None:
    """Raises UserError if `splits` divides an owner (a patient) or a pair of `duplicates`.

    `cases`, `owners` and `splits` have an item per slice. A split of None is still unassigned.
    """
    first_images: dict[str, dict[str, str]] = defaultdict(dict)  # by owner and split
    for case, owner, split in zip(cases, owners, splits, strict=True):
        if split:
            first_images[owner].setdefault(split, case.name)
    if divided := [
        f"{owner} ({' and '.join(images)}: {', '.join(images.values())})"
        for owner, images in first_images.items()
        if len(images) > 1
    ]:
        raise UserError(
            f"These patients are in two splits: {format_list(divided)}. Put each patient in one split. "
            "Images belong to one patient if their ids, directory names or DICOM PatientIDs match."
        )
    conflicts = {
        " = ".join(f"{cases[index].name} ({splits[index]})" for index in pair)
        for pair in duplicates
        if len({splits[index] for index in pair} - {None}) > 1
    }
    # Two splits may also be linked through an unassigned patient.
    for indices in () if conflicts else group_linked_slices(owners, duplicates).values():
        if len(by_split := {splits[index]: cases[index].name for index in indices if splits[index]}) > 1:
            conflicts.add(" and ".join(f"{name} ({split})" for split, name in by_split.items()))
    if conflicts:
        raise UserError(
            "Identical images, or a re-encoded, resized or mirrored copy, are in two splits: "
            f"{format_list(sorted(conflicts))}. Remove the duplicates."
        )
