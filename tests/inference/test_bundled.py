"""The bundled weights on a real chest outside their training data. The added disease is synthetic."""

import nibabel
import numpy as np
import pytest

from covid_jax.ct.intensity import window
from covid_jax.ct.io.discovery import read_scan
from tests.builders import read_csv, run_cli, save_image, save_nifti

SPACING = (30.0, 0.703, 0.703)


@pytest.fixture(scope="module")
def hu(real_data_directory):
    return read_scan(real_data_directory / "scans/ricord_covid").hu[::12]


@pytest.fixture(scope="module")
def baseline(hu, bundled_model):
    return bundled_model(hu, spacing=SPACING)


@pytest.mark.parametrize(("opacity", "fraction", "kind"), [(0.45, 0.5, 1), (0.45, 1, 1), (0.9, 0.4, 2)])
def test_lesion_percent_tracks_confluent_disease(hu, baseline, bundled_model, opacity, fraction, kind):
    lung = baseline.lung > 0
    disease = lung & (np.arange(512) >= np.quantile(np.nonzero(lung)[1], 1 - fraction))[:, None]
    result = bundled_model(np.int16(hu + disease * opacity * (40 - hu)), spacing=SPACING)
    assert result.summary["lesion_percent"] == pytest.approx(100 * (disease | baseline.lesion)[lung].mean(), abs=8)
    assert result.summary["lung_ml"] == pytest.approx(baseline.summary["lung_ml"], rel=0.08)
    assert np.bincount(result.masks["kinds"][disease]).argmax() == kind


def test_invalid_inputs_fail_with_a_flag_that_corrects_them(hu, baseline, tmp_path):
    save_nifti(tmp_path / "in/swapped.nii", hu[:, ::-1].T, np.diag([-0.703, -0.703, -30, 1]))
    save_nifti(tmp_path / "in/soft.nii", np.uint8((hu.clip(-160, 240) + 160) * 0.6375).T, np.diag([-0.7, -0.7, -30, 1]))
    save_image(tmp_path / "inverted.png", 255 - window(hu[5]))
    succeeded, output = run_cli("predict", tmp_path / "in", tmp_path / "inverted.png", f"--out={tmp_path / 'rejected'}")
    assert not succeeded
    assert not any(row["lesion_percent"] for row in read_csv(tmp_path / "rejected/summary.csv"))
    assert "--orientation=LAI" in output
    assert "another window" in output
    assert "--to_hu=-5.882,250" in output

    assert run_cli("predict", tmp_path / "in/swapped.nii", "--orientation=LAI", f"--out={tmp_path / 'out'}")[0]
    lesion = np.asarray(nibabel.load(tmp_path / "out/swapped/lesion.nii.gz").dataobj)
    np.testing.assert_array_equal(lesion.T[:, ::-1], baseline.lesion)
    assert run_cli("predict", tmp_path / "inverted.png", "--to_hu=-5.882,250", f"--out={tmp_path / 'image'}")[0]
