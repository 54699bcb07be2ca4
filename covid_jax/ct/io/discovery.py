"""Finds the scans among the files, directories and zip files that a user names, without reading pixel data."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from covid_jax.ct import io
from covid_jax.ct.geometry import NO_OVERRIDES, HeaderOverrides
from covid_jax.ct.io import archives, dicom, dicom_series, image_files
from covid_jax.ct.io.dicom_headers import DicomSlice, is_dicom, read_slices
from covid_jax.ct.scan import Scan
from covid_jax.errors import UserError, format_list, translate_read_errors
from covid_jax.utils.concurrency import prefetch_map
from covid_jax.utils.filesystem import natural_sort_key

RESULTS_MARKER = ".covid_jax"  # the subdirectory that identifies an output directory of `predict`
CASE_MARKER = ".case.json"  # the file that identifies a case directory in it
DISC_MARKERS = {"DICOMDIR", "DICOM", "IHE_PDI"}  # entries at the top of a patient disc, whose image files are previews


class NotAxialCTError(UserError):
    """The input is a scout, reformat or dose report, which exports of a study contain beside the scans."""


class UnsupportedFormatError(UserError):
    """The file may contain a scan in an unsupported format. Beside a readable scan, it is probably auxiliary."""


@dataclass(frozen=True)
class ScanSource:
    """A scan that was found but not yet read. Errors from discovery are deferred to `read`."""

    name: str
    path: Path  # the scan's file or the directory of its slices, at or under `root`
    reader: Callable[[HeaderOverrides], Scan] | UserError
    files: Sequence[Path] = ()  # in slice order
    header: dicom.SeriesMetadata = field(default_factory=dicom.SeriesMetadata)
    skipped: Sequence[str] = ()  # "name (reason)" for each ignored file in the same directory
    root: Path = Path()  # the path that the user passed
    frames: Sequence[int] = ()  # the frame indices, if the scan is in a multi-frame file

    def read(self, header_overrides: HeaderOverrides = NO_OVERRIDES) -> Scan:
        if isinstance(self.reader, UserError):
            raise self.reader
        return self.reader(header_overrides)

    def compute_fingerprint(self) -> str:
        """Returns a SHA-256 of the content that is independent of file names and location. Results store it."""
        if isinstance(self.reader, UserError):
            raise self.reader
        members = [member for path in dict.fromkeys(self.files) for member in io.list_content_files(path)]
        content = b"".join(prefetch_map(archives.hash_member, members)) + str(list(self.frames)).encode()
        return hashlib.sha256(content).hexdigest()


def find_scans(paths: Sequence[Path], *, exclude_directory: Path | None = None) -> list[ScanSource]:
    """Returns the scans under `paths`, outside the case directories of any results directory. Names may repeat.

    `exclude_directory` is a resolved results directory that may have no `RESULTS_MARKER` yet.
    """
    return [replace(scan, root=root) for root in paths for scan in _ScanFinder(root, exclude_directory).find_scans()]


def find_single_scan(path: Path) -> ScanSource:
    """Returns the only scan at `path`, ignoring scouts and unsupported files beside it."""
    sources = find_scans([path])
    scans = [scan for scan in sources if not isinstance(scan.reader, NotAxialCTError | UnsupportedFormatError)]
    if len(scans) > 1:
        raise UserError(f"{path} contains several scans: {format_list(scan.name for scan in scans)}. Pass one of them.")
    return (scans or sources)[0]


def read_scan(path: Path, header_overrides: HeaderOverrides = NO_OVERRIDES) -> Scan:
    return find_single_scan(path).read(header_overrides)


def get_stem(path: Path) -> str:
    """Returns the name of `path` without its extensions, keeping other dots, such as those of a UID."""
    if suffix := io.get_format_suffix(path):
        return path.name if path.is_dir() else path.name[: -len(suffix)]
    if path.name in {"", ".."}:
        return path.absolute().resolve().name
    has_no_extension = path.suffix[1:].isdigit() or (not archives.is_zip(path) and archives.is_directory(path))
    return path.name if has_no_extension else path.stem


def has_supported_suffix(path: Path) -> bool:
    return bool(io.get_format_suffix(path))


class _ScanFinder:
    """One search under `root`. DICOM slices are collected from all directories first, as a series may span several."""

    def __init__(self, root: Path, exclude_directory: Path | None) -> None:
        self._root, self._exclude_directory = root, exclude_directory
        self._sources: list[ScanSource] = []
        self._slices: list[DicomSlice] = []
        self._skip_reasons: dict[Path, dict[Path, str]] = defaultdict(dict)  # by directory, then by file
        self._zip_files: list[Path] = []

    def find_scans(self) -> list[ScanSource]:
        files = list(archives.walk_directory(self._root, self._should_descend, self._add_failure))
        if is_single_file := files == [self._root]:
            self._add_file(self._root)
        else:
            media_roots = self._find_disc_roots(files)
            for group in dicom_series.group_by(files, lambda file: file.parent):
                with self._defer_errors(group[0].parent):
                    self._add_directory(group, on_dicom_media=not media_roots.isdisjoint(group[0].parents))
        slices = dicom_series.group_by_directory(self._slices)
        # Each zip file and the root must yield something, even if it is only an error.
        paths = {*(source.path for source in self._sources), *(item.path.parent for item in self._slices)}
        ancestors = {ancestor for path in (*paths, *self._skip_reasons) for ancestor in (path, *path.parents)}
        for path in set(self._zip_files) - ancestors or ([] if ancestors else [self._root]):
            self._add_failure(path, UserError(f"{path} contains no scan or image."))
        for directory in {*slices, *self._skip_reasons}:
            with self._defer_errors(path := self._root if is_single_file else directory):
                self._sources += _make_dicom_sources(path, slices.get(directory, []), self._skip_reasons[directory])
        self._sources.sort(key=lambda source: list(map(natural_sort_key, source.path.parts)))
        return list(_rename_after_zip_files(self._sources))

    def _find_disc_roots(self, files: Sequence[Path]) -> set[Path]:
        """Returns the directories at or under the root that hold one of `DISC_MARKERS`."""
        directories = {file.parent for file in files}
        entries = {*files, *directories, *(ancestor for directory in directories for ancestor in directory.parents)}
        return {entry.parent for entry in entries if entry.name in DISC_MARKERS and self._root in entry.parents}

    def _should_descend(self, directory: Path) -> bool:
        if archives.is_zip(directory):
            self._zip_files.append(directory)
        parent = directory.parent
        is_in_results = parent.resolve() == self._exclude_directory or (parent / RESULTS_MARKER).is_dir()
        markers = (CASE_MARKER, "summary.json") if is_in_results else (CASE_MARKER,)  # format 1 has no CASE_MARKER
        is_case = any(os.path.isfile(directory / name) for name in markers)
        return directory == self._root or not is_case

    def _add_directory(self, entries: Sequence[Path], on_dicom_media: bool) -> None:
        """Adds the files of one directory. Each volume is a scan, and all image files together are one."""
        directory, data_files = entries[0].parent, set()
        for volume in [entry for entry in entries if io.is_volume_file(entry) and not archives.is_directory(entry)]:
            self._add_file(volume)
            with suppress(UserError):  # reading the volume reports it
                data_files.update(io.list_content_files(volume))
        files = [entry for entry in entries if archives.is_file(entry) and entry.name != "DICOMDIR"]
        others = [file for file in files if not has_supported_suffix(file) and file not in data_files]
        dicom_files = list(filter(is_dicom, others))
        for file in set(others) - set(dicom_files):
            self._add_unsupported_file(file)
        self._add_dicom_files(dicom_files)
        images = list(filter(io.is_image_file, files))
        if images and (dicom_files or on_dicom_media):  # a viewer's previews and icons
            self._skip_reasons[directory] |= dict.fromkeys(images, "image beside DICOM")
        elif images:
            self._add_source(directory, partial(image_files.read_scan, images), images)

    def _add_file(self, path: Path) -> None:
        with self._defer_errors(path):
            suffix = io.get_format_suffix(header := io.get_header_path(path))
            if io.is_image_file(path):
                self._add_source(path, partial(image_files.read_scan, [path]), [path])
            elif suffix == ".seg.nrrd":
                raise NotAxialCTError(f"{path} is a segmentation, not a scan.")
            elif suffix:
                read_image = io.READERS[suffix].read_image
                self._add_source(header, lambda overrides: read_image(header).to_volume(overrides), [header])
            elif is_dicom(path):
                self._add_dicom_files([path])
            else:
                self._add_unsupported_file(path)

    def _add_dicom_files(self, paths: Sequence[Path]) -> None:
        """Adds all of `paths` or none, since a damaged file may be the first or last slice of any series among them."""
        for path, result in [(path, read_slices(path)) for path in paths]:
            if isinstance(result, str):
                self._skip_reasons[path.parent][path] = result
            else:
                self._slices += result

    def _add_unsupported_file(self, path: Path) -> None:
        if suffix := max(filter(path.name.lower().endswith, io.UNSUPPORTED_FORMATS), key=len, default=""):
            error = UnsupportedFormatError(f"{path} is not in a supported format. {io.UNSUPPORTED_FORMATS[suffix]}")
            self._sources.append(ScanSource(path.name[: -len(suffix)], path, error))

    def _add_source(self, path: Path, reader: Callable[[HeaderOverrides], Scan], files: Sequence[Path]) -> None:
        self._sources.append(ScanSource(get_stem(path), path, reader, files))

    def _add_failure(self, path: Path, error: UserError) -> None:
        self._sources.append(ScanSource(get_stem(path), path, error))

    @contextmanager
    def _defer_errors(self, path: Path) -> Iterator[None]:
        try:
            with translate_read_errors(path):
                yield
        except UserError as error:
            self._add_failure(path, error)


def _make_dicom_sources(path: Path, slices: list[DicomSlice], skip_reasons: dict[Path, str]) -> list[ScanSource]:
    """Returns a uniquely named source for each scan among `slices`, which were found at `path`."""
    scans, series_skip_reasons = dicom_series.group_into_scans(slices)
    reasons = sorted((series_skip_reasons | skip_reasons).items(), key=lambda item: natural_sort_key(item[0].name))
    skipped = [f"{file.name} ({reason})" for file, reason in reasons]
    if not scans:
        raise NotAxialCTError(f"{path} contains no axial CT series: {format_list(skipped)}.")
    sources, name_counts = [], Counter[str]()
    for series in scans:
        header, files = dicom.read_series_metadata(series), [item.path for item in series]
        frames = [item.frame_index for item in series if item.frame_index is not None]
        has_own_file = series[0].frame_index is not None and len(set(files)) == 1 and len(scans) > 1
        scan_path = files[0] if has_own_file else path
        name = get_stem(scan_path) + ("" if len(scans) == 1 or scan_path != path else f"_series{header.series}")
        name_counts[name] += 1
        name = name if name_counts[name] == 1 else f"{name}_{name_counts[name]}"
        sources.append(ScanSource(name, scan_path, partial(_read_dicom, series), files, header, skipped, frames=frames))
    return sources


def _read_dicom(series: Sequence[DicomSlice], header_overrides: HeaderOverrides) -> Scan:
    return dicom.read_series(series).to_volume(header_overrides)


def _rename_after_zip_files(scans: Sequence[ScanSource]) -> Iterator[ScanSource]:
    """Names the only scan in a zip file after that file, since the directory inside is often just called DICOM."""
    zip_files = [
        None if isinstance(scan.reader, NotAxialCTError) else next(filter(archives.is_zip, scan.path.parents), None)
        for scan in scans
    ]
    scan_counts = Counter(zip_files)
    for scan, zip_file in zip(scans, zip_files, strict=True):
        yield replace(scan, name=zip_file.stem) if zip_file and scan_counts[zip_file] == 1 else scan
