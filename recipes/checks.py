"""Computes the model card's figures: Dice, volume bias, kinds, false positives, robustness and routine chests.

usage: python -m recipes.checks MODEL LESIONS VOLUMES SPLIT [--external SOURCE] [--chests SOURCE [--folds RUN...]]
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from covid_jax import runtime
from covid_jax.ct.scan import LEFT, Grid, Scan, Volume
from covid_jax.data.case import DatasetCase
from covid_jax.data.sources import find_cases
from covid_jax.data.targets import EFFUSION, KINDS, LESION, LUNG
from covid_jax.evaluation.metrics import ConfusionCounts
from covid_jax.inference.model import Model
from covid_jax.inference.segmenter import Segmenter
from covid_jax.quantification import morphology
from covid_jax.quantification.lungs import label_sides
from covid_jax.runs.weights import load_weights
from recipes.chest_checks import report_chests
from recipes.labelled_volumes import LabelledVolume, average_slices

THRESHOLDS_HU = range(-700, 1, 25)  # candidates for the boundary between ground glass and consolidation
AIR_HU, TISSUE_HU = -1000, 40


def report_overlap(segmenter: Segmenter, cases: Sequence[DatasetCase], title: str) -> None:
    """Prints the means over patients of lesion Dice, lesion volume ratio and lung Dice, and the false effusion."""
    counts: dict[str, dict[str, list[ConfusionCounts]]] = defaultdict(lambda: defaultdict(list))  # by target, patient
    effusion_pixels = lung_pixels = 0
    for case in cases:
        ground_truth = case.read_ground_truth(scan := case.read_scan(), [LESION, LUNG]).masks
        prediction = _predict_masks(segmenter, scan)
        for name, labels in ground_truth.items():
            expected = (labels | ground_truth[LESION.name]) > 0  # the lungs include their lesions
            counts[name][case.patient].append(ConfusionCounts.from_masks(prediction[name] > 0, expected))
        effusion_pixels += int(np.count_nonzero(prediction.get(EFFUSION.name, 0)))
        lung_pixels += int(np.count_nonzero(prediction[LUNG.name]))
    lesion, lung = (list(map(ConfusionCounts.pool, counts[target.name].values())) for target in (LESION, LUNG))
    dice = np.array([patient.dice for patient in lesion], float)
    ratios = [(patient.true_positive + patient.false_positive) / patient.positive_count for patient in lesion]
    print(f"{title}: lesion Dice {np.mean(dice):.3f} of", np.round(dice, 3))
    print(f"  lesion volume over the ground truth's: {np.mean(ratios):.2f} of", np.round(ratios, 2))
    print(f"  effusion: {effusion_pixels / lung_pixels:.2%} of the lungs' size")
    if lung:
        print(f"  lung Dice: {np.mean([patient.dice for patient in lung]):.3f}")


def report_kinds(segmenter: Segmenter, cases: Sequence[DatasetCase], split: str) -> None:
    """Prints the kinds' Dice against a baseline that thresholds the predicted lesion."""
    kind_counts: dict[object, list[list[ConfusionCounts]]] = defaultdict(list)  # by split and threshold or None
    for case in (case for case in cases if case.split in {"val", split}):
        ground_truth = case.read_ground_truth(scan := case.read_scan(), [LESION, KINDS]).masks
        prediction = _predict_masks(segmenter, scan)
        if "kinds" in ground_truth and "kinds" in prediction:
            smoothed = np.stack([cv2.GaussianBlur(hu.astype(np.float32), (0, 0), 2) for hu in scan.hu])
            baselines = {hu: prediction["lesion"] * (1 + (smoothed > hu)) for hu in THRESHOLDS_HU}
            for threshold, labels in [*baselines.items(), (None, prediction["kinds"])]:
                counts = [ConfusionCounts.from_masks(labels == kind, ground_truth["kinds"] == kind) for kind in (1, 2)]
                kind_counts[case.split, threshold].append(counts)

    def compute_dice(split: str, threshold: int | None) -> np.ndarray:
        counts_by_kind = zip(*kind_counts[split, threshold], strict=True)
        return np.array([ConfusionCounts.pool(counts).dice for counts in counts_by_kind])

    if kind_counts:
        best_hu = max(THRESHOLDS_HU, key=lambda hu: compute_dice("val", hu).sum())
        dice, baseline_dice = compute_dice(split, None).round(3), compute_dice(split, best_hu).round(3)
        print(f"Pooled Dice of the kinds: {dice}; with a threshold at {best_hu} HU: {baseline_dice}")


def report_false_positives(segmenter: Segmenter, scan: Volume, lesion: np.ndarray) -> None:
    """Prints what is predicted in the slices at least 5 mm from the ground-truth `lesion`, in thin and thick slices."""
    for thickness_mm in (0, 8):
        count = max(round(thickness_mm / scan.grid.spacing[0]), 1)
        resliced = _reslice_scan(scan, count, count)
        near_lesion = np.convolve(lesion.any(axis=(1, 2)), np.ones(2 * round(5 / scan.grid.spacing[0]) + 1), "same")
        is_negative = average_slices(100 * near_lesion, count, count) == 0
        masks = {name: mask[is_negative] for name, mask in _predict_masks(segmenter, resliced).items()}
        grid = resliced.grid
        component_count = len(morphology.compute_component_volumes(masks["lesion"], grid.voxel_volumes_ml[is_negative]))
        print(
            f"Lesion-free at {grid.spacing[0]:g} mm: {100 * masks['lesion'].sum() / masks['lung'].sum():.3f}% "
            f"of {masks['lung'].sum() * grid.mean_voxel_volume_ml:.0f} ml, in {component_count} lesions"
        )


def report_lung_robustness(segmenter: Segmenter, scan: Volume) -> None:
    """Prints the change in predicted lung volume with slice thickness, spacing, field of view and rotation."""

    def predict_lung_ml(volume: Volume) -> float:
        return _predict_masks(segmenter, volume)["lung"].sum() * volume.grid.mean_voxel_volume_ml

    count_5mm, count_10mm = (round(mm / scan.grid.spacing[0]) for mm in (5, 10))
    thick, (height, width) = _reslice_scan(scan, count_5mm, count_5mm), scan.hu.shape[1:]
    margin = round(700 / scan.grid.spacing[2] - width) // 2
    padded = np.pad(thick.hu, ((0, 0), (margin + (width - height) // 2,) * 2, (margin,) * 2), constant_values=AIR_HU)
    rotation = cv2.getRotationMatrix2D((padded.shape[2] / 2, padded.shape[1] / 2), 40, 1)
    rotated = np.stack([cv2.warpAffine(hu, rotation, hu.shape[::-1], borderValue=(AIR_HU,)) for hu in padded])
    variants = {
        "5 mm slices": thick,
        "10 mm slices": _reslice_scan(scan, count_10mm, count_10mm),
        "a thin slice every 10 mm": _reslice_scan(scan, 1, count_10mm),
        "a 700 mm field of view": _replace_voxels(thick, padded),
        "rotated by 40 degrees": _replace_voxels(thick, rotated),
    }
    baseline_ml = predict_lung_ml(scan)
    changes = (f"{name} {predict_lung_ml(variant) / baseline_ml - 1:+.1%}" for name, variant in variants.items())
    print("Lung volume:", "; ".join(changes))


def report_synthetic_lesions(segmenter: Segmenter, scan: Volume) -> None:
    """Prints predicted and true involvement for uniform, sharp-edged lesions. Shares no code with the augmentation."""
    scan = _reslice_scan(scan, 1, round(8 / scan.grid.spacing[0]))
    baseline = _predict_masks(segmenter, scan)
    sides = np.asarray(label_sides(baseline["lung"], scan))
    for name, region, opacity in _generate_lesions(sides):
        noise = np.random.default_rng(0).normal(0, 25 * opacity, region.shape)
        hu = scan.hu + region * (opacity * (TISSUE_HU - scan.hu) + noise)
        prediction = _predict_masks(segmenter, _replace_voxels(scan, hu.astype(np.int16)))
        lung_size, expected = prediction["lung"].sum(), (region | baseline["lesion"])[sides > 0].mean()
        predicted, lung_change = prediction["lesion"].sum() / lung_size, lung_size / (sides > 0).sum() - 1
        print(f"{name}: {predicted:.0%} for {expected:.0%}, lung volume {lung_change:+.1%}")


def _generate_lesions(sides: np.ndarray) -> Iterator[tuple[str, np.ndarray, float]]:
    """Yields each synthetic lesion's name, mask and opacity, which is 1 for soft tissue."""
    rows, lung_rows = np.arange(sides.shape[1])[:, None], np.nonzero(sides)[1]
    for kind, opacity, fractions in (
        ("ground glass", 0.45, (0.25, 0.5, 0.75, 1)),
        ("faint ground glass", 0.3, (0.5, 1)),
        ("consolidation", 0.9, (0.35, 0.7, 1)),
    ):
        for fraction in fractions:
            yield f"Posterior {kind}", (sides > 0) & (rows >= np.quantile(lung_rows, 1 - fraction)), opacity
    yield "One lung consolidated", sides == LEFT, 1.0


def _predict_masks(segmenter: Segmenter, scan: Scan) -> dict[str, np.ndarray]:
    return {name: np.asarray(mask) for name, mask in segmenter(scan).items()}


def _reslice_scan(scan: Volume, count: int, stride: int) -> Volume:
    hu = average_slices(scan.hu, count, stride)
    return Volume(hu, Grid.from_axial_spacing(list(scan.grid.spacing * [stride, 1, 1]), hu.shape))


def _replace_voxels(scan: Volume, hu: np.ndarray) -> Volume:
    return Volume(hu, Grid.from_axial_spacing(list(scan.grid.spacing), hu.shape))


def main(options: argparse.Namespace) -> None:
    segmenter, split = Segmenter(load_weights(options.model)), options.split
    if options.external:
        report_overlap(segmenter, find_cases(options.external), "External set")
    volume_cases = [case for case in find_cases(options.volumes) if case.split == split]
    report_overlap(segmenter, [case for case in find_cases(options.lesions) if case.split == split], "Slices")
    report_overlap(segmenter, volume_cases, "Volumes")
    report_kinds(segmenter, [case for case in find_cases(options.lesions) if KINDS.name in case.masks], split)
    for case in volume_cases:
        volume = LabelledVolume.from_case(case)
        print(case.patient)
        report_false_positives(segmenter, volume.scan, volume.masks[LESION.name])
        report_lung_robustness(segmenter, volume.scan)
        report_synthetic_lesions(segmenter, volume.scan)
    if options.chests:
        models = [Model(path) for path in options.folds or [options.model]]
        report_chests(models, find_cases(options.chests, targets=[EFFUSION]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for positional in ("model", "lesions", "volumes", "split"):
        parser.add_argument(positional)
    parser.add_argument("--external", help="a data source with lesion masks, all of which is scored")
    parser.add_argument("--chests", help="a data source of scans without COVID-19")
    parser.add_argument("--folds", nargs="+", help="the runs that score the chests, in place of MODEL")
    runtime.tune_process()
    main(parser.parse_args())
