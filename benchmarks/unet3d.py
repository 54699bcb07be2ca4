"""Times `unet3d` in covid_jax, as `peers/unet3d.py` does in PyTorch. Both train with AdamW.

usage: python -m benchmarks.unet3d BATCH_SIZE PATCH_DEPTH PATCH_SIZE VOLUME_DEPTH VOLUME_SIZE
"""

import json
import statistics
import sys
import time
import timeit
from collections.abc import Callable

import jax
import numpy as np
import optax

from covid_jax import backend, runtime
from covid_jax.data.example import Example
from covid_jax.data.targets import get_targets
from covid_jax.inference.predictor import Predictor
from covid_jax.settings import load_config
from covid_jax.training.input_pipeline import build_segmentation_features
from covid_jax.training.tasks import TASKS

runtime.restart_with_huge_pages()
runtime.tune_process()
batch_size, patch_depth, patch_size, volume_depth, volume_size = map(int, sys.argv[1:])
overrides = {"patch.depth": patch_depth, "patch.size": patch_size, "patch.spacing_mm": 1.0, "model.planar_stages": 1}
config = load_config("unet3d", overrides | {"data.source": "none", "optimizer.name": "adam"})
task, predictor, key = TASKS[config.task](config), Predictor(config), jax.random.key(0)
volume = np.random.default_rng(0).integers(256, size=(volume_depth, volume_size, volume_size), dtype=np.uint8)
patch = volume[:patch_depth, :patch_size, :patch_size] / np.float32(255)
features = build_segmentation_features(Example(patch, {"lesion": patch.round()}), get_targets(config), is_3d=True)
batch = jax.device_put({name: np.stack([np.asarray(value)] * batch_size) for name, value in features.items()})
state = backend.jit(task.init)(backend.make_init_key(0), batch)
train_step = backend.jit(task.train_step, donate_argnums=0)


def run_train_step() -> None:
    global state
    state, _losses = jax.block_until_ready(train_step(state, batch, key, 0.5))


def run_inference() -> None:
    list(predictor.predict_series(state["model"], volume, np.arange(volume_depth, dtype=float)))


def measure_seconds(function: Callable[[], None]) -> float:
    """Returns the median time of three calls, after a warm-up call that compiles."""
    clock = time.process_time if backend.is_cpu_backend() else time.perf_counter
    return statistics.median(timeit.repeat(function, timer=clock, repeat=4, number=1)[1:])


times = {"step": measure_seconds(run_train_step), "inference": measure_seconds(run_inference)}
print(json.dumps(times | {"parameters": optax.tree.size(state["model"]["params"])}))
