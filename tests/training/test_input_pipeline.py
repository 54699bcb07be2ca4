from functools import partial

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from covid_jax import backend
from covid_jax.data.augmentation import Augmentation
from covid_jax.data.cache import PreparedDataset
from covid_jax.data.example import Example, compute_border_weights
from covid_jax.data.targets import EFFUSION, KINDS, LESION, LUNG
from covid_jax.settings import load_config
from covid_jax.training import input_pipeline
from covid_jax.training.augmentation import augment_example
from covid_jax.training.input_pipeline import build_segmentation_features, compute_weight_map, create_example_reader
from tests.builders import make_noise_image, make_rectangle_mask

TARGETS = [LESION, LUNG, KINDS]


def create_loader(augmentation, read_indices):
    def read_slice(index):
        read_indices.append(index)
        return Example(make_noise_image(index), {"lesion": make_rectangle_mask(), "lung": make_rectangle_mask().T})

    data = input_pipeline.TrainingSet(
        np.arange(10, 20), np.ones(10), read_slice, partial(augment_example, augmentation)
    )
    return input_pipeline.BatchLoader(data, 0, 4)


def test_cached_and_streamed_datasets_give_the_same_batches(monkeypatch):
    batches = []
    for budget, expected_read_count in ((10 * 3 * 32**2, 0), (0, 3)):  # one of the 4 slices repeats
        monkeypatch.setattr(input_pipeline, "get_memory_budget", lambda budget=budget: budget)
        loader = create_loader(Augmentation(rotation=20), read_indices := [])
        cache = loader.device_cache
        read_indices.clear()
        batches.append(jax.jit(loader.build_batch)(cache, loader.load_inputs(7), jax.random.key(7)))
        assert len(read_indices) == expected_read_count
    jax.tree.map(np.testing.assert_array_equal, *batches)


def test_accelerator_and_cpu_code_paths_give_the_same_batches(monkeypatch):
    augmentation, batches = Augmentation(**load_config("fast").augment.to_dict() | {"paint": 0.5, "crop": 24}), []
    for is_cpu in (True, False):
        monkeypatch.setattr(backend, "is_cpu_backend", lambda is_cpu=is_cpu: is_cpu)
        loader = create_loader(augmentation, [])
        arguments = loader.device_cache, loader.load_inputs(0), jax.random.key(0)
        batches.append(jax.jit(loader.build_batch)(*arguments))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-3), *batches)
    assert jax.export.export(jax.jit(loader.build_batch), platforms=["tpu", "cuda"])(*arguments).out_avals


def test_lung_and_lesion_pixels_are_known_to_be_no_effusion():
    masks = {"lesion": [0, 1, 0, 0], "lung": [0, 1, 1, 0], "effusion": [1, 1, 0, 0]}
    example = Example(np.zeros(4), masks, {"effusion": [0, 0, 1, 1]}).map(np.float32)
    features = build_segmentation_features(example, [LESION, LUNG, EFFUSION])
    assert features["effusion"].tolist() == [1, 0, 0, 0]
    assert features["effusion_known"].tolist() == [1, 1, 1, 0]


def test_segmentation_features_match_hand_computed_values():
    masks = {"lesion": [0, 1, 1, 0], "ground_glass": [0, 0.5, 0, 0], "consolidation": [0, 0, 0, 0]}
    example = Example(np.zeros(4), masks, {"lesion": [0, 0, 0, 1]}).map(np.float32)
    assert {name: array.tolist() for name, array in build_segmentation_features(example, TARGETS).items()} == {
        "input": [[0]] * 4,
        "lesion": [0, 1, 1, 0],
        "lesion_known": [1, 1, 1, 0],
        "lung": [0, 1, 1, 0],  # without a lung mask, only lesion pixels are known to be lung
        "lung_known": [0, 1, 1, 0],
        "ground_glass": [0, 1, 0, 0],
        "ground_glass_known": [0, 0.5, 0, 0],
        "consolidation": [0, 0, 0, 0],
        "consolidation_known": [0, 0.5, 0, 0],
    }


def test_slices_with_different_masks_get_one_structure_and_keep_their_features():
    lesion, lung = np.uint8([[0, 255, 0]]), np.uint8([[0, 255, 255]])
    examples = [
        Example(lesion, {"lesion": lesion}),
        Example(lesion, {"lesion": lesion, "lung": lung}, {"lesion": ~lung}),
        Example(lesion, {"lesion": lesion, "ground_glass": lesion, "consolidation": 0 * lesion}),
    ]
    _, masks, unknown = zip(*examples, strict=True)
    data = PreparedDataset([], [], [], [], examples.__getitem__, masks, unknown)
    padded = list(map(create_example_reader(data, TARGETS, weighted=False), range(3)))
    assert len(set(map(jax.tree.structure, padded))) == 1
    for pair in zip(examples, padded, strict=True):
        features = (build_segmentation_features(example.map(lambda x: x / 255), TARGETS) for example in pair)
        jax.tree.map(np.testing.assert_array_equal, *features)


@given(st.integers(0, 1000))
def test_weight_map_matches_scipy(seed):
    mask = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(80, 80)), 3) > 0.08
    labels, count = ndimage.label(mask, np.ones((3, 3)))
    distances = np.sort([ndimage.distance_transform_edt(labels != label) for label in range(1, count + 1)], axis=0)
    border_term = np.exp(-((distances[0] + distances[1]) ** 2) / 50)
    expected = np.where(mask, 0.5 / mask.mean(), 0.5 / (~mask).mean() + 10 * border_term)
    np.testing.assert_allclose(compute_weight_map(mask, compute_border_weights(mask) / 255), expected, atol=0.021)


def test_weight_map_matches_hand_computed_values():
    weights = compute_border_weights(np.array([[True, False, True, False]]))
    assert weights.tolist() == [[0, 235, 0, 185]]  # exp(-4/50), exp(-16/50)
    assert (compute_weight_map(np.zeros((4, 4), bool), 0) == 1).all()


def test_border_weights_do_not_depend_on_memory_alignment():
    mask = np.random.default_rng(0).random((64, 64)) > 0.998
    results = [(np.zeros(7 * size), compute_border_weights(mask)) for size in range(100)]  # zeros shift allocations
    assert len({weights.tobytes() for _, weights in results}) == 1
