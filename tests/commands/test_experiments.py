"""Which results count as one experiment and one test set, and what is rejected before any work."""

import shutil
from dataclasses import replace

import jax
import nibabel
import numpy as np
import pytest

import covid_jax
from covid_jax.inference import segmenter
from covid_jax.runs.run_directory import read_json
from covid_jax.runs.weights import load_weights
from covid_jax.utils.filesystem import write_csv, write_json
from tests.builders import format_config_flags, make_tiny_overrides, read_csv, run_cli, save_nifti
from tests.commands.test_train import read_absolute_manifest, write_unet_config


def run_successfully(*arguments):
    succeeded, output = run_cli(*arguments)
    assert succeeded, output
    return output


def save_dataset(directory, rows, transform=lambda mask, lung: mask):
    """Saves a manifest of `rows` with the masks `transform(mask, lung)` in `directory / "masks"`."""
    for row in (rows := [dict(row) for row in rows]):
        mask, lung = nibabel.load(row["mask"]), nibabel.load(row["lung"])
        values = np.uint8(transform(mask.get_fdata(), lung.get_fdata()))
        row["mask"] = save_nifti(directory / "masks" / row["mask"].name, values, mask.affine)
    write_csv(directory / "manifest.csv", rows)
    return directory


def compare_directories(output_directory, *directories):
    run_successfully("compare", *directories, f"--out={output_directory}")
    return read_csv(output_directory / "comparison.csv")


@pytest.fixture
def scored_rows(phantom_dataset):
    """The two test patients who have a lesion."""
    return read_absolute_manifest(phantom_dataset)[12:14]


def test_each_cohort_and_each_reader_is_a_test_set(phantom_dataset, scored_rows, tmp_path):
    save_dataset(tmp_path / "internal", scored_rows)
    save_dataset(tmp_path / "reader", scored_rows, lambda mask, _: np.roll(mask, 1, axis=1))  # equal pixel counts
    save_dataset(tmp_path / "external", read_absolute_manifest(phantom_dataset)[:2])
    shutil.copytree(tmp_path / "internal", tmp_path / "moved")
    for name in ("internal", "reader", "external", "moved"):
        flags = f"--data={tmp_path / name}", f"--out={tmp_path / name / 'scores'}", "--split=all"
        run_successfully("evaluate", *flags)
    rows = compare_directories(tmp_path / "out", *sorted(tmp_path.glob("*/scores")))
    assert [row["data"] for row in rows] == ["external", "moved", "reader"]
    assert [row["test_set"] for row in rows] == ["1", "2", "3"]
    assert [row["patients"] for row in rows] == ["2", "2", "2"]


def test_models_that_mark_everything_or_nothing_are_not_ranked(scored_rows, tmp_path):
    data = save_dataset(tmp_path / "data", scored_rows)
    transforms = {
        "everything": lambda _, lung: lung > 0,
        "nothing": lambda mask, _: 0 * mask,
        "perfect": lambda mask, _: mask,
        "shifted": lambda mask, _: np.roll(mask, 1, axis=1),
    }
    for name, transform in transforms.items():
        masks = save_dataset(tmp_path / name, scored_rows, transform) / "masks"
        output = run_successfully("evaluate", f"--data={data}", f"--masks={masks}", f"--out={tmp_path / name / 'out'}")
        assert ("is not trained" in output) == (name in ("everything", "nothing"))
    rows = compare_directories(tmp_path / "table", *sorted(tmp_path.glob("*/out")))
    assert [row["variant"] for row in rows] == [
        f"model={name}/out" for name in ("perfect", "shifted", "everything", "nothing")
    ]
    assert [row["rank"] for row in rows] == ["1", "2", "", ""]
    compare_directories(tmp_path / "table", tmp_path / "everything/out", tmp_path / "nothing/out")
    assert "the highest" not in (tmp_path / "table/report.html").read_text()


def test_a_result_without_content_hashes_is_ranked_with_a_current_one(tiny_run, phantom_dataset, tmp_path):
    covid_jax.evaluate(phantom_dataset, tmp_path / "old", masks=phantom_dataset / "masks")
    metrics = read_json(tmp_path / "old/metrics.json")
    write_json(tmp_path / "old/metrics.json", {key: metrics[key] for key in metrics.keys() - {"test_set", "trained"}})
    assert [row["rank"] for row in compare_directories(tmp_path / "out", tiny_run, tmp_path / "old")] == ["1", "2"]


@pytest.mark.parametrize("has_lung_masks", [True, False])
def test_the_true_percentage_is_equal_for_every_model(tiny_run, scored_rows, tmp_path, has_lung_masks):
    write_csv(tmp_path / "set.csv", [row | ({} if has_lung_masks else {"lung": ""}) for row in scored_rows])
    bundled = load_weights()
    variables = jax.tree.map(np.zeros_like, bundled.variables)  # finds no lung
    replace(bundled, variables=variables).save(tmp_path / "blank.safetensors")
    percentages = []
    for model in (tiny_run, tmp_path / "blank.safetensors"):
        run_successfully("evaluate", f"--model={model}", f"--data={tmp_path / 'set.csv'}", f"--out={tmp_path / 'out'}")
        percentages.append(float(read_csv(tmp_path / "out/patients.csv")[0]["true_lesion_percent"]))
    mask, lung = (nibabel.load(scored_rows[0][column]).get_fdata() > 0 for column in ("mask", "lung"))
    assert percentages[0] == percentages[1]
    assert percentages[0] == pytest.approx(100 * mask.sum() / (mask | lung).sum(), rel=1e-9 if has_lung_masks else 0.2)


def test_starting_weights_are_identified_by_content(tiny_run, phantom_dataset, tmp_path):
    parent = load_weights(tiny_run)
    other = replace(parent, variables=jax.tree.map(lambda array: 0.99 * array, parent.variables))
    parent.save(tmp_path / "a/model.safetensors")
    other.save(tmp_path / "b/model.safetensors")
    parent.save(tmp_path / "c/renamed.safetensors")
    flags = format_config_flags(make_tiny_overrides(phantom_dataset, 1, train__fine_tune=False))

    def train_from(model, run):
        path = next((tmp_path / model).iterdir())
        return run_cli("--config=unet", f"--workdir={tmp_path / 'runs' / run}", f"--config.start_from={path}", *flags)

    assert train_from("a", "a")[0]
    assert train_from("b", "b")[0]
    assert f"start_from was {parent.model_id}, now {other.model_id}" in train_from("b", "a")[1]
    assert "resumed from step 1" in train_from("c", "a")[1]
    rows = compare_directories(tmp_path / "out", tmp_path / "runs")
    assert {row["variant"] for row in rows} == {f"start_from={parent.model_id}", f"start_from={other.model_id}"}
    with pytest.raises(covid_jax.UserError, match="differ in start_from"):
        covid_jax.load_model(tmp_path / "runs")


def test_sweep_names_edited_copies_by_their_files(phantom_dataset, tmp_path, monkeypatch):
    planned = {}
    monkeypatch.setattr("covid_jax.commands.sweep.train", lambda config, path, _: planned.update({path.name: config}))
    monkeypatch.setattr("covid_jax.commands.sweep.compare", lambda runs, _: runs)
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    paths = [tmp_path / name for name in ("a/copy.py", "b/copy.py", "edited.py")]
    for index, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        write_unet_config(path, f"config.augment.rotation = {index}.0")
    run_successfully("sweep", "unet", *paths, f"--out={tmp_path / 'out'}", f"--config.data.source={phantom_dataset}")
    names = "unet-seed0", "a-copy-seed0", "b-copy-seed0", "edited-seed0"
    assert planned == dict(zip(names, ["unet", *map(str, paths)], strict=True))


def test_sweep_rejects_a_finished_run_whose_masks_have_changed(tiny_run, phantom_dataset, tmp_path):
    shutil.copytree(tiny_run, tmp_path / "out/unet-seed0")
    data = shutil.copytree(phantom_dataset, tmp_path / "data")
    arguments = "sweep", "unet", f"--out={tmp_path / 'out'}", *format_config_flags(make_tiny_overrides(data, 120))
    assert "finished earlier" in run_successfully(*arguments)
    shutil.copy(data / "masks/phantom_01.nii.gz", data / "masks/phantom_00.nii.gz")
    assert "was trained on, in images/phantom_00" in run_cli(*arguments)[1]


def test_kinds_from_lesion_values_are_scored_and_lungs_are_segmented_once(phantom_dataset, tmp_path, monkeypatch):
    rows = [read_absolute_manifest(phantom_dataset)[index] for index in (0, 9, 12)]
    data = save_dataset(tmp_path / "data", rows, lambda mask, lung: mask * (1 + np.indices(mask.shape)[0] % 2))
    scans, bundled = [], segmenter._load_bundled_segmenter()
    monkeypatch.setattr(segmenter, "_lung_cache", {})
    monkeypatch.setattr(segmenter, "_load_bundled_segmenter", lambda: lambda scan: scans.append(scan) or bundled(scan))
    overrides = make_tiny_overrides(data, 2, loss__kinds=0.3, data__lesion_values="ground_glass=1,consolidation=2")
    run_successfully("--config=unet", f"--workdir={tmp_path / 'run'}", *format_config_flags(overrides))
    metrics = read_json(tmp_path / "run/metrics.json")
    assert len(metrics["training"]["validations"]) == 2
    assert len(scans) == 2  # one validation scan and one test scan
    assert 0 <= metrics["ground_glass_dice"] <= 1
    run_successfully("predict", rows[2]["image"], f"--model={tmp_path / 'run'}", f"--out={tmp_path / 'out'}")
    assert (tmp_path / "out/phantom_12/kinds.nii.gz").exists()


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("config.loss.dcie = 1.0", "no training image has a 'dcie' mask. Did you mean dice"),
        ("config.loss.kinds = 0.3", "no training image has a 'kinds' mask. Add"),
        ("config.optimizer.rat = 0.1", "Did you mean optimizer.rate"),
        ("config.augment.rotaton = 5.0", "Did you mean augment.rotation"),
        ("config.preprocess.sise = 64", "Did you mean preprocess.size"),
        ("config.sed = 1", "Did you mean seed"),
        ("config.data.segmenter = 'run'", "'data.segmenter', which is no key of task='supervised'"),
        ("config.classes = {'nodule': ('a', 'b')}", "'classes.nodule', which is no key"),
        ("config.model.wdth = 2", "model.wdth"),
        ("del config.optimizer.beta1", "needs the keys optimizer.beta1"),
    ],
)
def test_a_key_that_would_do_nothing_is_rejected(phantom_dataset, tmp_path, statement, message):
    path, flags = write_unet_config(tmp_path / "typo.py", statement), make_tiny_overrides(phantom_dataset, 1)
    assert message in run_cli(f"--config={path}", f"--workdir={tmp_path / 'run'}", *format_config_flags(flags))[1]
    assert not (tmp_path / "run/run.json").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--config=unet --config.seed=None", "seed is None"),
        ("--config=unet --config.optimizer.rate=None", "optimizer.rate is None"),
        ("--config=unet --config.data.source=None", "data.source is None"),
        ("--config=unet --config.augment.rotation=None", "augment.rotation is None"),
        ("--config=unet --config.augment.zoom=(0,0)", "must be above 0"),
        ("--config=unet --config.augment.zoom=2,1", "a minimum and a maximum"),
        ("--config=unet --config.augment.scanner=50", "from 0 to 1"),
        ("--config=unet --config.loss.cross_entropy=0", "nothing would be trained"),
        ("--config=unet --config.task=adversarial", "needs the keys adversary"),
        ("--config=cgan --config.adversary.optimizer.name=sgd", "one of: adam, muon"),
        ("--config=cgan --config.adversary.optimizer.beta1=1", "below 1"),
        ("--config=cnn --config.augment.crop=64", "Set augment.crop=None"),
        ("sweep unet unet:preprocess.size=50 --out=out", "needs a multiple of"),
        ("sweep unet --folds=0 --out=out", "at least 2 folds"),
        ("evaluate --data=data --masks=masks --threshold=0.3 --out=out", "--threshold would have no effect"),
        ("evaluate --data=data --masks=masks --step=last --out=out", "--step would have no effect"),
        ("export run --out=model.pt", "must be .safetensors"),
    ],
)
def test_invalid_flags_are_rejected_before_anything_is_written(tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    succeeded, output = run_cli(*command.split())
    assert not succeeded
    assert message in output
    assert list(tmp_path.iterdir()) == []
