"""Runs one analysis: parses the variables of a joined table, computes the statistics, and collects the caveats."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from covid_jax.analysis.columns import is_numeric
from covid_jax.analysis.dataset import JoinedTable, Outcome
from covid_jax.analysis.statistics import (
    MIN_MODEL_COUNT,
    ReaderAgreement,
    compute_associations,
    compute_reader_agreement,
)
from covid_jax.errors import UserError, format_list

DEMOGRAPHIC_COLUMNS = ("age", "sex")
SCAN_PARAMETER_TITLES = {"manufacturer": "Manufacturer", "kernel": "Kernel", "slice_mm": "Slice spacing (mm)"}
MAX_CATEGORY_COUNT = 8  # a text column with more levels is free text
# Names of columns that identify a patient or hold a date, and therefore have no place in Table 1.
IDENTIFIER_PATTERN = re.compile(
    r"(?i)(?<![a-z])(u?id|mrn|nr|dob|zip|phone|accession|\w*name|date|datum|birth\w*|comments?|notes?)(?![a-z])"
)


@dataclass(frozen=True)
class Study:
    """Every frame and series has one row for each matched patient."""

    joined: JoinedTable
    outcome: Outcome
    covariates: pd.DataFrame
    measures: pd.DataFrame
    clinical_values: pd.DataFrame  # the clinical columns that could be parsed
    characteristics: pd.DataFrame  # the variables of Table 1 other than the measures, by title
    associations: pd.DataFrame
    agreement: ReaderAgreement | None
    notes: list[str]


def run_study(
    joined: JoinedTable, outcome_name: str, event: str | None, covariate_names: Sequence[str], reader_name: str | None
) -> Study:
    """Raises UserError if a named column is absent or ambiguous. Any other such column gets a note."""
    outcome, measures = joined.parse_outcome(outcome_name, event), joined.parse_measures()
    covariates = pd.DataFrame(index=measures.index)
    for name in covariate_names:
        values = joined.parse_column(*joined.require_column(name, "--covariates"))
        covariates[values.name] = values
    if outcome.name in covariates:
        raise UserError(f"'{outcome.name}' is both the --outcome and one of the --covariates. Remove the covariate.")
    notes, agreement = _list_cohort_notes(joined, outcome, covariates), None
    if reader_name:
        ct_scores = measures.reindex(columns=["ct_score"])["ct_score"]
        if not (agreement := compute_reader_agreement(ct_scores, joined.parse_reader_score(reader_name))):
            notes.append(f"Agreement needs {MIN_MODEL_COUNT} patients with both scores, and scores that vary.")
    clinical_values, parse_notes = _parse_clinical_columns(joined)
    associations = compute_associations(measures, outcome, covariates)
    table_1 = _select_characteristics(joined, clinical_values, covariates, outcome)
    notes += parse_notes
    return Study(joined, outcome, covariates, measures, clinical_values, table_1, associations, agreement, notes)


def _parse_clinical_columns(joined: JoinedTable) -> tuple[pd.DataFrame, list[str]]:
    """Returns the clinical columns that are numbers or categories, and a note for each that cannot be parsed."""
    columns, notes = {}, []
    for name in joined.clinical_columns:
        if name == joined.matching.date_column or IDENTIFIER_PATTERN.search(re.sub("(?<=[a-z])(?=[A-Z])", " ", name)):
            continue
        try:
            values = joined.parse_column(joined.clinical, name)
        except UserError as error:
            notes.append(f"'{name}' is omitted from Table 1, and is copied to joined.csv as text. {error}")
            continue
        if is_numeric(values) or values.nunique() <= min(MAX_CATEGORY_COUNT, max(2, values.count() / 2)):
            columns[name] = values
    return pd.DataFrame(columns, index=range(len(joined.matching.matches))), notes


def _select_characteristics(
    joined: JoinedTable, clinical_values: pd.DataFrame, covariates: pd.DataFrame, outcome: Outcome
) -> pd.DataFrame:
    """Returns the headers' age and sex unless the clinical file has them, its variables, and the scan parameters."""
    scans, columns = joined.scans, {}
    for name in DEMOGRAPHIC_COLUMNS:
        if name in scans.cells and name not in map(str.lower, joined.clinical_columns):
            columns[name] = joined.parse_column(scans, name)
    columns |= dict(clinical_values.items()) | dict(covariates.items())
    if outcome.labels:
        columns.pop(outcome.name, None)
    for name, title in SCAN_PARAMETER_TITLES.items():
        if name in scans.cells:
            columns.pop(name, None)
            texts = joined.get_texts(scans, name)  # a kernel's name may be a number
            columns[title] = joined.parse_column(scans, name) if name == "slice_mm" else texts.where(texts != "")
    return pd.DataFrame(columns, index=covariates.index).dropna(axis=1, how="all")


def _list_cohort_notes(joined: JoinedTable, outcome: Outcome, covariates: pd.DataFrame) -> list[str]:
    matching, scans, notes = joined.matching, joined.scans, []
    patients = pd.Series([match.patient for match in matching.matches])
    if matching.uses_case_names:
        notes.append("summary.csv has no patient ids, so patients were matched by case name.")
    for name, values in {outcome.name: outcome.values, **covariates}.items():
        if len(missing := patients[values.isna()]):
            scope = "the associations and Table 1" if name == outcome.name else "the adjusted estimates"
            notes.append(f"{len(missing)} patient(s) without '{name}' ({format_list(missing)}) are not in {scope}.")
    if not outcome.labels and (known := outcome.values.dropna()).isin([0, 1]).mean() > 0.8:
        others = format_list(f"{value:g}" for value in sorted(set(known) - {0, 1}))
        notes.append(f"'{outcome.name}' is treated as continuous, since it has {others} besides 0 and 1. See --event.")
    rows = scans.cells.loc[[match.scan_line for match in matching.matches]]
    rows = rows.reindex(columns=["case", "warnings", "model", "threshold"], fill_value="")
    if len(doubtful := rows["case"][rows["warnings"] != ""]):
        notes.append(f"{len(doubtful)} included scan(s) have a warning in joined.csv: {format_list(doubtful)}.")
    if len(models := rows[["model", "threshold"]].drop_duplicates()) > 1:
        names = format_list(" at ".join(filter(None, pair)) for pair in models.to_numpy())
        notes.append(f"The scans' models or thresholds differ, so they may not be comparable: {names}.")
    return notes
