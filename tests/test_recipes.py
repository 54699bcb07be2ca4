import json

import numpy as np
import pytest

from covid_jax.ct.intensity import window
from covid_jax.ct.phantom import make_phantom
from covid_jax.ct.scan import Grid, Volume
from covid_jax.data.case import DatasetCase
from covid_jax.data.sources import find_cases
from covid_jax.data.targets import LESION, LUNG, UNKNOWN
from covid_jax.runs.weights import BUNDLED_WEIGHTS_PATH, load_weights
from covid_jax.settings import flatten_config, load_config
from covid_jax.utils import filesystem
from recipes import stages
from recipes.chest_checks import resample_to_thick_slices
from recipes.chests import label_chest
from recipes.consolidations import add_consolidation
from recipes.effusions import add_effusion
from recipes.hard_negatives import clear_haze
from recipes.labelled_volumes import LabelledVolume, average_slices
from recipes.pseudo_labels import label_kinds_by_density, write_pseudo_labels
from tests.builders import compute_reference_dice, save_image, save_nifti
from tests.chests import CONSOLIDATION_HU, GROUND_GLASS_HU, LUNG_HU, SPACING, derive_masks, make_chest


def test_last_stage_matches_the_bundled_config():
    bundled = load_weights().config
    overrides = {"data.source": bundled["data"]["source"], "start_from": bundled["start_from"]}
    recipe = json.loads(json.dumps(load_config(stages.__file__, stages.SIXTH | overrides).to_dict()))
    actual, expected = (
        {item for item in map(repr, flatten_config(config).items()) if "None" not in item}
        for config in (recipe, bundled)
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("patient", "expected_leak"), [("coronacases_001", True), ("radiopaedia_10", True), ("radiopaedia_7", False)]
)
def test_bundled_training_data_index_has_the_public_patient_ids(patient, expected_leak, tmp_path):
    assert (
        load_weights().training_data_index.leaks_into("test", DatasetCase("scan", tmp_path, patient), [])
        == expected_leak
    )


def test_average_slices_matches_hand_computed_values():
    assert average_slices(np.int16([-1000, -500, 0, 100, 40, 7]), 3, 2).tolist() == [-500, 47]
    assert average_slices(np.uint8([0, 1, 1, 1, 0, 0]), 2, 2).tolist() == [1, 1, 0]


def test_kind_labels_skip_ambiguous_densities_and_ignore_the_chest_wall():
    hu = np.broadcast_to(np.int16([-600, -300, -100, -600])[:, None, None], (4, 9, 9)).copy()
    lesion = np.zeros(hu.shape, np.uint8)
    lesion[:3, 4:6] = 1
    hu[:, 6:] = 300
    np.testing.assert_array_equal(label_kinds_by_density(hu, lesion), lesion * np.uint8([1, 0, 2, 0])[:, None, None])


def test_pseudo_labels_exclude_test_patients_and_keep_ground_truth_lesions(tmp_path):
    phantom = make_phantom(100, size=96, depth=4)
    affine = np.diag([-3.75, -3.75, -1.0, 1])
    splits = {"images": ("train", "val", "test"), "volumes": ("train", "test")}
    for split in splits["images"]:
        save_image(tmp_path / f"images/{split}.png", window(phantom.hu[2]))
        save_nifti(tmp_path / f"volumes/{split}.nii", phantom.hu[[2] * 10].T, affine)
    save_nifti(tmp_path / "volumes/mask.nii", np.uint8(phantom.lesion[[2] * 10]).T, affine)
    for source, columns in (("images", {}), ("volumes", {"mask": "mask.nii"})):
        suffix = "nii" if columns else "png"
        rows = [{"image": f"{split}.{suffix}", "patient": split, "split": split} | columns for split in splits[source]]
        filesystem.write_csv(tmp_path / source / "manifest.csv", rows)

    write_pseudo_labels(
        [BUNDLED_WEIGHTS_PATH], str(tmp_path / "volumes"), str(tmp_path / "images"), tmp_path / "output"
    )
    cases = find_cases(str(tmp_path / "output"))
    assert [case.patient for case in cases] == ["train"] * 5 + ["model_labelled_0"]
    assert {case.split for case in cases} == {"train"}
    for case in cases:
        masks = case.read_ground_truth(scan := case.read_scan(), [LESION, LUNG]).masks
        assert compute_reference_dice(masks["lung"][0], phantom.lung[2]) > 0.85
        if isinstance(scan, Volume):
            np.testing.assert_array_equal(masks["lesion"][0], phantom.lesion[2])


@pytest.fixture
def chest():
    masks = derive_masks(hu := make_chest())
    return LabelledVolume("a", "train", hu, np.array(SPACING), masks).update_masks(effusion=np.zeros_like(hu))


@pytest.mark.parametrize("seed", range(3))
def test_synthetic_effusion_is_posterior_fluid_outside_the_lungs(chest, seed):
    slab = add_effusion(chest, np.random.default_rng(seed))
    effusion, lung = slab.masks["effusion"] > 0, slab.masks["lung"] > 0
    assert not (effusion & lung).any()
    assert np.nonzero(effusion)[1].mean() > np.nonzero(lung)[1].mean() + 3
    assert np.median(slab.hu[effusion]) > -100


@pytest.mark.parametrize("seed", range(3))
def test_synthetic_consolidation_is_dense_lesion_inside_the_lungs(chest, seed):
    slab = add_consolidation(chest, np.random.default_rng(seed))
    lesion = slab.masks["lesion"] > 0
    assert slab.masks["lung"][lesion].all()
    assert np.median(slab.hu[lesion]) > -250
    assert np.median(slab.hu[slab.masks["lung"] > lesion]) == LUNG_HU


def test_chest_labels_keep_dense_opacities_and_ignore_ground_glass_but_not_haze(tmp_path):
    hu = np.full((3, 40, 100), LUNG_HU, np.int16)
    hu[:, 10:30, 5:25], hu[:, 10:30, 40:60], hu[:, 10:30, 75:95] = CONSOLIDATION_HU, GROUND_GLASS_HU, -700
    chest = LabelledVolume("a", "train", hu, np.array([15.0, 2, 2]), {"effusion": np.zeros(hu.shape, np.uint8)})
    prediction = {"lesion": hu > LUNG_HU, "lung": np.pad(np.ones((3, 36, 96)), ((0, 0), (2, 2), (2, 2)))}
    labelled = clear_haze(label_chest(lambda _: prediction, chest))
    filesystem.write_csv(tmp_path / "manifest.csv", [labelled.write_files(tmp_path, "a")])
    (case,) = find_cases(str(tmp_path))
    assert LabelledVolume.from_case(case).masks["lesion"][1, 20, [15, 50, 85, 67]].tolist() == [1, UNKNOWN, 0, 0]


def test_thick_slices_of_a_linear_ramp_match_hand_computed_values():
    hu = np.broadcast_to(np.int16([0, 400, 800, 1200, 1600])[:, None, None], (5, 2, 2))
    thick = resample_to_thick_slices(Volume(hu, Grid.from_axial_spacing([4, 1, 1], hu.shape)))
    assert thick.hu[:, 0, 0].tolist() == [350, 1150]
    assert thick.grid.spacing.tolist() == [8, 1, 1]
