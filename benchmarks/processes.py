"""Runs covid_jax and its PyTorch baselines (the peers) as subprocesses, and measures their time and memory."""

import importlib.util
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from covid_jax.runtime import HUGE_PAGES_TUNABLE

REPOSITORY_ROOT = Path(__file__).parents[1]
CLI = (sys.executable, str(REPOSITORY_ROOT / "launch.py"))
HAS_GPU = bool(shutil.which("nvidia-smi"))
# A child inherits its parent's peak RSS, so a small intermediate process runs the command and prints that of its child.
PEAK_RSS_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class ProcessResult(NamedTuple):
    seconds: float  # wall-clock time
    peak_rss_mib: float
    stdout: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_rss_mib:,.0f} MiB"


def measure_process(*command: object, cache: Path | None = None) -> ProcessResult:
    """Runs `command` to completion. `cache` overrides covid_jax's cache directory, to control whether it is cold."""
    environment = os.environ | ({"COVID_JAX_CACHE": str(cache)} if cache else {})
    arguments = [sys.executable, "-S", "-c", PEAK_RSS_SCRIPT, *map(str, command)]
    start_time = time.perf_counter()
    *lines, peak_rss_kib = subprocess.check_output(
        arguments, text=True, env=environment, cwd=REPOSITORY_ROOT
    ).splitlines()
    return ProcessResult(time.perf_counter() - start_time, int(peak_rss_kib) / 1024, "\n".join(lines))


def format_config_flags(overrides: Mapping[str, object]) -> list[str]:
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def get_peer_command(script: str, *, tuned: bool = True) -> tuple[object, ...]:
    """Returns the command that runs `peers/{script}`. If this interpreter lacks PyTorch, installs it in `.peers`."""
    python, script_directory, venv = (
        Path(sys.executable),
        REPOSITORY_ROOT / "benchmarks/peers",
        REPOSITORY_ROOT / ".peers",
    )
    if not importlib.util.find_spec("torch"):
        python = venv / "bin/python"
        if not (venv / "installed").exists():
            subprocess.check_call([sys.executable, "-m", "venv", venv])
            subprocess.check_call(
                [python, "-m", "pip", "install", "--quiet", "-r", script_directory / "requirements.txt"]
            )
            (venv / "installed").touch()
    huge_pages = ("env", f"GLIBC_TUNABLES={HUGE_PAGES_TUNABLE}")  # covid_jax enables them for itself
    return *(huge_pages if tuned else ()), python, script_directory / script
