"""Resolving `data.source` (a manifest, a directory layout or a built-in dataset) to a list of cases."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

from covid_jax.ct.geometry import HeaderOverrides
from covid_jax.ct.io import archives
from covid_jax.ct.io.discovery import RESULTS_MARKER, get_stem
from covid_jax.ct.label_map import LabelMap
from covid_jax.data.case import DatasetCase
from covid_jax.data.patients import assign_patients, merge_patients
from covid_jax.data.sources.layouts import read_layout
from covid_jax.data.sources.manifest import read_manifest
from covid_jax.data.splits.leakage import NO_PATIENT_IDS_WARNING
from covid_jax.data.targets import BUILT_IN_TARGETS, Target
from covid_jax.errors import UserError, format_list
from covid_jax.utils.filesystem import get_cache_directory, list_visible_entries

MANIFEST_NAMES = ("manifest.csv", "manifest.xlsx")


def find_cases(
    source: str,
    lesion_values: str | None = None,
    to_hu: str | None = None,
    targets: Sequence[Target] = (),
    *,
    orientation: str | None = None,
) -> list[DatasetCase]:
    """Returns the cases of `source`, each with a patient id. Comma-separated sources are pooled by patient id.

    `lesion_values`, `to_hu` and `orientation` are the `data.*` keys of those names. A manifest's mask columns are read
    for the built-in targets and for `targets`.
    """
    label_map, header_overrides = LabelMap.parse(lesion_values), HeaderOverrides.parse(to_hu, orientation)
    names = [source] if Path(source).exists() else [name.strip() for name in source.split(",") if name.strip()]
    target_names = [*BUILT_IN_TARGETS, *(target.name for target in targets)]
    cases = []
    for name in names:
        stem = get_stem(Path(name))
        for case in _assign_source_names(assign_patients(_read_source(name, target_names)), stem):
            label = normalize("NFKC", case.label or "").rstrip(".") or None  # spelling variants are one class
            cases.append(replace(case, label=label, name=f"{stem}/{case.name}" if len(names) > 1 else case.name))
    if not cases:
        raise UserError(f"The source '{source}' contains no images.")
    if repeated := [path for path, count in Counter(case.image.resolve() for case in cases).items() if count > 1]:
        splits = sorted({case.split or "none" for case in cases if case.image.resolve() == repeated[0]})
        raise UserError(
            f"These images are listed more than once (the first in splits: {format_list(splits)}): "
            f"{format_list(repeated)}. Keep one row for each."
        )
    return [
        replace(case, label_map=case.label_map.apply_override(label_map), header_overrides=header_overrides)
        for case in (merge_patients(cases) if len(names) > 1 else cases)
    ]


def filter_annotated_cases(column: str, cases: list[DatasetCase]) -> tuple[list[DatasetCase], list[str]]:
    """Returns the `cases` that have a `column` ("mask" or "label"), and warnings. The rest are not assumed healthy."""
    annotated = [case for case in cases if getattr(case, column)]
    if not annotated:
        raise UserError(f"No image in this source has a {column}. Segmenters need masks, and classifiers need labels.")
    excluded = [case.name for case in cases if not getattr(case, column)]
    warnings = [f"Excluded, because they have no {column}: {format_list(excluded)}."] if excluded else []
    if any(case.patient_is_guess for case in annotated):
        warnings.append(NO_PATIENT_IDS_WARNING)
    return annotated, warnings


def _read_source(name: str, target_names: Sequence[str]) -> list[DatasetCase]:
    # The built-in datasets are imported on demand, because `predict` imports this package for its manifests.
    if name == "phantom":
        from covid_jax.data.sources.phantoms import get_phantom_manifest

        return read_manifest(get_phantom_manifest(), target_names)
    if name == "covid19_ct_seg":
        from covid_jax.data.sources.download import download_covid19_ct_seg

        return read_layout(download_covid19_ct_seg(get_cache_directory(name)))
    path = Path(name).expanduser()
    if not path.exists():
        raise UserError(f"The source {name} does not exist. Pass a directory, a manifest, phantom or covid19_ct_seg.")
    if archives.is_zip(path):
        raise UserError(f"The source {name} is a zip archive. Extract it, and pass the directory.")
    if path.is_file():
        return read_manifest(path, target_names)
    manifests = [entry for entry in list_visible_entries(path) if entry.name.lower() in MANIFEST_NAMES]
    if not manifests and (path / RESULTS_MARKER).is_dir():
        raise UserError(f"No case in {name} has been corrected yet. Edit a lesion mask there, and run predict again.")
    return read_manifest(manifests[0], target_names) if manifests else read_layout(path)


def _assign_source_names(cases: list[DatasetCase], default: str) -> list[DatasetCase]:
    """Fills in `source` with the patient id's prefix (`sirm` in `sirm_01`) if the prefixes form groups."""
    prefixes = {case.patient: re.split(r"[\W_\d]", case.patient)[0] for case in cases}
    by_prefix = 1 < len(set(prefixes.values())) <= len(prefixes) / 2 and all(prefixes.values())
    return [replace(case, source=case.source or (prefixes[case.patient] if by_prefix else default)) for case in cases]
