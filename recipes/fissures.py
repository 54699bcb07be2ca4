"""Measures the distance from the lobe boundaries to the model-labelled points of fissure_points.csv.

usage: python -m recipes.fissures SCAN...

A scan's points are found by its name without extensions. They are voxel indices in axial order: slices from the head,
rows from the front and columns from the patient's right. No parameter was tuned on the scans of the split `test`.
"""

import csv
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from tabulate import tabulate

import covid_jax
from covid_jax.ct.scan import Volume
from covid_jax.quantification.fissures import FISSURES, Fissure, fit_fissures
from covid_jax.quantification.lobes import estimate_lobes

POINTS_PATH = Path(__file__).with_name("fissure_points.csv")
MAX_THIN_SPACING_MM = 3.0


class PointDistance(NamedTuple):
    groups: tuple[str, ...]  # the rows of the table that include this point
    estimated_mm: float
    fitted_mm: float


def compute_boundary_distances(
    lobes: np.ndarray, fissure: Fissure, points: np.ndarray, spacing_mm: np.ndarray
) -> np.ndarray:
    """Returns the mm from each of the (n, 3) voxel `points` to the nearest voxel face on the boundary at `fissure`."""
    signs = np.isin(lobes, fissure.labels_above).astype(np.int8) - (lobes == fissure.label_below)
    faces = [np.argwhere(abs(np.diff(signs, axis=axis)) == 2) + np.eye(3)[axis] / 2 for axis in range(3)]
    return KDTree(np.concatenate(faces) * spacing_mm).query(points * spacing_mm)[0]


def measure_scan(scan: Volume, lung: np.ndarray, name: str) -> Iterator[PointDistance]:
    """Yields the distances of the points labelled in the scan `name`, before and after fitting the fissures."""
    with POINTS_PATH.open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["scan"] == name]
    spacing = scan.grid.spacing
    if not rows or (estimated := estimate_lobes(lung, -scan.grid.positions, spacing[1:])) is None:
        return
    fitted = estimated.copy()
    found = fit_fissures(scan.hu, lung, fitted, -scan.grid.positions, spacing[1:])
    spacing_group = f"slices {'up to' if spacing[0] <= MAX_THIN_SPACING_MM else 'over'} {MAX_THIN_SPACING_MM:g} mm"
    for fissure in FISSURES:
        points = [[row["slice"], row["row"], row["column"]] for row in rows if row["fissure"] == fissure.name]
        if not points:
            continue
        split, status = rows[0]["split"], "found" if fissure in found else "not found"
        groups = "all", f"all, {split}", f"all, {status}", spacing_group, f"{spacing_group}, {split}"
        before, after = (
            compute_boundary_distances(lobes, fissure, np.array(points, float), spacing)
            for lobes in (estimated, fitted)
        )
        for distances in zip(before, after, strict=True):
            yield PointDistance((*groups, f"{name}, {fissure.name}, {status}"), *distances)


def main(*paths: str) -> None:
    model, distances_by_group = covid_jax.load_model(), defaultdict(list)
    for path in paths:
        result = model(path)
        assert isinstance(result.scan, Volume), f"{path} is not a volume"
        for point in measure_scan(result.scan, np.asarray(result.masks["lung"]), result.summary["case"]):
            for group in point.groups:
                distances_by_group[group].append((point.estimated_mm, point.fitted_mm))
    table = [
        (group, len(distances), *np.mean(distances, axis=0), *np.max(distances, axis=0))
        for group, distances in sorted(distances_by_group.items())
    ]
    headers = "points", "count", "mean mm, shape", "mean mm, fitted", "max mm, shape", "max mm, fitted"
    print(tabulate(table, headers, floatfmt=".1f"))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    covid_jax.tune_process()
    main(*sys.argv[1:])
