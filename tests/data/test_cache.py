import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from covid_jax.ct.intensity import window
from covid_jax.ct.preprocess import Preprocessing
from covid_jax.data.cache import prepare_dataset, prepare_segmentation_slices, shards
from covid_jax.data.example import Example
from covid_jax.data.ground_truth import SliceMetadata
from covid_jax.data.sources import find_cases
from covid_jax.data.targets import LESION
from covid_jax.errors import UserError
from tests.builders import make_noise_image, make_rectangle_mask, save_image

IDENTITY_PREPROCESSING = Preprocessing(32, clahe=False, crop=False, min_max=False)


class SpyDataset:
    """A dataset of noise images that records the patients for which preprocessing is called."""

    def __init__(self, root):
        self.root, self.calls, self.failing_patients, self.delay_seconds = root, [], set(), 0

    def add_images(self, *seeds):
        for seed in seeds:
            save_image(self.root / f"images/{seed}.png", make_noise_image(seed))
            save_image(self.root / f"masks/{seed}.png", make_rectangle_mask())

    def preprocess_case(self, case):
        self.calls.append(case.patient)
        time.sleep(self.delay_seconds)
        if case.patient in self.failing_patients:
            raise UserError("the network is down")
        example = Example(window(case.read_scan().hu[0]), {"lesion": make_rectangle_mask()})
        return [(example, SliceMetadata(case.patient))]

    def prepare(self):
        return prepare_dataset(find_cases(str(self.root)), self.preprocess_case, 32, "settings")


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("COVID_JAX_PREPARED", str(tmp_path / "cache"))
    monkeypatch.setattr(shards, "SLICES_PER_SHARD", 4)
    dataset = SpyDataset(tmp_path / "data")
    dataset.add_images(*range(0, 20, 2))
    return dataset


def prepare_slices(root, **options):
    return prepare_segmentation_slices(find_cases(str(root), **options), IDENTITY_PREPROCESSING, [LESION])


def test_slices_keep_their_order_across_shards(dataset):
    data = prepare_slices(dataset.root)
    for index in range(10):
        np.testing.assert_array_equal(data.read(index).image, make_noise_image(2 * index))
        np.testing.assert_array_equal(data.read(index).masks["lesion"], make_rectangle_mask())


def test_a_shifted_mask_of_equal_area_is_a_cache_miss_with_a_new_hash(dataset):
    before, shifted = prepare_slices(dataset.root), np.roll(make_rectangle_mask(), 1)
    save_image(dataset.root / "masks/0.png", shifted)
    after = prepare_slices(dataset.root)
    np.testing.assert_array_equal(after.read(0).masks["lesion"], shifted)
    assert after.metadata[0].lesion_pixels == before.metadata[0].lesion_pixels
    assert after.metadata[0].mask_hash != before.metadata[0].mask_hash
    assert after.metadata[1:] == before.metadata[1:]


def test_only_new_cases_are_preprocessed_and_stored(dataset, tmp_path):
    def get_shard_mtimes():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/*.shard")}

    dataset.prepare()
    before, dataset.calls = get_shard_mtimes(), []
    dataset.root = shutil.move(dataset.root, tmp_path / "moved")
    dataset.add_images(7)
    data = dataset.prepare()
    assert dataset.calls == ["images/7"]
    assert len(before) == 3
    assert len(get_shard_mtimes().items() - before.items()) == 1
    for index, case in enumerate(data.cases):
        np.testing.assert_array_equal(data.read(index).image, make_noise_image(int(case.image.stem)))


def test_a_failed_case_is_retried(dataset):
    dataset.failing_patients = {"images/4"}
    data = dataset.prepare()
    assert data.errors == ["the network is down"]
    assert len(data.cases) == 9
    dataset.failing_patients, dataset.calls = set(), []
    assert dataset.prepare().errors == []
    assert dataset.calls == ["images/4"]


def test_a_truncated_shard_is_prepared_again(dataset, tmp_path):
    dataset.prepare()
    (index_path,) = (path for path in tmp_path.glob("cache/*/*.json") if '"images/0"' in path.read_text())
    index_path.with_suffix(".shard").write_bytes(b"truncated")
    dataset.calls = []
    data = dataset.prepare()
    assert sorted(dataset.calls) == ["images/0", "images/2", "images/4", "images/6"]
    for index in range(10):
        np.testing.assert_array_equal(data.read(index).image, make_noise_image(2 * index))


def test_a_corrupted_record_is_an_error(dataset, tmp_path):
    data = dataset.prepare()
    for path in tmp_path.glob("cache/*/*.shard"):
        content = bytearray(path.read_bytes())
        content[500] ^= 1
        path.write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        data.read(0)


def test_the_cache_is_private_unless_its_directory_is_shared(dataset, tmp_path, monkeypatch):
    dataset.prepare()
    assert (tmp_path / "cache").stat().st_mode & 0o007 == 0
    (tmp_path / "cache").chmod(0o2775)
    dataset.prepare()
    assert (tmp_path / "cache").stat().st_mode & 0o7777 == 0o2775
    monkeypatch.delenv("COVID_JAX_PREPARED")
    monkeypatch.setenv("COVID_JAX_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache/prepared").mkdir(0o755)  # as an earlier release created it
    dataset.prepare()
    assert (tmp_path / "cache/prepared").stat().st_mode & 0o777 == 0o700


def test_concurrent_runs_preprocess_each_case_once(dataset):
    dataset.delay_seconds = 0.02
    with ThreadPoolExecutor(2) as pool:
        assert [len(data.cases) for data in pool.map(lambda _: dataset.prepare(), range(2))] == [10, 10]
    assert len(dataset.calls) == 10


def test_multiple_labels_are_reported_even_if_each_mask_has_one(tmp_path):
    for value in (1, 2, 3):
        save_image(tmp_path / f"images/{value}.png", make_noise_image(value))
        save_image(tmp_path / f"masks/{value}.png", make_rectangle_mask(value=value))
    assert "labels: 1, 2, 3" in prepare_slices(tmp_path).errors[0]
    data = prepare_slices(tmp_path, lesion_values="2,3")
    assert data.errors == []
    assert [metadata.lesion_pixels for metadata in data.metadata] == [0, 168, 168]
