"""Runs and exported models of every released format load and resume. The fixtures include their training data."""

import hashlib
import logging
import shutil
from pathlib import Path

import pytest

import covid_jax
from covid_jax import cli
from covid_jax.data.case import DatasetCase
from covid_jax.runs.run_directory import RunDirectory, read_json
from covid_jax.runs.weights import load_weights
from covid_jax.settings import flatten_config, load_config
from tests.builders import REPOSITORY_ROOT, read_csv


@pytest.fixture(params=(1, 2), autouse=True)
def enter_fixture_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(REPOSITORY_ROOT / f"tests/fixtures/format_{request.param}", tmp_path / "copy"))


def contains_patient_id(path):
    content = Path(path).read_bytes()
    return b"phantom_00" in content or hashlib.sha256(b"phantom_00").hexdigest()[:8].encode() in content


def recognizes_patient_id(model):
    return load_weights(model).training_data_index.leaks_into("test", DatasetCase("", Path(), "PHANTOM_00"), [])


@pytest.mark.parametrize("model", ["gan", "classifier", "model.safetensors"])
def test_a_recorded_config_has_all_current_keys(model):
    recorded = load_weights(model).config
    missing_keys = flatten_config(load_config(recorded["name"]).to_dict()).keys() - flatten_config(recorded).keys()
    assert {key for key in missing_keys if not key.startswith("augment.")} == set()  # those are optional


def test_an_exported_model_reproduces_its_metrics_and_excludes_its_training_patients():
    recorded = read_json(RunDirectory("segmenter").metrics)
    for model in ("model.safetensors", "segmenter"):
        metrics = covid_jax.evaluate("phantoms", "out", model=model, split="all")
        assert metrics["left_out"] == [f"phantom_{index:02}" for index in range(12)]
        assert metrics["model"] == recorded["model"]
        assert metrics["threshold"] == recorded["threshold"]
        assert metrics["dice"] == pytest.approx(recorded["dice"], abs=0.02)
        assert metrics["lung_dice"] == pytest.approx(recorded["lung_dice"], abs=0.02)


@pytest.mark.parametrize("model", ["model.safetensors", "segmenter", "classifier/segmenter.safetensors"])
def test_exporting_removes_ids_and_their_hashes(model):
    cli.main(["export", model, "--out=exported.safetensors"])
    assert not contains_patient_id("exported.safetensors")
    assert not recognizes_patient_id("exported.safetensors")
    assert recognizes_patient_id(model) == (model != "model.safetensors")  # only a run directory keeps them


def test_a_classifier_reproduces_its_probabilities_and_runs_can_be_compared():
    recorded = read_json(RunDirectory("classifier").metrics)
    rows = covid_jax.evaluate("phantoms", "out", model="classifier")["by_image"]
    expected = [row["covid_probability"] for row in recorded["by_image"]]
    assert [row["covid_probability"] for row in rows] == pytest.approx(expected, abs=0.02)
    table = {row["config"]: row for row in covid_jax.compare(["segmenter", "gan", "classifier"], "table")}
    assert table["cnn"]["auc"] == pytest.approx(recorded["auc"])
    assert table["fast"]["dice"] == pytest.approx(read_json(RunDirectory("segmenter").metrics)["dice"])


@pytest.mark.parametrize("name", ["segmenter", "gan", "classifier"])
def test_a_run_resumes_with_its_recorded_config(name, caplog):
    steps = RunDirectory(name).read_record().config["train"]["steps"]
    with caplog.at_level(logging.INFO, "covid_jax"):
        assert covid_jax.train(workdir=name, overrides={"train.steps": steps + 1})["training"]["steps"] == steps + 1
    assert f"resumed from step {steps}" in caplog.text
    assert read_json(Path(name, "run.json"))["format"] == 3
    assert Path(name).stat().st_mode & 0o077 == 0
    if name == "classifier":
        assert not contains_patient_id("classifier/segmenter.safetensors")
        assert recognizes_patient_id("classifier/segmenter.safetensors")


def test_a_run_on_a_built_in_public_dataset_exports_its_case_names():
    record = Path("segmenter/run.json")
    record.write_text(record.read_text().replace('"source": "phantoms"', '"source": "phantom"'))
    cli.main(["export", "segmenter", "--out=exported.safetensors"])
    assert recognizes_patient_id("exported.safetensors")


def test_another_scan_of_a_training_patient_is_excluded_by_the_run_and_warned_of_by_its_export(capsys):
    row = read_csv(Path("phantoms/manifest.csv"))[12]  # a test patient's images
    Path("other.csv").write_text(f"image,mask,patient\nphantoms/{row['image']},phantoms/{row['mask']},phantom_00\n")
    with pytest.raises(SystemExit, match="trained or validated on every one of these patients: phantom_00"):
        cli.main(["evaluate", "--data=other.csv", "--model=segmenter", "--out=out"])
    cli.main(["evaluate", "--data=other.csv", "--model=model.safetensors", "--out=out"])
    assert "An exported model has no patient ids" in "".join(capsys.readouterr())
