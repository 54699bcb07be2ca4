"""A case keeps the options of earlier calls."""

import os
import pkgutil
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from covid_jax import UserError
from covid_jax.inference import classifier, model
from tests.builders import save_dicom_series
from tests.chests import (
    SPACING,
    VOXEL_ML,
    derive_masks,
    edit_mask,
    load_nifti_array,
    make_chest,
    read_summary_table,
    run_predict,
    save_axial_nifti,
    save_chest,
)

pytest_plugins = ["tests.chests"]
pytestmark = pytest.mark.usefixtures("segmented_volumes", "tmp_working_directory")
LUNG_ML = VOXEL_ML * derive_masks(make_chest())["lung"].sum()


@pytest.fixture(autouse=True)
def stub_classifier(monkeypatch, segmented_volumes):
    """Its run directory is any existing path, and its probability is the involved fraction of the lungs."""

    class StubClassifier:
        def __init__(self, path):
            if not os.path.exists(path):
                raise UserError(f"{path} does not exist.")
            self.weights, self.segmenter = SimpleNamespace(model_id="stub", is_synthetic=False), model.Segmenter()

        def classify_scan(self, scan, lesion, lung):
            fraction = np.count_nonzero(lesion) / np.count_nonzero(lung)
            return {"covid_probability": fraction, "classifier": "stub"}, None

    monkeypatch.setattr(classifier, "Classifier", StubClassifier)


def list_visible_files(results):
    return sorted(path.relative_to(results) for path in results.glob("[!.]*/**/*"))


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_calls_and_flags_equals_one_call(tmp_path, seed):
    save_axial_nifti(tmp_path / "in/a.nii", make_chest(), (5.0, 2.0, 2.0))
    save_dicom_series(tmp_path / "in/b", make_chest(30), SPACING, StudyDate="20200403")
    (tmp_path / "list.csv").write_text("image,patient,date\nin/a.nii,MRN99120,2020-03-20\nin/b,,\n")
    (tmp_path / "run").mkdir()
    flags = ["--spacing=7,6,8", "--to_hu=1,0", "--probabilities", "--slicer", "--ids", "--classifier=run", "--redo"]
    flags += ["--dicom_seg"] * (seed == 0)
    run_predict("list.csv", *flags, out="once")
    rng = random.Random(seed)
    rng.shuffle(flags)
    cuts = sorted(rng.sample(range(1, len(flags)), 2))
    inputs = rng.sample([["list.csv"], ["in"], ["in/b", "in/a.nii"]], 3)
    for paths, start, end in zip(inputs, [0, *cuts], [*cuts, None], strict=True):
        run_predict(*paths, *flags[start:end])
    assert read_summary_table(tmp_path / "out") == read_summary_table(tmp_path / "once")
    assert (tmp_path / "out/follow_up.csv").read_text() == (tmp_path / "once/follow_up.csv").read_text()
    assert list_visible_files(tmp_path / "out") == list_visible_files(tmp_path / "once")


def test_overrides_are_shown_inherited_and_removable(tmp_path):
    save_chest(tmp_path / "a.nii")
    (row,) = run_predict("a.nii", "--spacing=15,6,7.50", "--orientation=ipr")
    assert row["overrides"] == "orientation=IPR spacing=15,6,7.5"
    _, row = run_predict("a.nii", "--threshold=0.3")
    assert row["primary"] == "True"
    assert float(row["lung_ml"]) == pytest.approx(1.25 * LUNG_ML, abs=0.01)
    row, _ = run_predict("a.nii", "--spacing=header")
    assert row["overrides"] == "orientation=IPR"
    assert row["primary"] == "True"
    assert float(row["lung_ml"]) == pytest.approx(LUNG_ML, abs=0.01)


def test_manifest_states_overrides_for_each_scan(tmp_path):
    for name, radius in zip("abcd", (40, 30, 20, 10), strict=True):
        save_chest(tmp_path / f"{name}.nii", radius)
    (tmp_path / "list.csv").write_text('image,spacing\na.nii,"15,6,7.5"\nb.nii,header\nc.nii,\nd.nii,0.7\n')
    rows = run_predict("list.csv", "--spacing=15,6,4.5")
    assert [float(row["lung_ml"]) / LUNG_ML for row in rows[:3]] == pytest.approx([1.25, 1, 0.75], abs=1e-4)
    assert rows[3]["error"].startswith("Line 5 of list.csv: spacing is '0.7'")


def test_options_of_a_failed_call_persist_unless_they_may_be_its_cause(tmp_path, monkeypatch):
    def require_overrides(scan, lung):
        if scan.grid.axis_codes != "IPR" or scan.grid.spacing[0] != 14:
            raise UserError("Implausible.")

    monkeypatch.setattr(model, "check_plausibility", require_overrides)
    save_chest(tmp_path / "a.nii")
    assert run_predict("a.nii", "--ids", "--probabilities", "--spacing=14,6,6")[0]["status"] == "failed"
    (row,) = run_predict("a.nii", "--orientation=IPR")
    assert row["status"] == "done"
    assert "patient" in row
    assert (tmp_path / "out/a/probability.nii.gz").exists()
    assert run_predict("a.nii", "--orientation=IPL")[0]["status"] == "failed"
    assert run_predict("a.nii") == [row]


def test_external_lungs_survive_a_call_without_their_manifest(tmp_path):
    lung = derive_masks(make_chest())["lung"]
    lung[16:] = 0
    save_chest(tmp_path / "a.nii"), save_axial_nifti(tmp_path / "lung.nii", lung)
    (tmp_path / "list.csv").write_text("image,lung\na.nii,lung.nii\n")
    expected = run_predict("list.csv")
    (tmp_path / "lung.nii").unlink()
    assert run_predict("a.nii", "--probabilities") == expected
    np.testing.assert_array_equal(load_nifti_array(tmp_path / "out/a/lung.nii.gz") > 0, lung)


def test_classifier_is_run_again_on_a_correction(tmp_path):
    (tmp_path / "run").mkdir()
    run_predict(save_chest(tmp_path / "a.nii"), "--classifier=run")
    lesion = edit_mask(tmp_path / "out/a/lesion.nii.gz", lambda mask: mask[:10].fill(0))
    expected = lesion.sum() / derive_masks(make_chest())["lung"].sum()
    for flags in ([], ["--redo"]):
        assert float(run_predict("a.nii", *flags)[0]["covid_probability"]) == pytest.approx(expected, abs=1e-4)
    shutil.rmtree("run")
    edit_mask(tmp_path / "out/a/lesion.nii.gz", lambda mask: mask.fill(0))
    (row,) = run_predict("a.nii")
    assert row["covid_probability"] == ""
    assert "classifier was not found" in row["warnings"]


@pytest.mark.parametrize(("error", "message"), [(MemoryError(), "not enough memory"), (KeyError(7), "KeyError: 7")])
@pytest.mark.parametrize("function", ["inference.model.check_plausibility", "ct.io.discovery.ScanSource.read"])
def test_unexpected_error_fails_only_its_case(tmp_path, monkeypatch, function, error, message):
    def raise_once(*_):
        monkeypatch.setattr(f"covid_jax.{function}", original)
        raise error

    original = pkgutil.resolve_name(f"covid_jax.{function}")
    monkeypatch.setattr(f"covid_jax.{function}", raise_once)
    failed, done = run_predict(save_chest(tmp_path / "a.nii"), save_chest(tmp_path / "b.nii", 30))
    assert message in failed["error"]
    assert done["status"] == "done"
