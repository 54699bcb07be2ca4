"""Patient identity: who a scan belongs to (`identify_patient`), and which cases of a dataset share a patient.

In a dataset, doubtful cases are merged, because leakage costs more than a smaller patient count.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import takewhile
from pathlib import PurePosixPath
from unicodedata import normalize

from covid_jax.ct.io import dicom, is_image_file, read_patient_ids
from covid_jax.ct.io.discovery import get_stem, has_supported_suffix
from covid_jax.data.case import SPLIT_ALIASES, DatasetCase
from covid_jax.errors import UserError, format_list
from covid_jax.utils.concurrency import prefetch_map

logger = logging.getLogger(__name__)

INTEGER_PATTERN = re.compile(r"[0-9]{1,40}([.,]00?)?")  # three decimal zeros could be a thousands group
SCIENTIFIC_PATTERN = re.compile(r"[0-9]([.,][0-9]{1,20}e\+?|e\+)[0-9]{1,2}")  # 1e5 could be a hexadecimal id


@dataclass(frozen=True)
class PatientIdentity:
    name: str = ""  # the id as it is spelled, or "" if the patient is unknown
    aliases: tuple[str, ...] = ()  # the DICOM PatientID, which is displayed only on request

    @property
    def key(self) -> str:
        """The value to compare. Scans with equal keys belong to one patient, unless the key is ""."""
        return normalize_patient_id(self.name)


def identify_patient(stated_id: str, header_ids: Iterable[str], location: object) -> PatientIdentity:
    """Returns the patient of one manifest row, or of one scan that has no row.

    Args:
        stated_id: The row's `patient` cell, or "". It overrides the headers, unless it is a placeholder such as N/A.
        header_ids: The DICOM PatientID of each scan under the row, or "" for a scan without one.
        location: The row or scan, as the subject of an error message.

    Raises:
        UserError: If the id was rounded or the headers disagree. The message contains no id from a header.
    """
    header_id_by_key = {normalize_patient_id(text): text for text in sorted(header_ids) if text}
    if len(header_id_by_key) > 1:
        raise UserError(
            f"{location} has scans with {len(header_id_by_key)} different DICOM PatientIDs, so its patient is unknown. "
            "List each patient's scans in a separate manifest row."
        )
    aliases, stated_id = tuple(header_id_by_key.values()), "" if _is_placeholder(stated_id) else stated_id.strip()
    identity = PatientIdentity(stated_id or "".join(aliases), aliases)
    if SCIENTIFIC_PATTERN.fullmatch(identity.key):
        raise UserError(
            f"{location} has {f'the patient id {stated_id}' if stated_id else 'a DICOM PatientID'} in scientific "
            "notation: a spreadsheet rounded it, so different patients may share it. Enter the original ids in a "
            "manifest's patient column that is formatted as text."
        )
    return identity


def normalize_patient_id(patient: str) -> str:
    """Returns a form that ignores case, Unicode normalization and lossless number formats (007, 7.0, 7E+00)."""
    text = normalize("NFKC", patient).casefold().strip().removeprefix("'")
    if INTEGER_PATTERN.fullmatch(text) or SCIENTIFIC_PATTERN.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        if int(number.as_tuple().exponent) <= 0 and number == int(number):  # a positive exponent replaces lost digits
            return str(int(number))
    return text


def _is_placeholder(stated_id: str) -> bool:
    """Returns True for N/A, unknown and the like. Users number and letter their patients, so 0 and X are ids."""
    return bool(dicom.PLACEHOLDER.fullmatch(stated_id)) and not re.search(r"0|^x$", stated_id, re.IGNORECASE)


def assign_patients(cases: Sequence[DatasetCase]) -> list[DatasetCase]:
    """Returns the `cases` of one source with missing patient ids inferred, and equivalent ids merged."""
    has_single_id = len({case.patient for case in cases}) == 1
    is_anonymized = len(cases) > 2 and has_single_id and dicom.PLACEHOLDER.fullmatch(cases[0].patient)
    without_id = [case for case in cases if is_anonymized or not case.patient]
    inferred = dict(zip(without_id, _infer_patients_from_paths(without_id), strict=True))
    return merge_patients(_identify_cases([inferred.get(case, case) for case in cases]))


def merge_patients(cases: Sequence[DatasetCase]) -> list[DatasetCase]:
    """Gives all `cases` that share a normalized id or an alias the patient id of the first of them."""
    ids = [normalize_patient_id(case.patient) for case in cases]
    id_by_alias: dict[str, str] = {}
    links = [
        (patient, id_by_alias.setdefault(normalize_patient_id(alias), patient))
        for patient, case in zip(ids, cases, strict=True)
        for alias in case.aliases
    ]
    merged = list(cases)
    for indices in group_linked_names(ids, links):
        spellings = list(dict.fromkeys(normalize("NFKC", cases[index].patient) for index in indices))
        if len(spellings) > 1:
            logger.info(f"Merged into one patient by id, directory or DICOM PatientID: {format_list(spellings)}.")
        for index in indices:
            merged[index] = replace(cases[index], patient=spellings[0])
    return merged


def group_linked_names(names: Sequence[str], links: Iterable[tuple[str, str]]) -> list[list[int]]:
    """Groups the indices of `names` that are equal or connected by `links`, in order of first occurrence."""
    from scipy.cluster.hierarchy import DisjointSet

    components = DisjointSet(names)
    for first, second in links:
        components.merge(first, second)
    groups = defaultdict(list)
    for index, name in enumerate(names):
        groups[components[name]].append(index)
    return list(groups.values())


def _get_patient_directories(case: DatasetCase) -> list[str]:
    """Returns the directories in `case.name` that could name a patient, so not those of a class or a split."""
    structural = {"images", (case.label or "").lower(), *SPLIT_ALIASES}
    return [part for part in PurePosixPath(case.name).parts[:-1] if part.lower() not in structural]


def _infer_patients_from_paths(cases: Sequence[DatasetCase]) -> list[DatasetCase]:
    """Names each patient after a directory where the directories distinguish patients, and otherwise after the file."""
    parents = defaultdict(set)
    for case in cases:
        parents[case.label, case.split].add(case.image.parent)
    images_by_directory = any(len(directories) > 1 for directories in parents.values())
    # A prefix that is common to all, as in scans/a.nii and scans/b.nii, identifies no patient.
    levels = zip(*map(_get_patient_directories, cases), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    # In p1/ct.nii and p2/ct.nii the directories are the patients; in before/p1.nii and after/p1.nii the files are.
    directory_count = len({tuple(_get_patient_directories(case)[: depth + 1]) for case in cases})
    volumes_by_directory = directory_count > len({get_stem(case.image) for case in cases})

    def infer_patient(case: DatasetCase) -> DatasetCase:
        path, directories = PurePosixPath(case.name), _get_patient_directories(case)
        if is_image_file(case.image):
            if not directories or not images_by_directory:
                return replace(case, patient=str(path.with_suffix("")), patient_is_guess=True)
            without_split = "/".join(part for part in path.parts[:-1] if part.lower() not in SPLIT_ALIASES)
            return replace(case, patient=str(path.parent), aliases=(without_split,))
        by_directory = directories[depth:] and (case.label or volumes_by_directory)
        patient = directories[depth] if by_directory else get_stem(case.image)
        return replace(case, patient=f"{case.label}/{patient}" if case.label else patient)

    return list(map(infer_patient, cases))


def _identify_cases(cases: list[DatasetCase]) -> list[DatasetCase]:
    """Applies `identify_patient`. A PatientID that all series share is ignored, because it indicates an anonymizer."""
    series = [case for case in cases if not has_supported_suffix(case.image)]
    header_ids = dict(zip(series, prefetch_map(lambda case: read_patient_ids(case.image), series), strict=True))
    if len(set(map(frozenset, header_ids.values()))) == 1 and len({case.patient for case in series}) > 2:
        header_ids = {}
    identities = (identify_patient(case.patient, header_ids.get(case, ()), case.name) for case in cases)
    return [
        replace(case, aliases=identity.aliases or case.aliases)
        for case, identity in zip(cases, identities, strict=True)
    ]
