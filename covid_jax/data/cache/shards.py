"""On-disk storage of preprocessed slices: immutable shards, each with a JSON index.

The index is written last and commits the shard. So a growing dataset only adds shards, and an interrupted process loses
at most one. A record is the uint8 array (image and masks, size, size) as its own zlib stream, which has a checksum and
allows random access.
"""

import json
import uuid
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from etils import epath
from isal import isal_zlib

from covid_jax.data.example import Example
from covid_jax.data.ground_truth import SliceMetadata
from covid_jax.errors import UserError
from covid_jax.utils.filesystem import write_atomic

SLICES_PER_SHARD = 512  # a shard ends after the case that reaches this count

PreparedSlices = list[tuple[Example[np.ndarray], SliceMetadata]]  # of one case


class SliceRecord(NamedTuple):
    shard: str
    offset: int  # in bytes, within the shard
    byte_count: int
    masks: list[str]  # the keys of `Example.masks` and `Example.unknown`, in stored order
    unknown: list[str]
    metadata: SliceMetadata


class ShardStore:
    """The slices in `directory`, all of shape (`size`, `size`). `records` lists them by their case's cache key."""

    def __init__(self, directory: epath.Path, size: int) -> None:
        self._directory, self._size = directory, size
        self._indexed_shards: set[str] = set()
        self.records: dict[str, list[SliceRecord]] = {}

    def refresh(self) -> None:
        """Indexes new shards. A missing or truncated one is skipped, so that its cases are prepared again."""
        for path in sorted(self._directory.glob("*.json")):
            if (shard := path.stem) in self._indexed_shards or not self._get_shard_path(shard).exists():
                continue
            try:
                index = json.loads(path.read_bytes())
            except ValueError:
                continue
            if index["bytes"] == self._get_shard_path(shard).stat().length:
                self._indexed_shards.add(shard)
                for key, entries in index["cases"].items():
                    self.records[key] = [
                        SliceRecord(shard, offset, byte_count, masks, unknown, SliceMetadata(*metadata))
                        for offset, byte_count, masks, unknown, metadata in entries
                    ]

    def add(self, cases: Iterable[tuple[str, PreparedSlices]]) -> None:
        """Stores each (cache key, slices) of `cases`."""
        pending = iter(cases)
        while self._write_shard(pending):
            pass
        self.refresh()

    def read(self, record: SliceRecord) -> Example[np.ndarray]:
        with (path := self._get_shard_path(record.shard)).open("rb") as file:
            file.seek(record.offset)
            compressed = file.read(record.byte_count)
        try:
            content = isal_zlib.decompress(compressed)
        except isal_zlib.error:  # type: ignore[misc]  # the stub declares an instance
            raise UserError(f"The cache file {path} is damaged. Delete it, and run the command again.") from None
        image, *arrays = np.frombuffer(content, np.uint8).reshape(-1, self._size, self._size)
        masks = dict(zip(record.masks, arrays[: len(record.masks)], strict=True))
        return Example(image, masks, dict(zip(record.unknown, arrays[len(record.masks) :], strict=True)))

    def _write_shard(self, pending: Iterator[tuple[str, PreparedSlices]]) -> bool:
        """Moves the next cases of `pending` into a new shard. Returns False if there were none."""
        shard, content, slice_count = uuid.uuid4().hex, bytearray(), 0
        entries: dict[str, list[tuple]] = {}
        for key, slices in pending:
            entries[key] = []
            for (image, masks, unknown), metadata in slices:
                arrays = np.stack([image, *masks.values(), *unknown.values()], dtype=np.uint8)
                compressed = isal_zlib.compress(arrays.tobytes())
                entries[key].append((len(content), len(compressed), list(masks), list(unknown), metadata))
                content += compressed
            if (slice_count := slice_count + len(slices)) >= SLICES_PER_SHARD:
                break
        if entries:
            write_atomic(self._get_shard_path(shard), bytes(content))
            write_atomic(self._directory / f"{shard}.json", json.dumps({"bytes": len(content), "cases": entries}))
        return bool(entries)

    def _get_shard_path(self, shard: str) -> epath.Path:
        return self._directory / f"{shard}.shard"
