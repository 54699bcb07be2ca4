"""From prepared slices to training batches. The host sends indices or uint8 arrays; the device augments them."""

import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from covid_jax import backend, distributed
from covid_jax.backend import PyTree
from covid_jax.data.cache import PreparedDataset
from covid_jax.data.example import Example, compute_border_weights
from covid_jax.data.sampling import sample_batch_indices
from covid_jax.data.targets import EFFUSION, LESION, LUNG, Target
from covid_jax.utils.concurrency import DEFAULT_WORKER_COUNT, prefetch_map

DEVICE_MEMORY_FRACTION = 0.4  # of an accelerator's memory, available to the device cache
CPU_MEMORY_BUDGET = 2**29  # bytes; CPU steps are slow enough to stream a larger dataset
BORDER_MASK_NAME = "between lesions"  # the key in `Example.masks` of the weight map's border term
BORDER_WEIGHT = 10.0


class TrainingSet(NamedTuple):
    slice_indices: np.ndarray  # of the training slices in the prepared dataset
    sampling_weights: np.ndarray  # one for each of `slice_indices`
    read_slice: Callable[[int], PyTree]  # on the host: index -> arrays, with the same structure for every slice
    transform: Callable[[PyTree, Array], PyTree]  # on the device: (those arrays, key) -> one element of a batch
    # For 2.5D and 3D, maps a sampled position in `slice_indices` to those of a stack. The arrays get a slice axis.
    sample_stack: Callable[[int, np.random.Generator], np.ndarray] | None = None


class BatchLoader:
    """Builds batches that depend only on (`seed`, step), not on the device count or on whether `data` is cached."""

    def __init__(self, data: TrainingSet, seed: int, batch_size: int) -> None:
        self._data, self._seed, self._batch_size = data, seed, batch_size
        self._cumulative_weights = data.sampling_weights.cumsum()
        self._local_indices = distributed.get_local_batch_indices(batch_size)
        self._replicated, self._sharded = distributed.get_shardings()
        self._first_slice = data.read_slice(int(data.slice_indices[0]))

    @cached_property
    def device_cache(self) -> PyTree:
        """All training slices, stacked and replicated on every device. None if they exceed the memory budget."""
        indices = self._data.slice_indices.tolist()
        capacity = int(get_memory_budget() // sum(array.nbytes for array in jax.tree.leaves(self._first_slice)))
        if len(indices) > capacity:
            return None
        # The step is compiled for this length. Padding lets other folds and a grown dataset reuse the compilation.
        length = min(max(2 ** (len(indices) - 1).bit_length(), 256), capacity)
        stacked = self._stack_slices(prefetch_map(self._data.read_slice, indices), length)
        return jax.tree.map(partial(jax.make_array_from_process_local_data, self._replicated), stacked)

    def iterate_inputs(self, first_step: int) -> Generator[PyTree, None, None]:
        """Yields `load_inputs` for each step from `first_step`, prefetched in threads if slices are streamed."""
        steps = itertools.count(first_step)
        if self.device_cache:
            yield from map(self.load_inputs, steps)
        else:
            yield from prefetch_map(self.load_inputs, steps, 1 if backend.is_cpu_backend() else DEFAULT_WORKER_COUNT)

    def load_inputs(self, step: int) -> PyTree:
        """Transfers this process's shard of a batch: indices into `device_cache` or, without one, the slices."""
        inputs = self._sample_indices(step)[self._local_indices]
        if not self.device_cache:
            unique, inverse = np.unique(self._data.slice_indices[inputs], return_inverse=True)
            stacked = self._stack_slices(map(self._data.read_slice, unique.tolist()), len(unique))
            inputs = jax.tree.map(lambda array: array[inverse], stacked)
        return jax.tree.map(partial(jax.make_array_from_process_local_data, self._sharded), inputs)

    def build_batch(self, cache: PyTree, inputs: PyTree, key: Array) -> PyTree:
        """Returns the augmented batch from `device_cache` and the result of `load_inputs`. Runs inside `jit`."""

        def build_shard(cache: PyTree, inputs: PyTree, keys: Array) -> PyTree:
            def build_element(row: PyTree, key: Array) -> PyTree:
                return self._data.transform(jax.tree.map(lambda array: array[row], cache) if cache else row, key)

            return backend.map_over_batch(build_element, inputs, keys)

        mesh, sharded = self._sharded.mesh, self._sharded.spec
        in_specs = (self._replicated.spec, sharded, sharded)
        build = jax.shard_map(build_shard, mesh=mesh, in_specs=in_specs, out_specs=sharded, check_vma=False)
        return build(cache, inputs, jax.random.split(key, self._batch_size))

    def create_dummy_batch(self) -> PyTree:
        """Returns a batch of size 1, filled with zeros, for parameter initialization."""
        stack_shape = self._sample_indices(0).shape[1:]
        arrays = jax.tree.map(lambda array: np.broadcast_to(array, stack_shape + array.shape), self._first_slice)
        shapes = jax.eval_shape(self._data.transform, arrays, jax.random.key(0))
        return jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape), leaf.dtype), shapes)

    def _sample_indices(self, step: int) -> np.ndarray:
        """Returns the global batch's positions in `slice_indices`: (batch,), or (batch, slices) for stacks."""
        indices = sample_batch_indices(self._cumulative_weights, self._seed, self._batch_size, step)
        if not self._data.sample_stack:
            return indices
        rng = np.random.default_rng([self._seed, step, 1])
        return np.stack([self._data.sample_stack(index, rng) for index in indices.tolist()])

    def _stack_slices(self, slices: Iterable[PyTree], length: int) -> PyTree:
        stacked = jax.tree.map(lambda array: np.zeros((length, *array.shape), array.dtype), self._first_slice)
        for index, arrays in enumerate(slices):
            for stack, array in zip(jax.tree.leaves(stacked), jax.tree.leaves(arrays), strict=True):
                stack[index] = array
        return stacked


def get_memory_budget() -> float:
    """Returns the bytes that the device cache may occupy on each device."""
    memory = jax.local_devices()[0].memory_stats()
    return DEVICE_MEMORY_FRACTION * memory["bytes_limit"] if memory else CPU_MEMORY_BUDGET


def create_example_reader(
    data: PreparedDataset, targets: Sequence[Target], *, weighted: bool
) -> Callable[[int], Example]:
    """Wraps `data.read` so that all examples have the same keys and can be stacked.

    A mask that a slice lacks is empty and marked unknown everywhere. `weighted` adds the weight map's border term.
    """
    labelled = [target for target in targets if any(target.classes[0] in names for names in data.classes)]
    incomplete = {name for names in data.unknown for name in names}
    incomplete |= {target.name for target in labelled if not all(target.classes[0] in names for names in data.classes)}

    def read_example(index: int) -> Example:
        image, masks, unknown = data.read(index)
        zeros = np.zeros_like(image)
        unknown = {
            target.name: unknown.get(target.name, zeros) if target.classes[0] in masks else ~zeros
            for target in labelled
            if target.name in incomplete and not target.partitions_parent
        }
        masks = {name: masks.get(name, zeros) for target in labelled for name in target.classes}
        borders = {BORDER_MASK_NAME: compute_border_weights(masks["lesion"] > 127)} if weighted else {}
        return Example(image, {**masks, **borders}, unknown)

    return read_example


def build_segmentation_features(
    example: Example, targets: Sequence[Target], *, is_3d: bool = False
) -> dict[str, Array]:
    """Converts an augmented `example`, with values in [0, 1], to one element of a segmenter's batch.

    The keys are "input" (height, width, channels) and, each (height, width): `CLASS` with the ground truth,
    `CLASS_known` with its per-pixel loss weight, and "weights" if `example` has a border term. The slices of a stack
    become the channels, and the first provides the ground truth. With `is_3d`, all arrays keep their slice axis.
    """
    inputs = example.image[..., None]
    if example.image.ndim == 3 and not is_3d:
        inputs, example = jnp.moveaxis(example.image, 0, -1), example.map(lambda array: array[0])
    zeros = jnp.zeros_like(example.image)
    labels = {name: example.masks.get(name, zeros) for target in targets for name in target.classes}
    valid_masks = {}
    for target in targets:
        if target.classes[0] not in example.masks:
            valid_masks[target.name] = zeros
        elif target.partitions_parent:  # its background may be a lesion of either class, so it is ignored
            valid_masks[target.name] = sum((labels[name] for name in target.classes), zeros)
            labels |= {name: labels[name] / jnp.maximum(valid_masks[target.name], 1e-6) for name in target.classes}
        else:
            valid_masks[target.name] = 1 - example.unknown.get(target.name, zeros)
    for target in targets:  # a lesion pixel is a lung pixel, even if the lung mask disagrees or is missing
        if target.parent in valid_masks and not target.partitions_parent:
            labels[target.parent] = jnp.maximum(labels[target.parent], labels[target.name])
            valid_masks[target.parent] = jnp.maximum(valid_masks[target.parent], labels[target.name] > 0.5)
    if EFFUSION in targets:  # a lesion or lung pixel is no effusion, even if the effusion mask is missing
        in_lung = labels.get(LUNG.name, labels[LESION.name])
        labels[EFFUSION.name] = jnp.minimum(labels[EFFUSION.name], 1 - labels[LESION.name])
        valid_masks[EFFUSION.name] = jnp.maximum(valid_masks[EFFUSION.name], in_lung > 0.5)
    features = {"input": inputs, **labels}
    if BORDER_MASK_NAME in example.masks:
        features["weights"] = compute_weight_map(labels["lesion"] > 0.5, example.masks[BORDER_MASK_NAME])
    return features | {f"{name}_known": valid_masks[target.name] for target in targets for name in target.classes}


def compute_weight_map(lesion: Array, border_term: Array) -> Array:
    """Returns UNet's pixel weights (Ronneberger et al. 2015, equation 2). The class-balancing term has a mean of 1."""
    class_frequency = jnp.where(lesion, lesion.mean(), 1 - lesion.mean())
    return jnp.where(class_frequency < 1, 0.5 / class_frequency, 1) + BORDER_WEIGHT * border_term
