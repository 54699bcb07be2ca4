"""Longitudinal follow-up: orders each patient's scans by date, and compares consecutive scans."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from covid_jax.cohort.dates import parse_dates
from covid_jax.cohort.record import CaseRecord, TableRow
from covid_jax.cohort.table import (
    MEASUREMENT_COLUMNS,
    get_stated_patient,
    is_current,
    round_measurement,
    round_measurements,
    select_primary_case,
)
from covid_jax.errors import format_list
from covid_jax.quantification.measures import MIN_INVOLVEMENT_PERCENT
from covid_jax.reports.scan import ViewerStack
from covid_jax.utils import filesystem

REPEATABILITY_FACTOR = 0.10  # well above the fit in benchmarks/cohorts.py, which does not vary inspiration depth
SLICES_FILENAME = ".slices.json"
MAX_STORED_SLICES = 60


@dataclass(frozen=True)
class PatientTimeline:
    """One patient's cases with one model key: the primary case of each date, in chronological order."""

    patient: str
    records: dict[date, CaseRecord]

    def compute_changes(self) -> list[TableRow]:
        """Returns the rows of follow_up.csv, one for each pair of consecutive scans."""
        rows = []
        for (start, before), (end, after) in itertools.pairwise(self.records.items()):
            old_values, new_values = round_measurements(before.measurements), round_measurements(after.measurements)
            percents = old_values["lesion_percent"], new_values["lesion_percent"]
            row: TableRow = {"patient": self.patient, "case_before": before.name, "case": after.name}
            row |= {"date_before": start.isoformat(), "date": end.isoformat(), "days": (end - start).days}
            row.update(lesion_percent_before=percents[0], lesion_percent=percents[1], change=classify_change(*percents))
            for column in MEASUREMENT_COLUMNS:
                old, new = old_values.get(column), new_values.get(column)
                row[f"{column}_change"] = None if old is None or new is None else round_measurement(column, new - old)
            rows.append(row | {"model": after.measurements["model"]})
        return rows


def compute_repeatability(percent: float) -> float:
    """Returns the change, in percentage points, that rescanning alone can cause at a `lesion_percent` of `percent`.

    Errors lie on a lesion's boundary, so they grow more slowly than its volume, and vanish as it fills the lungs.
    """
    return max(MIN_INVOLVEMENT_PERCENT, REPEATABILITY_FACTOR * math.sqrt(percent * (100 - percent)))


def classify_change(percent_before: float, percent_after: float) -> str:
    if abs(percent_after - percent_before) <= compute_repeatability((percent_before + percent_after) / 2):
        return "within repeatability"
    return "increase" if percent_after > percent_before else "decrease"


def build_timelines(records: Sequence[CaseRecord]) -> tuple[list[PatientTimeline], list[str]]:
    """Returns a timeline for each patient and model key with two or more dates, and warnings about excluded scans."""
    groups, patient_names = defaultdict(list), dict[str, str]()
    for record in filter(is_current, records):
        if (identity := get_stated_patient(record)) and (text := record.source.metadata.get("date")):
            groups[patient_names.setdefault(identity.key, identity.name), record.model_key].append((text, record))
    dates = parse_dates(text for group in groups.values() for text, _ in group)
    timelines, excluded = [], []
    for (patient, _), group in groups.items():
        by_day = defaultdict(list)
        for text, record in group:
            if text in dates:
                by_day[dates[text]].append(record)
            elif len(group) > 1:
                excluded.append(f"{record.name} ('{text}')")
        if len(days := sorted(by_day)) > 1:
            timelines.append(PatientTimeline(patient, {day: select_primary_case(by_day[day]) for day in days}))
    warning = f"Follow-up excludes scans with an invalid or ambiguous date: {format_list(excluded)}. Use YYYY-MM-DD."
    return timelines, [warning] if excluded else []


def save_slices(case_directory: Path, stack: ViewerStack) -> None:
    """Stores a subsample of the axial `stack` within the lungs, so that the follow-up page needs no scan."""
    in_lungs = [index for index, level in enumerate(stack.levels) if 0 <= level <= 1]
    indices = sorted({*in_lungs[:: len(in_lungs) // MAX_STORED_SLICES + 1], stack.start})
    fields = {key: [getattr(stack, key)[index] for index in indices] for key in ("views", "names", "levels")}
    filesystem.write_json(case_directory / SLICES_FILENAME, fields | {"start": indices.index(stack.start)})


def load_slices(case_directory: Path) -> ViewerStack | None:
    """Returns the stack that `save_slices` stored, or None if the file is missing or damaged."""
    with suppress(OSError, ValueError):
        return ViewerStack(**json.loads((case_directory / SLICES_FILENAME).read_bytes()))
    return None
