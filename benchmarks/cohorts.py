"""`predict` on large cohorts and under SIGKILL, and the test-retest repeatability that follow-up relies on."""

import itertools
import random
import resource
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

import covid_jax
from benchmarks.processes import CLI, measure_process
from covid_jax.ct.geometry import NO_OVERRIDES
from covid_jax.ct.io import nifti
from covid_jax.ct.io.discovery import find_scans
from covid_jax.ct.phantom import make_phantom
from covid_jax.ct.scan import Volume


def write_cohort(directory: Path, count: int) -> Path:
    """Writes `count` tiny phantoms that share a file name and differ in two voxels. Returns `directory`."""
    phantom = make_phantom(0, size=64, depth=3)
    for index in range(count):
        phantom.hu[0, 0, :2] = -1000 + np.array(divmod(index, 50))
        nifti.write_volume(directory / f"p{index}/ct.nii.gz", phantom.hu, phantom.grid)
    return directory


def measure_many_cases(directory: Path) -> None:
    for count in (200, 2000):
        command = *CLI, "predict", write_cohort(directory / f"in{count}", count), f"--out={directory / str(count)}"
        for ordinal in ("first", "second"):
            initial_cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            result = measure_process(*command, cache=directory / "cache")
            cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - initial_cpu_seconds
            print(f"{count:,} cases, {ordinal} call: {result}, {cpu_seconds:.1f} s of CPU time")


def check_killed_predictions(directory: Path, kill_count: int = 10) -> None:
    """Asserts that `predict`, killed `kill_count` times at a random point in a case, ends with the same summary.csv."""
    rng, command = random.Random(0), [*CLI, "predict", str(write_cohort(directory / "in", 4 * kill_count)), "--out"]
    for _ in range(kill_count):
        with subprocess.Popen([*command, directory / "killed"], stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            end_times = (time.monotonic() for line in process.stdout if "Report" in line and "earlier" not in line)
            first_end_time, second_end_time = next(end_times), next(end_times)
            time.sleep(rng.random() * (second_end_time - first_end_time))
            process.kill()
        assert all((case / "summary.json").exists() for case in (directory / "killed").glob("p*"))
    tables = []
    for output_directory in (directory / "killed", directory / "uninterrupted"):
        measure_process(*command, output_directory)
        tables.append((output_directory / "summary.csv").read_bytes())
    assert tables[0] == tables[1], "the killed call's summary.csv differs from the uninterrupted call's"
    print(f"After {kill_count} kills, summary.csv is byte-identical to an uninterrupted call's.")


def estimate_repeatability(_: Path, scan_paths: list[Path], model_path: Path | None = None) -> None:
    """Fits `REPEATABILITY` to simulated rescans of thin-slice scans. The depth of inspiration is not simulated."""
    model = covid_jax.load_model(model_path)
    pairs: list[tuple[float, float]] = []
    for source in find_scans(scan_paths):
        scan = source.read(NO_OVERRIDES)
        assert isinstance(scan, Volume)
        percents = [model(hu, spacing=spacing).summary["lesion_percent"] for hu, spacing in _simulate_rescans(scan)]
        print(f"{source.name}: {', '.join(f'{percent:.2f}' for percent in percents)}")
        pairs += itertools.combinations(percents, 2)
    normalized_differences = [abs(a - b) / np.sqrt((a + b) * (200 - a - b) / 4 + 1) for a, b in pairs]
    print(f"95% of {len(pairs)} pairs lie within REPEATABILITY = {np.quantile(normalized_differences, 0.95):.3f}")


def _simulate_rescans(scan: Volume) -> Iterator[tuple[np.ndarray, list[float]]]:
    """Yields HU and spacing at about 2.5 and 5 mm thickness, with a random offset, rotation, translation and noise."""
    rng, (height, width) = np.random.default_rng(0), scan.hu.shape[1:]
    for thickness_mm in (2.5, 2.5, 5, 5):
        step = max(round(thickness_mm / scan.grid.spacing[0]), 1)
        affine: np.ndarray = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(-5, 5), 1)
        affine[:, 2] += rng.uniform(-5, 5, 2)
        starts, noise_stddev = range(rng.integers(step), len(scan.hu) - step + 1, step), rng.uniform(0, 25)
        slabs = (scan.hu[start : start + step].mean(axis=0, dtype=np.float32) for start in starts)
        hu = np.stack([cv2.warpAffine(slab, affine, (width, height), borderValue=(-1000,)) for slab in slabs])
        yield hu + noise_stddev * rng.standard_normal(hu.shape, np.float32), list(scan.grid.spacing * (step, 1, 1))
