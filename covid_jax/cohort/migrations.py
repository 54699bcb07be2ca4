"""Loads the case records of every released format, and converts them to the current one.

Format 1 (release 0.2) has no records, so they are rebuilt from summary.json and summary.csv. Format 2 (release 0.3)
has records without a `format` field and with other field names, and keeps a case's slices only in report.html. Both
stored unkeyed hashes of identifiers or paths, which are hashed again with a key, so that equal ones stay equal.
"""

import csv
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from covid_jax.cohort.corrections import STANDARD_MASK_NAMES, find_generated_masks, hash_mask_files, read_summary
from covid_jax.cohort.follow_up import SLICES_FILENAME, save_slices
from covid_jax.cohort.options import CaseOptions, normalize_overrides, select_outputs
from covid_jax.cohort.privacy import hash_untyped_names, hash_with_key
from covid_jax.cohort.record import (
    RECORD_FILENAME,
    RECORD_FORMAT,
    CaseRecord,
    CaseSource,
    format_model_key,
    hash_values,
)
from covid_jax.cohort.table import flatten_summary
from covid_jax.ct.io.discovery import ScanSource
from covid_jax.ct.scan import Scan
from covid_jax.errors import UserError, translate_read_errors
from covid_jax.quantification.external_masks import read_edited_masks
from covid_jax.reports.scan import ViewerStack
from covid_jax.utils.filesystem import hash_file, write_json

FORMAT_1_COLUMNS = {"case", "status", "lesion_percent", "severity", "model", "warnings", "error"}
FORMAT_2_RENAMES = {
    **{"origin": "source", "method": "model_key", "figures": "measurements", "doubts": "warnings"},
    **{"pictures": "thumbnails", "written": "written_hashes", "measured": "measured_hashes"},
    **{"order": "sequence_number", "input": "input_path", "location": "relative_path", "study": "study_hash"},
    **{"person": "patient_hash", "series": "series_number", "columns": "metadata"},
}


def load_record(path: Path) -> CaseRecord:
    """Reads the record at `path`. A record of format 2 is rewritten in the current format, and a newer one refused."""
    with translate_read_errors(path, AttributeError, KeyError, TypeError):
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format", 2)) > RECORD_FORMAT:
            raise UserError(f"{path} has format {version}; the newest supported is {RECORD_FORMAT}. Upgrade covid-jax.")
        if version == 2:
            record = _convert_format_2_fields(fields)
        else:
            source, options = CaseSource(**fields.pop("source")), CaseOptions(**fields.pop("options"))
            return CaseRecord(source=source, options=options, **fields)
    record = replace(record, written_hashes=record.written_hashes | _extract_format_2_slices(path.parent))
    with suppress(OSError):  # format 2 stored rounded measurements
        if hash_file(path.parent / "summary.json") == record.written_hashes.get("summary.json"):
            record = replace(record, measurements=flatten_summary(read_summary(path.parent)))
    return _save_without_input_hash(record, path)


def _convert_format_2_fields(fields: dict[str, Any]) -> CaseRecord:
    fields = {FORMAT_2_RENAMES.get(key, key): value for key, value in fields.items()}
    source = CaseSource(**{FORMAT_2_RENAMES.get(key, key): value for key, value in fields.pop("source").items()})
    derivable_hashes = source.fingerprint, hash_values(source.metadata.get("patient"), source.metadata.get("date"))
    source = replace(
        source,
        relative_path=hash_untyped_names(source.relative_path, Path(source.input_path)),
        study_hash="" if source.study_hash in derivable_hashes else hash_with_key(source.study_hash),
        patient_hash=hash_with_key(source.patient_hash),
    )
    stored = fields.pop("options")
    overrides = zip(("to_hu", "orientation", "spacing"), json.loads(stored.get("stated", "[]")), strict=False)
    options = CaseOptions(
        header_overrides=normalize_overrides(dict(overrides)),
        outputs=select_outputs(dicom_seg=stored.get("dicom_seg"), probabilities=stored.get("probabilities")),
        mask_hashes={name: stored[name] for name in STANDARD_MASK_NAMES if name in stored},
        lesion_values=stored.get("lesion_values", ""),
        classifier_id=stored.get("classifier", ""),
    )
    files = (re.fullmatch(r"([^/]+)(\.nii\.gz|/[^/]+\.png)", name) for name in fields["written_hashes"])
    record = CaseRecord(source=source, options=options, **fields)
    names = {match[1] for match in files if match} - {"probability", "training"}
    # Format 2 listed no custom target's mask as measured.
    masks = {name: value for name, value in record.written_hashes.items() if re.split("[./]", name)[0] in names}
    return replace(record, mask_names=sorted(names), measured_hashes=masks | record.measured_hashes)


def _save_without_input_hash(record: CaseRecord, path: Path) -> CaseRecord:
    """Saves `record` to `path`, and removes format 1's hash of the input's path from the summary.json beside it."""
    record.save(path)
    with suppress(UserError):
        if (summary := read_summary(path.parent)).pop("input_hash", None):
            status = (summary_path := path.parent / "summary.json").stat()
            write_json(summary_path, summary)
            os.utime(summary_path, ns=(status.st_atime_ns, status.st_mtime_ns))  # `match_format_1_cases` compares it
            record = replace(record, written_hashes=record.written_hashes | {"summary.json": hash_file(summary_path)})
            record.save(path)
    return record


def _extract_format_2_slices(directory: Path) -> dict[str, str]:
    """Stores the slices that `directory`/report.html embeds, if it is intact. Returns the new file's hash by name."""
    try:
        html = (directory / "report.html").read_text("utf-8")
        (data,) = re.findall(r'<script id="data" type="application/json">(.*?)</script>', html)
        stack = ViewerStack(**json.loads(data)["axial"])
    except (FileNotFoundError, ValueError, KeyError):
        return {}
    save_slices(directory, stack)
    return {SLICES_FILENAME: hash_file(directory / SLICES_FILENAME)}


def migrate_format_1_case(directory: Path) -> CaseRecord | None:
    """Builds and saves a record from `directory`/summary.json, or returns None if that is no summary of format 1.

    The record has no fingerprint until `match_format_1_cases` finds its scan. No mask is listed as generated, because
    any may have been corrected, so none is ever overwritten.
    """
    try:
        summary = read_summary(directory)
        source = CaseSource(directory.name, study_hash=hash_with_key(summary["input_hash"]))
        record = CaseRecord(directory.name, source, model_key=format_model_key(summary["model"], summary["threshold"]))
    except (UserError, KeyError, TypeError):
        return None
    generated = filter(Path.is_file, (directory / "summary.json", directory / "report.html"))
    record = replace(record, written_hashes={path.name: hash_file(path) for path in generated})
    record = replace(record, measurements=flatten_summary(summary), measured_hashes=hash_mask_files(record, directory))
    return _save_without_input_hash(record, directory / RECORD_FILENAME)


def read_format_1_failures(table_path: Path) -> list[CaseRecord] | None:
    """Returns the failed and skipped cases in `table_path`, or None if it is no summary.csv of this program."""
    with table_path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.DictReader(file)
        if not set(reader.fieldnames or ()) >= FORMAT_1_COLUMNS:
            return None
        rows = {row["case"].removeprefix("'"): row for row in reader if row["status"] in {"failed", "skipped"}}
    return [CaseRecord(name, CaseSource(name), row["status"], row["error"]) for name, row in rows.items()]


def match_format_1_cases(
    unmatched: dict[str, CaseRecord], results_directory: Path, source: ScanSource, scan: Scan | None
) -> Iterator[CaseRecord]:
    """Removes the records of `source` from `unmatched`, and yields those that are not older than its files.

    `unmatched` is indexed by the keyed `input_hash`, format 1's hash of the input's path and, for DICOM, of one file
    name. If the masks' voxel counts differ from summary.json, the yielded record is stale, and is measured again.
    """
    if not unmatched or scan is None:
        return
    input_path, file_names = source.path.resolve(), ("", *(path.name for path in source.files))
    input_hashes = {hashlib.sha256(os.fsencode(f"{input_path}/{name}")).hexdigest()[:16] for name in file_names}
    for record in map(unmatched.pop, set(map(hash_with_key, input_hashes)) & unmatched.keys()):
        directory = results_directory / record.name
        with suppress(UserError, OSError, KeyError):
            if max(path.stat().st_ctime for path in source.files) <= (directory / "summary.json").stat().st_mtime:
                masks = read_edited_masks(find_generated_masks(directory, STANDARD_MASK_NAMES), scan)
                summary = read_summary(directory)
                counts = {f"{name}_pixels": sum(map(np.count_nonzero, masks[name])) for name in ("lesion", "lung")}
                yield record if counts.items() <= summary.items() else replace(record, measured_hashes={})
