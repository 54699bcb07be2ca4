"""The cohort table, summary.csv: its columns, each study's primary case, and outliers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from covid_jax.cohort.dates import parse_dates
from covid_jax.cohort.record import CaseRecord, TableRow
from covid_jax.data.patients import PatientIdentity, identify_patient
from covid_jax.errors import UserError, format_list
from covid_jax.quantification.lobes import LOBE_LABELS

VOLUME_COLUMNS = ("lesion_percent", "lesion_ml", "lung_ml")
WHOLE_LUNG_COLUMNS = (
    *("ct_score", "ground_glass_percent", "ground_glass_ml", "consolidation_percent", "consolidation_ml"),
    *("well_aerated_percent", "well_aerated_ml", "high_opacity_percent", "peripheral_percent"),
    *("lung_mean_hu", "lesion_mean_hu", "lung_weight_g"),
)
SIDE_COLUMNS = {f"{side}_{key}": (side, key) for side in ("left", "right") for key in VOLUME_COLUMNS}
LOBE_COLUMNS = {f"{lobe}_{key}": (lobe, key) for lobe in LOBE_LABELS for key in (*VOLUME_COLUMNS, "score")}
MEASUREMENT_COLUMNS = (
    *VOLUME_COLUMNS,
    *SIDE_COLUMNS,
    "lesion_count",
    *WHOLE_LUNG_COLUMNS,
    *LOBE_COLUMNS,
    "effusion_ml",
)
SUMMARY_COLUMNS = (
    *("case", "status", *VOLUME_COLUMNS, *SIDE_COLUMNS, "severity", "lesion_count", "covid_probability", "model"),
    *("warnings", "error", "input", "series", "slice_count", "slice_mm", "kernel", "primary", "corrected"),
    *("lesion_percent_range", "lesion_percent_low", "lesion_percent_high", *WHOLE_LUNG_COLUMNS),
    *("lobes_from", *LOBE_COLUMNS, "threshold", "manufacturer", "overrides", "effusion_ml"),
)
ID_COLUMNS = ("patient", "date", "study_uid", "series_uid", "age", "sex")
SUPERSEDED_WARNING = "Another scan has replaced this one at its input path, so it is not primary."
MIN_CASES_FOR_OUTLIERS = 8  # quartiles of fewer values are unreliable
# Column -> (description, minimum interquartile range). The minimum keeps a uniform cohort free of outliers.
OUTLIER_COLUMNS = {
    "lesion_percent": ("involvement", 5.0),
    "lung_ml": ("lung volume", 300.0),
    "lung_mean_hu": ("lung density", 30.0),
    "left_fraction": ("left lung's fraction of the volume", 0.03),
}


def flatten_summary(summary: Mapping[str, Any]) -> TableRow:
    """Converts the nested `summary`, the content of summary.json, to unrounded columns of summary.csv."""
    row = {key: value for key, value in summary.items() if key in SUMMARY_COLUMNS and key != "case"}
    row |= {column: summary[side][key] for column, (side, key) in SIDE_COLUMNS.items()}
    if lobes := summary.get("lobes"):
        row |= {column: lobes[lobe][key] for column, (lobe, key) in LOBE_COLUMNS.items()}
    if interval := summary.get("lesion_percent_range"):
        low, high = interval
        row.update(lesion_percent_range=f"{low:.2f} to {high:.2f}", lesion_percent_low=low, lesion_percent_high=high)
    row["warnings"] = " ".join(summary["warnings"])
    return row


def round_measurements(row: TableRow) -> TableRow:
    return {column: round_measurement(column, value) for column, value in row.items()}


def round_measurement(column: str, value: object) -> object:
    """Rounds a float `value` to the precision of the unit that ends `column`. Adding 0.0 turns -0.0 into 0.0."""
    digits = {"probability": 4, "threshold": 4, "mm": 3, "hu": 1, "g": 1}.get(column.rpartition("_")[2], 2)
    return round(value, digits) + 0.0 if isinstance(value, float) else value


def build_summary_rows(records: Sequence[CaseRecord]) -> list[TableRow]:
    """Returns a row with every column for each record. A metadata column that collides gets the prefix `manifest_`."""
    primary_names = {select_primary_case(study).name for study in _group_by_study(records)}
    metadata_keys = (key for record in records for key in record.source.metadata)
    headings = {key: f"manifest_{key}" if key in SUMMARY_COLUMNS else key for key in metadata_keys}
    rows = []
    for record in records:
        source = record.source
        row = dict.fromkeys(SUMMARY_COLUMNS) | {"warnings": ""} | round_measurements(record.measurements)
        row |= {"case": record.name, "status": record.status, "error": record.error, "corrected": record.corrected}
        row |= {"input": source.input_path, "series": source.series_number, "kernel": source.kernel}
        row |= {"manufacturer": source.manufacturer, "overrides": record.options.format_overrides()}
        row["warnings"] = " ".join(filter(None, [row["warnings"], *list_record_warnings(record)]))
        row["primary"] = record.name in primary_names
        rows.append(row | {heading: source.metadata.get(key, "") for key, heading in headings.items()})
    return rows


def list_record_warnings(record: CaseRecord) -> list[str]:
    """Returns the warnings that can change without the case being recomputed."""
    return list(filter(None, [SUPERSEDED_WARNING if record.source.is_superseded else "", format_ignored_files(record)]))


def format_ignored_files(record: CaseRecord) -> str:
    if not record.ignored_files:
        return ""
    return (
        f"Not measured: {format_list(record.ignored_files)}. "
        "A correction must be named after its mask, as in lesion.seg.nrrd."
    )


def get_stated_patient(record: CaseRecord) -> PatientIdentity | None:
    """Returns the patient in the `patient` column, or None if that is empty, a placeholder or a rounded number."""
    with suppress(UserError):
        if (identity := identify_patient(record.source.metadata.get("patient", ""), [], record.name)).key:
            return identity
    return None


def resolve_patient_keys(records: Sequence[CaseRecord]) -> dict[str, str]:
    """Returns, by case name, a key that the cases of one patient share, or "" if the patient is unknown.

    A case without a stated patient takes that of another case with the same DICOM PatientID.
    """
    stated = {record.name: patient.key for record in records if (patient := get_stated_patient(record))}
    hashes = {record.name: record.source.patient_hash for record in records}
    key_by_hash = {hashes[name]: key for name, key in stated.items() if hashes[name]}
    return {name: stated.get(name) or key_by_hash.get(value, value) for name, value in hashes.items()}


def _group_by_study(records: Sequence[CaseRecord]) -> list[list[CaseRecord]]:
    """Groups the current `records` by patient and DICOM study, or else by patient and date, or else by scan."""
    patient_keys, studies = resolve_patient_keys(records), defaultdict(list)
    dates = parse_dates(text for record in records if (text := record.source.metadata.get("date")))
    for record in filter(is_current, records):
        source, patient = record.source, patient_keys[record.name]
        text = source.metadata.get("date", "") if patient else ""
        studies[patient, source.study_hash or dates.get(text, text) or source.fingerprint].append(record)
    return list(studies.values())


def select_primary_case(records: Sequence[CaseRecord]) -> CaseRecord:
    """Selects the best of `records`, which are scans of one patient on one day.

    The criteria, in order: the scan's latest header overrides, at least 90% of the largest lung volume, a corrected
    mask, the thinnest slices down to 1 mm, the lowest series number, the most recent result.
    """
    by_age = sorted(records, key=lambda record: record.sequence_number)
    overrides = {record.source.fingerprint: record.options.header_overrides for record in by_age}
    records = [record for record in records if record.options.header_overrides == overrides[record.source.fingerprint]]
    max_lung_ml = max(record.measurements["lung_ml"] or 0 for record in records)

    def compute_rank(record: CaseRecord) -> tuple[float, ...]:
        is_truncated = (record.measurements["lung_ml"] or 0) < 0.9 * max_lung_ml
        thickness_mm = max(round(record.measurements.get("slice_mm") or 99, 1), 1)
        series_number = int(record.source.series_number) if record.source.series_number.isdecimal() else 0
        return is_truncated, not record.corrected, thickness_mm, series_number, -record.sequence_number

    return min(records, key=compute_rank)


def is_current(record: CaseRecord) -> bool:
    """Returns True if the case has a percentage, and its scan has not been superseded."""
    return record.measurements.get("lesion_percent") is not None and not record.source.is_superseded


def find_outliers(rows: Sequence[TableRow]) -> dict[str, list[str]]:
    """Returns, by case name, a sentence for each value over two interquartile ranges beyond the quartiles of `rows`."""
    rows = [row | {"left_fraction": row["left_lung_ml"] / row["lung_ml"] if row["lung_ml"] else None} for row in rows]
    reasons = defaultdict(list)
    for column, (description, min_range) in OUTLIER_COLUMNS.items():
        values = {row["case"]: row[column] for row in rows if row[column] is not None}
        if len(values) < MIN_CASES_FOR_OUTLIERS:
            continue
        low, high = np.percentile(list(values.values()), [25, 75])
        margin = 2 * max(high - low, min_range)
        for name, value in values.items():
            if not low - margin <= value <= high + margin:
                direction = "high" if value > high else "low"
                reasons[name].append(f"The {description} is unusually {direction} for this cohort.")
    return dict(reasons)
