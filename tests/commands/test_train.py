import json
import logging
import shutil
import signal

import jax
import nibabel
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import covid_jax
from covid_jax import UserError, cli
from covid_jax.errors import SignalInterrupt
from covid_jax.runs import checkpoints
from covid_jax.runs.run_directory import RunDirectory, read_json
from covid_jax.runs.weights import load_weights
from covid_jax.settings import get_source_names
from covid_jax.training.input_pipeline import BatchLoader
from covid_jax.training.metrics_logger import MetricsLogger
from covid_jax.utils import filesystem
from tests.builders import (
    REPOSITORY_ROOT,
    compute_reference_dice,
    make_noise_image,
    make_rectangle_mask,
    make_tiny_overrides,
    read_csv,
    save_image,
    save_nifti,
)


def load_latest_state(workdir):
    directory = RunDirectory(workdir).latest_checkpoints
    return checkpoints.load_checkpoint(directory / str(checkpoints.list_checkpoints(directory)[0]))[0]


def read_absolute_manifest(source):
    rows = read_csv(source / "manifest.csv")
    return [row | {column: source / row[column] for column in ("image", "mask", "lung")} for row in rows]


def write_unet_config(path, statement):
    """Writes a copy of configs/unet.py that executes `statement` before it returns."""
    path.write_text(
        (REPOSITORY_ROOT / "configs/unet.py").read_text().replace("    return", f"    {statement}\n    return")
    )
    return path


def read_tensorboard_scalars(path, tag):
    content, scalars = path.read_bytes(), {}
    while content:  # TFRecord: a length, its checksum, the event, its checksum
        length = int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        scalars.update((event.step, value.simple_value) for value in event.summary.value if value.tag == tag)
    return scalars


@pytest.fixture
def run_copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run_copy")


def test_a_run_learns_and_records_its_metrics(tiny_run, phantom_dataset):
    metrics, record = read_json(tiny_run / "metrics.json"), read_json(tiny_run / "run.json")
    assert metrics["dice"] > 0.4  # predicting lesion everywhere gives 0.04
    assert metrics["data"] == phantom_dataset.name
    assert get_source_names(str(phantom_dataset / "manifest.csv")) == [phantom_dataset.name]
    assert metrics["patients"] == 3
    assert metrics["without_lesions"]["patients"] == 1
    assert metrics["training"]["steps"] == 120
    assert record["format"] == 3
    assert record["versions"]["jax"] == jax.__version__
    scores = read_tensorboard_scalars(next((tiny_run / "curves").iterdir()), "validation/score")
    assert scores == pytest.approx({row["step"]: row["score"] for row in metrics["training"]["validations"]})


def test_cgan_trains_both_networks_and_saves_the_weight_average(phantom_dataset, tmp_path):
    overrides = {"data.source": phantom_dataset, "model.width": 1 / 64, "train.steps": 2, "train.validations": 1}
    covid_jax.train("cgan", tmp_path, overrides)
    state = load_latest_state(tmp_path)
    for name in ("opt_state", "discriminator_opt_state"):
        adam_state = state["task"][name][0]
        assert adam_state["count"] == 2
        assert any(moment.any() for moment in jax.tree.leaves(adam_state["mu"]))
    # This early in a run, the averaging window is shorter than one update interval.
    jax.tree.map(np.testing.assert_array_equal, state["average"], state["task"]["model"])
    jax.tree.map(np.testing.assert_array_equal, load_weights(tmp_path).variables, state["average"])


def test_fast_classifier_trains_on_image_and_mask(tiny_run, phantom_dataset, tmp_path):
    overrides = {"data.source": phantom_dataset, "data.segmenter": tiny_run, "pretrained": None, "model.width": 0.0625}
    overrides |= {"preprocess.size": 32, "train.steps": 2, "train.batch_size": 2, "train.validations": 1}
    metrics = covid_jax.train("fast_classifier", tmp_path, overrides)
    assert metrics["training"]["steps"] == 2
    assert len(metrics["by_image"]) == 3
    stem_kernel = load_weights(tmp_path).variables["params"]["stem"]["Conv_0"]["kernel"]
    assert stem_kernel.shape == (7, 7, 4, 4)  # the input channels are RGB and the mask
    assert load_weights(tmp_path / "segmenter.safetensors").model_id == load_weights(tiny_run).model_id


def test_workdir_alone_resumes_after_the_config_file_has_changed(run_copy, phantom_dataset, tmp_path, capsys):
    config_path = write_unet_config(tmp_path / "changed.py", "config.augment.zoom = (1, 2)")
    with pytest.raises(UserError, match=r"augment\.zoom was.*--workdir alone"):
        covid_jax.train(config_path, run_copy, make_tiny_overrides(phantom_dataset, 121))
    recorded = RunDirectory(run_copy).read_record().config
    cli.main([f"--workdir={run_copy}", "--config.train.steps=121"])
    assert "resumed from step 120" in capsys.readouterr().out
    assert RunDirectory(run_copy).read_record().config == recorded | {"train": recorded["train"] | {"steps": 121}}
    with pytest.raises(UserError, match=r"config: seed was 0, now 1\. "):
        covid_jax.train(workdir=run_copy, overrides={"seed": 1})


def test_a_custom_target_needs_only_a_config_and_masks(phantom_dataset, tmp_path):
    rows = read_absolute_manifest(phantom_dataset)
    for index, row in enumerate(rows[1:]):  # the first patient stays unlabelled
        lung, lesion = nibabel.load(row["lung"]), nibabel.load(row["mask"])
        aerated = np.uint8(lung.get_fdata() > 2 * lesion.get_fdata())
        row["aerated"] = save_nifti(tmp_path / f"{index}.nii", aerated, lung.affine)
    filesystem.write_csv(tmp_path / "set.csv", rows)
    config_path = write_unet_config(tmp_path / "aerated.py", "config.loss.aerated = 1.0")
    overrides = make_tiny_overrides(tmp_path / "set.csv", 80, model__width=0.125)
    metrics = covid_jax.train(config_path, tmp_path / "run", overrides)
    assert metrics["aerated_dice"] > 0.7
    assert "Aerated Dice" in (tmp_path / "run/report.html").read_text()
    covid_jax.export(tmp_path / "run", tmp_path / "model.safetensors")
    covid_jax.predict(rows[12]["image"], tmp_path / "out", model=tmp_path / "model.safetensors")
    prediction = nibabel.load(tmp_path / "out/phantom_12/aerated.nii.gz").get_fdata()
    expected_dice = compute_reference_dice(prediction, nibabel.load(rows[12]["aerated"]).get_fdata())
    assert metrics["by_patient"]["phantom_12"]["aerated_dice"] == pytest.approx(expected_dice)


def test_start_from_cannot_be_added_to_an_existing_run(run_copy, tiny_run, phantom_dataset):
    with pytest.raises(UserError, match="start_from was None, now tiny"):
        covid_jax.train("unet", run_copy, make_tiny_overrides(phantom_dataset, 120, start_from=str(tiny_run)))


def test_start_from_inherits_the_weights_and_the_training_data_index(tiny_run, phantom_dataset, tmp_path):
    filesystem.write_csv(tmp_path / "set.csv", read_absolute_manifest(phantom_dataset)[5:])
    overrides = make_tiny_overrides(tmp_path / "set.csv", 1)
    overrides |= {"start_from": str(tiny_run), "optimizer.rate": 1e-9, "train.fine_tune": False}
    assert covid_jax.train("unet", tmp_path / "child", overrides)["data"] == "set"
    covid_jax.export(tmp_path / "child", tmp_path / "child.safetensors")
    parent, child = load_weights(tiny_run), load_weights(tmp_path / "child.safetensors")
    params = child.variables["params"], parent.variables["params"]
    jax.tree.map(lambda actual, expected: np.testing.assert_allclose(actual, expected, atol=1e-6), *params)
    assert child.training_data_index == parent.training_data_index.remove_private_ids()
    assert child.config["start_from"] == "tiny"
    assert child.config["data"]["source"] == "set.csv"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.folds": 3, "data.fold": 0}, "already seen these validation or test patients: phantom_0"),
        ({"start_from": "bundled"}, "Use the config that it was trained with, fast"),
    ],
)
def test_fine_tuning_rejects_leakage_and_another_network(tiny_run, phantom_dataset, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        covid_jax.train("unet", tmp_path, make_tiny_overrides(phantom_dataset, 1, start_from=str(tiny_run)) | overrides)


def test_evaluate_agrees_with_the_run_and_with_predicted_mask_files(tiny_run, phantom_dataset, tmp_path):
    metrics = covid_jax.evaluate(phantom_dataset, tmp_path / "scores", model=tiny_run)
    images = {name: phantom_dataset / f"images/{name}.nii.gz" for name in ("phantom_12", "phantom_13", "phantom_14")}
    covid_jax.predict(list(images.values()), tmp_path / "out", model=tiny_run)
    file_scores = []
    for name in ("phantom_12", "phantom_13"):
        written, lung = (
            nibabel.load(tmp_path / f"out/{name}/{mask}.nii.gz").get_fdata() for mask in ("lesion", "lung")
        )
        ground_truth = nibabel.load(phantom_dataset / f"masks/{name}.nii.gz").get_fdata()
        assert not written[lung == 0].any()  # also for this model, which has no lung output
        file_scores.append(compute_reference_dice(written, ground_truth))
    assert metrics["dice"] == pytest.approx(np.mean(file_scores), abs=1e-12)
    assert metrics["dice"] == read_json(tiny_run / "metrics.json")["dice"]
    file_metrics = covid_jax.evaluate(phantom_dataset, tmp_path / "files", masks=tmp_path / "out")
    assert file_metrics["dice"] == pytest.approx(np.mean(file_scores), abs=1e-12)
    assert [row["dice"] == "" for row in read_csv(tmp_path / "scores/patients.csv")] == [False, False, True]


def test_evaluate_excludes_training_patients_by_id_or_by_image(tiny_run, phantom_dataset, tmp_path):
    assert len(covid_jax.evaluate(phantom_dataset, tmp_path / "all", model=tiny_run, split="all")["left_out"]) == 12
    for number, new_name in (("00", "renamed"), ("12", "unseen"), ("13", "phantom_01")):
        for kind in ("images", "masks"):
            (tmp_path / kind).mkdir(exist_ok=True)
            shutil.copy(phantom_dataset / kind / f"phantom_{number}.nii.gz", tmp_path / kind / f"{new_name}.nii.gz")
    assert covid_jax.evaluate(tmp_path, tmp_path / "a", model=tiny_run)["left_out"] == ["phantom_01", "renamed"]
    assert covid_jax.evaluate(tmp_path, tmp_path / "b", model=tiny_run, unrelated_ids=True)["left_out"] == ["renamed"]


def test_evaluate_scores_external_masks_and_warns_about_missing_patient_ids(tmp_path):
    mask = make_rectangle_mask()
    for name, prediction in (("a", mask), ("b", np.roll(mask, 7, axis=1))):
        save_image(tmp_path / f"set/images/{name}.png", make_noise_image(ord(name)))
        save_image(tmp_path / f"set/masks/{name}.png", mask)
        save_image(tmp_path / f"external/{name}_mask.png", prediction // 255)
    assert covid_jax.evaluate(tmp_path / "set", tmp_path / "out", masks=tmp_path / "external")["dice"] == 0.75
    assert "leakage cannot be ruled out" in (tmp_path / "out/report.html").read_text()
    (tmp_path / "external/b_mask.png").unlink()
    with pytest.raises(UserError, match=r"no mask for images/b\.png"):
        covid_jax.evaluate(tmp_path / "set", tmp_path / "out", masks=tmp_path / "external")


def test_a_moved_run_extends_on_moved_data_like_an_uninterrupted_one(run_copy, phantom_dataset, tmp_path, caplog):
    overrides = make_tiny_overrides(shutil.copytree(phantom_dataset, tmp_path / "data"), 130)
    with caplog.at_level(logging.INFO, "covid_jax"):
        covid_jax.train("unet", run_copy, overrides)
    assert "resumed from step 120" in caplog.text
    covid_jax.train("unet", tmp_path / "reference", overrides)
    jax.tree.map(np.testing.assert_array_equal, load_latest_state(run_copy), load_latest_state(tmp_path / "reference"))


def test_resuming_rejects_another_config_other_data_and_a_locked_directory(run_copy, phantom_dataset, tmp_path):
    overrides = make_tiny_overrides(phantom_dataset, 120)
    with pytest.raises(UserError, match=r"optimizer\.rate was 0\.01, now 0\.5, seed was 0, now 1"):
        covid_jax.train("unet", run_copy, overrides | {"seed": 1, "optimizer.rate": 0.5})
    with RunDirectory(run_copy).acquire_lock(), pytest.raises(UserError, match="Another process"):
        covid_jax.train("unet", run_copy, overrides)
    with pytest.raises(UserError, match="holds other files"):
        covid_jax.train("unet", phantom_dataset, overrides)
    source = shutil.copytree(phantom_dataset, tmp_path / "data")
    shutil.copy(source / "masks/phantom_01.nii.gz", source / "masks/phantom_00.nii.gz")
    with pytest.raises(UserError, match=r"differs .* images/phantom_00"):
        covid_jax.train("unet", run_copy, make_tiny_overrides(source, 120))


def test_a_run_with_learning_rate_decay_cannot_be_extended(run_copy):
    record = read_json(run_copy / "run.json")
    record["config"]["optimizer"]["schedule"] = "decay"
    filesystem.write_json(run_copy / "run.json", record)
    with pytest.raises(UserError, match=r"Cannot change train\.steps from 120 to 121.*schedule='decay'"):
        covid_jax.train(workdir=run_copy, overrides={"train.steps": 121})


def test_nan_stops_the_run_and_keeps_the_last_finite_checkpoint(run_copy, phantom_dataset, monkeypatch):
    expected, build_batch = load_latest_state(run_copy), BatchLoader.build_batch
    nan_labels = {"lesion": np.full((4, 48, 48), np.nan)}
    monkeypatch.setattr(BatchLoader, "build_batch", lambda *arguments: build_batch(*arguments) | nan_labels)
    with pytest.raises(UserError, match="NaN"):
        covid_jax.train("unet", run_copy, make_tiny_overrides(phantom_dataset, 200))
    jax.tree.map(np.testing.assert_array_equal, load_latest_state(run_copy), expected)


def test_a_damaged_latest_checkpoint_falls_back_to_the_previous_one(run_copy, phantom_dataset, caplog):
    expected = load_latest_state(run_copy)
    paths = [path for path in (run_copy / "checkpoints/latest/120").rglob("*") if path.is_file()]
    largest = max(paths, key=lambda path: path.stat().st_size)
    content = largest.read_bytes()
    largest.write_bytes(content[: len(content) // 2] + bytes(2000) + content[len(content) // 2 + 2000 :])
    with caplog.at_level(logging.INFO, "covid_jax"):
        covid_jax.train("unet", run_copy, make_tiny_overrides(phantom_dataset, 120))
    assert "120 is damaged" in caplog.text
    assert "resumed from step 60" in caplog.text
    jax.tree.map(np.testing.assert_array_equal, load_latest_state(run_copy), expected)


def test_a_transient_error_does_not_mark_a_checkpoint_as_damaged(run_copy, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    monkeypatch.setattr(checkpoints.ocp, "load", raise_memory_error)
    with pytest.raises(UserError, match="just now"):
        covid_jax.train(workdir=run_copy)
    assert checkpoints.list_checkpoints(RunDirectory(run_copy).latest_checkpoints) == [120, 60]


def test_a_newer_format_is_rejected(run_copy):
    (run_copy / "run.json").write_text(json.dumps({"format": 4}))
    with pytest.raises(UserError, match=r"format 4.*Upgrade"):
        covid_jax.load_model(run_copy)


def test_export_preserves_the_model_and_strips_directories(tiny_run, tmp_path):
    covid_jax.export(tiny_run, tmp_path / "model.safetensors")
    exported, original = load_weights(tmp_path / "model.safetensors"), load_weights(tiny_run)
    assert exported.model_id == original.model_id
    assert exported.validation == original.validation
    assert exported.training_data_index == original.training_data_index.remove_private_ids()
    assert "/" not in exported.config["data"]["source"]


def test_losses_are_transferred_to_the_host_only_when_they_are_logged(run_copy, monkeypatch, caplog):
    array_type, steps, transfer_steps = type(jax.numpy.zeros(1)), [], set()

    def record_transfers(function):
        return lambda argument: (transfer_steps.add(len(steps)), function(argument))[1]

    # On a CPU, jax.transfer_guard detects no transfers, so the reads are recorded.
    monkeypatch.setattr(array_type, "_value", property(record_transfers(array_type._value.fget)))
    monkeypatch.setattr(jax, "device_get", record_transfers(jax.device_get))
    add_losses = MetricsLogger.add_losses
    monkeypatch.setattr(MetricsLogger, "add_losses", lambda *arguments: steps.append(add_losses(*arguments)))
    monkeypatch.setattr("covid_jax.training.loop.LOSS_LOG_COUNT", 14)
    with caplog.at_level(logging.INFO, "covid_jax"):
        covid_jax.train(workdir=run_copy, overrides={"train.steps": 140})
    assert transfer_steps - {0} == {10, 20}
    assert "of the time was spent waiting for data" in caplog.text


def test_a_signal_during_the_last_validation_interrupts_the_caller(run_copy, monkeypatch):
    def raise_signal_and_log(*arguments, log_validation=MetricsLogger.log_validation):
        signal.raise_signal(signal.SIGTERM)
        log_validation(*arguments)

    monkeypatch.setattr(MetricsLogger, "log_validation", raise_signal_and_log)
    with pytest.raises(SignalInterrupt, match="step 121"):
        covid_jax.train(workdir=run_copy, overrides={"train.steps": 121})


def test_inspect_and_train_report_every_invalid_case(phantom_dataset, tmp_path):
    summary = covid_jax.inspect(phantom_dataset, tmp_path / "valid")
    assert summary["patients"] == 15
    assert summary["slices"] == 75
    assert summary["faults"] == []
    assert summary["lesion_lost_to_crop_percent"] == 0
    source = shutil.copytree(phantom_dataset, tmp_path / "data")
    save_nifti(source / "masks/phantom_00.nii.gz", make_rectangle_mask()[..., None])
    (source / "images/phantom_01.nii.gz").write_bytes(b"truncated")
    mask_error, image_error = covid_jax.inspect(source, tmp_path / "invalid")["faults"]
    assert "phantom_00" in mask_error
    assert "phantom_01" in image_error
    with pytest.raises(UserError, match=r"(?s)phantom_00.*phantom_01"):
        covid_jax.train("unet", tmp_path / "run", make_tiny_overrides(source, 2))
