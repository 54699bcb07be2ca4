"""Times the commands that have no PyTorch peer, from the shell and from Python, on synthetic data."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import covid_jax
from benchmarks.processes import CLI, measure_process
from covid_jax.ct.io import image_files
from covid_jax.data.sources.phantoms import write_phantoms
from covid_jax.utils import filesystem


def time_startup(_: Path) -> None:
    print(f"--help: {measure_process(*CLI, '--help')}")


def time_commands(directory: Path) -> None:
    """`inspect` times preprocessing and a report; `evaluate --masks` times reading, surface metrics and a report."""
    for count, size, depth in ((6, 256, 10), (6, 512, 50)):
        data = write_phantoms(directory / f"data{size}", count, size=size, depth=depth).parent
        masks, out = directory / f"masks{size}", directory / f"out{size}"
        commands: dict[str, tuple[list[object], Callable[[], object]]] = {
            "inspect": (["inspect", data, f"--out={out}"], partial(covid_jax.inspect, data, out)),
            "predict": (
                ["predict", data / "images", f"--out={masks}"],
                partial(covid_jax.predict, data / "images", masks, redo=True),
            ),
            "evaluate": (
                ["evaluate", f"--data={data}", "--split=all", f"--out={out}"],
                partial(covid_jax.evaluate, data, out, split="all"),
            ),
            "evaluate --masks": (
                ["evaluate", f"--data={data}", f"--masks={masks}", "--split=all", f"--out={out}"],
                partial(covid_jax.evaluate, data, out, masks=masks, split="all"),
            ),
        }
        for name, (arguments, run_in_python) in commands.items():
            cli_result = measure_process(*CLI, *arguments, cache=directory / "cache")
            start_time = time.perf_counter()
            run_in_python()
            seconds = time.perf_counter() - start_time
            print(f"{name}, {count} x {size}x{size}x{depth}: {cli_result}; from Python {seconds:.2f} s")


def time_many_images(directory: Path, count: int = 5000) -> None:
    """Times the overhead of `inspect` per manifest row, on `count` images so small that their pixels are negligible."""
    rng, rows = np.random.default_rng(0), []
    for index in range(count):
        arrays = {"image": rng.integers(256, size=(32, 32), dtype=np.uint8), "mask": np.zeros((32, 32), np.uint8)}
        arrays["mask"][8:20, 8 : 12 + index % 12] = 255
        for column, array in arrays.items():
            filesystem.write_atomic(directory / f"{column}/{index}.png", image_files.encode_png(array))
        rows.append({column: f"{column}/{index}.png" for column in arrays} | {"patient": index // 50})
    filesystem.write_csv(directory / "manifest.csv", rows)
    for cache_state in ("cold", "cached"):
        result = measure_process(*CLI, "inspect", directory / "manifest.csv", f"--out={directory / 'out'}")
        row_ms = 1000 * result.seconds / count
        print(f"inspect, {count:,} images of 32x32, {cache_state}: {result}, {row_ms:.1f} ms per row")
