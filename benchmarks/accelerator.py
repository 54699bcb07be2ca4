"""The checks that need a GPU. Each takes a few minutes, uses phantoms and runs offline.

Without a GPU they run at a small size, with the accelerator's code paths on the CPU. That tests the checks themselves,
and says nothing about speed.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from ml_collections import ConfigDict

from benchmarks import speed
from benchmarks.processes import CLI, HAS_GPU, format_config_flags, measure_process
from covid_jax import backend, models
from covid_jax.backend import PyTree
from covid_jax.ct.phantom import make_phantom
from covid_jax.ct.scan import Volume
from covid_jax.data.sources.phantoms import write_phantoms
from covid_jax.evaluation.metrics import ConfusionCounts
from covid_jax.inference.segmenter import Segmenter
from covid_jax.runs.run_directory import RunDirectory
from covid_jax.runs.weights import load_weights
from covid_jax.settings import list_packaged_configs, load_config
from covid_jax.training.classification import set_up_classification
from covid_jax.training.input_pipeline import BatchLoader
from covid_jax.training.segmentation import set_up_segmentation

PAPER_STEPS = 130_800 if HAS_GPU else 20
WIDTH = 0.25 if HAS_GPU else 0.0625
TOLERANCE = 0.05  # bfloat16 has 8 bits of precision, and its errors accumulate over the layers and three steps


def check_training_agreement(directory: Path, config_names: Sequence[str]) -> None:
    """Asserts that three steps from the same weights give similar losses and logits on the accelerator and the CPU."""
    source = write_phantoms(directory / "data", 15, size=96, depth=5)
    for name in config_names:
        size_override = {} if "cgan" in name else {"preprocess.size": 28 if name == "capsnet" else 128}
        config = load_config(name, {"data.source": source, "model.width": WIDTH, **size_override})
        set_up = set_up_classification if config.task == "classification" else set_up_segmentation
        spec = set_up(config, RunDirectory(directory / name)).training
        loader = BatchLoader(spec.data, config.seed, 4 * jax.device_count())
        batch = jax.device_get(
            jax.jit(loader.build_batch)(loader.device_cache, loader.load_inputs(0), jax.random.key(0))
        )
        state = jax.device_get(backend.jit(spec.task.init)(backend.make_init_key(0), batch))
        train = partial(_train_three_steps, config, spec.task.train_step, state, batch)
        (losses, logits), (cpu_losses, cpu_logits) = _run_on_accelerator_and_cpu(train)
        loss_error = max(abs(losses[term] - loss) / (loss + 0.01) for term, loss in cpu_losses.items())
        logit_error = np.abs(logits - cpu_logits).mean() / (cpu_logits.std() + 0.1)
        print(f"{name}: losses differ by at most {loss_error:.2%}, and logits by {logit_error:.2%} of their stddev")
        assert loss_error < TOLERANCE
        assert logit_error < TOLERANCE


def check_bundled_masks(_: Path) -> None:
    phantom = make_phantom(100, size=256, depth=40)
    masks, cpu_masks = _run_on_accelerator_and_cpu(lambda: Segmenter(load_weights())(Volume(phantom.hu, phantom.grid)))
    for name in ("lesion", "lung"):
        dice = ConfusionCounts.from_masks(masks[name] > 0, cpu_masks[name] > 0).dice
        print(f"The bundled model's {name} masks agree with a Dice of {dice:.4f}")
        assert dice and dice > 0.99


def compare_cgan_step(_: Path) -> None:
    """The target is twice the speed of the `tuned` peer, which is eager PyTorch in bfloat16."""
    for batch_size in (1, 16) if HAS_GPU else (1,):
        speed.compare_step_times("cgan", batch_size, ["tuned"] + ["compiled"] * HAS_GPU)


def time_paper_schedule(directory: Path) -> None:
    """Trains `cgan` as long as the paper does. The target is 5 minutes on an H100, under 5% of it waiting for data."""
    overrides = {"data.source": write_phantoms(directory / "data"), "train.steps": PAPER_STEPS, "train.batch_size": 1}
    flags = format_config_flags(overrides | {"model.width": 1 if HAS_GPU else WIDTH})
    result = measure_process(*CLI, "--config=cgan", f"--workdir={directory / 'run'}", *flags)
    wait_line = next(line for line in result.stdout.splitlines() if "waiting for data" in line)
    dice = json.loads((directory / "run/metrics.json").read_text())["dice"]
    print(f"{PAPER_STEPS:,} cGAN steps at batch size 1: {result.seconds / 60:.1f} minutes, synthetic Dice {dice:.3f}")
    print(wait_line)


def _train_three_steps(config: ConfigDict, train_step: Callable[..., PyTree], state: PyTree, batch: PyTree) -> PyTree:
    """Returns the last step's losses, and the resulting model's logits for `batch`."""
    jitted_step = backend.jit(partial(train_step))  # a new function object, so that JAX retraces it
    for step in range(3):
        state, losses = jitted_step(state, batch, jax.random.key(step), 0.0)
    logits = backend.jit(partial(models.build(config).apply, train=False))(state["model"], batch["input"])
    return jax.device_get((losses, logits))


def _run_on_accelerator_and_cpu(function: Callable[[], PyTree]) -> list[PyTree]:
    results = []
    for device, is_cpu in ((jax.local_devices()[0], False), (jax.devices("cpu")[0], True)):
        with (
            jax.default_device(device),
            jax.default_matmul_precision("float32" if is_cpu else None),
            mock.patch.object(jax, "local_devices", return_value=[device]),
            mock.patch.object(jax, "local_device_count", return_value=1),
            mock.patch.object(backend, "is_cpu_backend", return_value=is_cpu),
        ):
            results.append(function())
    return results


CHECKS: dict[str, Callable[[Path], None]] = {
    **{
        f"agreement_{index + 1}": partial(check_training_agreement, config_names=list_packaged_configs()[index::5])
        for index in range(5)
    },
    "bundled_masks": check_bundled_masks,
    "step_against_pytorch": compare_cgan_step,
    "paper_schedule": time_paper_schedule,
}
