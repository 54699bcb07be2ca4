"""Initialization from trained weights, and fine-tuning of a parent model (`config.start_from`).

Pseudo-labels preserve the outputs that the new data does not annotate, and the parent remains the best checkpoint
unless the fine-tuned weights are significantly better.
"""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import flax.linen as nn
import jax
import numpy as np
from ml_collections import ConfigDict

from covid_jax import distributed, models
from covid_jax.backend import PyTree
from covid_jax.ct.preprocess import Preprocessing
from covid_jax.data.cache import PreparedDataset
from covid_jax.data.case import DatasetCase
from covid_jax.data.example import Example
from covid_jax.data.splits.leakage import find_leaking_patients
from covid_jax.data.targets import Target, get_channel_names, get_targets
from covid_jax.errors import UserError, format_list
from covid_jax.evaluation.confidence_intervals import MIN_PATIENT_COUNT
from covid_jax.inference.predictor import Predictor
from covid_jax.models.layers import LESION_PRIOR_LOGIT
from covid_jax.models.pretrained import load_pretrained_weights
from covid_jax.runs.checkpoints import list_checkpoints
from covid_jax.runs.run_directory import RunDirectory
from covid_jax.runs.validation import ValidationResult
from covid_jax.runs.weights import Weights, load_weights
from covid_jax.settings import flatten_config
from covid_jax.training.tasks.task import init_variables

log = logging.getLogger(__name__)
LEARNING_RATE_SCALE = 0.1  # relative to the config's learning rate for training from scratch
PSEUDO_LABEL_CACHE_SIZE = 2048  # slices, for a dataset that is streamed
PSEUDO_LABEL_SCAN_CACHE_SIZE = 32  # scans, which a 3D network predicts whole
MIN_GAIN_STDDEV = 0.03  # typical standard deviation over patients of the score difference between two models


def load_parent_weights(config: ConfigDict, run: RunDirectory) -> Weights | None:
    """Returns the run's copy of the parent model, else `config.start_from` until the first checkpoint, else None."""
    if run.initial_weights.exists():
        return load_weights(run.initial_weights)
    if not config.start_from or list_checkpoints(run.latest_checkpoints):
        return None
    return load_weights(None if config.start_from == "bundled" else config.start_from)


def inherit_parent_config(config: ConfigDict, parent: Weights, overridden_keys: Collection[str]) -> None:
    """Copies the network, preprocessing and targets of `parent` into `config`, and lowers the learning rate."""
    values, parent_values = flatten_config(config.to_dict()), flatten_config(parent.config)
    if values["model.name"] != parent_values["model.name"]:
        return  # prepare_parent_weights reports the mismatch
    prefixes = ("model.", "preprocess.", "data.input")
    changes = {key: parent_values.get(key) for key in values | parent_values if key.startswith(prefixes)}
    if not parent.is_classifier:
        loss_keys = (f"loss.{target.name}" for target in get_targets(parent.config)[1:])
        changes |= {key: parent_values[key] for key in loss_keys if values.get(key) is None}
        changes |= {key: value for key, value in parent_values.items() if key.startswith("classes.")}
        if values.get("preprocess.slice_offsets_mm"):  # a config may add input channels
            del changes["preprocess.slice_offsets_mm"]
    changes = {key: tuple(value) if isinstance(value, list) else value for key, value in changes.items()}
    changes["optimizer.rate"] = float(f"{LEARNING_RATE_SCALE * config.optimizer.rate:.6g}")
    changes = {key: value for key, value in changes.items() if key not in overridden_keys and value != values.get(key)}
    with config.unlocked():
        for key, value in changes.items():
            section, name = key.split(".")
            config.update({section: {name: value}})
    if changes:
        log.info(f"For fine-tuning: {', '.join(f'{key}={value}' for key, value in changes.items())}.")


def prepare_parent_weights(
    config: ConfigDict, run: RunDirectory, data: PreparedDataset, splits: np.ndarray
) -> Weights | None:
    """Returns the parent model, if any, adapted to the channels of `config`. Rejects another network and leakage."""
    if (parent := load_parent_weights(config, run)) is None:
        return None
    if parent.config["model"] != config.model.to_dict():
        raise UserError(
            f"start_from holds the network {parent.config['model']}, and this config has {config.model.to_dict()}. "
            f"Use the config that it was trained with, {parent.name}."
        )
    if patients := find_leaking_patients(parent.training_data_index, data.cases, data.fingerprints, splits):
        raise UserError(
            f"The model in start_from has already seen these validation or test patients: {format_list(patients)}. "
            "Move them to the train split or, if they are different people, give them other ids."
        )
    if parent.is_classifier:
        return parent
    target_names = {target.name for target in get_targets(config)}
    params = {name: value for name, value in parent.validation.cuts.items() if name in target_names}
    variables, validation = _remap_channels(parent, config), replace(parent.validation, cuts=params)
    return replace(parent, variables=variables, config=config.to_dict(), validation=validation)


def _remap_channels(parent: Weights, config: ConfigDict) -> PyTree:
    """Reorders the input and output channels of `parent` for `config`.

    A new channel gets a zero kernel, so that the outputs are unchanged, and a new class gets the prior as its bias.
    A dropped neighbour is replaced by the centre slice, as it is for a single image.
    """
    old_names, new_names = get_channel_names(get_targets(parent.config)), get_channel_names(get_targets(config))
    old_offsets, new_offsets = (list(each["preprocess"]["slice_offsets_mm"] or ()) for each in (parent.config, config))

    def trace_shapes(input_count: int, output_count: int) -> PyTree:
        network = models.build(parent.config)
        network = network if output_count == len(old_names) else network.clone(outputs=output_count)
        slice_axis = [patch["depth"]] if (patch := parent.config.get("patch")) else []
        image = np.zeros((1, *slice_axis, config.preprocess.size, config.preprocess.size, input_count), np.float32)
        return jax.eval_shape(partial(init_variables, network), jax.random.key(0), image)

    # The input and output axes are those whose length changes when the network gets one more input or output.
    variables, input_count = parent.variables, 1 + len(old_offsets)
    if old_offsets != new_offsets:
        wider = trace_shapes(input_count + 1, len(old_names))
        input_axes = jax.tree.map(_find_changed_axes, parent.variables, wider)
        is_dropped = np.isin(old_offsets, new_offsets, invert=True)
        variables = jax.tree.map(partial(_add_to_centre_channel, is_dropped), variables, input_axes)
        variables = jax.tree.map(partial(_remap_axes, old_offsets, new_offsets, 0.0), variables, input_axes)
    if old_names != new_names:
        output_axes = jax.tree.map(_find_changed_axes, parent.variables, trace_shapes(input_count, len(old_names) + 1))
        variables = jax.tree.map(partial(_remap_axes, old_names, new_names, LESION_PRIOR_LOGIT), variables, output_axes)
    return variables


def _find_changed_axes(array: np.ndarray, other: jax.ShapeDtypeStruct) -> np.ndarray:
    return np.flatnonzero(np.not_equal(array.shape, other.shape))


def _add_to_centre_channel(is_selected: np.ndarray, array: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Adds the selected neighbour channels, which are the last along `axes`, to the channel before them."""
    array = np.array(array)
    for axis in axes:
        channels = np.moveaxis(array, axis, 0)[-1 - len(is_selected) :]
        channels[0] += channels[1:][is_selected].sum(axis=0)
    return array


def _remap_axes(
    old_keys: Sequence[object], new_keys: Sequence[object], bias: float, array: np.ndarray, axes: np.ndarray
) -> np.ndarray:
    """Reorders the last channels along `axes` from `old_keys` to `new_keys`. New ones are 0, or `bias` in a vector."""
    for axis in axes:
        start = array.shape[axis] - len(old_keys)
        indices = [*range(start), *(start + old_keys.index(key) if key in old_keys else -1 for key in new_keys)]
        new_channel = np.full_like(array.take([0], axis), bias if array.ndim == 1 else 0)
        array = np.concatenate([array, new_channel], axis).take(indices, axis)
    return array


def create_warm_start(
    config: ConfigDict, network: nn.Module, parent: Weights | None
) -> Callable[[PyTree], PyTree] | None:
    """Returns a function from initialized variables to those of `parent` or `config.pretrained`, or None."""
    if parent:
        return partial(_replace_variables, parent.variables)
    return partial(load_pretrained_weights, network, config.pretrained) if config.get("pretrained") else None


def _replace_variables(trained: PyTree, initialized: PyTree) -> PyTree:
    if jax.tree.map(np.shape, trained) != jax.tree.map(np.shape, initialized):
        raise UserError("The model in start_from has another input shape. Use its data.input and preprocess.size.")
    return trained


def add_pseudo_labels(data: PreparedDataset, parent: Weights, targets: Sequence[Target]) -> PreparedDataset:
    """Fills in missing masks with the probabilities of `parent`, so that fine-tuning does not forget those targets."""
    predictor, channel_names = Predictor(parent.config), get_channel_names(targets)
    variables = distributed.replicate_on_local_devices(parent.variables)
    trained_targets = [target for target in targets if target.name in parent.validation.cuts]
    find_stack = data.create_stack_finder(range(len(data.cases)))
    offsets_mm = Preprocessing(**parent.config["preprocess"]).channel_offsets_mm

    @lru_cache(PSEUDO_LABEL_SCAN_CACHE_SIZE)
    def predict_scan(case: DatasetCase) -> list[np.ndarray]:
        indices = [index for index, other in enumerate(data.cases) if other is case]
        positions_mm = np.array([data.metadata[index].position_mm for index in indices])
        return list(predictor.predict_series(variables, (data.read(index).image for index in indices), positions_mm))

    def predict_slice(index: int) -> np.ndarray:
        if predictor.is_3d:
            return predict_scan(data.cases[index])[data.slice_indices[index]]
        stack = np.dstack([data.read(int(other)).image for other in find_stack(index, offsets_mm)])
        return next(predictor.predict_images(variables, [stack]))

    @lru_cache(PSEUDO_LABEL_CACHE_SIZE)
    def read_example(index: int) -> Example:
        example = data.read(index)
        if not (missing_targets := [target for target in trained_targets if target.classes[0] not in example.masks]):
            return example
        probabilities, masks = predict_slice(index), dict(example.masks)
        for target in missing_targets:
            scale = masks[target.parent] / 255 if target.partitions_parent and target.parent else 1
            for name in target.classes:
                masks[name] = (scale * probabilities[..., channel_names.index(name)]).astype(np.uint8)
        return example._replace(masks=masks)

    classes = [[*names, *get_channel_names(trained_targets)] for names in data.classes]
    return replace(data, read=read_example, classes=classes)


@dataclass
class BaselineGate:
    """Admits fine-tuned weights as the best checkpoint only if they beat `baseline` on the validation patients."""

    baseline: Weights
    compute_patient_scores: Callable[[PyTree, ValidationResult], np.ndarray]  # higher is better

    @cached_property
    def _baseline_scores(self) -> np.ndarray:
        return self.compute_patient_scores(self.baseline.variables, self.baseline.validation)

    def validate_baseline(self) -> ValidationResult:
        return replace(self.baseline.validation, score=float(self._baseline_scores.mean()), step=0)

    def compare_with_baseline(self, variables: PyTree, result: ValidationResult) -> tuple[ValidationResult, bool]:
        """Returns `result` with the mean patient score, and whether the gain over the baseline is significant."""
        if len(self._baseline_scores) < MIN_PATIENT_COUNT:  # a threshold tuned on so few patients would overfit
            result = replace(result, cuts={**result.cuts, **self.baseline.validation.cuts})
        scores = self.compute_patient_scores(variables, result)
        return replace(result, score=float(scores.mean())), is_significant_gain(scores - self._baseline_scores)


def is_significant_gain(gains: np.ndarray) -> bool:
    """Applies a one-sided z-test at 5% to per-patient `gains`. Too few patients give no usable standard deviation."""
    stddev = MIN_GAIN_STDDEV if len(gains) < MIN_PATIENT_COUNT else max(gains.std(ddof=1), MIN_GAIN_STDDEV)
    return bool(gains.mean() > 1.645 * stddev / len(gains) ** 0.5)
