"""The bundled view classifier. It has trained on phantoms too, but on other seeds."""

import cv2
import numpy as np
import pytest
from scipy import signal

from covid_jax.ct import quality_control
from covid_jax.ct.intensity import window
from covid_jax.ct.io.discovery import read_scan
from covid_jax.ct.phantom import make_phantom
from covid_jax.ct.view_classifier import classify_view, convolve_stride2
from covid_jax.inference import model
from tests.builders import save_image
from tests.chests import make_chest, run_predict, save_axial_nifti

pytest_plugins = ["tests.chests"]
HU = make_phantom(7, size=96, depth=24).hu
NON_AXIAL_IMAGES = {
    "coronal": cv2.resize(window(HU[:, 50]), (96, 80)),
    "sagittal": cv2.resize(window(HU[:, :, 28]), (96, 80)),
    "radiograph": cv2.resize(cv2.normalize(HU.mean(axis=1), None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U), (96, 96)),
}


@pytest.fixture
def quality_control_enabled(segmented_volumes, tmp_working_directory, monkeypatch):
    monkeypatch.setattr(model, "check_plausibility", quality_control.check_plausibility)


def test_convolution_matches_scipy():
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(1, 8, 6, 3)), rng.normal(size=(4, 4, 3, 1))
    expected = signal.correlate(np.pad(x[0], ((1, 1), (1, 1), (0, 0))), kernel[..., 0], "valid")[::2, ::2]
    np.testing.assert_allclose(convolve_stride2(x, kernel)[0], expected)


def test_every_slice_of_the_synthetic_chests_is_axial():
    phantoms = [make_phantom(seed, size=size, depth=6).hu for seed, size in enumerate((48, 64, 96, 192))]
    assert {classify_view(gray) for hu in (HU, make_chest(), *phantoms) for gray in window(hu)} == {"axial"}


@pytest.mark.usefixtures("quality_control_enabled")
@pytest.mark.parametrize("view", NON_AXIAL_IMAGES)
def test_predict_rejects_a_non_axial_image_with_the_cause(tmp_path, view):
    (row,) = run_predict(save_image(tmp_path / "image.png", NON_AXIAL_IMAGES[view]))
    assert f"a {view}" in row["error"]
    assert not row["lesion_percent"]


@pytest.mark.usefixtures("quality_control_enabled")
def test_predict_rejects_a_volume_of_coronal_slices_until_its_orientation_is_stated(tmp_path):
    path = save_axial_nifti(tmp_path / "ct.nii", HU.swapaxes(0, 1), spacing=(3.75, 12.5, 3.75))
    (row,) = run_predict(path)
    assert "look coronal" in row["error"]
    (row,) = run_predict(path, "--orientation=PIL", out="reoriented")
    assert row["status"] == "done"


def test_real_slices_of_a_validation_patient(real_data_directory):
    hu = read_scan(real_data_directory / "chests/images/lidc_0293.nii.gz").hu
    _, row_count, column_count = hu.shape
    assert {classify_view(gray) for gray in window(hu)} == {"axial"}
    assert classify_view(window(hu[:, row_count // 2])) == "coronal"
    assert classify_view(window(hu[:, :, column_count // 4])) == "sagittal"
