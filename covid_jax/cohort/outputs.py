"""Writes the files of one case, and the tables and pages of a whole results directory."""

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from covid_jax.cohort import follow_up, table, training_set
from covid_jax.cohort.naming import sanitize_name
from covid_jax.cohort.record import CaseRecord, TableRow, hash_values
from covid_jax.cohort.store import FOLLOW_UP_DIRECTORY, INDEX_PAGE, TABLE_FILENAMES, ResultsStore
from covid_jax.ct.io import image_files, nifti
from covid_jax.ct.scan import Slices, Volume
from covid_jax.quantification.result import PredictionResult
from covid_jax.reports.cohort import (
    FollowUpScan,
    IndexEntry,
    render_case_header,
    render_follow_up_page,
    render_index_page,
)
from covid_jax.reports.scan import ViewerStack, build_axial_stack, render_scan_report, replace_case_header
from covid_jax.utils import filesystem

log = logging.getLogger(__name__)
REPORT_FILENAME = "report.html"
BINARY_PNG_MASKS = {"lesion", "lung", "effusion"}  # written as 0 and 255


def write_case_outputs(result: PredictionResult, directory: filesystem.PathLike) -> ViewerStack:
    """Writes the masks, report.html and, last, summary.json to `directory`. Returns the report's axial slices."""
    destination, scan = filesystem.to_absolute_path(directory), result.scan
    label_maps = result.masks | ({} if result.probabilities is None else {"probability": result.probabilities})

    def write_slices(name: str, slices: Slices) -> None:
        if isinstance(scan, Volume):
            slope = 1 / 255 if name == "probability" else 1.0
            return nifti.write_volume(destination / f"{name}.nii.gz", np.asarray(slices), scan.grid, slope)
        images = scan.to_input_orientation(slices) if scan.files else slices
        for stem, image in zip(scan.get_slice_names(), images, strict=True):
            pixels = (image > 0) * np.uint8(255) if name in BINARY_PNG_MASKS else image
            filesystem.write_atomic(destination / name / f"{stem}.png", image_files.encode_png(pixels))

    with ThreadPoolExecutor(2) as pool:  # compresses the masks while the report is rendered
        pending_writes = pool.map(write_slices, label_maps, label_maps.values())
        axial_stack = build_axial_stack(result)
        filesystem.write_atomic(destination / REPORT_FILENAME, render_scan_report(result, axial_stack))
        list(pending_writes)
    filesystem.write_json(destination / "summary.json", result.summary)
    return axial_stack


def write_dicom_seg(result: PredictionResult, directory: Path) -> list[str]:
    """Writes `directory`/segmentation.dcm if the scan is a DICOM series. Returns warnings."""
    if not isinstance(result.scan, Volume) or not result.scan.files:
        return ["No DICOM SEG was written, because this scan is not a DICOM series."]
    from covid_jax.ct.io.dicom_seg_writer import encode_dicom_seg

    summary, masks = result.summary, {name: np.asarray(mask) for name, mask in result.masks.items()}
    content, warnings = encode_dicom_seg(result.scan, masks, summary["model"], edited=summary["corrected"])
    filesystem.write_atomic(directory / "segmentation.dcm", content)
    return warnings


def write_cohort_outputs(store: ResultsStore) -> list[TableRow]:
    """Regenerates the tables and pages of `store` from its records. Returns the rows of summary.csv."""
    if not (records := store.list_records()):
        return []
    rows = table.build_summary_rows(records)
    timelines, warnings = follow_up.build_timelines(records)
    for warning in warnings:
        log.warning(warning)
    changes = [row for timeline in timelines for row in timeline.compute_changes()]
    tables = dict(zip(TABLE_FILENAMES, (rows, changes, training_set.build_manifest_rows(records)), strict=True))
    for name in filter(tables.get, tables):
        store.cohort_files.write_file(name, filesystem.format_csv(tables[name]))
    pages = {_get_follow_up_path(timeline): timeline for timeline in timelines}
    page_by_case = {record.name: page for page, timeline in pages.items() for record in timeline.records.values()}
    outliers = table.find_outliers(rows)
    entries = []
    for case, row in zip(records, rows, strict=True):
        case_warnings, page = case.warnings + table.list_record_warnings(case), page_by_case.get(case.name)
        unrounded_row = row | {key: value for key, value in case.measurements.items() if isinstance(value, float)}
        outlier_reasons = outliers.get(case.name, [])
        entry = IndexEntry(unrounded_row, case.source.metadata, case.thumbnails, case_warnings, outlier_reasons, page)
        entries.append(entry)
        if finished := store.finished.get(case.name):  # `case` may be a later failure
            _update_report_header(store, finished, render_case_header(entry, finished.warnings))
    for page, timeline in pages.items():
        _write_follow_up_page(store, page, timeline)
    model_keys = sorted({record.model_key for record in records} - {""})
    store.cohort_files.write_file(INDEX_PAGE, render_index_page(entries, model_keys, warnings))
    store.cohort_files.remove_files_except({INDEX_PAGE, *pages, *filter(tables.get, tables)})
    return rows


def _update_report_header(store: ResultsStore, record: CaseRecord, header: str) -> None:
    """Inserts `header` into the case's report, unless the user edited that. It changes without the scan being read."""
    if header == record.report_header:
        return
    path, written_hashes = store.path / record.name / REPORT_FILENAME, dict(record.written_hashes)
    with suppress(FileNotFoundError, UnicodeDecodeError):
        html = path.read_bytes().decode()
        old_html, new_html = (
            replace_case_header(html, filesystem.escape_undecodable_bytes(text))
            for text in (record.report_header, header)
        )
        # The file equals `new_html` if an earlier call was interrupted before it saved the record.
        if html in (old_html, new_html) and _hash_text(old_html) == written_hashes.get(REPORT_FILENAME):
            filesystem.write_atomic(path, new_html)
            written_hashes[REPORT_FILENAME] = _hash_text(new_html)
    store.update_record(replace(record, report_header=header, written_hashes=written_hashes))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _get_follow_up_path(timeline: follow_up.PatientTimeline) -> str:
    """Returns the path of the page of `timeline`, relative to the results directory."""
    return f"{FOLLOW_UP_DIRECTORY}/{sanitize_name(next(iter(timeline.records.values())).name)}.html"


def _write_follow_up_page(store: ResultsStore, page: str, timeline: follow_up.PatientTimeline) -> None:
    """Writes `timeline` to the relative path `page`, unless that is up to date."""
    file_hashes = [(case.name, store.finished[case.name].written_hashes) for case in timeline.records.values()]
    input_hash = hash_values(timeline.patient, *timeline.records, file_hashes)
    if not store.cohort_files.is_current(page, input_hash):
        scans = []
        for day, record in timeline.records.items():
            repeatability = follow_up.compute_repeatability(record.measurements["lesion_percent"])
            slices = follow_up.load_slices(store.path / record.name)
            scans.append(FollowUpScan(record.name, day, record.measurements, record.warnings, repeatability, slices))
        html = render_follow_up_page(timeline.patient, scans, timeline.compute_changes())
        store.cohort_files.write_file(page, html, input_hash)
