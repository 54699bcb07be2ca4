"""Process-wide settings. The command line applies them; library calls never do. docs/speed.md has the reasons."""

import atexit
import ctypes
import gc
import logging
import os
import platform
import sys
import warnings

IS_GLIBC = platform.libc_ver()[0] == "glibc"
HUGE_PAGES_TUNABLE = "glibc.malloc.hugetlb=1"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # from malloc.h


def restart_with_huge_pages() -> None:
    """Re-executes the process with huge pages for malloc. glibc reads that tunable only at startup, so call this first.

    XLA maps its scratch memory anew for each call, which takes a third of a training step with small pages.
    """
    if IS_GLIBC and os.environ.get("COVID_JAX_RESTART") != "no":
        tunables = ":".join(filter(None, [HUGE_PAGES_TUNABLE, os.environ.get("GLIBC_TUNABLES")]))
        environment = os.environ | {"GLIBC_TUNABLES": tunables, "COVID_JAX_RESTART": "no"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def tune_process() -> None:
    """Enables JAX's persistent compilation cache, and tunes threads and memory. Call it before importing NumPy."""
    # Slices are already processed in parallel, and these libraries' thread pools would busy-wait on the same cores.
    for name in ("OPENCV_FOR_THREADS_NUM", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    # Imports create a million objects, which the garbage collector would traverse repeatedly, and again at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    from covid_jax.utils.filesystem import get_cache_directory

    # Loading a cache entry executes code, so the cache belongs to the user, never to a run directory.
    jax_options = {
        "jax_compilation_cache_dir": str(get_cache_directory("compiled")),
        "jax_persistent_cache_min_compile_time_secs": 0.2,
    }
    for name, value in jax_options.items():
        if name.upper() not in os.environ:
            os.environ[name.upper()] = str(value)  # avoids importing JAX for a command that does not need it
            if "jax" in sys.modules:
                sys.modules["jax"].config.update(name, value)
    # malloc keeps freed blocks of up to 32 MiB for reuse. Keeping larger ones would double the heap by fragmentation.
    for parameter, value in {M_ARENA_MAX: 1, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**28}.items():
        _call_glibc("mallopt", parameter, value)


def release_freed_memory() -> None:
    """Returns malloc's free blocks to the operating system."""
    _call_glibc("malloc_trim", 0)


def configure_logging() -> None:
    """Sends this package's log to standard output, and silences libraries that are verbose or quote patient data."""
    log = logging.getLogger("covid_jax")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stdout)], False
    log.setLevel(logging.INFO)
    # Orbax and TFDS log each error before raising it. The DICOM libraries quote headers, which may name a patient.
    for library in ("absl", "asyncio", "pydicom", "highdicom"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    logging.getLogger("pydicom").disabled = True  # importing pydicom resets its level
    warnings.filterwarnings("ignore", module="pydicom|highdicom")
    sys.unraisablehook = _report_unraisable


def _report_unraisable(event: "sys.UnraisableHookArgs") -> None:
    """Drops the error that each pending array write raises after a failed Orbax save has closed its event loop."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _call_glibc(function_name: str, *arguments: int) -> None:
    if IS_GLIBC:
        getattr(ctypes.CDLL(None), function_name)(*arguments)
