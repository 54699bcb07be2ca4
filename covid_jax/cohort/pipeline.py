"""The loop behind `predict` and `measure`.

Each job becomes one case. A finished case is reused, a case with edited masks is measured again without a model, and
any other case is predicted. A bad input becomes a failure record, and does not stop the other jobs.
"""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from covid_jax.cohort import corrections, outputs
from covid_jax.cohort.jobs import Job
from covid_jax.cohort.options import PredictOptions
from covid_jax.cohort.processor import JobProcessor
from covid_jax.cohort.record import CaseRecord, TableRow
from covid_jax.cohort.store import INDEX_PAGE, ResultsStore, open_store
from covid_jax.cohort.table import format_ignored_files
from covid_jax.errors import UserError
from covid_jax.utils.filesystem import PathLike, escape_undecodable_bytes

log = logging.getLogger(__name__)
MAX_VOXELS_FOR_PREFETCH = 512 * 512 * 400  # a larger scan leaves no memory for the next one
TABLE_INTERVAL_SECONDS = 20  # minimum time between two updates of the cohort's tables and pages
MAX_TABLE_TIME_FRACTION = 0.03  # of the run time, for those updates


def resolve_output_directory(out: PathLike, input_paths: Sequence[Path]) -> Path:
    """Returns `out` as a local path. Raises UserError if it is a URL or one of `input_paths`."""
    if "://" in str(out):
        raise UserError(f"--out={out} is a URL, but results need atomic renames and locks. Use a local directory.")
    directory = Path(out).expanduser()
    if directory.resolve() in {path.resolve() for path in input_paths}:
        raise UserError(f"--out={out} is an input, so its masks would be read as scans. Use another directory.")
    return directory


def run_pipeline(jobs: Sequence[Job], directory: Path, options: PredictOptions, **model_kwargs: Any) -> list[TableRow]:
    """Processes `jobs` into the results `directory` with `Model(**model_kwargs)`. Returns their summary.csv rows."""
    case_names = []
    with open_store(directory) as store, ThreadPoolExecutor(1) as reader:
        processor = JobProcessor(store, jobs, options, model_kwargs.get("classifier"))
        pending = [reader.submit(processor.prefetch_scan, job) for job in jobs[:1]]
        from covid_jax.inference.model import Model  # imports JAX while the first scan is read

        model, next_table_time = Model(**model_kwargs), time.monotonic() + TABLE_INTERVAL_SECONDS
        try:
            for number, job in enumerate(jobs, start=1):
                prefetched = pending.pop().result() if pending else processor.prefetch_scan(job)
                voxel_count = sum(image.size for image in prefetched.scan.hu) if prefetched.scan else 0
                if number < len(jobs) and voxel_count < MAX_VOXELS_FOR_PREFETCH:
                    pending.append(reader.submit(processor.prefetch_scan, jobs[number]))
                record, is_reused = processor.process_job(job, prefetched, model)
                del prefetched  # frees the scan before the next one is read
                case_names.append(record.name)
                log.info(f"[{number}/{len(jobs)}] {_format_outcome(record, directory, is_reused, len(jobs) > 1)}")
                if (start := time.monotonic()) > next_table_time:
                    outputs.write_cohort_outputs(store)
                    elapsed = time.monotonic() - start
                    next_table_time = start + max(TABLE_INTERVAL_SECONDS, elapsed / MAX_TABLE_TIME_FRACTION)
            processor.mark_superseded_scans()
            for record in processor.remeasure_other_cases():
                log.info(_format_outcome(record, directory, is_reused=False, include_error=True))
            _report_ignored_files(store)
        finally:
            rows = {row["case"]: row for row in outputs.write_cohort_outputs(store)}
    log.info(escape_undecodable_bytes(f"Cohort: {directory / INDEX_PAGE}"))
    return [rows[name] for name in case_names]


def _report_ignored_files(store: ResultsStore) -> None:
    """Logs the mask files that the user saved under a name that matches no mask, and stores them for the table."""
    for name, record in list(store.finished.items()):
        ignored_files = corrections.list_ignored_files(record, store.path / name)
        if warning := format_ignored_files(store.update_record(replace(record, ignored_files=ignored_files))):
            log.warning(escape_undecodable_bytes(f"{name}: {warning}"))


def _format_outcome(record: CaseRecord, directory: Path, is_reused: bool, include_error: bool) -> str:
    outcome = f"{record.status}. {record.error}" if include_error else record.status
    if record.status == "done":
        percent = record.measurements["lesion_percent"]
        region = "the lungs" if record.measurements.get("severity") else "the imaged lung"
        outcome = "no lung found" if percent is None else f"{percent:.1f}% of {region} involved"
        outcome += f", with {overrides}" if (overrides := record.options.format_overrides()) else ""
        outcome += (", as corrected" if record.corrected else "") + (" (finished earlier)" if is_reused else "")
        outcome += f". Report: {directory / record.name / 'report.html'}"
    return escape_undecodable_bytes(f"{record.name}: {outcome}")
