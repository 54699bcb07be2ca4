"""The training loop's maximum throughput, and multi-process training under SLURM. All data here is synthetic."""

import json
import os
import subprocess
import time
from pathlib import Path
from unittest import mock

import jax.numpy as jnp

from benchmarks.limits import write_large_dataset
from benchmarks.processes import CLI, format_config_flags
from covid_jax.data.sources.phantoms import write_phantoms
from covid_jax.runs.run_directory import RunDirectory
from covid_jax.runs.validation import ValidationResult
from covid_jax.settings import load_config
from covid_jax.training import input_pipeline, loop
from covid_jax.training.segmentation import set_up_segmentation
from covid_jax.training.tasks.task import Task

H100_MEMORY_BYTES = 0.75 * 80e9  # the part that JAX preallocates


def measure_loop_throughput(directory: Path, volume_count: int = 300) -> None:
    """Prints the loop's throughput for `fast` with a no-op step, for cached and for streamed data."""
    manifest = write_large_dataset(directory, volume_count)
    no_op_task = Task(lambda *_: {"model": jnp.zeros(1)}, lambda state, *_: (state, {"none": jnp.zeros(())}))
    for mode, memory_budget, step_count in (
        ("cached on the device", input_pipeline.DEVICE_MEMORY_FRACTION * H100_MEMORY_BYTES, 20_000),
        ("streamed from disk", 0, 500),
    ):
        config = load_config("fast", {"data.source": manifest, "train.steps": step_count, "train.validations": 2})
        run = RunDirectory(directory / f"run{step_count}")
        spec = set_up_segmentation(config, run).training._replace(
            task=no_op_task, validate=lambda _: ValidationResult(0)
        )
        with mock.patch.object(input_pipeline, "get_memory_budget", return_value=memory_budget):
            first, last = loop.fit(config, spec, run, config.train.device_batch, time.monotonic()).validations
        throughput = config.train.device_batch * (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])
        print(f"{len(spec.data.slice_indices):,} slices {mode}: {throughput:,.0f} examples per second")


def check_slurm(directory: Path) -> None:
    """Asserts that two `srun` tasks train, save on `scancel`, resume and sweep. Their nodes must share TMPDIR."""
    overrides = {"data.source": write_phantoms(directory / "data", 15, size=96, depth=5), "model.width": 0.0625}
    flags = format_config_flags(overrides | {"preprocess.size": 48, "train.batch_size": 4, "train.validations": 4})
    job_name = f"covid-jax-{os.getpid()}"
    srun = ["srun", "--ntasks=2", f"--job-name={job_name}", *CLI]
    train_command = [*srun, "--config=unet", f"--workdir={directory / 'run'}", *flags, "--config.train.steps=200"]
    with subprocess.Popen(train_command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout
        next(line for line in process.stdout if "validation score" in line)
        subprocess.run(["scancel", f"--name={job_name}"], check=True)
        assert "Stopped and saved" in (output := process.stdout.read()), output
    output = subprocess.check_output(train_command, text=True)
    assert "Devices: 2 x" in output, output
    assert "resumed from step" in output, output
    assert json.loads((directory / "run/metrics.json").read_text())["training"]["steps"] == 200
    sweep_command = [
        *srun,
        "sweep",
        "unet",
        "--seeds=2",
        f"--out={directory / 'sweep'}",
        *flags,
        "--config.train.steps=8",
    ]
    subprocess.run(sweep_command, stdout=subprocess.DEVNULL, check=True)
    assert (directory / "sweep/comparison.csv").exists()
    print("Two SLURM tasks trained, saved on scancel, resumed, and swept.")
