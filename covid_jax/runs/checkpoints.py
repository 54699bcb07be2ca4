"""Orbax checkpoints, each with JSON metadata that holds the format version and a CRC-32 of the arrays."""

import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from covid_jax import backend, distributed, runtime
from covid_jax.backend import PyTree
from covid_jax.errors import TransientError, UserError, translate_read_errors
from covid_jax.runs.migrations import FORMAT_VERSION, JsonDict, get_stored_state_keys
from covid_jax.runs.validation import ValidationResult

log = logging.getLogger(__name__)
MAX_CONCURRENT_BYTES = 2**28
COMMIT_MARKER = "commit_success.txt"


class CheckpointWriter:
    """Saves asynchronously and preserves the `keep` newest checkpoints (None: all), deleting only after a commit."""

    def __init__(self, directory: epath.Path, keep: int | None) -> None:
        self._directory, self._policy = directory, ocp.training.preservation_policies.LatestN(keep)
        self._checkpointer: ocp.training.Checkpointer | None = None  # its context depends on the first tree

    def save(self, index: int, tree: PyTree, metadata: JsonDict) -> None:
        with self._translate_write_errors():
            self._checkpointer = self._checkpointer or ocp.training.Checkpointer(
                self._directory,
                context=_create_context(tree),
                preservation_policy=self._policy,
                cleanup_tmp_directories=True,
            )
            metadata = metadata | {"format": FORMAT_VERSION, "checksum": _compute_checksum(tree)}
            self._checkpointer.save_async(index, tree, force=True, overwrite=True, custom_metadata=metadata)
        # On a CPU, training during the write would hold a second copy of the state in memory.
        if backend.is_cpu_backend() and sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) > MAX_CONCURRENT_BYTES:
            self.wait()
            runtime.release_freed_memory()

    def wait(self) -> None:
        with self._translate_write_errors():
            if self._checkpointer:
                self._checkpointer.wait()

    def close(self) -> None:
        with self._translate_write_errors():
            if self._checkpointer:
                self._checkpointer.close()

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            cause = " ".join(str(error).split(" [")[0].split())[-200:]
            host_advice = " and that every host is running" if jax.process_count() > 1 else ""
            raise UserError(
                f"A checkpoint could not be written to {self._directory} ({cause}). Earlier ones are kept. "
                f"Check the free disk space{host_advice}, then run the same command to resume."
            ) from error


class BestCheckpointWriter(CheckpointWriter):
    """Preserves the variables with the highest validation score.

    The index counts improvements, not steps: a run resumed from an older checkpoint can improve at an earlier step
    than the best so far. Orbax's `BestN` does not apply, as released runs store the score in the custom metadata.
    """

    def __init__(self, directory: epath.Path) -> None:
        self._index = max(list_checkpoints(directory), default=0)
        self._score = load_checkpoint(directory / str(self._index))[1]["score"] if self._index else -np.inf
        super().__init__(directory, keep=1)

    def save_if_best(self, variables: PyTree, result: ValidationResult) -> None:
        if result.score > self._score:
            self._index, self._score = self._index + 1, result.score
            self.save(self._index, variables, asdict(result))
            self.wait()  # the latest checkpoint must not be committed before this one


def list_checkpoints(directory: epath.Path) -> list[int]:
    """Returns the indices of the committed checkpoints, newest first."""
    # Orbax's listing parses each checkpoint's metadata, so it raises if one is damaged. In a bucket, an uncommitted
    # checkpoint already has its final name, hence the marker.
    paths = directory.iterdir() if directory.exists() else []
    indices = (int(path.name) for path in paths if path.name.isdigit() and (path / COMMIT_MARKER).exists())
    return sorted(indices, reverse=True)


def load_checkpoint(path: epath.Path, abstract_tree: PyTree = None) -> tuple[PyTree, JsonDict]:
    """Returns the tree and its metadata. `abstract_tree` gives shapes and shardings; None loads NumPy arrays.

    Orbax numbers its operations, so all processes must load equally often before their next collective save.
    """
    is_local = abstract_tree is None
    with translate_read_errors(path, KeyError, TypeError, AttributeError):
        with _create_context(is_local=is_local):
            description = ocp.metadata(path)
        metadata = {"format": 1} | dict(description.custom_metadata or {})  # type: ignore[arg-type]
        stored_keys = get_stored_state_keys(metadata["format"])
        if is_local:
            abstract_tree = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), description.metadata)
        with _create_context(abstract_tree, is_local=is_local):
            tree = ocp.load(path, _rename_keys(abstract_tree, stored_keys))
        if metadata.pop("checksum") != _compute_checksum(tree):
            raise ValueError("checksum mismatch")
    return _rename_keys(tree, {stored_key: key for key, stored_key in stored_keys.items()}), metadata


def load_latest_checkpoint(directory: epath.Path, abstract_tree: PyTree) -> tuple[PyTree, JsonDict]:
    """Loads the newest intact checkpoint. Damaged newer ones are moved out of `directory` only after it has loaded."""
    errors: dict[epath.Path, UserError] = {}
    for path in (directory / str(index) for index in list_checkpoints(directory)):
        try:
            checkpoint = load_checkpoint(path, abstract_tree)
        except TransientError:
            raise
        except UserError as error:
            errors[path] = error
            continue
        distributed.sync_processes("checkpoints read")
        for damaged in errors if distributed.is_primary_process() else ():
            new_path = directory.parent / f"damaged_{damaged.name}_{len(list(directory.parent.iterdir()))}"
            damaged.replace(new_path)
            log.warning(f"The checkpoint {damaged} is damaged and was moved to {new_path}. Using the previous one.")
        distributed.sync_processes("damaged checkpoints moved")
        return checkpoint
    raise UserError(f"No checkpoint of this run loads. {next(iter(errors.values()))} To restart, use a new --workdir.")


def _create_context(tree: PyTree = None, *, is_local: bool = False) -> ocp.Context:
    """Returns the options for saving or loading `tree`. With `is_local`, this process waits at no barrier."""
    context = ocp.Context()
    # Orbax rejects an array that is not smaller than the limit.
    limit = max([MAX_CONCURRENT_BYTES, *(leaf.size * leaf.dtype.itemsize + 1 for leaf in jax.tree.leaves(tree))])
    context.memory.write_concurrent_bytes = context.memory.read_concurrent_bytes = limit
    if is_local:
        context.multiprocessing.active_processes = {jax.process_index()}
        context.multiprocessing.primary_host = jax.process_index()
    context.array.saving.use_replica_parallel = False  # the checksum covers one replica
    return context


def _rename_keys(tree: PyTree, new_keys: dict[str, str]) -> PyTree:
    if not isinstance(tree, dict):
        return tree
    return {new_keys.get(key, key): _rename_keys(value, new_keys) for key, value in tree.items()}


def _compute_checksum(tree: PyTree) -> int:
    checksum = 0
    for leaf in jax.tree.leaves(tree):
        checksum = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).data, checksum)
    return checksum
