"""Scores segmenters on chests without COVID-19: false lesions in nodule scans, and pleural effusion."""

from collections.abc import Sequence

import numpy as np

from covid_jax.ct.scan import Grid, Volume
from covid_jax.data.case import DatasetCase
from covid_jax.data.targets import EFFUSION
from covid_jax.errors import UserError
from covid_jax.evaluation.metrics import ConfusionCounts
from covid_jax.inference.model import Model
from recipes.labelled_volumes import LabelledVolume, average_slices

THICK_SLICE_MM = 8


def report_chests(models: Sequence[Model], cases: Sequence[DatasetCase]) -> None:
    """Prints each chest's result from the first of `models` that has not trained on it, and then the pooled figures."""
    percents, effusion_counts, lesion_counts = [], [], []
    for case in cases:
        unseen = (model for model in models if not model.segmenter.training_data_index.leaks_into("val", case, []))
        if (model := next(unseen, None)) is None:
            print(f"{case.patient}: skipped, because every model has trained on it")
            continue
        chest = LabelledVolume.from_case(case)
        try:
            if EFFUSION.name in chest.masks:
                masks, expected = model.predict_scan(chest.scan, case.patient).masks, chest.masks[EFFUSION.name] > 0
                predicted = np.asarray(masks.get(EFFUSION.name, 0 * chest.hu)) > 0
                effusion_counts.append(ConfusionCounts.from_masks(predicted, expected))
                lesion_counts.append(ConfusionCounts.from_masks(np.asarray(masks["lesion"]) > 0, expected))
                voxel_ml = chest.scan.grid.mean_voxel_volume_ml
                print(
                    f"{case.patient}: effusion of {predicted.sum() * voxel_ml:.0f} ml for "
                    f"{expected.sum() * voxel_ml:.0f} ml, Dice {effusion_counts[-1].dice:.3f}"
                )
            else:
                scans = chest.scan, resample_to_thick_slices(chest.scan)
                percents.append([_report_involvement(model, scan, case.patient) for scan in scans])
        except UserError as error:
            print(f"{case.patient}: REFUSED. {error}")
    if percents:
        median, thick_median = np.median(percents, axis=0)
        print(f"Nodule scans: median involvement {median:.3f}%, and {thick_median:.3f}% at {THICK_SLICE_MM} mm")
    if effusion_counts:
        as_lesion = ConfusionCounts.pool(lesion_counts)
        print(
            f"Effusions: pooled Dice {ConfusionCounts.pool(effusion_counts).dice:.3f}; "
            f"{as_lesion.true_positive / as_lesion.positive_count:.1%} counted as lesion"
        )


def resample_to_thick_slices(scan: Volume) -> Volume:
    """Interpolates `scan` to slices about 1 mm apart, and averages those into contiguous slabs of THICK_SLICE_MM."""
    factor = round(scan.grid.spacing[0])
    positions = np.arange((len(scan.hu) - 1) * factor + 1) / factor
    below, weights = positions.astype(int), (positions % 1).astype(np.float32)[:, None, None]
    thin = (1 - weights) * scan.hu[below] + weights * scan.hu[np.minimum(below + 1, len(scan.hu) - 1)]
    hu = average_slices(thin, THICK_SLICE_MM, THICK_SLICE_MM).astype(np.int16)
    return Volume(hu, Grid.from_axial_spacing(list(scan.grid.spacing * [THICK_SLICE_MM / factor, 1, 1]), hu.shape))


def _report_involvement(model: Model, scan: Volume, patient: str) -> float:
    """Prints the result of a `scan` without effusion, and returns its lesion percentage."""
    result = model.predict_scan(scan, patient)
    effusion_ml = np.count_nonzero(result.masks.get(EFFUSION.name, 0)) * scan.grid.mean_voxel_volume_ml
    print(
        f"{patient} at {scan.grid.spacing[0]:g} mm: {result.summary['lesion_percent']:.3f}%, "
        f"CT score {result.summary['ct_score']}, false effusion {effusion_ml:.0f} ml"
    )
    return float(result.summary["lesion_percent"])
