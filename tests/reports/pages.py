"""Writes a page in each state that the browser tests cover, from synthetic scans."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import covid_jax
from covid_jax.evaluation.comparison import RunResult, rank_experiments
from covid_jax.reports.comparison import build_comparison_report
from covid_jax.utils.filesystem import write_csv
from tests.chests import GROUND_GLASS_HU, edit_mask, install_stub_segmenter, make_chest, save_axial_nifti, save_chest

MARKUP_NAME = "<img src=x onerror=document.title=1>&'\""
CLASSIFIER_RUN = Path(__file__).parents[1] / "fixtures/format_2/classifier"
METRIC_NAMES = ("dice", "iou", "precision", "sensitivity", "specificity", "accuracy", "surface_dice", "hd95_mm")
PAGE_PATHS = (
    *(f"results/{case}/report.html" for case in ("visit_3", "healthy", "cut", "edited")),
    *("results/index.html", "results/follow_up/visit_1.html", "classified/index.html"),
    *(f"{name}/report.html" for name in ("classified/visit_1", "tied", "classification", "comparison")),
    "inspection/inspection.html",
)


def write_pages(directory, phantom_dataset):
    with pytest.MonkeyPatch.context() as monkeypatch:
        install_stub_segmenter(monkeypatch)
        write_results(directory)
    covid_jax.evaluate(phantom_dataset, directory / "tied", masks=phantom_dataset / "masks")
    covid_jax.evaluate(phantom_dataset, directory / "classification", model=CLASSIFIER_RUN)
    covid_jax.inspect(phantom_dataset, directory / "inspection")
    write_comparison(directory / "comparison")
    return directory


def write_results(directory):
    """Writes `results`, with three visits and a case in each review status, and `classified`, with probabilities."""
    radii = {"visit_1": 30, "visit_2": 34, "visit_3": 120, MARKUP_NAME: 40, "edited": 36, "a": 28, "b": 32}
    rows = [{"image": save_chest(directory / f"{name}.nii", radius)} for name, radius in radii.items()]
    for row, day, site in zip(rows, (1, 8, 20), ("South", "North", "Northeast"), strict=False):
        row |= {"patient": MARKUP_NAME, "date": f"2020-03-{day:02}", "site": site}
    healthy = make_chest(0)
    healthy[12, 22:26, 14:19] = GROUND_GLASS_HU  # over 0.5% of its lobe, and under 0.5% of the lungs
    rows += [
        {"image": save_axial_nifti(directory / "healthy.nii", healthy)},
        {"image": save_axial_nifti(directory / "cut.nii", make_chest()[6:])},
        {"image": shutil.copy(directory / "a.nii", directory / "z_copy.nii")},
        {"image": "lost.nii"},
    ]
    write_csv(directory / "list.csv", rows)
    covid_jax.predict(directory / "list.csv", directory / "results")
    edit_mask(directory / "results/edited/lesion.nii.gz", lambda mask: mask[10:].fill(0))
    covid_jax.predict(directory / "edited.nii", directory / "results")
    write_csv(directory / "classified.csv", [rows[0], rows[2]])
    covid_jax.predict(directory / "classified.csv", directory / "classified", classifier=CLASSIFIER_RUN)


def make_run(name, scores, threshold):
    """Returns a run whose patients have `scores` for every metric. A patient whose score is None has no lesion."""
    rows = {
        str(patient): dict.fromkeys(METRIC_NAMES, score) | {"lesion_pixels": 9 * (score is not None)}
        for patient, score in enumerate(scores)
    }
    metrics = {"task": "segmentation", "config": name, "synthetic": False, "leaking": False, "notes": []}
    metrics |= {"sensitivity": 0.8, "specificity": 0.99}
    metrics |= {f"{metric}_interval": None for metric in METRIC_NAMES} | {"parameters": 1000 * len(name)}
    return RunResult(metrics | {"threshold": threshold, "by_patient": rows}, {}, {}, name)


def write_comparison(directory):
    """Compares two test sets: one with a clear winner that has two seeds, and one with a tie."""
    base, healthy = np.linspace(0.6, 0.8, 7), [None] * 9
    runs = [
        make_run("unet", [*base + 0.1, *healthy], 0.3),
        make_run("unet", [*base + 0.12, *healthy], 0.4),
        make_run("unet_gan:preprocess.cleaning=body_mask,model.width=0.5", [*base**2, *healthy], 0.5),
        make_run("first", base[:3], 0.5),
        make_run("second", base[:3], 0.5),
    ]
    build_comparison_report(rank_experiments(runs)).write(directory / "report.html")
