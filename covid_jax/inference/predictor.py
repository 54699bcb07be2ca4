"""Streams a scan's slices through a compiled network, on all local devices."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple, TypeVar, cast

import cv2
import jax
import jax.numpy as jnp
import numpy as np

from covid_jax import backend, distributed, models
from covid_jax.backend import PyTree
from covid_jax.ct.preprocess import Preprocessing, SliceTransform
from covid_jax.ct.scan import Scan, Volume
from covid_jax.data.stacks import find_stack_indices, get_slice_positions, stream_stacks
from covid_jax.data.targets import get_channel_names, get_targets
from covid_jax.inference import sliding_window, tta
from covid_jax.settings import Config
from covid_jax.utils.concurrency import prefetch_map

Input = TypeVar("Input")
Output = TypeVar("Output")


class SliceProbabilities(NamedTuple):
    by_class: dict[str, np.ndarray]  # uint8 (rows, columns) on the scan's grid; 255 is probability 1
    transform: SliceTransform  # from the scan's grid to the network's


class Predictor:
    """The preprocessing and segmentation network of `config`, compiled once and called with any variables.

    `predict_images(variables, images)` runs a 2D network alone: it maps uint8 (size, size, channels) images to uint8
    (size, size, classes) probabilities. The channel axis is optional for one channel.
    """

    def __init__(self, config: Config) -> None:
        network, self._patch = models.build(config), config.get("patch", {})
        self._preprocessing = Preprocessing(**config["preprocess"])
        self._class_names = get_channel_names(get_targets(config))
        self._depth_divisor, self.is_3d = getattr(network, "depth_divisor", 1), bool(self._patch)

        def compute_probabilities(variables: PyTree, inputs: jax.Array) -> jax.Array:
            return jax.nn.sigmoid(cast(jax.Array, network.apply(variables, inputs / 255, train=False)))

        def predict_images(variables: PyTree, images: jax.Array) -> jax.Array:
            probabilities = compute_probabilities(variables, images.reshape(*images.shape[:3], -1))
            return jnp.rint(255 * probabilities).astype(jnp.uint8)

        def predict_slabs(variables: PyTree, slabs: jax.Array) -> jax.Array:
            size, overlap, divisor = self._patch["size"], self._patch["overlap"], getattr(network, "size_divisor", 1)
            windows = sliding_window.plan_windows(slabs.shape[-1], size, overlap, divisor)
            predict_patches = partial(compute_probabilities, variables)
            return sliding_window.predict_slabs(predict_patches, slabs[..., None], len(self._class_names), *windows)

        self.predict_images = create_streaming_predictor(predict_images)
        self._predict_slabs = create_streaming_predictor(predict_slabs, accelerator_batch_size=1)

    def predict_series(
        self, variables: PyTree, images: Iterable[np.ndarray], positions_mm: np.ndarray, *, alternate: bool = False
    ) -> Iterator[np.ndarray]:
        """Yields uint8 (size, size, classes) probabilities for a scan's preprocessed `images` at `positions_mm`.

        `alternate` is passed to `tta.apply_flip_tta`.
        """
        if self.is_3d:
            predict_slabs = partial(self._predict_slabs, variables)
            return sliding_window.predict_volume(predict_slabs, images, positions_mm, self._patch, self._depth_divisor)
        offsets_mm, predict_images = self._preprocessing.channel_offsets_mm, partial(self.predict_images, variables)
        if self._preprocessing.context_mm:
            predict_images = partial(tta.apply_flip_tta, predict_images, alternate=alternate)
        stacks = (find_stack_indices(positions_mm, index, offsets_mm) for index in range(len(positions_mm)))
        return predict_images(map(np.dstack, stream_stacks(images, stacks)))

    def __call__(self, variables: PyTree, scan: Scan) -> Iterator[SliceProbabilities]:
        """Yields each slice's probabilities in axial order. A nonzero `preprocess.context_mm` enables `tta`."""
        preprocess = partial(self._preprocessing, roi=self._preprocessing.find_roi(scan))
        sigma_mm = self._preprocessing.context_mm or 0.0
        alternate = isinstance(scan, Volume) and scan.grid.spacing[0] < 1.6 * sigma_mm

        def predict_slices(slices: Iterable[np.ndarray], positions_mm: np.ndarray) -> tta.SliceOutputs:
            for_images, for_transforms = itertools.tee(map_on_host(preprocess, slices))
            images = (image for image, _ in for_images)
            outputs = self.predict_series(variables, images, positions_mm, alternate=alternate)
            return zip(outputs, (transform for _, transform in for_transforms), strict=True)

        if sigma_mm and isinstance(scan, Volume):
            outputs = tta.smooth_across_slices(predict_slices, scan, sigma_mm)
            if "lung" in self._class_names:
                outputs = tta.suppress_partial_volume(outputs, scan)
        else:
            outputs = predict_slices(scan.hu, get_slice_positions(scan))
        return map_on_host(self._resample_to_scan, outputs)

    def _resample_to_scan(self, slice_output: tuple[np.ndarray, SliceTransform]) -> SliceProbabilities:
        output, transform = slice_output
        by_class = dict(zip(self._class_names, map(transform.invert, cv2.split(output)), strict=True))
        return SliceProbabilities(by_class, transform)


def create_streaming_predictor(
    predict: Callable[[PyTree, jax.Array], jax.Array], accelerator_batch_size: int = 16
) -> Callable[[PyTree, Iterable[np.ndarray]], Iterator[np.ndarray]]:
    """Turns `predict(variables, batch)` into a function of `(variables, inputs)` that yields one output per input.

    `predict` is compiled for one batch size, to which the last batch is padded. Batches go to the local devices
    round-robin, since sharding each batch would pad a single image to fill all of them.
    """
    compiled_predict = backend.jit(predict, inference=True)
    device_indices = itertools.cycle(range(jax.local_device_count()))
    # A CPU is fastest on single slices, which fit its cache, with a second thread to fill the gaps between operations.
    batch_size = 1 if backend.is_cpu_backend() else accelerator_batch_size

    def predict_stream(variables: PyTree, inputs: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        replicated = distributed.replicate_on_local_devices(variables)
        get_replica = cache(lambda index: jax.tree.map(lambda leaf: leaf.addressable_data(index), replicated))

        def predict_batch(batch: list[np.ndarray]) -> np.ndarray:
            padded = np.stack(batch + batch[-1:] * (batch_size - len(batch)))
            return np.asarray(compiled_predict(get_replica(next(device_indices)), padded))[: len(batch)]

        remaining = iter(inputs)
        batches = iter(lambda: list(itertools.islice(remaining, batch_size)), [])
        for first_batch in itertools.islice(batches, 1):  # runs alone, or every thread would compile
            yield from predict_batch(first_batch)
        for outputs in prefetch_map(predict_batch, batches, worker_count=2 * jax.local_device_count()):
            yield from outputs

    return predict_stream


def map_across_devices(function: Callable[[Input], Output], scans: Iterable[Input]) -> Iterator[Output]:
    """Maps `function` over `scans` in order with one thread per local device, since one image occupies one device."""
    device_count = jax.local_device_count()
    return prefetch_map(function, scans, device_count) if device_count > 1 else map(function, scans)


def map_on_host(function: Callable[[Input], Output], slices: Iterable[Input]) -> Iterator[Output]:
    """Maps host-side processing over `slices` in order.

    An accelerator needs several threads to keep it busy. On a CPU, the network already occupies the cores.
    """
    return map(function, slices) if backend.is_cpu_backend() else prefetch_map(function, slices)
