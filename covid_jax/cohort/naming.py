"""Allocates unique case names, and frees the names of failed cases that a job supersedes."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from covid_jax.cohort.jobs import Job
from covid_jax.cohort.privacy import PathDecoder
from covid_jax.cohort.record import CaseRecord, CaseSource, hash_values
from covid_jax.cohort.store import RESERVED_NAMES, ResultsStore
from covid_jax.utils import filesystem

MAX_NAME_BYTES = 100  # well below the limit of file systems


class NameAllocator:
    """Names the cases of `jobs` in `store`. Comparisons are case-insensitive, as on macOS and Windows."""

    def __init__(self, store: ResultsStore, jobs: Sequence[Job]) -> None:
        self._store, self.decode_path = store, PathDecoder(store.path.resolve()).decode_path
        self._job_paths = {job.absolute_path for job in jobs}
        self._used_names = {name.casefold() for name in (*RESERVED_NAMES, *os.listdir(store.path), *store.failures)}
        scans = [(job.stem, job.absolute_path) for job in jobs]
        # Earlier scans count only at paths that still exist: a moved scan must not collide with itself.
        sources = (record.source for record in store.list_records() if record.source.relative_path)
        scans += [(source.stem, path) for source in sources if _may_exist(path := self.resolve_path(source))]
        parents = defaultdict(set)  # a stem with several parents is qualified by the path below their common base
        for stem, path in scans:
            parents[stem.casefold()].add(_get_parent_directory(stem, path))
        self._bases = {stem: Path(os.path.commonpath(paths)) for stem, paths in parents.items() if len(paths) > 1}
        self._failures_by_key: dict[object, list[CaseRecord]] = defaultdict(list)
        for name in store.failures.keys() - store.finished.keys():
            for key in self._list_failure_keys(store.failures[name].source):
                self._failures_by_key[key].append(store.failures[name])

    def resolve_path(self, source: CaseSource) -> Path:
        return self.decode_path(source.relative_path)

    def allocate_name(self, job: Job, identity: str) -> str:
        """Returns the scan's stem, prefixed by its directories if scans share the stem, as in `p17_ct`.

        If that name is in use too, a hash of `identity` is appended.
        """
        name, path, input_root = job.stem, job.absolute_path, Path(os.path.abspath(job.scan.root))
        if base := self._bases.get(name.casefold()):
            if input_root in path.parents and input_root in base.parents:
                base = input_root
            parts = _get_parent_directory(name, path).relative_to(base).parts
            directories = [part for part in parts if part in job.scan.path.parts]  # the others were never typed
            name = "_".join([*(directory.removesuffix(".zip") for directory in directories), name])
        name = unique_name = sanitize_name(name)
        while unique_name.casefold() in self._used_names:
            identity = hash_values(identity)
            unique_name = f"{name}_{identity[:6]}"
        self._used_names.add(unique_name.casefold())
        return unique_name

    def remove_superseded_failures(self, job: Job, fingerprint: str) -> None:
        """Removes the failure records that the outcome of `job` replaces, so that a repaired file keeps its name.

        They have the job's path, or that of a directory or archive above it that could not be searched, or the same
        content (if unreadable, the same path below the input) at a path that no longer exists.
        """
        path, scan = job.absolute_path, job.scan
        parent_keys = [(parent, "") for parent in path.parents if parent not in self._job_paths]
        path_suffix = str(scan.path.relative_to(scan.root)) if scan.root in scan.path.parents else ""
        for key in [(path, job.stem), (path, ""), *parent_keys, job.stem, fingerprint or path.name]:
            for record in self._failures_by_key.get(key, ()):
                is_match = fingerprint or key != path.name or record.source.input_path.endswith(path_suffix)
                if is_match and self._store.failures.get(record.name) is record:
                    self._store.remove_failure(record.name)
                    self._used_names.discard(record.name.casefold())

    def _list_failure_keys(self, source: CaseSource) -> list[object]:
        """Returns the keys under which `remove_superseded_failures` finds the failure of `source`."""
        if not source.relative_path:
            return [source.stem]
        path = self.resolve_path(source)
        path_key = path, source.stem if source.fingerprint else ""
        return [path_key] if _may_exist(path) else [path_key, source.fingerprint or Path(source.input_path).name]


def sanitize_name(text: str) -> str:
    """Converts `text` to a valid, visible file name of at most `MAX_NAME_BYTES` bytes."""
    name = re.sub(r"[/\\\x00-\x1f]", "_", filesystem.escape_undecodable_bytes(text).replace("\\x", "%"))
    return name.encode()[-MAX_NAME_BYTES:].decode(errors="ignore").strip(". ") or "scan"


def _get_parent_directory(stem: str, path: Path) -> Path:
    """Returns the parent of `path`, or of the archive STEM.zip if the scan is named after that archive."""
    return next((parent for parent in path.parents if parent.name.lower() == f"{stem.lower()}.zip"), path).parent


def _may_exist(path: Path) -> bool:
    """Returns True if `path` exists or leads into an existing archive."""
    return path.exists() or any(map(Path.is_file, path.parents))
