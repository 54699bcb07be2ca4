import jax
import numpy as np
import pytest
from scipy import ndimage

from covid_jax.ct.intensity import window
from covid_jax.ct.phantom import make_phantom
from covid_jax.data.augmentation import Augmentation
from covid_jax.data.example import Example
from covid_jax.data.targets import KINDS, LESION, LUNG
from covid_jax.training.augmentation import augment_example
from covid_jax.training.augmentation.lesion_synthesis import add_fat
from covid_jax.training.augmentation.sampler import RandomSampler, apply_gaussian_blur
from covid_jax.training.input_pipeline import build_segmentation_features
from tests.builders import make_noise_image, make_rectangle_mask

IMAGE, MASK = make_noise_image(0), make_rectangle_mask()


def map_over_keys(function, count):
    stacked = jax.device_get(jax.lax.map(function, jax.random.split(jax.random.key(0), count)))
    return [jax.tree.map(lambda array, index=index: array[index], stacked) for index in range(count)]


def sample_augmentations(example, count, **options):
    return map_over_keys(lambda key: augment_example(Augmentation(**options), jax.device_put(example), key), count)


def convert_to_float(example):
    return example.map(lambda array: np.float32(array) / 255)


@pytest.fixture(scope="module")
def healthy_slice():
    phantom = make_phantom(3, healthy=True, size=128, depth=3)
    masks = {"lesion": np.zeros((128, 128), np.uint8), "lung": np.uint8(255) * (phantom.lung[1] > 0)}
    return Example(window(phantom.hu[1]), masks)


@pytest.mark.parametrize("crop", [None, 16])
def test_image_and_mask_are_warped_alike_and_a_focused_crop_contains_the_lesion(crop):
    options = {"rotation": 30, "shear": 0.2, "zoom": (0.8, 1.4), "stretch": 0.1, "flip": True, "lesion_focus": 1}
    for sample in sample_augmentations(Example(MASK, {"lesion": MASK}), 25, crop=crop, **options):
        np.testing.assert_array_equal(sample.image, sample.masks["lesion"])
        assert sample.image.max() == pytest.approx(1)


def test_zoom_matches_scipy():
    coordinates = (np.indices((32, 32)) - 15.5) / 0.8 + 15.5
    expected = ndimage.map_coordinates(IMAGE / 255, coordinates, order=1, mode="grid-constant")
    np.testing.assert_allclose(sample_augmentations(Example(IMAGE), 1, zoom=(0.8, 0.8))[0].image, expected, atol=1e-4)


def test_gaussian_blur_matches_scipy():
    expected = ndimage.gaussian_filter(IMAGE / 255, 1.5)
    np.testing.assert_allclose(apply_gaussian_blur(IMAGE / 255, 1.5)[6:-6, 6:-6], expected[6:-6, 6:-6], atol=1e-4)


def test_rotations_span_their_range_and_half_are_flipped():
    y, x = np.indices((64, 64), np.uint8)
    samples = sample_augmentations(Example(y, {"x": x}), 100, rotation=30, flip=True)
    angles = [np.degrees(np.arcsin(255 * (sample.image[32, 33] - sample.image[32, 32]))) for sample in samples]
    assert np.percentile(angles, [0, 50, 100]) == pytest.approx([-29, 0, 29], abs=5)
    assert np.abs(angles).max() < 30.1
    assert 35 < sum(sample.masks["x"][32, 40] < sample.masks["x"][32, 24] for sample in samples) < 65


def test_the_default_is_the_identity_and_scanner_simulation_changes_only_the_image():
    example = Example(IMAGE, {"lesion": MASK})
    np.testing.assert_allclose(sample_augmentations(example, 1)[0].image, IMAGE / 255, atol=1e-6)
    for sample in sample_augmentations(example, 5, scanner=1):
        np.testing.assert_allclose(sample.masks["lesion"], MASK / 255, atol=1e-6)
        assert np.abs(sample.image - IMAGE / 255).mean() > 0.005


def test_elastic_deformation_has_the_configured_standard_deviation():
    y, x = np.indices((256, 256), np.uint8)
    for sample in sample_augmentations(Example(y, {"x": x}), 5, bend=3):
        displacements = 255 * np.stack([sample.image, sample.masks["x"]]) - [y, x]
        assert 2 < np.sqrt(np.mean(displacements[:, 16:-16, 16:-16] ** 2)) < 4


def test_synthetic_lesions_are_labelled_and_cover_all_extents_and_both_classes(healthy_slice):
    original, lung_fractions, opacities = convert_to_float(healthy_slice), [], {name: [] for name in KINDS.classes}
    lung = original.masks["lung"] > 0
    for sample in sample_augmentations(healthy_slice, 60, paint=1):
        features, difference = build_segmentation_features(sample, [LESION, LUNG, KINDS]), sample.image - original.image
        np.testing.assert_allclose(features["lung"], lung, atol=1e-6)
        assert (features["ground_glass_known"] <= 0.3 * features["lesion"] + 1e-5).all()
        assert abs(difference)[~ndimage.binary_dilation(lung, iterations=8)].max() < 0.04
        lung_fractions.append(features["lesion"][lung].mean())
        for name, values in opacities.items():
            if (mask := (sample.masks[name] > 0.2999) & (original.image < 0.4)).sum() > 100:
                values.append(np.median(difference[mask] / (0.86 - original.image[mask])))
    assert np.histogram(lung_fractions, 4, (0, 1))[0].all()
    assert max(lung_fractions) > 0.999
    assert min(opacities["ground_glass"]) > 0.17
    assert max(opacities["ground_glass"]) < 0.5
    assert min(opacities["consolidation"]) > 0.65


def test_haze_is_unlabelled_and_fainter_than_synthetic_lesions(healthy_slice):
    original, samples = convert_to_float(healthy_slice), sample_augmentations(healthy_slice, 20, haze=1)
    assert not any(sample.masks["lesion"].any() for sample in samples)
    assert 0.03 < max((sample.image - original.image)[original.masks["lung"] > 0].mean() for sample in samples) < 0.08


def test_lesion_synthesis_requires_a_lung_mask(healthy_slice):
    unknown_lung = healthy_slice._replace(unknown={"lung": np.full_like(healthy_slice.image, 255)})
    for example in (unknown_lung, Example(healthy_slice.image, {"lesion": healthy_slice.masks["lesion"]})):
        assert not any(sample.masks["lesion"].any() for sample in sample_augmentations(example, 3, paint=1))


def test_fat_is_unlabelled_and_lies_in_the_body_outside_the_lungs(healthy_slice):
    original = convert_to_float(healthy_slice)
    samples = map_over_keys(lambda key: add_fat(jax.device_put(original), RandomSampler(key, 128)), 20)
    assert not any(sample.masks["lesion"].any() for sample in samples)
    is_changed = np.abs([sample.image - original.image for sample in samples]).max(axis=0) > 0.03
    assert is_changed.sum() > 300
    assert not is_changed[(original.masks["lung"] > 0) | (original.image < 0.2)].any()
