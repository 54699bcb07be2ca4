"""predictions/ holds the scored masks, so that scoring them again gives the same result."""

import json

import cv2
import nibabel
import numpy as np
import pytest

import covid_jax
from covid_jax.ct.intensity import window
from covid_jax.utils import filesystem
from tests.builders import read_csv

MODEL_KEYS = {"config", "model", "parameters", "step", "threshold", "speck", "seconds_per_slice", "training", "report"}


def assert_same_scores(actual, expected):
    assert {key: actual[key] for key in actual.keys() - MODEL_KEYS} == {
        key: expected[key] for key in expected.keys() - MODEL_KEYS
    }


def test_a_runs_predictions_are_on_the_input_grid_and_give_its_scores(tiny_run, phantom_dataset, tmp_path):
    metrics = json.loads((tiny_run / "metrics.json").read_text())
    rows = read_csv(phantom_dataset / "manifest.csv")
    row = next(row for row in rows if metrics["by_patient"].get(row["patient"], {}).get("dice"))
    ground_truth = nibabel.load(phantom_dataset / row["mask"])
    prediction = nibabel.load(tiny_run / "predictions" / row["image"].split("/")[-1])
    np.testing.assert_array_equal(prediction.affine, ground_truth.affine)
    predicted, actual = prediction.get_fdata() > 0, ground_truth.get_fdata() > 0
    dice = 2 * np.sum(predicted & actual) / (predicted.sum() + actual.sum())
    assert dice == pytest.approx(metrics["by_patient"][row["patient"]]["dice"])
    assert_same_scores(covid_jax.evaluate(phantom_dataset, tmp_path, masks=tiny_run / "predictions"), metrics)


@pytest.fixture
def image_manifest(chest_phantom, tmp_path):
    """Two patients whose PNG files have equal names, outside the manifest's directory."""
    rows = []
    for patient, index in (("a", 2), ("b", 3)):
        (tmp_path / patient).mkdir()
        arrays = {"image": window(chest_phantom.hu[index]), "mask": chest_phantom.lesion[index] * np.uint8(255)}
        arrays["kinds"] = np.uint8(chest_phantom.lesion[index]) * (4 - index)
        for column, array in arrays.items():
            cv2.imwrite(str(tmp_path / patient / f"{column}.png"), array)
        rows.append({column: f"../{patient}/{column}.png" for column in arrays} | {"patient": patient})
    filesystem.write_csv(tmp_path / "set/manifest.csv", rows)
    return tmp_path / "set/manifest.csv"


def test_predictions_of_images_keep_every_target_and_replace_earlier_ones(image_manifest, tmp_path):
    predictions = tmp_path / "out/predictions"
    metrics = covid_jax.evaluate(image_manifest, tmp_path / "out")
    assert metrics["ground_glass_dice"] > 0
    assert_same_scores(covid_jax.evaluate(image_manifest, tmp_path / "again", masks=predictions), metrics)
    filesystem.write_csv(image_manifest, read_csv(image_manifest)[:1])
    (predictions / "notes.txt").write_text("kept")
    covid_jax.evaluate(image_manifest, tmp_path / "out")
    files = {path.relative_to(predictions).as_posix() for path in predictions.rglob("*.*")}
    masks = {"image.png", "lung/image.png", "kinds/image.png", "effusion/image.png"}
    assert files == {*masks, "predictions.json", "notes.txt"}


def test_a_users_own_predictions_directory_is_not_overwritten(image_manifest, tmp_path):
    filesystem.write_atomic(tmp_path / "out/predictions/image.png", "mine")
    with pytest.raises(covid_jax.UserError, match="files that covid-jax did not write"):
        covid_jax.evaluate(image_manifest, tmp_path / "out")
    assert (tmp_path / "out/predictions/image.png").read_text() == "mine"
