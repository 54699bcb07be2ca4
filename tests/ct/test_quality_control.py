"""Uses the phantoms' ground-truth lungs, so that the checks are tested independently of any model."""

from dataclasses import replace
from pathlib import Path

import cv2
import nibabel
import numpy as np
import pytest
from scipy import ndimage

from covid_jax.ct.geometry import HeaderOverrides
from covid_jax.ct.intensity import convert_grayscale_to_hu, window
from covid_jax.ct.phantom import make_phantom
from covid_jax.ct.quality_control import check_plausibility, diagnose_geometry
from covid_jax.ct.scan import Grid, ImageStack, Volume
from covid_jax.errors import UserError

CHEST = make_phantom(5, size=128, depth=16)
HU, LUNG = (np.pad(array, ((1, 1), (0, 0), (0, 0)), "edge") for array in (CHEST.hu, CHEST.lung))
LUNG[[0, -1]] = 0
SPACING = np.array([18, 2.8, 2.8])


def make_volume(hu, scale=1, **grid):
    return Volume(
        np.ascontiguousarray(hu, np.int16), replace(Grid.from_axial_spacing(SPACING * scale, hu.shape), **grid)
    )


def make_image_stack(*images):
    return ImageStack(
        [convert_grayscale_to_hu(gray) for gray in images], files=[Path(f"{n}.png") for n in range(len(images))]
    )


def apply_window(low, high, hu=HU[8]):
    return np.uint8(255 * (np.clip(hu, low, high) - float(low)) / (high - low))


def make_rolled_chest(angle):
    margins = (0, 0), (20, 20), (20, 20)
    return [
        ndimage.rotate(np.pad(array, margins, constant_values=fill), angle, (1, 2), False, order=0, cval=fill)
        for array, fill in ((HU, -1000), (LUNG, 0))
    ]


def make_pneumothorax():
    lung = LUNG * (np.arange(128) > 52)[:, None].astype(np.uint8)
    return np.where(lung < LUNG, -1000, HU), lung


VALID_SCANS = {
    "unmodified": (HU, LUNG),
    "rolled": make_rolled_chest(40),
    "one lung": (np.where(LUNG == 1, 30, HU), LUNG * (LUNG == 2)),
    "all ground glass": (np.where(LUNG, HU + 0.5 * (40 - HU), HU), LUNG),
    "all consolidated": (np.where(LUNG, HU + 0.95 * (40 - HU), HU), LUNG),
    "a pneumothorax": make_pneumothorax(),
    "contrast in the heart": (np.where(ndimage.binary_erosion(HU > -50, iterations=4), 400, HU), LUNG),
    "cropped to the lungs": (HU[:, 33:92, 18:110], LUNG[:, 33:92, 18:110]),
    "the bases alone": (HU[-5:], LUNG[-5:]),
    "one slice": (HU[8:9], LUNG[8:9]),
    "no lung": (np.where(LUNG, 40, HU), 0 * LUNG),
    "blank": (0 * HU - 1000, 0 * LUNG),
}


@pytest.mark.parametrize("name", VALID_SCANS)
def test_valid_scans_pass_as_adult_infant_and_prone_images(name):
    hu, lung = VALID_SCANS[name]
    assert check_plausibility(make_volume(hu), lung) is None
    assert check_plausibility(make_volume(hu, 0.28), lung) is None
    assert check_plausibility(make_image_stack(*window(hu[:, ::-1, ::-1])), lung[:, ::-1, ::-1]) is None


@pytest.mark.parametrize("limits", [(-1000, 400), (-1350, 150), (-1200, 600), (-1000, 0)])
def test_lung_windows_pass(limits):
    assert check_plausibility(make_image_stack(apply_window(*limits)), LUNG[8:9]) is None


def make_head():
    gray = np.full((128, 128), 42, np.uint8)
    for axes, level in (((42, 54), 215), ((39, 51), 255), ((33, 45), 218)):
        cv2.ellipse(gray, (64, 64), axes, 0, 0, 360, level, cv2.FILLED)
    sinus = cv2.circle(np.zeros_like(gray), (64, 28), 7, 1, cv2.FILLED)
    return np.where(sinus, 42, gray).astype(np.uint8), sinus


PROJECTION, SMOOTH_NOISE = (
    HU.mean(axis=1).repeat(7, axis=0),
    ndimage.gaussian_filter(np.random.default_rng(0).random((128, 128)), 6),
)
INVALID_IMAGES = {
    "soft tissue": (apply_window(-160, 240), LUNG[8], "another window.*--to_hu"),
    "bone": (apply_window(-450, 1050), 0 * LUNG[8], "another window.*--to_hu"),
    "from the padding": (apply_window(-3024, 1000), LUNG[8], "pale.*--to_hu"),
    "above the lungs": (apply_window(-500, 200), LUNG[8] * (CHEST.lesion[7] == 0), "uniformly black"),
    "inverted": (255 - window(HU[8]), np.uint8(HU[8] > -300), "inverted.*--to_hu"),
    "cut out": (window(HU[8]) * (LUNG[8] > 0), LUNG[8], "cut out"),
    "a radiograph": (
        apply_window(PROJECTION.min(), PROJECTION.max(), PROJECTION),
        LUNG.max(axis=1).repeat(7, axis=0),
        "radiograph",
    ),
    "a photograph": (apply_window(0.44, 0.52, SMOOTH_NOISE), np.uint8(SMOOTH_NOISE < 0.485), "photograph"),
    "a head": (*make_head(), "head"),
}


@pytest.mark.parametrize("name", INVALID_IMAGES)
def test_invalid_image_error_names_the_cause(name):
    gray, lung, message = INVALID_IMAGES[name]
    with pytest.raises(UserError, match=message):
        check_plausibility(make_image_stack(gray), [lung])


def test_invalid_image_among_slices_is_identified():
    photograph, predicted_lung, _ = INVALID_IMAGES["a photograph"]
    with pytest.raises(UserError, match=r"photograph.*number 4"):
        check_plausibility(make_image_stack(*window(HU[7:10]), photograph), [*LUNG[7:10], predicted_lung])


@pytest.mark.parametrize(
    ("scan", "lung", "message"),
    [
        (make_volume(HU, has_spacing=False), LUNG, "identity affine.*--spacing.*--orientation"),
        (make_volume(HU, 1000), LUNG, "units.*--spacing"),
        (make_volume(HU, 0.1), LUNG, "units.*--spacing"),
        (make_volume(HU, [0.15, 1, 1]), LUNG, "between its slices, 2.7 mm.*--spacing"),
        (make_volume(HU, [5, 1, 1]), LUNG, "between its slices"),
        (make_volume(HU[:, ::-1]), LUNG[:, ::-1], "--orientation=IAL.*--orientation=IAR"),
        (make_volume(HU.swapaxes(1, 2)), LUNG.swapaxes(1, 2), "two axes.*--orientation"),
        (make_volume(HU.clip(-160)), LUNG, "clipped"),
        (make_volume(np.where(LUNG, HU, -1024)), LUNG, "cut out"),
    ],
)
def test_header_or_values_contradicting_anatomy_are_rejected(scan, lung, message):
    with pytest.raises(UserError, match=message):
        check_plausibility(scan, lung)


def test_false_lung_in_a_few_superior_slices_does_not_reverse_the_orientation():
    lung = LUNG * (abs(np.arange(128) - 64) < 10 + 2.5 * np.arange(18)[:, None, None]).astype(np.uint8)
    hu = np.where(lung < LUNG, 40, HU)
    lung[1:3, 20:108, 6:20] = lung[1:3, 20:108, 108:122] = 1  # the air beside the neck
    assert diagnose_geometry(make_volume(hu, header=nibabel.Nifti1Header()), lung) is None


def test_inferior_apices_are_rejected_unless_orientation_is_overridden():
    lung = LUNG * (abs(np.arange(128) - 64) < 10 + 2.5 * np.arange(18)[:, None, None]).astype(np.uint8)
    hu = np.where(lung < LUNG, 40, HU)
    assert check_plausibility(make_volume(hu, header=nibabel.Nifti1Header()), lung) is None
    upside_down = make_volume(hu[::-1], header=nibabel.Nifti1Header())
    with pytest.raises(UserError, match="--orientation=SPL"):
        check_plausibility(upside_down, lung[::-1])
    assert (
        check_plausibility(
            replace(upside_down, grid=HeaderOverrides(orientation="IPL").apply(upside_down.grid)), lung[::-1]
        )
        is None
    )
