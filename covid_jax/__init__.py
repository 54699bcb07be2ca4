"""COVID-19 lesions on chest CT, in JAX. Research software, not a medical device.

Each command is a function here, and `load_model` returns a model to call on paths and arrays. See docs/python.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from covid_jax.errors import UserError
from covid_jax.runtime import tune_process

__version__ = "0.4.0"
__all__ = ["UserError", "tune_process"]
__all__ += ["analyze", "compare", "evaluate", "export", "inspect", "load_model"]
__all__ += ["measure", "predict", "reproduce", "sweep", "train"]

if TYPE_CHECKING:
    from covid_jax.commands.analyze import analyze
    from covid_jax.commands.compare import compare
    from covid_jax.commands.evaluate import evaluate
    from covid_jax.commands.export import export
    from covid_jax.commands.inspect import inspect
    from covid_jax.commands.load_model import load_model
    from covid_jax.commands.measure import measure
    from covid_jax.commands.predict import predict
    from covid_jax.commands.reproduce import reproduce
    from covid_jax.commands.sweep import sweep
    from covid_jax.commands.train import train
else:

    def __getattr__(name: str) -> object:
        """Imports a command on first use, so that `predict` does not load the libraries that training needs."""
        if name not in __all__:
            raise AttributeError(f"module 'covid_jax' has no attribute '{name}'")
        return getattr(import_module(f"covid_jax.commands.{name}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
