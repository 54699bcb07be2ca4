"""Custom losses and metrics."""

import json
import re
import shlex
import sys
from pathlib import Path

import jax.numpy as jnp
import nibabel
import numpy as np
import pytest
from ml_collections import ConfigDict

import covid_jax
from covid_jax import UserError, registry
from covid_jax.configs import common
from covid_jax.ct.scan import ImageStack
from covid_jax.data.case import DatasetCase
from covid_jax.evaluation.custom_metrics import CustomMetricScorer
from covid_jax.settings import load_config
from covid_jax.training.tasks.losses import compute_segmentation_losses
from tests.builders import REPOSITORY_ROOT, read_csv, run_cli


@pytest.mark.parametrize("shape", [(1, 1, 2), (1, 1, 1, 2)], ids=["2d", "3d"])
def test_a_custom_loss_is_weighted_and_averaged_over_the_heads(shape, monkeypatch):
    monkeypatch.setitem(
        registry.CUSTOM_FUNCTIONS, "total", lambda logits, labels, valid: (logits * valid - labels).sum()
    )
    config = ConfigDict({"loss": {"cross_entropy": 0, "dice": 0, "l1": 0}})  # without the optional keys
    config.custom_losses = {"mine": {"function": "total", "weight": 2.0}, "unused": {"function": "total", "weight": 0}}
    batch = {"lesion": np.float32([1, 0]).reshape(shape), "lesion_known": np.float32([1, 0]).reshape(shape)}
    logits, heads = jnp.full((*shape, 1), 3.0), {"stage": (jnp.full((*shape, 1), 6.0),)}
    assert compute_segmentation_losses(config, logits, heads, batch) == {"mine": 2 * (2 + 5) / 2}
    monkeypatch.setitem(registry.CUSTOM_FUNCTIONS, "total", lambda logits, labels, valid: logits)
    with pytest.raises(UserError, match="must return a scalar"):
        compute_segmentation_losses(config, logits, heads, batch)


def write_config(path, *lines):
    body = "".join(f"    {line}\n" for line in ('config = common.segmenter("mine", "unet")', *lines, "return config"))
    path.write_text(f"from covid_jax.configs import common\ncount = lambda *_: 1\ndef get_config():\n{body}")
    return str(path)


def test_the_manuals_example_ends_with_a_table_over_folds(phantom_dataset, tmp_path, monkeypatch):
    text = (REPOSITORY_ROOT / "docs/extending.md").read_text()
    module, config, commands = re.findall(r"```\w*\n(.*?)```", text, re.DOTALL)[:3]
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/lab.py").write_text(module)
    (tmp_path / "mine.py").write_text(config)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.delitem(sys.modules, "lab", raising=False)
    monkeypatch.chdir(tmp_path)
    (_, *arguments), (_, table_path) = map(shlex.split, commands.replace("DATA", str(phantom_dataset)).splitlines())
    assert run_cli(*arguments, "--folds=2", "--config.train.steps=1", "--config.preprocess.size=32")[0]

    run, fold_errors = Path("runs/mine-fold0-seed0"), []
    metrics, rows = json.loads((run / "metrics.json").read_text()), read_csv(phantom_dataset / "manifest.csv")
    assert metrics["training"]["losses"][0]["tversky"] > 0
    for row in (row for row in rows if row["patient"] in metrics["by_patient"]):
        actual, predicted = map(
            nibabel.load, (phantom_dataset / row["mask"], run / "predictions" / Path(row["image"]).name)
        )
        voxel_count = np.count_nonzero(predicted.dataobj) - np.count_nonzero(actual.dataobj)
        fold_errors.append(voxel_count * np.prod(actual.header.get_zooms()) / 1000)
    assert [float(row["volume_error"]) for row in read_csv(run / "patients.csv")] == pytest.approx(fold_errors)
    table = [[cell.strip() for cell in line.split("|")[2:-1]] for line in Path(table_path).read_text().splitlines()]
    assert table[0] == ["Fold", "Patients", "Dice", "Volume error"]
    assert [row[0] for row in table[2:6]] == ["0", "1", "Mean", "SD"]
    assert table[2][-1].replace("\N{MINUS SIGN}", "-") == f"{np.mean(fold_errors):,.3f}"
    rescored = covid_jax.evaluate(phantom_dataset, "scores", masks=run / "predictions", config="mine.py")
    assert rescored["by_patient"] == metrics["by_patient"]

    columns = [
        read_csv(path)[0] for path in (run / "patients.csv", Path("runs/comparison.csv"), Path("runs/folds.csv"))
    ]
    for name in set(metrics).union(*columns):  # a custom metric cannot replace a built-in output
        if not name.startswith("volume_error"):
            with pytest.raises(UserError, match="used by a built-in output"):
                load_config("unet", {f"custom_metrics.{name}": "lab.compute_volume_error"})
    monkeypatch.setattr(registry, "CUSTOM_FUNCTIONS", {})
    with pytest.raises(UserError, match="give that file as --config"):
        covid_jax.train(workdir=run)


def test_a_patients_images_are_scored_as_one_stack_without_unlabelled_pixels(monkeypatch):
    calls = []
    monkeypatch.setitem(registry.CUSTOM_FUNCTIONS, "record", lambda *arguments: calls.append(arguments) or np.nan)
    labels = np.uint8([[[1, 255]]]), np.uint8([[[0], [1]]])
    cases = [DatasetCase(name, Path(name), "patient") for name in "ab"]
    scorer = CustomMetricScorer({"mine": "record"}, cases)
    for case, mask in zip(cases, labels, strict=True):
        scorer.add_case((case, ImageStack(mask), {"lesion": mask}), np.ones_like(mask), [0])
    ((prediction, ground_truth, spacing),) = calls
    np.testing.assert_array_equal(prediction, [[[1, 0], [0, 0]], [[1, 0], [1, 0]]])
    np.testing.assert_array_equal(ground_truth, [[[1, 0], [0, 0]], [[0, 0], [1, 0]]])
    assert spacing is None
    assert scorer.get_scores("patient") == {"mine": None}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('config.custom_losses = {"mine": "count"}', "Name each function by a string"),
        ('config.custom_losses = {"mine": {"function": count}}', "Name each function by a string"),
        ('config.custom_losses = {"mine": {"weight": 1.0}}', "Name each function by a string"),
        ('config.custom_losses = {"mine": {"function": "count", "weight": -1}}', "0 or more"),
        ('config.custom_losses = {"dice": {"function": "count"}}', "used by a built-in output"),
        ('config.custom_metrics = {"mine": "missing"}', "Unknown function 'missing'"),
        ('config.custom_metrics = {"mine": "missing.count"}', "custom_metrics.mine='missing.count' cannot be imported"),
    ],
)
def test_a_mistaken_entry_is_rejected_when_the_config_loads(line, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_config(write_config(tmp_path / "mine.py", line))


def test_a_custom_loss_may_be_the_only_term_and_is_scaled_in_a_gan(tmp_path):
    loss = 'config.loss = {"cross_entropy": 0.0, "dice": 0.0, "l1": 0.0, "weight_map": False}'
    config = load_config(
        write_config(tmp_path / "mine.py", loss, 'config.custom_losses = {"mine": {"function": "count"}}')
    )
    assert common.against_patchgan(config.unlock(), "gan").custom_losses.mine.weight == 100


def test_a_sweep_gives_baselines_the_custom_metrics(tmp_path, monkeypatch):
    config_path, planned = write_config(tmp_path / "mine.py", 'config.custom_metrics = {"mine": "count"}'), {}
    monkeypatch.setattr("covid_jax.commands.sweep.train", lambda name, _, overrides: planned.update({name: overrides}))
    monkeypatch.setattr("covid_jax.commands.sweep.compare", lambda runs, _: runs)
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    covid_jax.sweep(["unet", config_path], tmp_path / "runs")
    assert load_config("unet", planned["unet"]).custom_metrics.mine == "count"
