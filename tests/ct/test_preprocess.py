import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covid_jax.ct.body import CLEANING_METHODS, compute_body_box, find_body_contour
from covid_jax.ct.intensity import convert_grayscale_to_hu, window
from covid_jax.ct.phantom import make_phantom
from covid_jax.ct.preprocess import Preprocessing
from tests.builders import compute_reference_dice, make_noise_image, read_csv


def test_phantom_is_deterministic_and_anatomically_plausible(chest_phantom):
    np.testing.assert_array_equal(chest_phantom.hu, make_phantom(100, size=128, depth=6).hu)
    assert not make_phantom(100, healthy=True, size=64, depth=4).lesion.any()
    assert chest_phantom.lung[chest_phantom.lesion].all()
    assert (
        np.median(chest_phantom.hu[(chest_phantom.lung > 0) & ~chest_phantom.lesion])
        < -750
        < np.median(chest_phantom.hu[chest_phantom.lesion])
    )
    left, right = (
        chest_phantom.grid.affine[0, :3] @ np.argwhere(chest_phantom.lung == label).mean(axis=0) for label in (1, 2)
    )
    assert left < right  # RAS grows toward the patient's right


@given(st.integers(0, 1000), st.integers(90, 400), st.integers(90, 400), st.booleans())
def test_crop_contains_both_lungs_and_is_invertible(seed, height, width, crop_to_lungs):
    phantom = make_phantom(seed, size=128, depth=1)
    gray, lung = window(phantom.hu[0]), phantom.lung[0]
    if crop_to_lungs:
        left, top, box_width, box_height = cv2.boundingRect(lung)
        gray, lung = (array[top : top + box_height, left : left + box_width] for array in (gray, lung))
    gray, lung = cv2.resize(gray, (width, height)), cv2.resize((lung > 0) * np.uint8(255), (width, height))
    image, transform = Preprocessing()(convert_grayscale_to_hu(gray))
    assert image.shape == (256, 256)
    assert image.min() == 0
    assert image.max() == 255
    assert lung[transform.box].sum() == lung.sum()
    assert crop_to_lungs or gray[transform.box].size < 0.8 * gray.size
    assert compute_reference_dice(transform.invert(transform.apply(lung)) > 127, lung > 127) > 0.99


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from(list(CLEANING_METHODS)), st.sampled_from([0, 255, None]))
def test_preprocessing_accepts_any_image_shape(height, width, cleaning, fill):
    gray = make_noise_image(0, (height, width)) if fill is None else np.full((height, width), fill, np.uint8)
    image, transform = Preprocessing(32, cleaning=cleaning)(convert_grayscale_to_hu(gray))
    assert transform.invert(image).shape == gray.shape


def test_crop_loses_under_a_thousandth_of_real_lesion_pixels(real_data_directory):
    lost = total = 0
    for row in read_csv(real_data_directory / "lesions/manifest.csv"):
        gray, mask = (cv2.imread(str(real_data_directory / "lesions" / row[column]), 0) for column in ("image", "mask"))
        total += np.count_nonzero(mask)
        lost += np.count_nonzero(mask) - np.count_nonzero(mask[compute_body_box(find_body_contour(gray), gray.shape)])
    assert lost < 0.001 * total


@pytest.mark.parametrize("method", ["body_mask", "region_growing"])
def test_cleaning_removes_table_and_keeps_lungs(method, chest_phantom):
    gray = window(chest_phantom.hu[3])
    cleaned = CLEANING_METHODS[method](gray)
    assert gray[108:].max() > 150
    assert not cleaned[108:].any()
    np.testing.assert_array_equal(cleaned[chest_phantom.lung[3] > 0], gray[chest_phantom.lung[3] > 0])


@pytest.mark.parametrize(("air", "expected"), [(20, 20), (42, 42), (90, 42), (100, 42), (200, 179)])
def test_air_level_is_normalized_up_to_max_air_gray_level(air, expected):
    gray = np.full((32, 32), 255, np.uint8)
    gray[:8] = air
    gray[20, 20] = 0  # an outlier must not set the air level
    image, _ = Preprocessing(32, clahe=False, crop=False, min_max=False, level_air=True)(convert_grayscale_to_hu(gray))
    assert image[0, 0] == expected
    assert image[-1, -1] == 255
