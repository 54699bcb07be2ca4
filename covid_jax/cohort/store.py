"""The results directory on disk. The case directories are the source of truth; tables and pages derive from them.

A case is committed atomically, and a file that the user created or edited is never overwritten.
"""

import hashlib
import itertools
import json
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from covid_jax.cohort import corrections, migrations
from covid_jax.cohort.record import RECORD_FILENAME, CaseRecord, CaseSource, hash_values
from covid_jax.ct.io.discovery import RESULTS_MARKER
from covid_jax.errors import UserError
from covid_jax.utils import filesystem

log = logging.getLogger(__name__)
TABLE_FILENAMES = ("summary.csv", "follow_up.csv", "manifest.csv")
SUMMARY_TABLE, INDEX_PAGE, FOLLOW_UP_DIRECTORY = TABLE_FILENAMES[0], "index.html", "follow_up"
RESERVED_NAMES = (*TABLE_FILENAMES, INDEX_PAGE, FOLLOW_UP_DIRECTORY)


@contextmanager
def open_store(path: Path) -> Iterator["ResultsStore"]:
    """Opens the results directory `path` under an exclusive lock, waiting for any other process that holds it."""
    (path / RESULTS_MARKER).mkdir(parents=True, exist_ok=True)
    lock = filesystem.create_directory_lock(path / RESULTS_MARKER)
    try:
        acquired_lock = lock.acquire(timeout=0)
    except TimeoutError:
        log.info(f"Waiting for another process that is writing to {path}.")
        acquired_lock = lock.acquire()
    with acquired_lock:
        yield ResultsStore(path)


class ResultsStore:
    """The records of the results directory `path`: `finished` and `failures` by name, and `by_fingerprint`."""

    def __init__(self, path: Path) -> None:
        self.path, state_directory = path, path / RESULTS_MARKER
        self._staging_directory, self._replaced_directory = state_directory / "staging", state_directory / "replaced"
        self._failures_directory = state_directory / "failures"
        self.cohort_files = CohortFiles(path, state_directory / "shared")
        shutil.rmtree(self._staging_directory, ignore_errors=True)
        for directory in [*self._replaced_directory.glob("*"), *filter(Path.is_symlink, path.iterdir())]:
            self._recover_interrupted_commit(directory.name)
        for temporary_file in path.glob(f".{'[0-9a-f]' * 32}.partial"):  # left by an interrupted write_atomic
            temporary_file.unlink()
        self.finished: dict[str, CaseRecord] = {}
        self.by_fingerprint: dict[str, dict[str, CaseRecord]] = defaultdict(dict)  # then by name
        for directory in filesystem.list_visible_entries(path):
            if (directory / RECORD_FILENAME).is_file():  # the user may have renamed the directory
                self._index_record(replace(migrations.load_record(directory / RECORD_FILENAME), name=directory.name))
            elif record := migrations.migrate_format_1_case(directory):
                self._index_record(record)
        failure_paths = list(self._failures_directory.glob("*.json"))
        self.failures = {record.name: record for record in map(migrations.load_record, failure_paths)}
        if self.cohort_files.is_untracked(SUMMARY_TABLE):
            self._import_untracked_table()
        self._sequence = itertools.count(1 + max((case.sequence_number for case in self.finished.values()), default=0))

    def list_records(self) -> list[CaseRecord]:
        """Returns all records, sorted by name. A failure hides the outdated measurements of the same case."""
        records = self.finished | self.failures
        return [records[name] for name in sorted(records, key=filesystem.natural_sort_key)]

    def find_latest_record(self, fingerprint: str) -> CaseRecord | None:
        """Returns the most recent finished case of the scan with `fingerprint`, or None."""
        records = list(self.by_fingerprint.get(fingerprint, {}).values()) if fingerprint else []
        return max(records, key=lambda record: record.sequence_number, default=None)

    def create_staging_directory(self, name: str) -> Path:
        """Returns an empty hidden directory for the files of the next `commit_case` of the case `name`."""
        _, staging, _ = self._get_commit_paths(name)
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        return staging

    def commit_case(self, record: CaseRecord) -> CaseRecord:
        """Replaces the case directory by the staging directory, keeping the user's files. Returns the saved record.

        On entry, `record.written_hashes` are those of the previous commit, and `record.measured_hashes` lists the
        user's mask files; the staged ones are added here.
        """
        (directory, staging, replaced), previous = self._get_commit_paths(record.name), self.finished.get(record.name)
        written = {name: filesystem.hash_file(staging / name) for name in _list_relative_files(staging)}
        measured = corrections.hash_mask_files(record, staging) | record.measured_hashes
        for name in _stage_user_files(record, directory, staging) if previous else ():
            written.pop(name, None)
        if not previous or previous.options.header_overrides != record.options.header_overrides:
            record = replace(record, sequence_number=next(self._sequence))
        record = replace(record, written_hashes=written, measured_hashes=measured)
        record.save(staging / RECORD_FILENAME)
        if previous:
            replaced.parent.mkdir(exist_ok=True)
            directory.rename(replaced)
        try:
            staging.rename(directory)
        finally:
            self._recover_interrupted_commit(record.name)
        self._index_record(record)
        return record

    def update_source(self, source: CaseSource) -> None:
        """Gives every finished case of the scan this `source`.

        If a keyed hash has changed, as under another user's key, all cases that shared the old value get the new one.
        """
        for record in list(self.by_fingerprint[source.fingerprint].values()):
            for field in ("study_hash", "patient_hash"):
                old, new = getattr(record.source, field), getattr(source, field)
                for other in list(self.finished.values()) if old and new and old != new else ():
                    if getattr(other.source, field) == old:
                        self.update_record(replace(other, source=replace(other.source, **{field: new})))
            self.update_record(replace(record, source=source))

    def update_record(self, record: CaseRecord) -> CaseRecord:
        """Saves the changed `record` of a finished case, without touching its other files."""
        if record != self.finished[record.name]:
            record.save(self.path / record.name / RECORD_FILENAME)
            self._index_record(record)
        return record

    def add_failure(self, record: CaseRecord) -> CaseRecord:
        record.save(self._failures_directory / f"{hash_values(record.name)}.json")
        self.failures[record.name] = record
        return record

    def remove_failure(self, name: str) -> None:
        if self.failures.pop(name, None):
            (self._failures_directory / f"{hash_values(name)}.json").unlink()

    def _index_record(self, record: CaseRecord) -> None:
        if (previous := self.finished.get(record.name)) and previous.source.fingerprint != record.source.fingerprint:
            del self.by_fingerprint[previous.source.fingerprint][record.name]
        self.finished[record.name] = self.by_fingerprint[record.source.fingerprint][record.name] = record

    def _get_commit_paths(self, name: str) -> tuple[Path, Path, Path]:
        """Returns the case's real directory, its staging directory, and the path of the version being replaced.

        For a symbolic link, the latter two are beside its target, since a rename cannot cross file systems.
        """
        if not (directory := self.path / name).is_symlink():
            return directory, self._staging_directory, self._replaced_directory / name
        target = Path(os.path.realpath(directory))
        return target, target.parent / f".{target.name}.staging", target.parent / f".{target.name}.replaced"

    def _recover_interrupted_commit(self, name: str) -> None:
        """Deletes the replaced directory of the case `name` if its successor is in place, and otherwise restores it."""
        directory, staging, replaced = self._get_commit_paths(name)
        shutil.rmtree(staging, ignore_errors=True)
        if replaced.exists() and directory.exists():
            shutil.rmtree(replaced.rename(staging))  # never restore a half-deleted directory
        elif replaced.exists():
            replaced.rename(directory)

    def _import_untracked_table(self) -> None:
        """Takes the failures from an untracked summary.csv. Raises UserError if another program owns the directory."""
        failures = migrations.read_format_1_failures(path := self.path / SUMMARY_TABLE)
        if failures is None and not self.finished:
            raise UserError(f"{path} was not written by covid-jax. Move it, or pass another directory as --out.")
        for record in failures or []:
            self.add_failure(record)
        self.cohort_files.track_file(SUMMARY_TABLE)


class CohortFiles:
    """Writes the cohort-level files in `directory`. A sidecar file stores the hash of each, to detect user edits."""

    def __init__(self, directory: Path, sidecar_directory: Path) -> None:
        self._directory, self._sidecar_directory = directory, sidecar_directory

    def is_untracked(self, name: str) -> bool:
        return (self._directory / name).exists() and not self._get_sidecar_path(name).exists()

    def is_current(self, name: str, input_hash: str) -> bool:
        """Returns True if the file exists and was last written with this `input_hash`."""
        paths = self._directory / name, self._get_sidecar_path(name)
        return all(map(Path.exists, paths)) and json.loads(paths[1].read_bytes()).get("source") == input_hash

    def track_file(self, name: str, *content_hashes: str, input_hash: str = "") -> None:
        """Records `content_hashes` as generated. Any other content is backed up before it is replaced."""
        sidecar = {"name": name, "digests": content_hashes, "source": input_hash}
        filesystem.write_json(self._get_sidecar_path(name), sidecar)

    def write_file(self, name: str, text: str, input_hash: str = "") -> None:
        """Writes `text` to the relative path `name`, unless an untracked file is there."""
        path, content = self._directory / name, filesystem.escape_undecodable_bytes(text).encode()
        if self.is_untracked(name):
            return log.warning(f"{path} was not written by covid-jax and is kept. Move it to have it generated.")
        old_hash, new_hash = self._back_up_if_edited(name), hashlib.sha256(content).hexdigest()
        if old_hash != new_hash:
            self.track_file(name, old_hash, new_hash)  # after a crash, either content may be on disk
            filesystem.write_atomic(path, content)
        self.track_file(name, new_hash, input_hash=input_hash)

    def remove_files_except(self, current_names: set[str]) -> None:
        for sidecar_path in list(self._sidecar_directory.glob("*.json")):
            if (name := json.loads(sidecar_path.read_bytes())["name"]) not in current_names:
                self._back_up_if_edited(name)
                (self._directory / name).unlink(missing_ok=True)
                sidecar_path.unlink()

    def _back_up_if_edited(self, name: str) -> str:
        """Renames the file if the user edited it. Returns the hash of the file that remains at `name`, or ""."""
        path = self._directory / name
        content_hash = filesystem.hash_file(path) if path.exists() else ""
        if not content_hash or content_hash in json.loads(self._get_sidecar_path(name).read_bytes())["digests"]:
            return content_hash
        log.warning(f"{path} may have been edited, so it is kept as {path.rename(_find_backup_path(path)).name}.")
        return ""

    def _get_sidecar_path(self, name: str) -> Path:
        return self._sidecar_directory / f"{hash_values(name)}.json"


def _stage_user_files(record: CaseRecord, directory: Path, staging: Path) -> set[str]:
    """Copies the user's files from `directory` to `staging`. Only masks replace staged files; returns their paths."""
    edited_masks = set(corrections.hash_edited_files(record, directory))
    for name in _list_relative_files(directory):
        source, destination, generated_hash = directory / name, staging / name, record.written_hashes.get(name)
        if name == RECORD_FILENAME or (generated_hash and generated_hash == filesystem.hash_file(source)):
            continue
        if name not in edited_masks and destination.exists():
            destination = destination.with_name(_find_backup_path(source).name)
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.unlink(missing_ok=True)
        shutil.copy2(source, destination, follow_symlinks=False)
    return edited_masks


def _find_backup_path(path: Path) -> Path:
    """Returns the first unused path among STEM_edited, STEM_edited_2, ... beside `path`."""
    stems = (f"{path.stem}_edited{f'_{number}' if number > 1 else ''}" for number in itertools.count(1))
    return next(candidate for candidate in map(path.with_stem, stems) if not candidate.exists())


def _list_relative_files(directory: Path) -> list[str]:
    paths = (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
    return [path.relative_to(directory).as_posix() for path in paths]
