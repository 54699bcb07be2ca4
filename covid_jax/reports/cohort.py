"""Renders the pages of a results directory: the index of all cases, and one patient's follow-up."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

from covid_jax.reports.rendering import compute_histogram, compute_ticks, render_template
from covid_jax.reports.scan import ViewerStack

HISTOGRAM_COLUMNS = {  # column -> (title, minimum axis limit, minimum bin width)
    "lesion_percent": ("Involvement, %", 20, 0),
    "ct_score": ("CT score", 25, 1),
    "lung_ml": ("Lung volume, ml", 5000, 0),
}
TABLE_COLUMNS = {  # column -> (title, decimal digits)
    "lesion_percent": ("Involved, %", 1),
    "ct_score": ("CT score", 0),
    "consolidation_percent": ("Consoli\N{SOFT HYPHEN}dation, %", 1),
    "lung_ml": ("Lungs, ml", 0),
    "slice_mm": ("Slice, mm", 1),
    "covid_probability": ("COVID-19 proba\N{SOFT HYPHEN}bility", 2),
}
REVIEW_ORDER = ("failed", "doubtful", "outlying", "", "skipped")


class IndexEntry(NamedTuple):
    row: Mapping[str, Any]  # of summary.csv, but unrounded, so that a page rounds once
    metadata: Mapping[str, str]  # the columns from a manifest and from --ids
    thumbnails: list[str]  # base64 JPEGs
    warnings: list[str]
    outlier_reasons: list[str]
    follow_up_page: str | None  # relative path

    @property
    def is_secondary(self) -> bool:
        return self.row["lesion_percent"] is not None and not self.row["primary"]

    @property
    def review_status(self) -> str:
        if self.row["status"] != "done":
            return self.row["status"]
        return "doubtful" if self.warnings else "outlying" if self.outlier_reasons else ""


class FollowUpScan(NamedTuple):
    name: str
    date: date
    measurements: Mapping[str, Any]  # columns of summary.csv, unrounded
    warnings: list[str]
    repeatability: float  # of `lesion_percent`, in percentage points
    slices: ViewerStack | None


def render_index_page(entries: Sequence[IndexEntry], model_keys: Sequence[str], warnings: Sequence[str]) -> str:
    """Returns index.html: histograms of the primary cases, and a table of `entries` in `REVIEW_ORDER`."""
    rows = [entry.row for entry in entries]
    histograms = {
        title: compute_histogram(values, *limits)
        for column, (title, *limits) in HISTOGRAM_COLUMNS.items()
        if (values := [row[column] for row in rows if row["primary"] and row[column] is not None])
    }
    return render_template(
        "index.html",
        entries=sorted(entries, key=lambda entry: REVIEW_ORDER.index(entry.review_status)),
        review_order=REVIEW_ORDER,
        status_counts=Counter(entry.review_status for entry in entries),
        histograms=histograms,
        model_keys=model_keys,
        id_columns=[column for column in ("patient", "date") if column in rows[0]],
        columns={key: spec for key, spec in TABLE_COLUMNS.items() if any(row[key] is not None for row in rows)},
        warnings=warnings,
    )


def render_case_header(entry: IndexEntry, reported_warnings: Sequence[str]) -> str:
    """Returns the part of a scan's report that depends on the cohort: identifiers, review status and links.

    It omits `reported_warnings`, which the report already shows.
    """
    warnings = [warning for warning in entry.warnings if warning not in reported_warnings]
    notes = filter(None, [entry.row["error"], *warnings, *entry.outlier_reasons])
    return render_template("case_header.html", entry=entry, notes=notes)


def render_follow_up_page(patient: str, scans: Sequence[FollowUpScan], changes: Sequence[Mapping[str, Any]]) -> str:
    """Returns the page of `scans`, which are in date order. `changes` are the patient's rows of follow_up.csv."""
    start = scans[0].date
    points = [((scan.date - start).days, scan.measurements["lesion_percent"], scan.repeatability) for scan in scans]
    ticks = compute_ticks(max(5, *(percent + repeatability / 2 for _, percent, repeatability in points)))
    chart, stacks = {"points": points, "ticks": ticks}, [scan.slices and vars(scan.slices) for scan in scans]
    return render_template("follow_up.html", patient=patient, scans=scans, changes=changes, stacks=stacks, **chart)
