"""Segmentation of whole scans by one trained network, or by an ensemble whose probabilities are averaged."""

import hashlib
import operator
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, reduce
from statistics import fmean

import numpy as np

from covid_jax import distributed
from covid_jax.ct.scan import Scan, Slices, Volume
from covid_jax.data.targets import LUNG, get_channel_names, get_targets
from covid_jax.errors import UserError, format_list
from covid_jax.inference.postprocess import Masks, compute_masks
from covid_jax.inference.predictor import Predictor, SliceProbabilities
from covid_jax.runs.identity import compute_experiment_id, find_differing_keys, read_experiment
from covid_jax.runs.run_directory import RunDirectory
from covid_jax.runs.validation import PostprocessParams
from covid_jax.runs.weights import BUNDLED_WEIGHTS_PATH, StepSelector, Weights, load_weights
from covid_jax.settings import load_config
from covid_jax.utils.filesystem import PathLike

ModelPaths = PathLike | Sequence[PathLike] | None  # the value of `--model`; None selects the bundled weights
MAX_CACHED_LUNG_SLICES = 30_000  # of a few kB each
_lung_cache: dict[bytes, list[bytes]] = {}  # by a hash of the scan, its compressed slices


class Segmenter:
    """An ensemble of one or more `members`. It segments the targets that all of them were trained on.

    `threshold` replaces the lesion threshold, which by default is the mean of the members' validated ones.
    """

    def __init__(self, *members: Weights, threshold: float | None = None) -> None:
        if threshold is not None and not 0 < threshold < 1:
            raise UserError(f"threshold is {threshold}. Pass a probability between 0 and 1.")
        if classifier_names := [member.name for member in members if member.is_classifier]:
            raise UserError(f"The model '{classifier_names[0]}' is a classifier, where a segmenter is needed.")
        self.targets = [
            target
            for target in get_targets(members[0].config)
            if all(target in get_targets(member.config) and target.name in member.validation.cuts for member in members)
        ]
        self.segments_lungs = LUNG in self.targets
        self.postprocess_params = {
            target.name: _average_params([member.validation.cuts[target.name] for member in members])
            for target in self.targets
        }
        if threshold is not None:
            self.postprocess_params["lesion"] = replace(self.postprocess_params["lesion"], threshold=threshold)
        self.is_synthetic = any(member.is_synthetic for member in members)
        self.training_data_index = reduce(operator.or_, (member.training_data_index for member in members))
        self.name, self.model_id = _get_name_and_id(members)
        self._networks = [
            (Predictor(member.config), distributed.replicate_on_local_devices(member.variables)) for member in members
        ]

    def __call__(self, scan: Scan, probability_output: Slices | None = None) -> Masks:
        """Returns the masks of `scan` by target name, as they are delivered and scored: the lesion lies in the lungs.

        A model without a lung output uses the bundled model's lungs. `probability_output`, such as
        `scan.create_empty_mask()`, is filled with the uint8 lesion probability, which is 0 outside the lungs.
        """
        probabilities, masks = self.predict_probabilities(scan), {}
        if not self.segments_lungs:
            masks[LUNG.name] = segment_lungs(scan)
            probabilities = restrict_to_lungs(probabilities, masks[LUNG.name])
        if probability_output is not None:
            probabilities = _copy_lesion_probability(probabilities, probability_output)
        masks |= compute_masks(scan, probabilities, self.targets, self.postprocess_params)
        if probability_output is not None:
            for probability, lung in zip(probability_output, masks[LUNG.name], strict=True):
                probability *= lung
        return masks

    def predict_own_masks(self, scan: Scan) -> Masks:
        """Returns the masks of `targets` without the bundled model's lungs, so that a classifier's input is fixed."""
        return compute_masks(scan, self.predict_probabilities(scan), self.targets, self.postprocess_params)

    def predict_probabilities(self, scan: Scan) -> Iterator[SliceProbabilities]:
        """Yields each slice's probabilities, averaged over the members."""
        streams = (predictor(variables, scan) for predictor, variables in self._networks)
        for first, *others in zip(*streams, strict=True):
            for name in get_channel_names(self.targets) if others else ():
                mean = np.mean([output.by_class[name] for output in (first, *others)], axis=0, dtype=np.float32)
                first.by_class[name] = np.rint(mean).astype(np.uint8)
            yield first


def load_ensemble_weights(
    models: ModelPaths, step: StepSelector = None, config: PathLike | None = None
) -> list[Weights]:
    """Loads the distinct weights that `models` name: run directories, exported files or sweep directories.

    A sweep directory expands to its folds and seeds. `step` selects each run's checkpoint, and `config` is the file
    that registers a custom network.
    """
    if config:
        load_config(str(config))
    paths = [models] if isinstance(models, str | os.PathLike) else models or [BUNDLED_WEIGHTS_PATH]
    members = [load_weights(run, step) for path in paths for run in _expand_sweep(path)]
    return list({member.model_id: member for member in members}.values())


def segment_lungs(scan: Scan) -> Slices:
    """Returns the bundled model's binary lung mask, for models and data sets that have none.

    Masks are cached in memory by content, since every validation, fold and seed asks for the same scans again.
    """
    digest = hashlib.sha256(scan.grid.axial_affine.tobytes() if isinstance(scan, Volume) else b"")
    for hu in scan.hu:
        digest.update(repr(hu.shape).encode() + hu.tobytes())
    if cached := _lung_cache.get(digest.digest()):
        lung = scan.create_empty_mask()
        for mask, compressed in zip(lung, cached, strict=True):
            mask[:] = np.frombuffer(zlib.decompress(compressed), np.uint8).reshape(mask.shape)
        return lung
    lung = _load_bundled_segmenter()(scan)[LUNG.name]
    if sum(map(len, list(_lung_cache.values()))) < MAX_CACHED_LUNG_SLICES:  # eviction would defeat cyclic access
        _lung_cache[digest.digest()] = [zlib.compress(mask.tobytes(), 1) for mask in lung]
    return lung


def restrict_to_lungs(probabilities: Iterable[SliceProbabilities], lung: Slices) -> Iterator[SliceProbabilities]:
    """Zeroes each slice's lesion probability outside the binary mask `lung`."""
    for slice_probabilities, mask in zip(probabilities, lung, strict=True):
        slice_probabilities.by_class["lesion"] *= mask
        yield slice_probabilities


@cache
def _load_bundled_segmenter() -> Segmenter:
    return Segmenter(load_weights())


def _expand_sweep(path: PathLike) -> Sequence[PathLike]:
    directory = RunDirectory(path)
    if directory.exists() or not (runs := [run for run in directory.list_subdirectories() if run.exists()]):
        return [path]
    descriptions = list(map(read_experiment, runs))
    if len(set(map(compute_experiment_id, descriptions))) > 1:
        raise UserError(
            f"{path} contains runs of several configs or data sets, which differ in "
            f"{format_list(find_differing_keys(*descriptions))}. Pass each run as a --model."
        )
    return [run.path for run in runs]


def _get_name_and_id(members: Sequence[Weights]) -> tuple[str, str]:
    if len(members) == 1:
        return members[0].name, members[0].model_id
    name = f"{'+'.join(sorted({member.name for member in members}))} ensemble of {len(members)}"
    member_ids = repr(sorted(member.model_id for member in members))
    return name, f"{name} {hashlib.sha256(member_ids.encode()).hexdigest()[:12]}"


def _average_params(member_params: Sequence[PostprocessParams]) -> PostprocessParams:
    """With the mean threshold, a pixel is foreground where the members on average exceed their own thresholds."""
    if len(member_params) == 1:
        return member_params[0]
    least_strict = min(member_params, key=lambda params: (params.speck, params.threshold))
    return replace(least_strict, threshold=fmean(params.threshold for params in member_params), sweep=())


def _copy_lesion_probability(
    probabilities: Iterable[SliceProbabilities], output: Slices
) -> Iterator[SliceProbabilities]:
    for slice_probabilities, output_slice in zip(probabilities, output, strict=True):
        output_slice[:] = slice_probabilities.by_class["lesion"]
        yield slice_probabilities
