"""2.5D input: which slices a stack holds, their joint augmentation, and fine-tuning from a 2D model."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import covid_jax
from covid_jax.ct.geometry import Grid
from covid_jax.ct.intensity import window
from covid_jax.ct.phantom import make_phantom
from covid_jax.ct.scan import ImageStack, Volume
from covid_jax.data.augmentation import Augmentation
from covid_jax.data.example import Example
from covid_jax.data.stacks import StackFinder, find_stack_indices
from covid_jax.inference.predictor import Predictor
from covid_jax.runs.run_directory import RunDirectory
from covid_jax.runs.weights import load_weights
from covid_jax.settings import load_config, restore_config
from covid_jax.training.augmentation import augment_example
from covid_jax.training.fine_tuning import _remap_channels
from tests.builders import make_tiny_overrides

OFFSETS_MM = (-10, -5, 5, 10)


@pytest.mark.parametrize(
    ("spacing_mm", "index", "expected"),
    [
        (1, 12, [2, 7, 17, 22]),
        (1, 3, [0, 0, 8, 13]),
        (8, 12, [11, 11, 13, 13]),
        (10, 12, [11, 11, 13, 13]),
        (30, 12, [12] * 4),
        (5, 24, [22, 23, 24, 24]),
        (np.nan, 12, [12] * 4),
    ],
)
def test_stack_has_the_nearest_slices(spacing_mm, index, expected):
    assert find_stack_indices(np.arange(25) * spacing_mm, index, OFFSETS_MM).tolist() == expected


def test_stack_stays_within_its_scan():
    find_stack = StackFinder([[0, 1, 2], [3, 4]], [0, 5, 10, 0, 5])
    assert [find_stack(index, OFFSETS_MM).tolist() for index in (2, 3)] == [[0, 1, 2, 2], [3, 3, 4, 4]]


@pytest.mark.parametrize(
    ("context_mm", "spacing_mm", "expected"),
    [
        (None, 5.0, [20, 30, 40, 50, 50, 50]),
        (2.0, 10.0, [10, 20, 30, 40, 50, 50]),
        (2.0, None, [0, 10, 20, 30, 40, 50]),
    ],
)
def test_predictor_feeds_the_slice_at_each_offset(context_mm, spacing_mm, expected):
    overrides = {"preprocess.slice_offsets_mm": OFFSETS_MM, "preprocess.context_mm": context_mm}
    overrides |= {"preprocess.level_air": False, "preprocess.size": 32, "loss.lung": None, "loss.kinds": None}
    predictor = Predictor(load_config("fast", overrides))
    predictor.predict_images = lambda _, images: (image[..., -1:] for image in images)
    hu = np.int16(np.arange(6) * 10 * 1500 / 255 - 1250)[:, None, None] * np.ones((32, 32), np.int16)
    scan = Volume(hu, Grid.from_axial_spacing((spacing_mm, 2, 2), hu.shape)) if spacing_mm else ImageStack(hu)
    assert [output.by_class["lesion"][16, 16] for output in predictor(None, scan)] == expected


def test_augmentation_reaches_every_slice_and_keeps_repeated_slices_equal():
    phantom = make_phantom(3, healthy=True, size=64, depth=3)
    lung = np.uint8(255) * (phantom.lung[1] > 0)
    example = Example(window(phantom.hu[1]), {"lesion": 0 * lung, "lung": lung}).map(
        lambda array: jax.numpy.stack([array] * 3)
    )
    config = Augmentation(rotation=20, bend=1, flip=True, paint=1, scanner=0.5)
    keys = jax.random.split(jax.random.key(0), 20)
    augmented = jax.lax.map(lambda key: augment_example(config, example, key, np.float32([0, 0, 5])), keys)
    image, masks, _ = jax.device_get(augmented)
    np.testing.assert_allclose(image[:, 0], image[:, 1], atol=1e-5)
    np.testing.assert_array_equal(masks["lung"][:, 0], masks["lung"][:, 2])
    lesion = masks["lesion"] > 0.5
    assert 0.7 < 2 * (lesion[:, 0] & lesion[:, 2]).sum() / lesion[:, ::2].sum() < 1
    assert image[:, 2][lesion[:, 2]].mean() == pytest.approx(image[:, 0][lesion[:, 0]].mean(), abs=0.02)
    assert np.abs(image[:, 0] - image[:, 2])[lesion[:, 0] & lesion[:, 2]].mean() > 0.005  # the texture differs


def test_fine_tuning_adds_zero_input_channels_and_a_target(tiny_run, phantom_dataset, tmp_path):
    overrides = make_tiny_overrides(phantom_dataset, 2, start_from=tiny_run, loss__lung=1.0, train__validations=1)
    covid_jax.train("unet", tmp_path / "run", overrides | {"preprocess.slice_offsets_mm": "(-60,60)"})
    parent, initial = load_weights(tiny_run), load_weights(RunDirectory(tmp_path / "run").initial_weights)
    images = np.random.default_rng(0).integers(256, size=(48, 48, 3), dtype=np.uint8)
    (expected,) = Predictor(parent.config).predict_images(parent.variables, [images[..., :1]])
    (actual,) = Predictor(initial.config).predict_images(initial.variables, [images])
    np.testing.assert_allclose(actual[..., :1], expected, atol=1)
    assert actual.shape == (48, 48, 2)


def test_dropped_neighbours_are_replaced_by_the_centre_slice(tiny_run):
    parent = load_weights(tiny_run)
    configs = [
        restore_config(parent.config, {"preprocess.slice_offsets_mm": offsets}) for offsets in [(-5, 5), (5, 10)]
    ]
    rng = np.random.default_rng(0)
    variables = jax.tree.map(
        lambda array: np.where(array == 0, rng.normal(0, 0.3, array.shape), array).astype(np.float32),
        _remap_channels(parent, configs[0]),
    )
    remapped = _remap_channels(replace(parent, variables=variables, config=configs[0].to_dict()), configs[1])
    image, predict = rng.integers(256, size=(48, 48, 3), dtype=np.uint8), Predictor(configs[0]).predict_images
    (expected,), (actual,) = predict(variables, [image[..., [0, 0, 1]]]), predict(remapped, [image])
    assert np.ptp(expected) > 10
    np.testing.assert_allclose(actual, expected, atol=1)
