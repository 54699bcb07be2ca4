"""Paths, locks, file hashes and atomic writes, for local directories and bucket URLs."""

import csv
import hashlib
import io
import json
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs
from etils import epath

if TYPE_CHECKING:
    from filelock import BaseFileLock

PathLike = str | os.PathLike[str]
FORMULA_PATTERN = re.compile(r"(?![+-]\d*[.,]?\d+\Z)(\s*[=+\-@]|[\t\r])")  # a signed number is not a formula


def get_cache_directory(name: str) -> Path:
    """Returns the private subdirectory `name` of `$COVID_JAX_CACHE`, or of `~/.cache/covid_jax` (on Linux)."""
    root = Path(os.environ.get("COVID_JAX_CACHE") or platformdirs.user_cache_dir("covid_jax")).expanduser().absolute()
    with suppress(OSError):  # `predict` works without a writable cache
        root.mkdir(0o700, parents=True, exist_ok=True)  # an existing root may hold other files, so it keeps its mode
        create_private_directory(root / name)
    return root / name


def create_private_directory(path: PathLike) -> None:
    """Creates `path` if necessary, and removes the permissions of group and others. A bucket has its own policy."""
    if "://" in str(path):
        return
    Path(path).mkdir(0o700, parents=True, exist_ok=True)
    if (mode := os.stat(path).st_mode) & 0o077:
        with suppress(OSError):  # another user's directory, or a file system without permissions
            os.chmod(path, mode & 0o7700)


def to_absolute_path(path: PathLike) -> epath.Path:
    """Makes a local `path` absolute, as Orbax requires, and leaves a bucket URL unchanged."""
    return epath.Path(path if "://" in str(path) else Path(path).expanduser().absolute())


def create_directory_lock(directory: PathLike) -> "BaseFileLock":
    """Returns a lock on `directory`, which the operating system releases if the process dies.

    Buckets have no locks, so the lock on a bucket URL excludes only processes on this machine.
    """
    import filelock  # imports asyncio, which would add 0.1 s to the start of `predict`

    if "://" in str(directory):
        return filelock.FileLock(get_cache_directory("locks") / hashlib.sha256(str(directory).encode()).hexdigest())
    return filelock.FileLock(Path(directory) / ".lock")


def hash_file(path: PathLike) -> str:
    """Returns the hexadecimal SHA-256 of the file at `path`, which is read in blocks."""
    with epath.Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]


def write_atomic(path: PathLike, content: bytes | str) -> None:
    """Writes `content` through a temporary file, so that `path` is never partial. Creates parent directories."""
    destination = epath.Path(path)
    destination.parent.mkdir(parents=True, exist_ok=True)
    temporary = destination.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        temporary.write_bytes(escape_undecodable_bytes(content).encode() if isinstance(content, str) else content)
        temporary.replace(destination)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: PathLike, content: object) -> None:
    """Writes `content` atomically as strict JSON. NaN and infinity raise `ValueError`."""
    write_atomic(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def write_csv(path: PathLike, rows: Sequence[Mapping[str, object]]) -> None:
    """Writes `format_csv(rows)` atomically."""
    write_atomic(path, format_csv(rows))


def format_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Returns `rows` as CSV text, with the union of their keys as columns, in order of first appearance."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(dict.fromkeys(column for row in rows for column in row)))
    writer.writerow({column: _escape_formula(column) for column in writer.fieldnames})
    writer.writerows({column: _escape_formula(value) for column, value in row.items()} for row in rows)
    return buffer.getvalue()


def _escape_formula(value: object) -> object:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and FORMULA_PATTERN.match(value) else value


def escape_undecodable_bytes(text: str) -> str:
    """Replaces the non-UTF-8 bytes that a file name can hold by backslash escapes, as in M\\xfcller."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def natural_sort_key(name: object) -> tuple[list[int | str], str]:
    """Returns a case-insensitive sort key under which slice2 precedes slice10."""
    parts = re.split(r"([0-9]+)", str(name).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(name)


def list_visible_entries(directory: Path) -> list[Path]:
    """Returns the entries of `directory` in natural order, without hidden files and macOS archive metadata."""
    entries = (entry for entry in directory.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    return sorted(entries, key=lambda entry: natural_sort_key(entry.name))
