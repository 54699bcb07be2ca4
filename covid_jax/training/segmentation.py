"""Stage 1: the setup and validation of a segmenter, trained with or without a discriminator."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np
from jax import Array
from ml_collections import ConfigDict

from covid_jax import distributed, models
from covid_jax.backend import PyTree
from covid_jax.ct.preprocess import Preprocessing
from covid_jax.ct.scan import Scan
from covid_jax.data.augmentation import Augmentation
from covid_jax.data.cache import PreparedDataset, prepare_segmentation_slices
from covid_jax.data.case import DatasetCase
from covid_jax.data.example import Example
from covid_jax.data.ground_truth import AnnotatedScan, read_annotated_scans
from covid_jax.data.sources import filter_annotated_cases, find_cases
from covid_jax.data.splits.assignment import check_lesions_present
from covid_jax.data.targets import KINDS, LUNG, UNKNOWN, Target, get_targets
from covid_jax.evaluation import threshold
from covid_jax.evaluation.metrics import ConfusionCounts
from covid_jax.evaluation.predictions import SavedPredictions
from covid_jax.evaluation.segmentation import SegmentationResult, evaluate_masks
from covid_jax.inference.postprocess import collect_probability_maps, compute_masks, has_tuned_threshold
from covid_jax.inference.predictor import Predictor, SliceProbabilities, map_across_devices
from covid_jax.inference.segmenter import Segmenter, restrict_to_lungs, segment_lungs
from covid_jax.runs.run_directory import RunDirectory
from covid_jax.runs.validation import PostprocessParams, ValidationResult
from covid_jax.runs.weights import Weights
from covid_jax.training import setup
from covid_jax.training.augmentation import augment_example
from covid_jax.training.fine_tuning import BaselineGate, add_pseudo_labels, create_warm_start, prepare_parent_weights
from covid_jax.training.input_pipeline import TrainingSet, build_segmentation_features, create_example_reader
from covid_jax.training.loop import TrainingSpec
from covid_jax.training.planning import plan_patches
from covid_jax.training.target_checks import check_targets_labelled
from covid_jax.training.tasks import TASKS
from covid_jax.utils.concurrency import Result, prefetch_map

SINGLE_SLICE_PROBABILITY = 0.15  # that a 2.5D example repeats its centre slice, as a single image does
ScanPrediction = tuple[int, Sequence[int], Result, dict[str, np.ndarray]]  # patient, slices, prediction, ground truth


def set_up_segmentation(config: ConfigDict, run: RunDirectory) -> setup.ExperimentSetup:
    """Prepares and splits `config.data.source`, and builds the task, validator and test function of a segmenter."""
    network, targets, options = models.build(config), get_targets(config), config.data
    cases = find_cases(options.source, options.lesion_values, options.to_hu, targets, orientation=options.orientation)
    cases, notes = filter_annotated_cases("mask", cases)
    if not run.exists() and not config.start_from:  # before the slow preparation; a lesion mask may hold the kinds
        check_targets_labelled(config, {KINDS.name}.union(*(case.masks for case in cases)))
    data = prepare_segmentation_slices(cases, Preprocessing(**config.preprocess), targets)
    has_lesion = np.array([metadata.lesion_pixels > 0 for metadata in data.metadata])
    splits = setup.assign_run_splits(config, run, data, has_lesion, notes)
    check_lesions_present(has_lesion, splits)
    validation_slices, test_slices = (_group_slices(data, splits == name) for name in ("val", "test"))
    if config.get("patch"):
        plan_patches(config, run, data)
    parent = prepare_parent_weights(config, run, data, splits)
    baseline = parent if config.train.fine_tune else None
    classes = {name for index in np.flatnonzero(splits == "train").tolist() for name in data.classes[index]}
    labelled = {target.name for target in targets if target.classes[0] in classes}
    labelled.update(baseline.validation.cuts if baseline else ())
    if not run.exists():  # an existing run may finish
        check_targets_labelled(config, labelled)
    trained_targets = [target for target in targets if target.name in labelled and config.loss.get(target.name, 1)]

    def evaluate_weights(weights: Weights) -> SegmentationResult:
        segmenter = Segmenter(weights)
        arguments = test_slices, lambda _, scan: segmenter(scan), segmenter.targets
        if weights is baseline:  # scored only for the gain in Dice
            return evaluate_masks(*arguments)
        saved = SavedPredictions.create(run.predictions, test_slices, segmenter.targets, options, "test")
        return evaluate_masks(*arguments, config.get("custom_metrics"), saved.write_masks)

    labelled_data = add_pseudo_labels(data, baseline, targets) if baseline else data
    train_set = create_training_set(config, labelled_data, *setup.weight_train_slices(config, data, splits, has_lesion))
    validator = SegmentationValidator(validation_slices, trained_targets, Predictor(config), config.speck_ml or 0.0)
    gate = BaselineGate(baseline, validator.compute_patient_scores) if baseline else None
    warm_start = create_warm_start(config, network, parent)
    spec = TrainingSpec(TASKS[config.task](config), train_set, validator.validate, warm_start, gate)
    return setup.ExperimentSetup(spec, setup.build_split_entries(data, splits), evaluate_weights, notes, parent)


def create_training_set(
    config: ConfigDict, data: PreparedDataset, indices: np.ndarray, sampling_weights: np.ndarray
) -> TrainingSet:
    """Returns the slices of `data` at `indices` as a segmenter's input. Stacks contain no other slices."""
    targets, augmentation = get_targets(config), Augmentation(**config.augment)
    preprocessing = Preprocessing(**config.preprocess)
    read_example = create_example_reader(data, targets, weighted=config.loss.weight_map)
    if patch := config.get("patch"):
        augmentation, sample_offsets = replace(augmentation, crop=patch.size), partial(_sample_patch_offsets, patch)
    else:
        sample_offsets = partial(_sample_channel_offsets, preprocessing)
    is_stacked, find_stack = bool(patch or preprocessing.slice_offsets_mm), data.create_stack_finder(indices)

    def read_slice(index: int) -> PyTree:
        return read_example(index), np.float32(np.nan_to_num(data.metadata[index].position_mm))

    def transform_slices(arrays: tuple[Example, Array], key: Array) -> dict[str, Array]:
        example, positions_mm = arrays
        example = augment_example(augmentation, example, key, positions_mm if is_stacked else None)
        return build_segmentation_features(example, targets, is_3d=bool(patch))

    def sample_stack(index: int, rng: np.random.Generator) -> np.ndarray:
        offsets_mm = sample_offsets(rng)
        if augmentation.flip:  # an array's slices may be in either order
            offsets_mm *= rng.choice([-1, 1])
        return find_stack(index, offsets_mm / rng.uniform(*augmentation.zoom))

    return TrainingSet(indices, sampling_weights, read_slice, transform_slices, sample_stack if is_stacked else None)


def _sample_channel_offsets(preprocessing: Preprocessing, rng: np.random.Generator) -> np.ndarray:
    """Returns the offsets in mm of a 2.5D example's slices from the sampled slice."""
    return np.array(preprocessing.channel_offsets_mm) * (rng.random() >= SINGLE_SLICE_PROBABILITY)


def _sample_patch_offsets(patch: ConfigDict, rng: np.random.Generator) -> np.ndarray:
    """Returns the offsets in mm of a 3D patch's slices from the sampled slice, which lies anywhere in the patch."""
    return (np.arange(patch.depth) - rng.integers(patch.depth)) * patch.spacing_mm


def _group_slices(data: PreparedDataset, is_selected: np.ndarray) -> dict[DatasetCase, list[int]]:
    """Maps each case to the indices, within its scan, of its selected slices."""
    indices = np.flatnonzero(is_selected)
    groups = data.group_by_case(indices)
    return {case: [data.slice_indices[index] for index in indices[positions]] for case, positions in groups.items()}


@dataclass(frozen=True)
class SegmentationValidator:
    """Scores a segmenter at each scan's native resolution. The cases are sharded among the processes."""

    slices_by_case: Mapping[DatasetCase, Sequence[int]]
    targets: Sequence[Target]  # those that are trained
    predictor: Predictor
    min_component_ml: float

    def validate(self, variables: PyTree) -> ValidationResult:
        """Tunes each target's threshold and minimum component size by grid search. The score is their mean Dice."""
        names = [target.name for target in filter(has_tuned_threshold, self.targets)]
        grid_shape = len(threshold.THRESHOLDS), len(threshold.MIN_COMPONENT_SIZES), len(threshold.COLUMNS)
        counts = np.zeros((len(names), len(self._patient_indices), *grid_shape))
        predictions = self._predict_local_scans(variables, self.targets, collect_probability_maps)
        jobs = (
            ((target, patient), maps.probabilities[name][index], maps.transforms[index], ground_truth[name][index])
            for patient, slice_indices, maps, ground_truth in predictions
            for target, name in enumerate(names)
            if name in ground_truth
            for index in slice_indices
        )
        for position, slice_counts in prefetch_map(lambda job: (job[0], threshold.count_sweep_pixels(*job[1:])), jobs):
            counts[position] += slice_counts
        params, dice_scores = {target.name: PostprocessParams() for target in self.targets}, []
        for name, target_counts in zip(names, distributed.all_gather(counts).sum(axis=0), strict=True):
            if target_counts[..., threshold.GROUND_TRUTH].any():
                best_params, dice = threshold.select_postprocess_params(target_counts)
                params[name] = replace(best_params, speck_ml=self.min_component_ml)
                dice_scores.append(dice)
        return ValidationResult(fmean(dice_scores), cuts=params)

    def compute_patient_scores(self, variables: PyTree, result: ValidationResult) -> np.ndarray:
        """Returns each patient's lesion Dice under `result.cuts`; without lesions, 1 minus a false positive penalty."""
        targets = [target for target in self.targets if target.name in result.cuts]
        counts = np.zeros((len(self._patient_indices), 4))
        postprocess = partial(compute_masks, params=result.cuts)
        for patient, slice_indices, masks, ground_truth in self._predict_local_scans(variables, targets, postprocess):
            for index in slice_indices:
                prediction, labels = masks["lesion"][index], ground_truth["lesion"][index]
                counts[patient] += ConfusionCounts.from_masks(prediction == 1, labels == 1, labels != UNKNOWN)
        scores = []
        for total in map(ConfusionCounts._make, distributed.all_gather(counts).sum(axis=0)):
            penalty = threshold.FALSE_POSITIVE_PENALTY * total.false_positive / sum(total)
            scores.append(total.dice if total.positive_count else max(1 - penalty, 0))
        return np.array(scores)

    @property
    def _patient_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(dict.fromkeys(case.patient for case in self.slices_by_case))}

    def _predict_local_scans(
        self,
        variables: PyTree,
        targets: Sequence[Target],
        postprocess: Callable[[Scan, Iterator[SliceProbabilities], Sequence[Target]], Result],
    ) -> Iterator[ScanPrediction[Result]]:
        patient_indices, variables = self._patient_indices, distributed.replicate_on_local_devices(variables)

        def predict_scan(annotated: AnnotatedScan) -> ScanPrediction[Result]:
            case, scan, ground_truth = annotated
            probabilities = self.predictor(variables, scan)
            if LUNG not in targets:  # as in `Segmenter`
                probabilities = restrict_to_lungs(probabilities, segment_lungs(scan))
            prediction = postprocess(scan, probabilities, targets)
            return patient_indices[case.patient], self.slices_by_case[case], prediction, ground_truth

        local_cases = distributed.shard_by_process(list(self.slices_by_case))
        return map_across_devices(predict_scan, read_annotated_scans(local_cases, self.targets))
