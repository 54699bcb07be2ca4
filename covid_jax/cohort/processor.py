"""Matches each job to a case, merges its options, and decides whether to reuse, remeasure or predict the case."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from covid_jax.cohort import corrections, migrations
from covid_jax.cohort.cases import UnsupportedOutputError, predict_case, remeasure_case
from covid_jax.cohort.jobs import Job
from covid_jax.cohort.naming import NameAllocator
from covid_jax.cohort.options import CaseOptions, PredictOptions
from covid_jax.cohort.privacy import encode_relative_path
from covid_jax.cohort.record import CaseRecord, format_model_key
from covid_jax.cohort.store import ResultsStore
from covid_jax.ct.io.discovery import NotAxialCTError, ScanSource, find_scans
from covid_jax.ct.scan import Scan
from covid_jax.errors import UserError, format_error
from covid_jax.quantification.result import EXTERNAL_SOURCE
from covid_jax.utils.filesystem import PathLike

if TYPE_CHECKING:
    from covid_jax.inference.classifier import Classifier
    from covid_jax.inference.model import Model

log = logging.getLogger(__name__)


class DuplicateScanError(UserError):
    """The call has already processed the same scan under another path."""


@dataclass
class PrefetchedScan:
    """What the reader thread found for a job. `scan` is None if the case is probably finished."""

    fingerprint: str = ""
    options: CaseOptions = field(default_factory=CaseOptions)  # with the header overrides that `scan` was read with
    scan: Scan | None = None
    error: Exception | None = None


class JobProcessor:
    """Processes `jobs` into `store`. `classifier_path` is the run directory of the model's classifier, if any."""

    def __init__(
        self, store: ResultsStore, jobs: Sequence[Job], options: PredictOptions, classifier_path: PathLike | None = None
    ) -> None:
        self._store, self._root, self._options = store, store.path.resolve(), options
        self._classifier_path = classifier_path and encode_relative_path(Path(classifier_path).expanduser(), self._root)
        self._classifiers: dict[str, Classifier | None] = {"": None}  # by model id
        self._names = NameAllocator(store, jobs)
        self._processed_names: set[str] = set()
        self._fingerprinted_jobs: list[tuple[str, Job]] = []
        self._unmatched = {record.source.study_hash: record for record in store.by_fingerprint[""].values()}
        failures = (record for record in store.failures.values() if record.status == "failed")
        self._failures = {record.source.fingerprint: record for record in failures if record.source.fingerprint}
        self._has_readable_scans = any(job.scan.files for job in jobs)

    def prefetch_scan(self, job: Job) -> PrefetchedScan:
        """Reads the scan of `job` unless it is finished. It changes no record, so it can run in another thread."""
        prefetched = PrefetchedScan()
        try:
            prefetched.fingerprint = job.scan.compute_fingerprint()
            prefetched.options = self._resolve_scan_options(job, prefetched.fingerprint)
            if not job.error and (self._options.redo or not self._store.find_latest_record(prefetched.fingerprint)):
                prefetched.scan = job.scan.read(prefetched.options.parse_overrides())
        except Exception as error:
            prefetched.error = error.with_traceback(None)  # its frames would keep the voxels in memory
        return prefetched

    def process_job(self, job: Job, prefetched: PrefetchedScan, model: "Model") -> tuple[CaseRecord, bool]:
        """Returns the record of `job`, and whether it was reused. Any exception is returned as a failure record."""
        store, fingerprint = self._store, prefetched.fingerprint
        self._names.remove_superseded_failures(job, fingerprint)
        self._fingerprinted_jobs += [(fingerprint, job)] if fingerprint else []
        known = store.find_latest_record(fingerprint) or self._failures.get(fingerprint)
        source = job.build_source(self._root, fingerprint, self._options.ids, known.source if known else None)
        record = CaseRecord("", source, options=prefetched.options)
        try:
            if not fingerprint and prefetched.error:
                raise prefetched.error
            for old in migrations.match_format_1_cases(self._unmatched, store.path, job.scan, prefetched.scan):
                store.update_record(replace(old, source=source, options=CaseOptions(record.options.header_overrides)))
            record = self._match_case(job, record, model)
            if error := UserError(job.error) if job.error else prefetched.error:
                raise error
            store.update_source(source)
            directory, previous = store.path / record.name, store.finished.get(record.name)
            if previous and previous.options == record.options and not self._needs_prediction(previous):
                if corrections.is_stale(store.update_record(record), directory):
                    return remeasure_case(store, record, job.scan, self._load_classifier(record)), False
                return record, True
            scan = prefetched.scan or job.scan.read(record.options.parse_overrides())
            classifier = self._load_classifier(record)
            return predict_case(store, record, job.scan, scan, job.mask_paths, model, classifier), False
        except Exception as error:
            is_scout = isinstance(error, NotAxialCTError) and self._has_readable_scans  # expected beside real scans
            status = "skipped" if is_scout or isinstance(error, DuplicateScanError) else "failed"
            record = replace(record, name=record.name or self._names.allocate_name(job, source.relative_path))
            return self._add_failure(record, error, status), False
        finally:
            self._processed_names.add(record.name)

    def mark_superseded_scans(self) -> None:
        """Marks each earlier scan at whose path, or under whose manifest row, the jobs found only other scans."""
        fingerprints = {fingerprint for fingerprint, _ in self._fingerprinted_jobs}
        scan_paths = {job.absolute_path for _, job in self._fingerprinted_jobs}
        row_paths = {job.row_path for _, job in self._fingerprinted_jobs}
        for fingerprint in self._store.by_fingerprint.keys() - fingerprints:
            if record := self._store.find_latest_record(fingerprint):
                path = self._names.resolve_path(record.source)
                if path in scan_paths or not row_paths.isdisjoint((path, *path.parents)):
                    self._store.update_source(replace(record.source, is_superseded=True))

    def remeasure_other_cases(self) -> Iterator[CaseRecord]:
        """Measures the edited masks of the cases that no job referred to, and yields their new records."""
        for name, record in list(self._store.finished.items()):
            if name not in self._processed_names and corrections.is_stale(record, self._store.path / name):
                self._store.remove_failure(name)
                try:
                    yield remeasure_case(self._store, record, self._locate_scan(record), self._load_classifier(record))
                except Exception as error:
                    yield self._add_failure(record, error)

    def _resolve_scan_options(self, job: Job, fingerprint: str) -> CaseOptions:
        """Returns the options that apply to any case of the scan: its stored header overrides, then the requested ones.

        The options of a failed attempt persist too. Its overrides may be the cause, so only a call that states further
        overrides keeps them.
        """
        latest, failure = self._store.find_latest_record(fingerprint), self._failures.get(fingerprint)
        requested = self._options.case_options
        requested = replace(requested, header_overrides=requested.header_overrides | dict(job.header_overrides))
        options = CaseOptions(latest.options.header_overrides if latest else {})
        if failure:
            overrides = failure.options.header_overrides if requested.header_overrides else {}
            options = options.merge(replace(failure.options, header_overrides=overrides, lesion_values=""))
        return options.merge(requested)

    def _match_case(self, job: Job, record: CaseRecord, model: "Model") -> CaseRecord:
        """Returns the case of `job`: a finished one with `record`'s source and merged options, or else a new one."""
        source, options = record.source, replace(record.options, mask_hashes=job.hash_masks())
        is_external = "lesion" in job.mask_paths
        model_key = EXTERNAL_SOURCE if is_external else format_model_key(model.model_id, model.threshold)
        for case in self._store.by_fingerprint[source.fingerprint].values():
            lesion_hash = case.options.mask_hashes.get("lesion")
            if case.model_key == model_key and lesion_hash == options.mask_hashes.get("lesion"):
                if case.name in self._processed_names:
                    raise DuplicateScanError(f"This is the same scan as the case {case.name}.")
                self._store.remove_failure(case.name)
                break
        else:
            case = CaseRecord(self._names.allocate_name(job, source.fingerprint), source, model_key=model_key)
        if (failure := self._failures.get(source.fingerprint)) and failure.classifier_path:
            case = replace(case, classifier_path=failure.classifier_path)
        if model.classifier:
            options = replace(options, classifier_id=model.classifier.weights.model_id)
            case = replace(case, classifier_path=str(self._classifier_path or ""))
            self._classifiers[options.classifier_id] = model.classifier
        return replace(case, source=source, options=replace(case.options, header_overrides={}).merge(options))

    def _needs_prediction(self, record: CaseRecord) -> bool:
        return self._options.redo or corrections.has_missing_files(record, self._store.path / record.name)

    def _load_classifier(self, record: CaseRecord) -> "Classifier | None":
        """Returns the classifier in the options of `record`, or None if there is none or its run has changed."""
        if (model_id := record.options.classifier_id) not in self._classifiers and record.classifier_path:
            from covid_jax.inference.classifier import Classifier  # imports the data pipeline

            self._classifiers[model_id] = None
            with suppress(UserError):
                classifier = Classifier(self._names.decode_path(record.classifier_path))
                self._classifiers[classifier.weights.model_id] = classifier
        return self._classifiers.get(model_id)

    def _locate_scan(self, record: CaseRecord) -> ScanSource:
        """Finds the scan of `record` at its last known path, relative to the results or the working directory."""
        input_path = record.source.input_path
        paths = {path.resolve(): path for path in (self._names.resolve_path(record.source), Path(input_path))}
        for candidate in find_scans(list(paths.values()), exclude_directory=self._root):
            with suppress(UserError):
                if candidate.compute_fingerprint() == record.source.fingerprint:
                    return candidate
        raise UserError(f"A mask was edited, but its scan is no longer at {input_path}. Pass the scan as an input.")

    def _add_failure(self, record: CaseRecord, error: Exception, status: str = "failed") -> CaseRecord:
        """Stores the failure with the options of `record`, unless they may be its cause and would make it permanent."""
        failure = CaseRecord(record.name, record.source, status, _describe_error(error))
        if isinstance(error, UserError) and not isinstance(error, UnsupportedOutputError):
            failure = replace(failure, options=record.options, classifier_path=record.classifier_path)
        return self._store.add_failure(failure)


def _describe_error(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"There is not enough memory for this scan ({format_error(error)}). Free some, or crop the scan."
    log.debug("A case raised an unexpected error.", exc_info=error)
    return f"Unexpected {type(error).__name__}: {format_error(error)}"
