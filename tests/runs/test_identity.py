"""A seeded property test: the experiment ID changes with the experiment's content, and with nothing else."""

import random
from dataclasses import replace

import pytest

from covid_jax.runs.identity import compute_experiment_id, describe_experiment
from covid_jax.runs.run_directory import RunRecord, SplitEntry
from covid_jax.settings import load_config

REPLICATE_OVERRIDES = {
    "seed": 7,
    "data.fold": 2,
    "data.source": "moved/data",
    "start_from": "moved/renamed.safetensors",
    "train.checkpoint_minutes": 1.0,
    "train.keep_weights": True,
    "train.device_batch": 2,  # on more devices
}
EXPERIMENT_OVERRIDES = {"optimizer.rate": 0.5, "augment.zoom": (1, 2), "loss.lung": 0.5, "data.folds": 4, "name": "x"}


def compute_id(split, overrides=(), batch_size=8, weight_id="unet 01"):
    defaults = {"data.source": "data", "data.folds": 3, "data.fold": 0, "start_from": "a/model.safetensors"}
    config = load_config("unet", defaults | dict(overrides)).to_dict()
    return compute_experiment_id(describe_experiment(RunRecord(config, batch_size, {"start_from": weight_id}), split))


def sample_split(rng):
    def sample_hashes():
        return [rng.randbytes(8).hex() for _ in range(3)]

    names = map(str, range(rng.randint(2, 9)))
    return [SplitEntry(name, name, "covid", 9, ["train"] * 3, sample_hashes(), sample_hashes()) for name in names]


@pytest.mark.parametrize("seed", range(10))
def test_replicates_paths_names_and_order_keep_the_id(seed):
    rng = random.Random(seed)
    split = sample_split(rng)
    renamed = [
        replace(entry, image=f"new/{index}", patient=f"p{index}", splits=[rng.choice(["val", "test"])] * 3)
        for index, entry in enumerate(rng.sample(split, len(split)))
    ]
    overrides = rng.sample(sorted(REPLICATE_OVERRIDES.items()), rng.randint(1, len(REPLICATE_OVERRIDES)))
    assert compute_id(renamed, overrides) == compute_id(split)


@pytest.mark.parametrize("seed", range(10))
def test_each_change_of_content_gives_another_id(seed):
    first, second, *rest = split = sample_split(random.Random(seed))
    splits = [
        split,
        [second, *rest],
        [replace(first, hashes=["0", *first.hashes[1:]]), second, *rest],
        [replace(first, masks=["0", *first.masks[1:]]), second, *rest],
        [replace(first, label="normal"), second, *rest],
        [replace(first, masks=second.masks), replace(second, masks=first.masks), *rest],
    ]
    ids = [*map(compute_id, splits), compute_id(split, batch_size=4), compute_id(split, weight_id="unet 02")]
    ids += [compute_id(split, [override]) for override in EXPERIMENT_OVERRIDES.items()]
    assert len(set(ids)) == len(ids)
