"""Keyed hashes of the identifiers and directory names that a results directory must compare but not disclose.

An unkeyed hash of a patient id is reversed by trying every id. The key is therefore secret, and is kept in the user's
cache, never beside the results. Losing it loses no result: a record's hashes are renewed when its scan is passed again.
"""

import hmac
import os
import secrets
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePath

from covid_jax.utils import filesystem

HASHED_NAME_PREFIX = "#"


def hash_with_key(text: str) -> str:
    """Returns 16 hexadecimal digits of the HMAC of `text` under the user's key, or "" for an empty `text`."""
    if not text:
        return ""
    return hmac.digest(_load_key(filesystem.get_cache_directory("keys")), os.fsencode(text), "sha256").hex()[:16]


def encode_relative_path(typed_path: Path, results_root: Path) -> str:
    """Returns `typed_path` relative to the resolved `results_root`, with untyped directory names hashed."""
    path = Path(os.path.abspath(typed_path))
    is_same_drive = path.drive == results_root.drive
    return hash_untyped_names(os.path.relpath(path, results_root) if is_same_drive else str(path), typed_path)


def hash_untyped_names(path: str, typed_path: PurePath) -> str:
    """Replaces each name in `path` that is not in `typed_path`, such as the working directory's, by its keyed hash."""
    visible = {*typed_path.parts, os.pardir, PurePath(path).anchor}
    parts = [part if part in visible else HASHED_NAME_PREFIX + hash_with_key(part) for part in PurePath(path).parts]
    return PurePath(*parts).as_posix() if path else ""


class PathDecoder:
    """Inverts `encode_relative_path` for the resolved `results_root`, by hashing the names that exist on disk."""

    def __init__(self, results_root: Path) -> None:
        self._root = results_root
        self._index_directory = cache(_index_names_by_hash)

    def decode_path(self, encoded_path: str) -> Path:
        """Returns an absolute path. A hash that matches no name stays in it, so that the path does not exist."""
        path = self._root
        for part in PurePath(encoded_path).parts:
            name = self._index_directory(path).get(part, part) if part.startswith(HASHED_NAME_PREFIX) else part
            path = path.parent if name == os.pardir else path / name
        return path


def _index_names_by_hash(directory: Path) -> dict[str, str]:
    with suppress(OSError):
        return {HASHED_NAME_PREFIX + hash_with_key(name): name for name in os.listdir(directory)}
    return {}


@cache
def _load_key(directory: Path) -> bytes:
    """Returns the key in `directory`, creating it on first use. If that is read-only, the key lasts for one process."""
    path, new_key = directory / "results.key", secrets.token_bytes(32)
    with suppress(OSError):
        if not path.exists():
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            filesystem.write_atomic(path, new_key)
        return path.read_bytes()
    return new_key
