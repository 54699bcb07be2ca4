"""Expands the inputs of a call into jobs: one for each scan, with the masks and columns that a manifest gives it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from covid_jax.cohort.options import OVERRIDE_NAMES, normalize_overrides
from covid_jax.cohort.privacy import encode_relative_path, hash_with_key
from covid_jax.cohort.record import CaseSource, hash_values
from covid_jax.cohort.table import ID_COLUMNS
from covid_jax.ct.io import is_volume_file
from covid_jax.ct.io.discovery import ScanSource, find_scans, get_stem
from covid_jax.data.patients import identify_patient
from covid_jax.data.sources.manifest import COHORT_COLUMNS, ManifestRow, read_manifest_rows
from covid_jax.errors import UserError, translate_read_errors
from covid_jax.utils.filesystem import hash_file, list_visible_entries
from covid_jax.utils.spreadsheet import SPREADSHEET_SUFFIXES

MANIFEST_MASKS = ("lung", "lobes")


@dataclass(frozen=True)
class Job:
    scan: ScanSource
    mask_paths: Mapping[str, Path] = field(default_factory=dict)  # external masks, which replace the model's
    metadata: Mapping[str, str] = field(default_factory=dict)  # columns that are copied to summary.csv
    header_overrides: Mapping[str, str] = field(default_factory=dict)  # they take precedence over the flags
    row_path: Path | None = None  # the image of its manifest row, which may contain several scans
    error: str = ""  # why its manifest row is invalid

    @property
    def absolute_path(self) -> Path:
        return Path(os.path.abspath(self.scan.path))

    @property
    def stem(self) -> str:
        """The scan's name. For the paths . and .., "scan" replaces the directory's name, which was never typed."""
        path, name = self.scan.path, self.scan.name
        return "scan" + name.removeprefix(get_stem(path)) if path.name in {"", os.pardir} else name

    def hash_masks(self) -> dict[str, str]:
        """Returns a content hash for each of `mask_paths`, which are files or directories."""
        hashes = {}
        for name, path in self.mask_paths.items():
            with translate_read_errors(path):
                files = list(filter(Path.is_file, list_visible_entries(path))) if path.is_dir() else [path]
                # In a directory of volumes, a file's name says which structure it holds.
                structure_names = [file.name for file in files if file != path and is_volume_file(file)]
                hashes[name] = hash_values(*map(hash_file, files), *structure_names)
        return hashes

    def build_source(self, results_root: Path, fingerprint: str, ids: bool, stored: CaseSource | None) -> CaseSource:
        """Describes the scan for a record in the resolved directory `results_root`.

        The job's metadata overrides that of `stored`, the scan's source from earlier calls, unless the scan was
        superseded there and has since moved. With `ids`, in this call or an earlier one, the header fills the gaps.
        """
        header, relative_path = self.scan.header, encode_relative_path(self.scan.path, results_root)
        was_misfiled = stored and stored.is_superseded and stored.relative_path != relative_path
        ids = ids or bool(stored and stored.has_ids)
        header_ids = {key: getattr(header, key) for key in ID_COLUMNS if ids}
        metadata = {**header_ids, **(stored.metadata if stored and not was_misfiled else {}), **self.metadata}
        metadata |= {key: value for key, value in header_ids.items() if not metadata[key]}
        if header.study_uid:
            study = hash_values(header.study_uid, header.patient)
        elif not header.slice_count or (metadata.get("patient") and metadata.get("date")):
            study = ""  # the table groups by those columns
        else:
            study = hash_values(header.patient, header.date) if header.patient and header.date else relative_path
        return CaseSource(
            stem=self.stem,
            input_path=str(self.scan.path),
            relative_path=relative_path,
            fingerprint=fingerprint,
            study_hash=hash_with_key(study),
            patient_hash=hash_with_key(header.patient and hash_values(header.patient)),
            series_number=header.series,
            kernel=header.kernel,
            manufacturer=header.manufacturer,
            metadata=metadata,
            has_ids=ids,
        )


def find_jobs(paths: Sequence[Path], output_directory: Path) -> list[Job]:
    """Returns the distinct jobs in `paths` (scans, directories, archives, manifests) for `output_directory`."""
    jobs: dict[tuple[object, ...], Job] = {}
    for path in paths:
        for job in _expand_input(path, output_directory):
            cells = *job.metadata.items(), *job.mask_paths.items(), *job.header_overrides.items()
            jobs.setdefault((job.absolute_path, job.scan.name, *cells), job)
    return list(jobs.values())


def _expand_input(path: Path, output_directory: Path) -> Iterator[Job]:
    if not (path.suffix.lower() in SPREADSHEET_SUFFIXES and path.is_file()):
        yield from map(Job, find_scans([path], exclude_directory=output_directory))
        return
    if not (rows := read_manifest_rows(path, [*COHORT_COLUMNS, *OVERRIDE_NAMES])):
        raise UserError(f"The manifest {path} has no rows. Add one row for each scan.")
    for row in rows:
        yield from _expand_row(row, output_directory)


def _expand_row(row: ManifestRow, output_directory: Path) -> list[Job]:
    location = f"Line {row.line} of {row.manifest}"
    if not (image_path := row.resolve_path("image")):
        raise UserError(f"{location} has no image. Fill in the cell, or remove the line.")
    scans = find_scans([image_path], exclude_directory=output_directory)
    mask_paths = {name: mask for name in MANIFEST_MASKS if (mask := row.resolve_path(name))}
    consumed_columns = {"", "image", *MANIFEST_MASKS, *OVERRIDE_NAMES}
    metadata = {key: cell for key, cell in row.cells.items() if key not in consumed_columns}
    overrides, message = {}, ""
    try:
        identify_patient(metadata.get("patient", ""), [scan.header.patient for scan in scans], location)
        overrides = normalize_overrides({name: row.cells.get(name) for name in OVERRIDE_NAMES})
    except UserError as error:  # no column is attached to a scan that it may not describe
        metadata, message = {}, str(error) if str(error).startswith(location) else f"{location}: {error}"
    row_path = Path(os.path.abspath(image_path))
    scans = [replace(scan, root=row.manifest.parent) for scan in scans]
    return [Job(scan, mask_paths, metadata, overrides, row_path, message) for scan in scans]
