"""Builds the table of the analysis, with one row for each patient, and resolves the variables that the user named."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from covid_jax.analysis.columns import Sheet, is_numeric, normalize_cell
from covid_jax.analysis.matching import Matching, find_id_columns, match_patients
from covid_jax.cohort.table import SUMMARY_COLUMNS
from covid_jax.errors import UserError, format_list
from covid_jax.utils.spreadsheet import make_names_unique

# Sides and lobes are omitted, because each additional test weakens the corrected p-values of the others.
MEASURE_TITLES = {
    "lesion_percent": "Involvement (%)",
    "lesion_ml": "Lesion volume (mL)",
    "ct_score": "CT score",
    "ground_glass_percent": "Ground glass (%)",
    "ground_glass_ml": "Ground glass (mL)",
    "consolidation_percent": "Consolidation (%)",
    "consolidation_ml": "Consolidation (mL)",
    "well_aerated_percent": "Well-aerated lung (%)",
    "well_aerated_ml": "Well-aerated lung (mL)",
    "high_opacity_percent": "High opacity (%)",
    "peripheral_percent": "Peripheral lesion (%)",
    "lesion_count": "Lesion count",
    "lung_ml": "Lung volume (mL)",
    "lung_mean_hu": "Lung density (HU)",
    "lesion_mean_hu": "Lesion density (HU)",
    "lung_weight_g": "Lung weight (g)",
    "effusion_ml": "Pleural effusion (mL)",
    "covid_probability": "COVID-19 probability",
}
MAX_CT_SCORE = 25
REQUIRED_SUMMARY_COLUMNS = {"case", "status", "lesion_percent"}
ADDED_COLUMNS = ("patient", "date", "days_after_clinical_date", "event")
BINARY_LEVELS = (("0", "1"), ("no", "yes"), ("negative", "positive"), ("alive", "dead"))  # the second is the event


@dataclass(frozen=True)
class Outcome:
    name: str
    values: pd.Series  # float; for a binary outcome, 1 is the event
    labels: tuple[str, str] | None  # of 0 and 1, or None for a continuous outcome


@dataclass(frozen=True)
class JoinedTable:
    """The matched lines of both sheets. Every series that it returns is indexed like `matching.matches`."""

    clinical: Sheet
    scans: Sheet
    matching: Matching

    @classmethod
    def read(cls, summary_path: Path, clinical_path: Path, column_names: Sequence[str]) -> "JoinedTable":
        """Reads and matches both files. `column_names` help to find the clinical file's header and worksheet."""
        scans = Sheet.read(summary_path, lambda cells: len(REQUIRED_SUMMARY_COLUMNS & set(cells)))
        if not set(scans.cells) >= REQUIRED_SUMMARY_COLUMNS:
            raise UserError(f"{summary_path} is not a table of predict. Pass the --out of predict as RESULTS.")

        def count_known_columns(cells: Sequence[str]) -> int:
            return sum(bool(_find_names(name, cells)) for name in column_names) * bool(find_id_columns(cells))

        clinical = Sheet.read(clinical_path, count_known_columns)
        return cls(clinical, scans, match_patients(clinical, scans))

    @property
    def clinical_columns(self) -> list[str]:
        return [name for name in self.clinical.cells if name != self.matching.id_column]

    def find_column(self, name: str) -> tuple[Sheet, str] | None:
        """Finds `name` in the clinical file, or else in summary.csv. Case, spaces and underscores are ignored."""
        for sheet in (self.clinical, self.scans):
            names = _find_names(name, list(sheet.cells))
            if len(names) > 1 or sheet.repeated_names.intersection(names):
                raise UserError(f"{sheet.path} has several columns named '{name}'. Rename all but one.")
            if names:
                return sheet, names[0]
        return None

    def require_column(self, name: str, flag: str) -> tuple[Sheet, str]:
        if not (found := self.find_column(name)):
            columns = format_list(self.clinical.cells, 30)
            raise UserError(f"{flag} names '{name}', which is not a column of {self.clinical.path}. It has: {columns}.")
        return found

    def get_texts(self, sheet: Sheet, column: str) -> pd.Series:
        return sheet.cells.loc[self._list_lines(sheet), column].reset_index(drop=True)

    def parse_column(self, sheet: Sheet, column: str) -> pd.Series:
        return sheet.parse_column(column, self._list_lines(sheet)).reset_index(drop=True).rename(column)

    def parse_measures(self) -> pd.DataFrame:
        """Returns the columns of `MEASURE_TITLES` that have a value for any patient."""
        columns = [self.parse_column(self.scans, name) for name in MEASURE_TITLES if name in self.scans.cells]
        return pd.concat(columns, axis=1).dropna(axis=1, how="all")

    def parse_reader_score(self, name: str) -> pd.Series:
        sheet, column = self.require_column(name, "--reader_score")
        if sheet is self.scans and column in SUMMARY_COLUMNS:
            raise UserError(f"--reader_score names '{name}', which is not a column of {self.clinical.path}.")
        values = sheet.parse_column(column, self._list_lines(sheet))
        is_invalid = values.notna() & ~pd.to_numeric(values, errors="coerce").between(0, MAX_CT_SCORE)
        sheet.reject_cells(column, is_invalid, f"is not a CT score from 0 to {MAX_CT_SCORE}, as --reader_score needs.")
        return values.reset_index(drop=True).astype(float)

    def parse_outcome(self, name: str, event: str | None) -> Outcome:
        """Returns a binary outcome if `event` is given or the column has two levels, and otherwise a continuous one.

        `event` is a comma-separated list of the levels that count as the event. Only `BINARY_LEVELS` need none.
        """
        sheet, column = self.require_column(name, "--outcome")
        values = self.parse_column(sheet, column)
        levels = values.dropna().map(format_level)
        names = [format_level(value) for value in sorted(values.dropna().unique())]
        subject = f"The outcome '{column}' in {sheet.path}"
        if len(names) < 2 and values.isna().any():
            raise UserError(
                f"{subject} has {f'only the value {names[0]}' if names else 'no value'} for the matched patients. "
                "An empty cell is a missing value, so write 0 or no for a patient without the event."
            )
        if event is not None:
            spellings = pd.concat([self.get_texts(sheet, column)[levels.index], levels]).map(normalize_cell)
            level_by_spelling = dict(zip(spellings, [*levels, *levels], strict=True))
            requested = [event] if normalize_cell(event) in level_by_spelling else event.split(",")
            if unknown := [text for text in requested if normalize_cell(text) not in level_by_spelling]:
                raise UserError(f"--event is '{unknown[0]}'. {subject} has only: {format_list(names)}.")
            events = list(dict.fromkeys(level_by_spelling[normalize_cell(text)] for text in requested))
            others = [level for level in names if level not in events]
        elif pair := next((pair for pair in BINARY_LEVELS if set(names) <= set(pair)), None):
            others, events = [pair[0]], [pair[1]]
        elif is_numeric(values) and len(names) > 2:
            return Outcome(column, values, None)
        else:
            raise UserError(
                f"{subject} has the values {format_list(names)}. Name those that count as the event, as in "
                f"--event='{names[-1]}'. For an ordered outcome, code the levels as three or more numbers."
            )
        labels = format_list(others, 4) or "other", format_list(events, 4)
        return Outcome(column, levels.isin(events).astype(float).reindex(values.index), labels)

    def build_rows(self, clinical_values: pd.DataFrame, outcome: Outcome) -> list[dict[str, object]]:
        """Returns the rows of joined.csv. A clinical column that is not in `clinical_values` is copied as text."""
        matches = self.matching.matches
        columns = [("patient", pd.Series([match.patient for match in matches]))]
        if outcome.labels:
            columns.append(("event", outcome.values))
        if self.matching.date_column:
            columns.append(("days_after_clinical_date", pd.Series([match.gap_days for match in matches], dtype=float)))
        for name in self.clinical_columns:
            values = clinical_values[name] if name in clinical_values else self.get_texts(self.clinical, name)
            columns.append((f"clinical_{name}" if name in (*SUMMARY_COLUMNS, *ADDED_COLUMNS) else name, values))
        used_names = {name for name, _ in columns}
        for name in self.scans.cells.columns.drop("patient", errors="ignore"):
            columns.append((f"scan_{name}" if name in used_names else name, self.get_texts(self.scans, name)))
        names = make_names_unique([name for name, _ in columns])
        cells = [values.map(format_level, na_action="ignore").astype(object).fillna("") for _, values in columns]
        return pd.concat(cells, axis=1, keys=names).to_dict("records")

    def _list_lines(self, sheet: Sheet) -> list[int]:
        return [match.clinical_line if sheet is self.clinical else match.scan_line for match in self.matching.matches]


def format_level(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:.15g}"


def _find_names(name: str, header: Sequence[str]) -> list[str]:
    """Returns the names in `header` that equal `name`, or else those that do after normalization."""

    def normalize_name(text: str) -> str:
        return re.sub(r"[\s_]+", "", normalize_cell(text))

    return [name] if name in header else [text for text in header if normalize_name(text) == normalize_name(name)]
