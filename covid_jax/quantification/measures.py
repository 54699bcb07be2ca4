"""Clinical measurements and severity scores from a scan and its masks. docs/measures.md defines each one."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cv2
import numpy as np

from covid_jax.ct.geometry import Grid
from covid_jax.ct.scan import LEFT, RIGHT, Scan, Slices, Volume
from covid_jax.quantification.lobes import LOBE_LABELS
from covid_jax.quantification.lungs import LungCoverage
from covid_jax.quantification.morphology import compute_component_volumes, count_near_surface
from covid_jax.utils.concurrency import prefetch_map

WELL_AERATED_RANGE_HU = (-950, -700)  # inclusive
HIGH_OPACITY_THRESHOLD_HU = -200  # exclusive
PERIPHERAL_DISTANCE_MM = 15
MIN_LESION_VOLUME_ML = 0.25
MIN_INVOLVEMENT_PERCENT = 0.5  # vessels and noise can reach this in a healthy chest
READER_ODDS_RATIO = 1.36  # a generous reader's odds of lesion over a tight reader's, from recipes/reader_range.py

MeasureValues = dict[str, Any]  # some fields of `Measures`, by name


@dataclass(frozen=True)
class Burden:
    """The lesion burden of both lungs, one lung or one lobe. A lung includes its lesions."""

    lesion_percent: float | None
    lesion_ml: float | None
    lung_ml: float | None
    lesion_pixels: int
    lung_pixels: int


@dataclass(frozen=True)
class LobeBurden(Burden):
    score: int | None


@dataclass(frozen=True)
class Measures(Burden):
    """The field names are keys of summary.json. A field is None if the input does not determine it."""

    left: Burden
    right: Burden
    lesion_area_by_slice: list[float]
    lesion_area_unit: str
    lesion_percent_range: list[float] | None = None
    severity: str | None = None
    lesion_count: int | None = None
    ground_glass_ml: float | None = None
    ground_glass_percent: float | None = None
    consolidation_ml: float | None = None
    consolidation_percent: float | None = None
    effusion_ml: float | None = None
    lung_mean_hu: float | None = None
    lesion_mean_hu: float | None = None
    lung_weight_g: float | None = None
    well_aerated_ml: float | None = None
    well_aerated_percent: float | None = None
    high_opacity_percent: float | None = None
    peripheral_percent: float | None = None
    lobes: dict[str, LobeBurden] | None = None
    ct_score: int | None = None


@dataclass(frozen=True)
class VoxelScale:
    """Converts per-slice pixel counts to volumes and ratios, weighting each slice by its thickness."""

    voxel_volumes_ml: np.ndarray | None  # per slice; None for an image stack

    def compute_volume_ml(self, counts: np.ndarray) -> float | None:
        return None if self.voxel_volumes_ml is None else float(counts @ self.voxel_volumes_ml)

    def compute_ratio(self, numerator: np.ndarray, denominator: np.ndarray) -> float | None:
        volumes_ml = self.voxel_volumes_ml
        weights = np.ones(len(denominator)) if volumes_ml is None else volumes_ml / volumes_ml.max()
        return float(numerator @ weights / (denominator @ weights)) if denominator.any() else None

    def compute_percent(self, numerator: np.ndarray, denominator: np.ndarray) -> float | None:
        return self.compute_ratio(100 * numerator, denominator)

    def compute_burden(self, lesion_counts: np.ndarray, lung_counts: np.ndarray) -> Burden:
        percent = self.compute_percent(lesion_counts, lung_counts)
        lesion_ml, lung_ml = self.compute_volume_ml(lesion_counts), self.compute_volume_ml(lung_counts)
        return Burden(percent, lesion_ml, lung_ml, int(lesion_counts.sum()), int(lung_counts.sum()))


def compute_measures(scan: Scan, masks: Mapping[str, Slices], coverage: LungCoverage) -> Measures:
    """`masks` are uint8: `lung` with LEFT and RIGHT, a binary `lesion` inside it, and optionally `kinds`, `lobes`."""
    grid = scan.grid if isinstance(scan, Volume) else None
    scale = VoxelScale(grid.voxel_volumes_ml if grid else None)
    effusion_ml = None
    if "effusion" in masks:  # before cropping to the lungs, beyond which it extends
        effusion_ml = scale.compute_volume_ml(np.array([np.count_nonzero(mask) for mask in masks["effusion"]]))
    hu, masks = coverage.crop(scan.hu), {name: coverage.crop(mask) for name, mask in masks.items()}
    lung_by_side, lesion_by_side = (_count_labels(masks["lung"], masks[name]) for name in ("lung", "lesion"))
    lung_counts, lesion_counts = lung_by_side.sum(axis=0), lesion_by_side.sum(axis=0)
    pixel_area = np.linalg.norm(np.cross(*grid.axial_affine[:3, 1:3].T)) if grid else 1
    measures = Measures(
        **vars(scale.compute_burden(lesion_counts, lung_counts)),
        left=scale.compute_burden(lesion_by_side[LEFT], lung_by_side[LEFT]),
        right=scale.compute_burden(lesion_by_side[RIGHT], lung_by_side[RIGHT]),
        lesion_area_by_slice=(lesion_counts * pixel_area).round(1).tolist(),
        lesion_area_unit="mm2" if grid else "pixels",
        effusion_ml=effusion_ml,
    )
    if (percent := measures.lesion_percent) is None:
        return measures
    values: MeasureValues = {"lesion_percent_range": list(compute_reader_range(percent))}
    if not coverage.truncation:
        values["severity"] = classify_severity(percent)
    if "kinds" in masks:
        kind_counts = _count_labels(masks["kinds"], masks["lesion"])
        for name, counts in (("ground_glass", kind_counts[1]), ("consolidation", kind_counts[2])):
            values[f"{name}_ml"] = scale.compute_volume_ml(counts)
            values[f"{name}_percent"] = scale.compute_percent(counts, lung_counts)
    tasks: list[Callable[[], MeasureValues]] = []  # run concurrently
    if grid:
        tasks += [partial(_measure_periphery, masks, grid, scale, lesion_counts), partial(_count_lesions, masks, grid)]
    if scan.calibrated:
        tasks.append(partial(_measure_densities, hu, masks, scale, lung_counts, lesion_counts))
    if "lobes" in masks:
        tasks.append(partial(_measure_lobes, masks, scale, percent, is_scored=not coverage.truncation))
    for task_values in prefetch_map(operator.call, tasks):
        values |= task_values
    return replace(measures, **values)


def classify_severity(percent: float) -> str:
    """Returns the MosMed severity grade for `percent` of the lungs involved."""
    grades = ((MIN_INVOLVEMENT_PERCENT, "none"), (25, "under 25%"), (50, "25 to 50%"), (75, "50 to 75%"))
    return next((name for limit, name in grades if percent < limit), "over 75%")


def compute_lobe_score(percent: float) -> int:
    """Returns the score of Pan et al. (2020): 0 none, 1 under 5%, 2 up to 25%, 3 under 50%, 4 up to 75%, 5 above."""
    return sum(map(bool, (percent >= MIN_INVOLVEMENT_PERCENT, percent >= 5, percent > 25, percent >= 50, percent > 75)))


def compute_reader_range(percent: float) -> tuple[float, float]:
    """Returns a tight and a generous reader's percentages, with `percent` midway between them in log odds."""
    low, high = (percent * READER_ODDS_RATIO**exponent for exponent in (-0.5, 0.5))
    return 100 * low / (low + 100 - percent), 100 * high / (high + 100 - percent)


def _count_labels(labels: Slices, mask: Slices) -> np.ndarray:
    """Returns the (6, slices) pixel counts of the labels 0 to 5 inside `mask`."""
    pairs = zip(labels, mask, strict=True)
    return np.array([cv2.calcHist([image], [0], region, [6], [0, 6]).ravel() for image, region in pairs], np.int64).T


def _measure_periphery(
    masks: Mapping[str, Slices], grid: Grid, scale: VoxelScale, lesion_counts: np.ndarray
) -> MeasureValues:
    lesion, lung = np.asarray(masks["lesion"]), np.asarray(masks["lung"])
    counts = count_near_surface(lesion, lung, grid.positions, grid.spacing[1:], PERIPHERAL_DISTANCE_MM)
    return {"peripheral_percent": scale.compute_percent(counts, lesion_counts)}


def _count_lesions(masks: Mapping[str, Slices], grid: Grid) -> MeasureValues:
    volumes_ml = compute_component_volumes(np.asarray(masks["lesion"]), grid.voxel_volumes_ml)
    return {"lesion_count": int(np.sum(volumes_ml >= MIN_LESION_VOLUME_ML - 1e-9))}


def _measure_densities(
    hu: Slices, masks: Mapping[str, Slices], scale: VoxelScale, lung_counts: np.ndarray, lesion_counts: np.ndarray
) -> MeasureValues:
    def compute_mean_hu(name: str, counts: np.ndarray) -> float | None:
        slice_means = [cv2.mean(image, mask)[0] for image, mask in zip(hu, masks[name], strict=True)]
        return scale.compute_ratio(counts * slice_means, counts)

    def count_in_range(name: str, min_hu: int, max_hu: int) -> np.ndarray:
        pairs = zip(hu, masks[name], strict=True)
        return np.array([np.count_nonzero(cv2.inRange(image, (min_hu,), (max_hu,)) & mask) for image, mask in pairs])

    lung_mean_hu, aerated_counts = compute_mean_hu("lung", lung_counts), count_in_range("lung", *WELL_AERATED_RANGE_HU)
    opaque_counts = count_in_range("lesion", HIGH_OPACITY_THRESHOLD_HU + 1, np.iinfo(np.int16).max)
    return {
        "lung_mean_hu": lung_mean_hu,
        "lesion_mean_hu": compute_mean_hu("lesion", lesion_counts),
        "lung_weight_g": scale.compute_volume_ml(lung_counts * (1 + (lung_mean_hu or 0) / 1000)),
        "well_aerated_ml": scale.compute_volume_ml(aerated_counts),
        "well_aerated_percent": scale.compute_percent(aerated_counts, lung_counts),
        "high_opacity_percent": scale.compute_percent(opaque_counts, lung_counts),
    }


def _measure_lobes(masks: Mapping[str, Slices], scale: VoxelScale, percent: float, *, is_scored: bool) -> MeasureValues:
    """Every lobe scores 0 if the whole lungs' `percent` is within noise, so the score agrees with the severity."""
    lung_counts, lesion_counts = (_count_labels(masks["lobes"], masks[name]) for name in ("lung", "lesion"))
    lobes = {}
    for name, label in LOBE_LABELS.items():
        burden = scale.compute_burden(lesion_counts[label], lung_counts[label])
        score = None
        if is_scored and burden.lesion_percent is not None:
            score = compute_lobe_score(burden.lesion_percent) if percent >= MIN_INVOLVEMENT_PERCENT else 0
        lobes[name] = LobeBurden(**vars(burden), score=score)
    scores = [lobe.score for lobe in lobes.values() if lobe.score is not None]
    return {"lobes": lobes, "ct_score": sum(scores) if len(scores) == len(LOBE_LABELS) else None}
