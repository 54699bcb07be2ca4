import cv2
import nibabel
import numpy as np
import pytest

import covid_jax
from covid_jax.runs.run_directory import RunDirectory
from covid_jax.runs.weights import load_weights
from covid_jax.training.fine_tuning import is_significant_gain
from covid_jax.utils import filesystem
from tests.builders import read_csv, save_nifti

SMALL_BATCH = {"augment.crop": 64, "augment.paint": 0.0, "train.batch_size": 4}
SMALL_MODEL = SMALL_BATCH | {"model.width": 0.25, "preprocess.size": 64, "loss.kinds": None}


@pytest.fixture(scope="module")
def parent_run(phantom_dataset, tmp_path_factory):
    """`fast`, trained with Muon on lesions and lungs."""
    workdir = tmp_path_factory.mktemp("parent")
    overrides = {"data.source": phantom_dataset, "train.steps": 200, "train.validations": 1, "optimizer.rate": 2e-2}
    metrics = covid_jax.train("fast", workdir, SMALL_MODEL | overrides)
    assert metrics["dice"] > 0.5
    assert metrics["lung_dice"] > 0.8
    return workdir


def write_dilated_dataset(source, directory):
    """Writes a manifest of `source` with dilated lesion masks and without lung masks."""
    rows = []
    for row in read_csv(source / "manifest.csv"):
        mask = nibabel.load(source / row["mask"])
        dilated = np.stack([cv2.dilate(mask_slice, np.ones((7, 7))) for mask_slice in np.asarray(mask.dataobj)])
        path = save_nifti(directory / row["mask"], dilated, mask.affine)
        rows.append({"image": source / row["image"], "mask": path, "patient": row["patient"], "split": row["split"]})
    filesystem.write_csv(directory / "manifest.csv", rows)
    return directory


@pytest.mark.slow
def test_fine_tuning_learns_another_annotation_style_and_keeps_the_lung_output(parent_run, phantom_dataset, tmp_path):
    source, workdir = write_dilated_dataset(phantom_dataset, tmp_path / "data"), tmp_path / "run"
    overrides = SMALL_BATCH | {
        "data.source": source,
        "start_from": parent_run,
        "train.steps": 150,
        "train.validations": 1,
    }
    metrics = covid_jax.train("fast", workdir, overrides)
    config = RunDirectory(workdir).read_record().config
    assert config["model"]["width"] == 0.25
    assert config["preprocess"]["size"] == 64
    assert config["optimizer"]["rate"] == 6e-4
    parent_dice = covid_jax.evaluate(source, tmp_path / "parent_scores", model=parent_run)["dice"]
    assert metrics["gain_over_start"] == pytest.approx(metrics["dice"] - parent_dice, abs=1e-4)
    assert metrics["gain_over_start"] > 0.03
    assert f"changes the score by {metrics['gain_over_start']:.3f}" in (workdir / "report.html").read_text()
    assert metrics["threshold"] == load_weights(parent_run).validation.cuts["lesion"].threshold
    before, after = (covid_jax.evaluate(phantom_dataset, tmp_path / "out", model=run) for run in (parent_run, workdir))
    assert after["lung_dice"] > before["lung_dice"] - 0.05
    assert covid_jax.train("fast", workdir, overrides)["model"] == metrics["model"]  # the same command resumes


def test_a_time_limited_run_without_significant_gain_keeps_the_parent(parent_run, phantom_dataset, tmp_path):
    overrides = {
        "data.source": phantom_dataset,
        "start_from": parent_run,
        "train.minutes": 0.01,
        "optimizer.rate": 1e-7,
    }
    metrics = covid_jax.train("fast", tmp_path, SMALL_MODEL | overrides)
    assert metrics["model"] == load_weights(parent_run).model_id
    assert metrics["training"]["best_step"] == 0
    assert metrics["training"]["steps"] > 1
    assert metrics["gain_over_start"] == 0
    assert "so that model is kept" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([0.04], False),
        ([0.06], True),
        ([0, 0.1, 0.2], True),
        ([0.1, -0.05], False),
        ([0.03] * 6, True),
        ([0.2, -0.1] * 3, False),
    ],
)
def test_significance_matches_hand_computed_values(gains, expected):
    assert is_significant_gain(np.array(gains)) == expected
