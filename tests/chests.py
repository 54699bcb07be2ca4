"""A synthetic chest whose masks follow from its HU, and a stub segmenter that derives them. PYTEST_DONT_REWRITE"""

import json
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest

from covid_jax.ct.scan import Grid, Volume
from covid_jax.inference import model
from tests.builders import read_csv, run_cli, save_nifti

SPACING = (15.0, 6.0, 6.0)
VOXEL_ML = 0.54
TISSUE_HU = LUNG_HU, GROUND_GLASS_HU, CONSOLIDATION_HU = -850, -550, -100


def make_chest(radius=40, shape=(20, 48, 60), spacing=SPACING):
    """Returns HU with a ground-glass sphere of `radius` mm on the right and a smaller consolidation on the left."""
    axes = [(np.arange(count) - (count - 1) / 2) * step for count, step in zip(shape, spacing, strict=True)]
    z, y, x = np.meshgrid(*axes, indexing="ij")
    hu = np.where((y / 125) ** 2 + (x / 170) ** 2 < 1, 40, -1000)
    lung = (z / 135) ** 2 + (y / 90) ** 2 + ((abs(x) - 78) / 62) ** 2 < 1
    hu[lung] = LUNG_HU
    hu[lung & ((z - 37) ** 2 + (y - 30) ** 2 + (x + 100) ** 2 < radius**2)] = GROUND_GLASS_HU
    hu[lung & ((z + 37) ** 2 + y**2 + (x - 80) ** 2 < radius**2 / 4)] = CONSOLIDATION_HU
    return hu.astype(np.int16)


def derive_masks(hu):
    kinds = ((hu == GROUND_GLASS_HU) + 2 * (hu == CONSOLIDATION_HU)).astype(np.uint8)
    return {"lesion": np.minimum(kinds, 1), "lung": ((hu == LUNG_HU) | (kinds > 0)).view(np.uint8), "kinds": kinds}


def compute_lesion_percent(hu):
    return 100 * derive_masks(hu)["lesion"].sum() / derive_masks(hu)["lung"].sum()


def save_axial_nifti(path, values, spacing=SPACING):
    return save_nifti(path, values, Grid.from_axial_spacing(spacing, values.shape).affine)


def save_chest(path, radius=40):
    return save_axial_nifti(path, make_chest(radius))


def load_nifti_array(path):
    return np.asarray(nibabel.load(path).dataobj)


def edit_mask(path, change):
    """Applies `change` to the mask at `path` in place and on the same grid, as a mask editor does."""
    image = nibabel.load(path)
    mask = np.asarray(image.dataobj).copy()
    change(mask)
    nibabel.save(nibabel.Nifti1Image(mask, image.affine, image.header), path)
    return mask


def read_summary_table(output_directory):
    return {row["case"]: row for row in read_csv(output_directory / "summary.csv")}


def run_predict(*arguments, out="out"):
    """Runs the `predict` command, which may fail some cases, and returns all rows of summary.csv."""
    _, output = run_cli("predict", *arguments, f"--out={out}")
    assert "Summary: " in output, output
    return list(read_summary_table(Path(out)).values())


def read_case_summary(case_directory):
    return json.loads((case_directory / "summary.json").read_text())


@pytest.fixture
def tmp_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def segmented_volumes(monkeypatch):
    return install_stub_segmenter(monkeypatch)


def install_stub_segmenter(monkeypatch):
    """Replaces the segmenter by a stub whose ID is the `model` argument. Returns the volumes that it has segmented."""
    volumes = []

    class StubSegmenter:
        segments_lungs, is_synthetic = True, False

        def __init__(self, *model_names, threshold=None):
            self.model_id = "".join(model_names) or "stand-in"
            self.postprocess_params = {"lesion": SimpleNamespace(threshold=threshold or 0.5)}

        def __call__(self, scan, probability=None):
            if isinstance(scan, Volume):
                if scan.hu.any():  # not the blank volume that a model compiles its network with
                    volumes.append(scan)
                return derive_masks(scan.hu)
            # 8-bit images have lost the exact HU.
            slices = [np.select([abs(hu - tissue_hu) < 9 for tissue_hu in TISSUE_HU], TISSUE_HU) for hu in scan.hu]
            slice_masks = list(map(derive_masks, slices))
            return {name: [masks[name] for masks in slice_masks] for name in slice_masks[0]}

    monkeypatch.setattr(model, "Segmenter", StubSegmenter)
    monkeypatch.setattr(model, "load_ensemble_weights", lambda names, *_: names or ())
    monkeypatch.setattr(model, "check_plausibility", lambda scan, lung: None)
    return volumes
