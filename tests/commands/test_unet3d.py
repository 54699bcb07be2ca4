"""`unet3d` through the public calls: planning, resuming, exporting, ensembles and prediction on any grid."""

import jax
import nibabel
import numpy as np
import pytest

import covid_jax
from covid_jax import backend
from covid_jax.ct.geometry import NO_OVERRIDES
from covid_jax.ct.io.raw import make_scan_from_array
from covid_jax.ct.scan import Volume
from covid_jax.data.cache import PreparedDataset
from covid_jax.data.case import DatasetCase
from covid_jax.data.ground_truth import SliceMetadata
from covid_jax.errors import UserError
from covid_jax.inference.segmenter import Segmenter
from covid_jax.runs.run_directory import RunDirectory
from covid_jax.runs.weights import load_weights
from covid_jax.settings import load_config
from covid_jax.training.planning import plan_patches
from covid_jax.training.tasks import TASKS
from tests.builders import make_tiny_overrides


def make_overrides(source, steps):
    # With its own lung output, the model is validated without running the bundled one.
    overrides = {"patch.voxels": 4 * 32**2, "optimizer.name": "adam", "augment.scanner": 0.0, "loss.lung": 1.0}
    return make_tiny_overrides(source, steps, model__width=0.25, train__validations=1) | overrides


@pytest.fixture(scope="module")
def run_3d(phantom_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "unet3d"
    covid_jax.train("unet3d", directory, make_overrides(phantom_dataset, 6))
    return directory


def plan_config(spacing_mm, slice_count, tmp_path, overrides=None):
    """Plans for one scan whose network pixels are 1.2 mm."""
    config = load_config("unet3d", {"data.source": "scans", **(overrides or {})})
    metadata = [SliceMetadata("", position_mm=index * spacing_mm, pixel_mm=1.2) for index in range(slice_count)]
    cases = [DatasetCase("chest.nii", tmp_path, "patient")] * slice_count
    plan_patches(config, RunDirectory(tmp_path), PreparedDataset(cases, [], metadata, [], None))
    return config


@pytest.mark.parametrize(
    ("spacing_mm", "slice_count", "overrides", "expected"),
    [
        (1, 300, {}, (2, 1, 40, 64)),  # a cube of 72 mm
        (8, 40, {}, (8, 3, 14, 96)),  # a cube of 115 mm
        (8, 4, {}, (8, 3, 4, 176)),
        (1, 300, {"patch.spacing_mm": 5.0, "patch.size": 128}, (5, 2, 20, 128)),
    ],
)
def test_patches_follow_the_spacing_of_the_data(spacing_mm, slice_count, overrides, expected, tmp_path):
    config = plan_config(spacing_mm, slice_count, tmp_path, overrides)
    assert (config.patch.spacing_mm, config.model.planar_stages, config.patch.depth, config.patch.size) == expected


@pytest.mark.parametrize(
    ("spacing_mm", "overrides", "message"),
    [
        (np.nan, {}, "needs volumes with voxel spacing, and these images have none: chest.nii"),
        (1, {"patch.depth": 12}, "needs multiples of 8 and 16"),
        (1, {"preprocess.slice_offsets_mm": (5,)}, "slice_offsets_mm=None"),
    ],
)
def test_planning_rejects_what_a_3d_network_cannot_read(spacing_mm, overrides, message, tmp_path):
    with pytest.raises(UserError, match=message):
        plan_config(spacing_mm, 50, tmp_path, overrides)


def test_run_records_its_plan_and_resumes_bit_for_bit(run_3d, phantom_dataset, tmp_path):
    assert RunDirectory(run_3d).read_record().config["patch"]["spacing_mm"] == 60
    resumed = tmp_path / "resumed"
    for steps in (3, 6):
        covid_jax.train("unet3d", resumed, make_overrides(phantom_dataset, steps))
    actual, expected = (load_weights(run, "last").variables for run in (resumed, run_3d))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_exported_model_joins_a_2d_model_in_an_ensemble(run_3d, tiny_run, chest_phantom, tmp_path):
    covid_jax.export(run_3d, tmp_path / "unet3d.safetensors")
    members, scan = list(map(load_weights, (tmp_path / "unet3d.safetensors", tiny_run))), Volume(*chest_phantom[::3])

    def predict_lesion(*members):
        return np.array([output.by_class["lesion"] for output in Segmenter(*members).predict_probabilities(scan)])

    expected = np.mean([predict_lesion(member) for member in members], axis=0)
    np.testing.assert_allclose(predict_lesion(*members), expected, atol=0.5)


def test_probabilities_land_on_the_input_grid_for_any_axis_order(run_3d, chest_phantom):
    segmenter, image = Segmenter(load_weights(run_3d)), nibabel.Nifti1Image(chest_phantom.hu, chest_phantom.grid.affine)
    orientation = [[2, -1], [0, -1], [1, 1]]

    def predict_lesion(image):
        scan = make_scan_from_array(np.asarray(image.dataobj), NO_OVERRIDES, image.affine)
        return scan.to_input_orientation(
            [output.by_class["lesion"] for output in segmenter.predict_probabilities(scan)]
        )

    expected = nibabel.orientations.apply_orientation(predict_lesion(image), orientation)
    assert np.ptp(expected) > 0
    np.testing.assert_array_equal(predict_lesion(image.as_reoriented(orientation)), expected)


def test_step_lowers_for_accelerators_in_mixed_precision(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "is_cpu_backend", lambda: False)
    task, labels = TASKS["supervised"](plan_config(1, 300, tmp_path)), np.zeros((2, 8, 32, 32), np.float32)
    batch, key = {"input": labels[..., None], "lesion": labels, "lesion_known": labels}, jax.random.key(0)
    state = jax.eval_shape(task.init, key, batch)
    exported = jax.export.export(jax.jit(task.train_step), platforms=["tpu", "cuda"])(state, batch, key, 0.5)
    assert "bf16" in exported.mlir_module()
