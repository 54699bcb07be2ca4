"""Very large inputs, and training runs that are killed. All data here is synthetic."""

import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import jax
import numpy as np
from etils import epath

from benchmarks.processes import CLI, format_config_flags, measure_process
from covid_jax.ct.io import nifti
from covid_jax.ct.phantom import make_phantom
from covid_jax.ct.scan import Grid
from covid_jax.data.sources.phantoms import write_phantoms
from covid_jax.runs import checkpoints
from covid_jax.utils import filesystem

KILL_COUNT = 20


def measure_large_scan(directory: Path) -> None:
    phantom, scan_path = make_phantom(0, size=512, depth=20), directory / "scan.nii.gz"
    for depth in (100, 1000):
        hu = np.repeat(phantom.hu, depth // 20, axis=0)
        nifti.write_volume(scan_path, hu, Grid.from_axial_spacing((300 / depth, 0.7, 0.7), hu.shape))
        result = measure_process(*CLI, "predict", scan_path, f"--out={directory / str(depth)}")
        print(f"predict, 512x512x{depth}: {result}")


def write_large_dataset(directory: Path, volume_count: int) -> Path:
    """Writes `volume_count` training volumes of 100 slices, one val and one test volume. Returns the manifest."""
    rng, rows = np.random.default_rng(0), []
    for seed, (split, count) in enumerate({"train": volume_count, "val": 1, "test": 1}.items()):
        phantom = make_phantom(seed, size=256, depth=100)  # one per split, or the leakage check would reject them
        nifti.write_volume(directory / f"{split}_mask.nii.gz", phantom.lesion.view(np.uint8), phantom.grid)
        for name in (f"{split}{index}.nii.gz" for index in range(count)):
            noise = rng.integers(-99, 99, phantom.hu.shape, np.int16)  # distinct, and as incompressible as real CT
            nifti.write_volume(directory / name, phantom.hu + noise, phantom.grid)
            rows.append({"image": name, "mask": f"{split}_mask.nii.gz", "split": split})
    filesystem.write_csv(directory / "manifest.csv", rows)
    return directory / "manifest.csv"


def measure_large_dataset(directory: Path) -> None:
    for count in (30, 300):
        manifest = write_large_dataset(directory / str(count), count)
        workdir, cache = directory / f"run{count}", directory / f"cache{count}"
        overrides = {"data.source": manifest, "train.steps": 200, "train.validations": 1, "preprocess.size": 256}
        flags = format_config_flags(overrides)
        result = measure_process(*CLI, "--config=fast", f"--workdir={workdir}", *flags, cache=cache)
        cache_mib = sum(path.stat().st_size for path in (cache / "prepared").rglob("*")) / 2**20
        print(f"{100 * count:,} slices, {cache_mib:,.0f} MiB prepared, then 200 steps: {result}")


def check_killed_runs(directory: Path) -> None:
    """Asserts that a run that is repeatedly killed and resumed ends as an uninterrupted one does.

    A quarter of the signals arrive during data preparation, and the others within a second of a checkpoint's start.
    """
    overrides = {"data.source": write_phantoms(directory / "data"), "model.width": 0.0625, "preprocess.size": 64}
    overrides |= {"train.steps": 1200, "train.validations": 60, "train.checkpoint_steps": 7, "train.average": 0.1}
    command = [*CLI, "--config=unet", *format_config_flags(overrides)]
    rng, cache = random.Random(0), directory / "cache"
    for index in range(KILL_COUNT):
        with subprocess.Popen(
            [*command, f"--workdir={directory / 'killed'}"],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | {"COVID_JAX_CACHE": str(cache)},
        ) as process:
            trigger = "Run directory" if index < KILL_COUNT // 4 else "validation score"
            assert process.stdout
            next(line for line in process.stdout if trigger in line)
            time.sleep(rng.random() ** 2)
            signal_number = rng.choice([signal.SIGTERM, signal.SIGKILL])
            process.send_signal(signal_number)
            assert process.wait() in (-signal_number, 128 + signal_number)
    outcomes = []
    for workdir in (directory / "killed", directory / "uninterrupted"):
        measure_process(*command, f"--workdir={workdir}", cache=cache)
        state, _ = checkpoints.load_checkpoint(epath.Path(workdir / "checkpoints/latest/1200"))
        metrics = json.loads((workdir / "metrics.json").read_text())
        outcomes.append({"state": [leaf.tobytes() for leaf in jax.tree.leaves(state)], **metrics})
    for key in ("state", "model", "dice"):
        assert outcomes[0][key] == outcomes[1][key], f"the killed run's {key} differs from the uninterrupted run's"
    print(f"After {KILL_COUNT} signals, the state, best model and Dice are bit-identical to an uninterrupted run's.")
