"""Times a config's training step and inference in covid_jax. Prints JSON, with seconds per batch.

usage: python -m benchmarks.step CONFIG BATCH_SIZE [KEY=VALUE ...]
"""

import json
import statistics
import sys
import timeit
from collections.abc import Callable, Iterable

import jax
import numpy as np
import optax

from covid_jax import backend, runtime
from covid_jax.data.example import Example
from covid_jax.data.targets import get_targets
from covid_jax.inference.classifier import create_class_predictor, stack_input_channels
from covid_jax.inference.predictor import Predictor
from covid_jax.settings import load_config
from covid_jax.training.input_pipeline import build_segmentation_features
from covid_jax.training.tasks import TASKS

runtime.restart_with_huge_pages()
runtime.tune_process()
overrides = dict(argument.split("=") for argument in ["data.source=none", *sys.argv[3:]])
config, batch_size = load_config(sys.argv[1], overrides), int(sys.argv[2])
task, key, is_classifier = TASKS[config.task](config), jax.random.key(0), config.task == "classification"
image: np.ndarray = np.random.default_rng(0).integers(256, size=(config.preprocess.size,) * 2, dtype=np.uint8)
example, crop_size = Example(image, {"lesion": (image > 230) * np.uint8(255)}), config.augment.get("crop")
crop = example.map(lambda array: array[:crop_size, :crop_size] / np.float32(255))
features = (
    {"input": stack_input_channels(config.data.input, crop), "label": np.float32(1)}
    if is_classifier
    else build_segmentation_features(crop, get_targets(config))
)
batch = jax.device_put({name: np.stack([np.asarray(value)] * batch_size) for name, value in features.items()})
state = backend.jit(task.init)(backend.make_init_key(0), batch)
train_step = backend.jit(task.train_step, donate_argnums=0)
predict: Callable[..., Iterable[object]] = (
    create_class_predictor(config) if is_classifier else Predictor(config).predict_images
)
STEP_COUNT, SLICE_COUNT = (1, 5) if backend.is_cpu_backend() else (50, 160)


def run_train_steps() -> None:
    global state
    for _ in range(STEP_COUNT):
        state, _losses = train_step(state, batch, key, 0.5)
    jax.block_until_ready(state)


def run_inference() -> None:
    list(predict(state["model"], [example if is_classifier else image] * SLICE_COUNT))


def measure_seconds(function: Callable[[], None]) -> float:
    """Returns the median time of five calls, after a warm-up call that compiles."""
    return statistics.median(timeit.repeat(function, setup="import gc; gc.enable()", repeat=6, number=1)[1:])


step = measure_seconds(run_train_steps) / STEP_COUNT
inference = measure_seconds(run_inference) * batch_size / SLICE_COUNT
print(json.dumps({"step": step, "inference": inference, "parameters": optax.tree.size(state["model"]["params"])}))
