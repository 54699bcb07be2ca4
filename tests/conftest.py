import logging
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from covid_jax import tune_process

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # tiny networks spend their time compiling
settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Schedules the slowest files first, so that the two workers finish together."""
    items.sort(key=lambda item: item.path.parent.name not in {"training", "models"})


@pytest.fixture(scope="session", autouse=True)
def isolate_cache_directory(tmp_path_factory):
    os.environ["COVID_JAX_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    tune_process()


@pytest.fixture(autouse=True)
def restore_logger():
    """`cli.main` reconfigures the package's logger, and some tests call it in this process."""
    yield
    log = logging.getLogger("covid_jax")
    log.handlers, log.propagate = [], True


@pytest.fixture(scope="session")
def real_data_directory():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("no real CT beside the checkout")
    return directory


@pytest.fixture(scope="session")
def phantom_dataset(tmp_path_factory):
    """15 phantoms: 9 train, 3 val, 3 test, of which every third is healthy."""
    from covid_jax.data.sources.phantoms import write_phantoms

    return write_phantoms(tmp_path_factory.mktemp("phantoms"), 15, size=96, depth=5).parent


@pytest.fixture(scope="session")
def tiny_run(phantom_dataset, tmp_path_factory):
    import covid_jax
    from tests.builders import make_tiny_overrides

    directory = tmp_path_factory.mktemp("runs") / "tiny"
    covid_jax.train("unet", directory, make_tiny_overrides(phantom_dataset, 120))
    return directory


@pytest.fixture(scope="session")
def bundled_model():
    import covid_jax

    return covid_jax.load_model()


@pytest.fixture(scope="session")
def chest_phantom():
    from covid_jax.ct.phantom import make_phantom

    return make_phantom(100, size=128, depth=6)
