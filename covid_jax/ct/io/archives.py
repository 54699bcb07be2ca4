"""Filesystem access that treats a zip file as a directory, so that `export.zip/p17/ct.nii` is an ordinary path.

Members are never extracted under their own paths, so a crafted name cannot write outside a temporary directory.
"""

import hashlib
import os
import shutil
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from io import BufferedIOBase
from pathlib import Path
from typing import IO, cast

from covid_jax.errors import UserError, translate_read_errors
from covid_jax.utils import filesystem

MAX_UNCOMPRESSED_BYTES = 8 * 2**30  # zipfile reads no more of a member than the central directory declares
MAX_DEPTH = 64
SUPPORTED_COMPRESSION = {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA}


class _ZipIndex:
    """An open zip file, with its members and directories indexed by their full paths."""

    def __init__(self, path: Path) -> None:
        self.file = zipfile.ZipFile(path)
        if (size := sum(member.file_size for member in self.file.infolist())) > MAX_UNCOMPRESSED_BYTES:
            raise UserError(
                f"{path} is {size / 2**30:,.1f} GiB uncompressed, and the limit is {MAX_UNCOMPRESSED_BYTES // 2**30} "
                "GiB. Extract it, and pass the directory."
            )
        if methods := {member.compress_type for member in self.file.infolist()} - SUPPORTED_COMPRESSION:
            method = zipfile.compressor_names.get(min(methods), min(methods))  # type: ignore[attr-defined]
            raise UserError(f"{path} uses the unsupported compression {method}. Extract it, and pass the directory.")
        self.members: dict[Path, zipfile.ZipInfo] = {}
        self.directories: dict[Path, set[Path]] = defaultdict(set, {path: set()})
        for member in self.file.infolist():
            parts = [part for part in member.filename.replace("\\", "/").split("/") if part not in {"", ".", ".."}]
            if len(parts) > MAX_DEPTH:
                raise UserError(f"{path} nests over {MAX_DEPTH} directories. Extract it, and pass the directory.")
            if parts and not member.filename.endswith(("/", "\\")):
                member_path = path
                for part in parts:
                    self.directories[member_path].add(member_path := member_path / part)
                self.members[member_path] = member


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def is_directory(path: Path) -> bool:
    return is_zip(path) or (path in archive.directories if (archive := _find_archive(path)) else path.is_dir())


def is_file(path: Path) -> bool:
    return path in archive.members if (archive := _find_archive(path)) else path.is_file()


def exists(path: Path) -> bool:
    return path.exists() or is_file(path) or is_directory(path)


def list_directory(directory: Path) -> list[Path]:
    """Returns the entries of `directory` in natural order, without hidden files and macOS metadata."""
    if not (archive := _find_archive(directory)):
        return filesystem.list_visible_entries(directory)
    entries = (entry for entry in archive.directories[directory] if not entry.name.startswith((".", "__MACOSX")))
    return sorted(entries, key=lambda entry: filesystem.natural_sort_key(entry.name))


def walk_directory(
    root: Path, should_descend: Callable[[Path], bool], on_error: Callable[[Path, UserError], None] | None = None
) -> Iterator[Path]:
    """Yields the files under `root`, depth first in natural order, without hidden entries.

    A directory or zip file for which `should_descend` is False is yielded like a file, and so is a `root` that is one.
    A path that cannot be listed raises UserError, or is passed to `on_error` and skipped. Symlinks are followed, except
    to their own ancestors, and a directory that several of them lead to is listed once.
    """
    visited: set[str] = set()

    def walk_path(path: Path) -> Iterator[Path]:
        try:
            with translate_read_errors(path):
                entries = list_directory(path) if is_directory(path) and should_descend(path) else None
        except UserError as error:
            if on_error is None:
                raise
            return on_error(path, error)
        if entries is None:
            yield path
        elif (real_path := os.path.realpath(path)) not in visited:
            visited.add(real_path)
            for entry in entries:
                if not (os.path.islink(entry) and Path(real_path).is_relative_to(os.path.realpath(entry))):
                    yield from walk_path(entry)

    return walk_path(root)


def open_file(path: Path) -> IO[bytes]:
    if not (archive := _find_archive(path)):
        return path.open("rb")
    if path not in archive.members:
        raise FileNotFoundError(path)
    return archive.file.open(archive.members[path])


def hash_member(path: Path) -> bytes:
    """Returns `filesystem.hash_file(path)` as bytes, and also accepts a member of a zip file."""
    with translate_read_errors(path):
        if not _find_archive(path):
            return bytes.fromhex(filesystem.hash_file(path))
        with open_file(path) as file:
            return hashlib.file_digest(cast(BufferedIOBase, file), "sha256").digest()


@contextmanager
def ensure_local_file(path: Path, data_files: Sequence[Path] = ()) -> Iterator[Path]:
    """Yields `path`, or a temporary copy beside copies of `data_files`, for libraries that only read from disk.

    Zip members are copied, and so are paths that are not UTF-8, on which SimpleITK aborts the process.
    """
    if not _find_archive(path) and _to_valid_utf8(str(path)) == str(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        for member in (path, *data_files):
            with open_file(member) as source, open(Path(directory, _to_valid_utf8(member.name)), "wb") as target:
                shutil.copyfileobj(source, target)
        yield Path(directory, _to_valid_utf8(path.name))


def _to_valid_utf8(name: str) -> str:
    return name.encode(errors="replace").decode()


def _find_archive(path: Path) -> _ZipIndex | None:
    if ".zip" not in str(path).lower() or not (zip_path := next(filter(is_zip, (path, *path.parents)), None)):
        return None
    stat = zip_path.stat()
    return _open_archive(zip_path, (stat.st_ino, stat.st_size, stat.st_ctime_ns))


@lru_cache(8)  # a cohort may have more zip files than a process may keep open
def _open_archive(path: Path, version: object) -> _ZipIndex:
    with translate_read_errors(path):
        return _ZipIndex(path)
