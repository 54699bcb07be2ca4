import base64
from pathlib import Path

import cv2
import numpy as np
import pytest

from covid_jax.ct.intensity import convert_grayscale_to_hu, window
from covid_jax.ct.io.discovery import read_scan
from covid_jax.ct.phantom import make_phantom
from covid_jax.data.case import DatasetCase
from covid_jax.data.fingerprints import SKETCH_BITS, compute_fingerprint
from covid_jax.data.splits.leakage import TrainingDataIndex, find_duplicate_pairs, hash_patient_id


def compress_as_jpeg(image):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 75])[1], cv2.IMREAD_GRAYSCALE)


TRANSFORMS = [
    compress_as_jpeg,
    np.fliplr,
    np.flipud,
    lambda image: cv2.resize(image, (300, 280)),
    lambda image: compress_as_jpeg(cv2.resize(image, (160, 160))[:, ::-1]),
]


def compute_fingerprints(images):
    return [compute_fingerprint(convert_grayscale_to_hu(np.ascontiguousarray(image))) for image in images]


def test_each_duplicate_matches_only_its_own_patient():
    images = [image for seed in range(6) for image in window(make_phantom(seed, depth=5).hu)]
    duplicates = [transform(images[6 * index]) for index, transform in enumerate(TRANSFORMS)]
    pairs = find_duplicate_pairs(compute_fingerprints(images + duplicates))
    # Patients are compared, because a phantom's first and last slices are nearly identical.
    assert {(original // 5, duplicate) for original, duplicate in pairs} == {(index, 30 + index) for index in range(5)}


def test_adjacent_real_slices_are_not_duplicates(real_data_directory):
    images = list(window(read_scan(real_data_directory / "scans/ricord_covid").hu[40:80]))
    assert find_duplicate_pairs(compute_fingerprints([*images, compress_as_jpeg(images[7])[:, ::-1]])) == [(7, 40)]


def test_hash_tables_agree_with_brute_force_search():
    rng = np.random.default_rng(0)
    bits = rng.random((3000, SKETCH_BITS)) < 0.5
    bits[2700:] = bits[:300] ^ (rng.random((300, SKETCH_BITS)) < rng.uniform(0, 0.1, (300, 1)))
    signs = bits * np.float32(2) - 1
    expected = np.argwhere(np.triu((1 - signs @ signs.T / SKETCH_BITS) / 2 <= 0.16, 1))
    fingerprints = [f"{i} {i}x1 {base64.b64encode(np.packbits(row).data).decode()}" for i, row in enumerate(bits)]
    assert find_duplicate_pairs(fingerprints) == list(map(tuple, expected.tolist()))


@pytest.mark.parametrize(("split", "leaks"), [("train", False), ("val", False), ("test", True)])
def test_training_data_index_recognizes_duplicates_reformatted_ids_and_aliases(split, leaks, chest_phantom):
    images = window(chest_phantom.hu)
    original, flipped, unrelated = compute_fingerprints([images[3], np.fliplr(images[3]), images[1]])
    index = TrainingDataIndex.from_slices([("val", hash_patient_id("007"), original)])
    assert index.leaks_into(split, DatasetCase("", Path(), "a"), [flipped]) == leaks
    assert index.leaks_into(split, DatasetCase("", Path(), "7.0"), [unrelated]) == leaks
    assert index.leaks_into(split, DatasetCase("", Path(), "a", aliases=("007",)), [unrelated]) == leaks
    assert not index.leaks_into(split, DatasetCase("", Path(), "a"), [unrelated])
