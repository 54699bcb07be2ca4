import json
import shutil
from collections import Counter

import cv2
import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

import covid_jax
from covid_jax.evaluation.comparison import RunResult, rank_experiments
from tests.builders import make_tiny_overrides, read_csv, run_cli


def copy_run(run, target, name, scores, *, leaking=False, **settings):
    """Copies a finished run, and replaces its config `settings` and its per-patient Dice `scores`."""
    shutil.copytree(run, target, ignore=shutil.ignore_patterns("checkpoints", "figures"))
    record, metrics = (json.loads((run / file).read_text()) for file in ("run.json", "metrics.json"))
    record["batch_size"] = settings.pop("batch_size", record["batch_size"])
    record["config"] |= {"name": name, "task": "adversarial" if name.endswith("gan") else "supervised"} | settings
    rows = {str(patient): {"dice": dice, "lesion_pixels": 9} for patient, dice in enumerate(scores)}
    (target / "run.json").write_text(json.dumps(record))
    (target / "metrics.json").write_text(
        json.dumps(metrics | {"config": name, "model": target.name, "leaking": leaking, "by_patient": rows})
    )


def test_compare_pools_seeds_pairs_differences_and_separates_test_sets(tiny_run, tmp_path):
    base, noise = np.linspace(0.2, 0.8, 7), np.array([-3, -2, -1, 0, 1, 2, 3]) / 100
    copy_run(tiny_run, tmp_path / "1", "unet", base - 0.1)
    copy_run(tiny_run, tmp_path / "2", "unet", base + 0.1, seed=1)
    shutil.copytree(tmp_path / "2", tmp_path / "2 copy")
    copy_run(tiny_run, tmp_path / "3", "unet_gan", base + 0.1 + noise)
    copy_run(tiny_run, tmp_path / "4", "else_where & <b>", [0.99])
    copy_run(tiny_run, tmp_path / "5", "sliced", base, leaking=True)
    copy_run(tiny_run, tmp_path / "6", "big_gan", base + 0.09, batch_size=64)
    rows = {row["config"]: row for row in covid_jax.compare(tmp_path, tmp_path / "out")}
    expected = stats.ttest_1samp(-0.1 - noise, 0).confidence_interval(1 - 0.05 / 3)
    assert rows["unet"]["dice"] == pytest.approx(0.5)
    assert rows["unet"]["runs"] == 2
    assert rows["unet"]["rank"] == 3
    assert rows["unet"]["versus_best_low"] == pytest.approx(expected.low)
    assert rows["unet"]["versus_best_high"] == pytest.approx(expected.high)
    assert rows["unet_gan"]["versus_alone"] == pytest.approx(0.1)
    assert rows["big_gan"]["versus_alone"] is None
    assert rows["else_where & <b>"]["rank"] is None
    assert rows["sliced"]["rank"] is None
    page = (tmp_path / "out/report.html").read_text()
    assert "sliced (leaking)" in page
    assert "also differ in train.batch_size" in page
    assert "does not differ significantly from big_gan. It is better than the other 1." in page
    latex, markdown = (
        " ".join((tmp_path / f"out/tables/set2_ranking.{suffix}").read_text().split()) for suffix in ("tex", "md")
    )
    assert r"else\_where \& \ensuremath{<}b\ensuremath{>} & 1 & 0.990" in latex
    assert r"| else\_where \& \<b\> | 1 | 0.990 |" in markdown


def test_classifier_and_baseline_auc_are_averaged_over_folds():
    """The folds' probabilities are on different scales, so pooling them would give a different AUC."""
    rng, runs, fold_aucs = np.random.default_rng(0), [], []
    for fold in range(2):
        labels = np.arange(20) % 2 == 0
        probabilities = 0.5 * fold + 0.1 * labels + 0.2 * rng.random(20)
        fold_aucs.append(roc_auc_score(labels, probabilities))
        rows = [
            {"image": f"{fold}/{index}", "patient": f"{fold}/{index}", "positive": labels[index]}
            | {"covid_probability": probability, "lesion_area": probability}
            for index, probability in enumerate(probabilities)
        ]
        metrics = {"task": "classification", "leaking": False, "config": "cnn", "baselines": {"lesion_area": {}}}
        metrics |= {"sensitivity": 0.5, "specificity": 0.5, "auc_interval": None}
        runs.append(RunResult(metrics | {"by_image": rows}, {}, {}, "one experiment"))
    ((ranked,),) = rank_experiments(runs)
    assert ranked.experiment.scores["auc"].value == pytest.approx(np.mean(fold_aucs))
    assert ranked.gains["lesion_area"].value == 0
    assert ranked.gains["lesion_area"].verdict == "no clear difference"


def test_run_bundled_model_and_external_masks_share_one_ranking(tiny_run, phantom_dataset, tmp_path):
    covid_jax.evaluate(phantom_dataset, tmp_path / "bundled")
    covid_jax.evaluate(phantom_dataset, tmp_path / "tool", masks=phantom_dataset / "masks")
    assert run_cli("compare", tiny_run, tmp_path / "bundled", tmp_path / "tool", f"--out={tmp_path / 'out'}")[0]
    rows = {row["config"]: row for row in read_csv(tmp_path / "out/comparison.csv")}
    assert {name: row["test_set"] for name, row in rows.items()} == {"unet": "1", "bundled": "1", "masks": "1"}
    assert rows["masks"]["rank"] == "1"
    assert float(rows["masks"]["precision"]) == 1
    assert float(rows["masks"]["hd95_mm"]) == 0
    run_metrics = json.loads((tiny_run / "metrics.json").read_text())
    assert float(rows["unet"]["surface_dice"]) == pytest.approx(run_metrics["surface_dice"])
    assert json.loads((tmp_path / "tool/metrics.json").read_text())["agreement"]["bias"] == 0

    for figure in (tmp_path / "out/figures/set1_patient1", tiny_run / "figures/patients"):
        slices = cv2.imread(f"{figure}.png")[:-200, :, ::-1].astype(int)  # without the legend
        for colour in ("35e07c", "ff5a3c"):
            assert f"stroke: #{colour}" in figure.with_suffix(".svg").read_text()
            assert np.sum(np.abs(slices - list(bytes.fromhex(colour))).max(axis=-1) < 20) > 100


def test_compare_rejects_an_interrupted_extension(tiny_run, tmp_path):
    record = json.loads((tiny_run / "run.json").read_text())["config"]
    copy_run(tiny_run, tmp_path / "run", "unet", [0.5], train=record["train"] | {"steps": 200})
    with pytest.raises(covid_jax.UserError, match="have not finished"):
        covid_jax.compare(tmp_path / "run", tmp_path / "out")


@pytest.mark.slow
def test_sweep_pools_folds_and_skips_finished_runs(phantom_dataset, tmp_path, monkeypatch):
    configs = ["unet", "unet:preprocess.cleaning=body_mask"]
    rows = covid_jax.sweep(configs, tmp_path, folds=2, overrides=make_tiny_overrides(phantom_dataset, 2))
    assert {row["variant"] for row in rows} == {"preprocess.cleaning=none", "preprocess.cleaning=body_mask"}
    assert [row["runs"] for row in rows] == [2, 2]
    assert [row["patients"] for row in rows] == [12, 12]
    monkeypatch.setattr("covid_jax.commands.sweep.train", None)
    assert covid_jax.sweep(configs, tmp_path, folds=2, overrides=make_tiny_overrides(phantom_dataset, 2)) == rows
    assert [row["config"] for row in read_csv(tmp_path / "comparison.csv")] == ["unet", "unet"]

    with pytest.raises(covid_jax.UserError, match=r"differ in preprocess\.cleaning"):
        covid_jax.load_model(tmp_path)
    for path in tmp_path.glob("*body_mask*"):
        shutil.rmtree(path)
    with pytest.raises(covid_jax.UserError, match="every one of these patients"):  # the folds train on each other's
        covid_jax.evaluate(phantom_dataset, tmp_path / "scores", model=tmp_path, split="train")


def test_reproduce_plans_every_run_and_gives_the_classifiers_the_cgans_masks(tmp_path, monkeypatch):
    planned = {}
    monkeypatch.setattr(
        "covid_jax.commands.sweep.train", lambda _, path, overrides: planned.update({str(path): overrides})
    )
    monkeypatch.setattr("covid_jax.commands.sweep.compare", lambda runs, _: runs)
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    overrides = "--config.preprocess.size=64", "--config.pretrained=None"  # a key that no published classifier has
    assert run_cli("reproduce", "A", "--classes=B", f"--out={tmp_path}", *overrides)[0]
    assert Counter(overrides["data.source"] for overrides in planned.values()) == {"A": 14 + 12, "B": 12}
    (segmenter,) = {overrides["data.segmenter"] for overrides in planned.values() if overrides["data.source"] == "B"}
    assert segmenter == str(tmp_path / "segmenters/cgan-preprocess.size=256-seed0")
    assert segmenter in planned
    assert Counter(overrides["preprocess.size"] for overrides in planned.values()) == {"64": 32, "256": 2 + 2, "28": 2}
