"""Pairs each patient's line of the clinical file with one line of summary.csv, or gives the reason why none fits."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

from covid_jax.analysis.columns import Sheet, is_missing, normalize_cell
from covid_jax.cohort.dates import parse_dates
from covid_jax.data.patients import identify_patient
from covid_jax.data.sources.manifest import find_column
from covid_jax.errors import UserError, format_list

GENERIC_ID_PATTERN = re.compile(r"((case|study|record)[\s_.-]*)?id|case|pid|pat|pseudonym", re.IGNORECASE)
SAME_VISIT_DAYS = 2  # up to this gap, the earliest clinical line wins instead of the nearest
MAX_GAP_DAYS = 30

NO_CLINICAL_ID = "Clinical row without a patient id"
NO_SCAN_ID = "Scan without a patient id"
NO_CLINICAL_ROW = "Not in the clinical file"
NO_SCAN = "No scan"
NO_USABLE_SCAN = "No usable scan"
UNKNOWN_ORDER = "Several scans whose dates are missing or ambiguous"
NO_SCAN_NEAR_DATE = f"No scan within {MAX_GAP_DAYS} days of the clinical date"


class Match(NamedTuple):
    patient: str  # as the clinical file spells it
    clinical_line: int
    scan_line: int
    gap_days: int | None = None  # the scan's date minus the clinical date


class Exclusion(NamedTuple):
    """A row of unmatched.csv."""

    patient: str
    reason: str
    detail: str


@dataclass
class Matching:
    id_column: str  # of the clinical file
    date_column: str | None  # of the clinical file
    uses_case_names: bool  # summary.csv has no patient ids
    matches: list[Match] = field(default_factory=list)
    exclusions: list[Exclusion] = field(default_factory=list)


def find_id_columns(header: Sequence[str]) -> list[int]:
    """Returns the indices of the best candidates for the patient id in `header`."""
    generic = [index for index, name in enumerate(header) if GENERIC_ID_PATTERN.fullmatch(name)]
    specific = find_column(header, "patient")
    return [index for index in specific if "name" not in header[index].lower()] or generic or specific


def match_patients(clinical: Sheet, scans: Sheet) -> Matching:
    """Gives every patient of either sheet one `Match` or one `Exclusion`. Raises UserError if nobody matches."""
    if clinical.cells.empty:
        raise UserError(f"{clinical.path} has no rows. It needs a header, and a row for each patient.")
    header = list(clinical.cells)
    id_column = _select_single_column(clinical, find_id_columns(header), "patient")
    if id_column is None:
        raise UserError(f"{clinical.path} has no patient id among {format_list(header)}. Name that column 'patient'.")
    date_column = _select_single_column(clinical, find_column(header, "date"), "date")
    matching = Matching(id_column, date_column, "patient" not in scans.cells or not any(scans.cells["patient"]))
    patients, clinical_lines = _group_lines(clinical, id_column)
    scan_patients, scan_lines = _group_lines(scans, "case" if matching.uses_case_names else "patient")
    scan_rows = scans.cells.to_dict("index")
    for line in clinical_lines.pop("", []):
        matching.exclusions.append(Exclusion("", NO_CLINICAL_ID, f"Line {line}"))
    for line in scan_lines.pop("", []):
        matching.exclusions.append(Exclusion("", NO_SCAN_ID, _describe_scan(scan_rows[line])))
    shared_lines = [line for key, lines in clinical_lines.items() if key in scan_lines for line in lines]
    if not shared_lines:
        raise UserError(
            f"No patient is in both files. '{id_column}' in {clinical.path} has {format_list(patients.values(), 3)}, "
            f"and {scans.path} has {format_list(scan_patients.values(), 3)}. Run predict with --ids, or on a manifest "
            "with a patient column."
        )
    clinical_dates = _parse_clinical_dates(clinical, date_column, shared_lines)
    scan_dates = parse_dates(row.get("date", "") for row in scan_rows.values())
    for key, patient in (scan_patients | patients).items():
        rows = {line: scan_rows[line] for line in scan_lines.get(key, [])}
        if key not in clinical_lines:
            result: Match | Exclusion = Exclusion(
                patient, NO_CLINICAL_ROW, " ".join(map(_describe_scan, rows.values()))
            )
        elif not rows:
            result = Exclusion(patient, NO_SCAN, f"Line {format_list(clinical_lines[key])}")
        else:
            visits = _deduplicate_visits(clinical, matching, clinical_lines[key], clinical_dates)
            result = _select_scan(patient, visits, rows, scan_dates)
        if isinstance(result, Match):
            matching.matches.append(result)
        else:
            matching.exclusions.append(result)
    if not matching.matches:
        reasons = (f"{patient}: {reason}" for patient, reason, _ in matching.exclusions if reason != NO_SCAN)
        raise UserError(f"No patient of {clinical.path} can be paired with a scan. {format_list(reasons)}.")
    return matching


def _select_single_column(sheet: Sheet, indices: Sequence[int], role: str) -> str | None:
    names = list(sheet.cells.columns[list(indices)])
    if len(names) > 1:
        raise UserError(f"{sheet.path} has several {role} columns: {format_list(names)}. Name only one '{role}'.")
    return names[0] if names else None


def _group_lines(sheet: Sheet, id_column: str) -> tuple[dict[str, str], dict[str, list[int]]]:
    """Returns each patient's spelling and lines, by `PatientIdentity.key`. Lines without an id have the key ""."""
    names: dict[str, str] = {}
    lines = defaultdict(list)
    for line, text in sheet.cells[id_column].items():
        identity = identify_patient(text, [], f"Line {line} of {sheet.path}")
        lines[identity.key].append(line)
        if identity.key:
            names.setdefault(identity.key, identity.name)
    return names, dict(lines)


def _parse_clinical_dates(clinical: Sheet, column: str | None, lines: Sequence[int]) -> dict[int, date]:
    """Returns the date of each of `lines` that has one. All lines of the file are evidence for the field order."""
    if column is None:
        return {}
    dates, texts = parse_dates(clinical.cells[column]), clinical.cells.loc[lines, column]
    is_valid = texts.map(lambda text: text in dates or is_missing(text))
    clinical.reject_cells(column, ~is_valid, "is an invalid or ambiguous date. Use YYYY-MM-DD.")
    return {line: dates[text] for line, text in texts.items() if text in dates}


def _deduplicate_visits(
    clinical: Sheet, matching: Matching, lines: Sequence[int], dates: Mapping[int, date]
) -> dict[date | None, int]:
    """Returns one of a patient's `lines` for each date. Raises UserError if two lines of one date differ."""
    visits: dict[date | None, int] = {}
    for line in lines:
        if (first := visits.setdefault(dates.get(line), line)) == line:
            continue
        pair = clinical.cells.loc[[first, line]].map(normalize_cell)
        key_columns = matching.id_column, matching.date_column
        if differing := [name for name, cells in pair.items() if name not in key_columns and cells.nunique() > 1]:
            raise UserError(
                f"Lines {first} and {line} of {clinical.path} are both patient "
                f"{clinical.cells.at[line, matching.id_column]}, and differ in {format_list(differing)}. "
                "Keep one line, or give them different dates in a column named 'date'."
            )
    return visits


def _select_scan(
    patient: str, visits: Mapping[date | None, int], rows: Mapping[int, Mapping[str, str]], dates: Mapping[str, date]
) -> Match | Exclusion:
    """Selects among one patient's summary `rows`: the nearest to a dated visit, or else the first dated one."""
    date_texts = {line: row.get("date", "") for line, row in rows.items() if _is_usable(row)}
    days = {line: dates[text] for line, text in date_texts.items() if text in dates}
    detail = " ".join(map(_describe_scan, rows.values()))
    if not date_texts:
        return Exclusion(patient, NO_USABLE_SCAN, detail)
    has_invalid_date = any(text not in dates and not is_missing(text) for text in date_texts.values())
    if len(date_texts) > 1 and (has_invalid_date or not days):
        return Exclusion(patient, UNKNOWN_ORDER, detail)
    gaps = [((day - visit).days, visit, line) for visit in visits if visit for line, day in days.items()]
    if not gaps:
        first_visit = min(visits, key=lambda visit: visit or date.max)
        return Match(patient, visits[first_visit], min(date_texts, key=lambda line: days.get(line, date.max)))
    gap, visit, line = min(gaps, key=lambda pair: (max(abs(pair[0]), SAME_VISIT_DAYS), pair[1], abs(pair[0]), pair[0]))
    if abs(gap) > MAX_GAP_DAYS:
        return Exclusion(patient, NO_SCAN_NEAR_DATE, f"Clinical date {visit}. {detail}")
    return Match(patient, visits[visit], line, gap)


def _is_usable(row: Mapping[str, str]) -> bool:
    """Returns True for a measured, primary case. A table of format 1 has no `primary` column."""
    is_primary = row.get("primary", "true").lower() in {"true", "wahr", "vrai", "1"}
    return row["status"] == "done" and bool(row["lesion_percent"]) and is_primary


def _describe_scan(row: Mapping[str, str]) -> str:
    problem = "" if _is_usable(row) else row.get("error") or row.get("warnings") or "not a primary, measured scan"
    day = f" ({row['date']})" if row.get("date") else ""
    return f"Case {row['case']}{day}{': ' if problem else ''}{problem}".removesuffix(".") + "."
