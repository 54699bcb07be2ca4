"""Evaluates predicted masks against the ground truth on each scan's native grid: by case, by patient and overall."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from covid_jax.ct.intensity import window
from covid_jax.ct.scan import Scan, Slices, Volume, hash_slice
from covid_jax.data.case import DatasetCase
from covid_jax.data.ground_truth import AnnotatedScan, read_annotated_scans
from covid_jax.data.targets import LESION, LUNG, UNKNOWN, Target
from covid_jax.evaluation import metrics
from covid_jax.evaluation.confidence_intervals import Agreement, Estimate, estimate_mean, estimate_mean_score
from covid_jax.evaluation.custom_metrics import CustomMetricScorer
from covid_jax.evaluation.metrics import ConfusionCounts, compute_mean, compute_ratio
from covid_jax.inference.postprocess import Masks
from covid_jax.inference.predictor import map_across_devices
from covid_jax.inference.segmenter import segment_lungs
from covid_jax.runs.identity import hash_json
from covid_jax.utils.progress import track_progress

PREVIEW_SIZE = 320  # pixels, on the longer side
Indices = Sequence[int]  # of the slices to score in a scan
MaskPredictor = Callable[[DatasetCase, Scan], Masks]


@dataclass(frozen=True)
class CaseScore:
    case: DatasetCase
    slice_counts: list[ConfusionCounts]  # of the lesion, for each scored slice
    class_counts: dict[str, ConfusionCounts]  # of each other class that has a ground truth and a prediction
    slice_lung_pixels: list[int]  # predicted, for each scored slice; empty without a lung output
    lung_pixels: int  # the denominator of the predicted lesion percentage
    true_lung_pixels: int  # that of the ground truth's
    surface: dict[str, float | None]  # surface metrics, for a fully annotated volume
    false_positive_ml: float | None
    slice_hashes: list[str]  # of each scored slice with its true lesion mask


@dataclass(frozen=True)
class PatientScore:
    patient: str
    source: str
    slice_count: int
    lesion_metrics: dict[str, float | None]  # overlap and surface metrics
    class_metrics: dict[str, float | None]  # `CLASS_dice` for the other classes
    custom_metrics: dict[str, float | None]
    lesion_percent: float | None
    true_lesion_percent: float | None
    lesion_pixels: int  # in the ground truth
    false_positive_pixels: int
    false_positive_ml: float | None
    content_hash: str  # identifies the scored slices and their true lesion masks

    @property
    def metrics(self) -> dict[str, float | None]:
        return self.lesion_metrics | self.class_metrics | self.custom_metrics


@dataclass(frozen=True)
class NegativePatients:
    """The count and mean false positives of the patients without a lesion, whose Dice is undefined."""

    patients: int
    false_positive_pixels: float | None
    false_positive_ml: float | None


@dataclass(frozen=True)
class ScoreSummary:
    """Metrics over a set of patients. The field names after `means` are keys of metrics.json."""

    means: dict[str, Estimate]  # lesion metrics average over the patients who have a lesion
    pooled_dice: float | None
    slice_dice: float | None
    patients: int
    slices: int
    lesion_free_slices_percent: float | None
    without_lesions: NegativePatients


@dataclass(frozen=True)
class SlicePreview:
    """A windowed slice with its boolean lesion masks, downscaled to at most `PREVIEW_SIZE`."""

    caption: str
    image: np.ndarray
    ground_truth: np.ndarray
    prediction: np.ndarray


@dataclass(frozen=True)
class SegmentationResult:
    overall: ScoreSummary
    sources: dict[str, ScoreSummary]
    patients: list[PatientScore]
    largest_lesions: dict[str, SlicePreview]  # by patient; the same slice for every model
    largest_errors: dict[str, SlicePreview]
    seconds_per_slice: float
    custom_metrics: Mapping[str, str]  # the function's name for each

    @property
    def agreement(self) -> Agreement:
        """Of the lesion's percentage of the lungs, over the patients in whom lung was found."""
        pairs = np.array([(score.lesion_percent, score.true_lesion_percent) for score in self.patients], float)
        return Agreement(*pairs[~np.isnan(pairs).any(axis=1)].T)


def evaluate_masks(
    cases: Mapping[DatasetCase, Indices | None],
    predict_masks: MaskPredictor,
    targets: Sequence[Target],
    custom_metrics: Mapping[str, str] | None = None,
    write_masks: Callable[[DatasetCase, Scan, Masks], None] | None = None,
) -> SegmentationResult:
    """Scores the `targets` that `predict_masks` returns, and passes each prediction to `write_masks`.

    `cases` maps to the slice indices to score; None is all. `custom_metrics` is the config's section of that name.
    """
    scores, seconds_per_slice, custom = [], [], CustomMetricScorer(custom_metrics or {}, cases)
    largest_lesions: dict[str, tuple[int, SlicePreview]] = {}
    largest_errors: dict[str, tuple[int, SlicePreview]] = {}

    def process_scan(annotated: AnnotatedScan) -> tuple[AnnotatedScan, Indices, Masks, CaseScore]:
        (case, scan, _), start = annotated, time.perf_counter()
        prediction = predict_masks(case, scan)
        seconds_per_slice.append((time.perf_counter() - start) / len(scan.hu))
        indices = cases[case] or range(len(scan.hu))
        return annotated, indices, prediction, _score_case(annotated, prediction, targets, indices)

    # The true lungs are read for any model, as the true percentage must not depend on it.
    results = map_across_devices(process_scan, read_annotated_scans(cases, list(dict.fromkeys([*targets, LUNG]))))
    for annotated, indices, prediction, score in track_progress(results, "scoring", len(cases)):
        scores.append(score)
        if write_masks:
            write_masks(score.case, annotated[1], prediction)
        custom.add_case(annotated, prediction[LESION.name], indices)
        lesion_areas = [counts.positive_count for counts in score.slice_counts]
        error_areas = [counts.false_positive + counts.false_negative for counts in score.slice_counts]
        for largest, areas in ((largest_lesions, lesion_areas), (largest_errors, error_areas)):
            area, index = max(zip(areas, indices, strict=True))
            if area > largest.get(score.case.patient, (-1,))[0]:
                largest[score.case.patient] = area, _create_preview(annotated, prediction, index)
    sources = sorted({case.source for case in cases})
    by_source = {name: [score for score in scores if score.case.source == name] for name in sources}
    return SegmentationResult(
        overall=_summarise_scores(scores, custom),
        sources={name: _summarise_scores(source_scores, custom) for name, source_scores in by_source.items()},
        patients=_score_patients(scores, custom),
        largest_lesions={patient: preview for patient, (area, preview) in largest_lesions.items() if area},
        largest_errors={patient: preview for patient, (_, preview) in largest_errors.items()},
        seconds_per_slice=float(np.median(seconds_per_slice)),
        custom_metrics=dict(custom_metrics or {}),
    )


def _score_case(annotated: AnnotatedScan, prediction: Masks, targets: Sequence[Target], indices: Indices) -> CaseScore:
    case, scan, ground_truth = annotated
    labels, lesion = ground_truth[LESION.name], prediction[LESION.name]

    def count_slices(target: Target, value: int) -> list[ConfusionCounts]:
        pairs = ((prediction[target.name][index], ground_truth[target.name][index]) for index in indices)
        return [ConfusionCounts.from_masks(mask == value, true == value, true != UNKNOWN) for mask, true in pairs]

    def count_lung_pixels(lung: Slices, mask: Slices) -> int:
        """Counts the annotated pixels in the union of `lung` and the lesion `mask`; none if `lung` is empty."""
        if not any(lung[z].any() for z in indices):  # a lesion would be 100% of the union
            return 0
        return int(sum(np.count_nonzero(((lung[z] == 1) | (mask[z] == 1)) & (labels[z] != UNKNOWN)) for z in indices))

    class_counts = {
        name: ConfusionCounts.pool(count_slices(target, value))
        for target in targets
        if target != LESION and target.name in ground_truth and target.name in prediction
        for value, name in enumerate(target.classes, start=1)
    }
    grid, surface = scan.grid if isinstance(scan, Volume) else None, {}
    if grid and len(indices) == len(labels) and labels.max() != UNKNOWN:
        surface = metrics.compute_surface_metrics(np.asarray(lesion).view(bool), labels.view(bool), grid.axial_affine)
    true_lung = ground_truth[LUNG.name] if LUNG.name in ground_truth else segment_lungs(scan)
    lung = prediction.get(LUNG.name, true_lung)
    lesion_counts = count_slices(LESION, 1)
    false_positive_pixels = ConfusionCounts.pool(lesion_counts).false_positive
    return CaseScore(
        case=case,
        slice_counts=lesion_counts,
        class_counts=class_counts,
        slice_lung_pixels=[int(np.count_nonzero(lung[z])) for z in indices] if LUNG.name in prediction else [],
        lung_pixels=count_lung_pixels(lung, lesion),
        true_lung_pixels=count_lung_pixels(true_lung, labels),
        surface=surface,
        false_positive_ml=false_positive_pixels * grid.mean_voxel_volume_ml if grid else None,
        slice_hashes=[hash_slice(scan.hu[z]) + hashlib.sha256(labels[z].tobytes()).hexdigest() for z in indices],
    )


def _score_patients(scores: Sequence[CaseScore], custom: CustomMetricScorer) -> list[PatientScore]:
    by_patient = defaultdict(list)
    for score in scores:
        by_patient[score.case.patient].append(score)
    classes = list(dict.fromkeys([LUNG.name, *(name for score in scores for name in score.class_counts)]))
    return [_pool_cases(case_scores, classes, custom.get_scores(name)) for name, case_scores in by_patient.items()]


def _pool_cases(scores: Sequence[CaseScore], classes: Sequence[str], custom: dict[str, float | None]) -> PatientScore:
    """Combines one patient's cases: pixel counts are pooled, and surface metrics are averaged."""
    total = ConfusionCounts.pool(counts for score in scores for counts in score.slice_counts)
    predicted, actual = (  # only cases in which lung was found count towards a percentage
        ConfusionCounts.pool(counts for score in scores if getattr(score, field) for counts in score.slice_counts)
        for field in ("lung_pixels", "true_lung_pixels")
    )
    predicted_pixels = predicted.true_positive + predicted.false_positive
    false_positive_ml = [score.false_positive_ml for score in scores if score.false_positive_ml is not None]
    class_counts = {name: [score.class_counts.get(name, ConfusionCounts()) for score in scores] for name in classes}
    surface = {name: compute_mean(score.surface.get(name) for score in scores) for name in metrics.SURFACE_METRICS}
    return PatientScore(
        patient=scores[0].case.patient,
        source=scores[0].case.source,
        slice_count=sum(len(score.slice_counts) for score in scores),
        lesion_metrics=total.compute_metrics() | surface,
        class_metrics={f"{name}_dice": ConfusionCounts.pool(counts).dice for name, counts in class_counts.items()},
        custom_metrics=custom,
        lesion_percent=compute_ratio(100 * predicted_pixels, sum(score.lung_pixels for score in scores)),
        true_lesion_percent=compute_ratio(100 * actual.positive_count, sum(score.true_lung_pixels for score in scores)),
        lesion_pixels=total.positive_count,
        false_positive_pixels=total.false_positive,
        false_positive_ml=sum(false_positive_ml) if false_positive_ml else None,
        content_hash=hash_json(sorted(value for score in scores for value in score.slice_hashes)),
    )


def _summarise_scores(scores: Sequence[CaseScore], custom: CustomMetricScorer) -> ScoreSummary:
    patients = _score_patients(scores, custom)
    positives = [patient for patient in patients if patient.lesion_pixels]
    negatives = [patient for patient in patients if not patient.lesion_pixels]
    slice_counts = [counts for score in scores for counts in score.slice_counts]
    false_positive_pixels = lung_pixels = 0  # in slices without a lesion
    for score in scores:
        for counts, slice_lung_pixels in zip(score.slice_counts, score.slice_lung_pixels, strict=False):
            if not counts.positive_count:
                false_positive_pixels += counts.false_positive
                lung_pixels += slice_lung_pixels
    means = {}
    for name in patients[0].lesion_metrics:
        values = [patient.lesion_metrics[name] for patient in positives]
        means[name] = estimate_mean_score(values, metrics.get_upper_bound(name))
    for name in patients[0].class_metrics:
        means[name] = estimate_mean_score([patient.class_metrics[name] for patient in patients])
    for name in patients[0].custom_metrics:
        means[name] = estimate_mean([patient.custom_metrics[name] for patient in patients])
    return ScoreSummary(
        means=means,
        pooled_dice=ConfusionCounts.pool(slice_counts).dice,
        slice_dice=compute_mean(counts.dice for counts in slice_counts),
        patients=len(patients),
        slices=len(slice_counts),
        lesion_free_slices_percent=compute_ratio(100 * false_positive_pixels, lung_pixels),
        without_lesions=NegativePatients(
            len(negatives),
            compute_mean(patient.false_positive_pixels for patient in negatives),
            compute_mean(patient.false_positive_ml for patient in negatives),
        ),
    )


def _create_preview(annotated: AnnotatedScan, prediction: Masks, index: int) -> SlicePreview:
    case, scan, ground_truth = annotated
    labels, lesion = ground_truth[LESION.name][index], prediction[LESION.name][index]
    size = [max(round(length * min(PREVIEW_SIZE / max(labels.shape), 1)), 1) for length in labels.shape[::-1]]
    image, labels, lesion = (
        cv2.resize(array, size, interpolation=cv2.INTER_AREA)
        for array in (window(scan.hu[index]), (labels == 1) * np.uint8(255), lesion * np.uint8(255))
    )
    caption = f"{case.name}, slice {index + 1} from the head" if len(scan.hu) > 1 else case.name
    return SlicePreview(caption, image, labels > 100, lesion > 100)
