"""User-defined networks, losses and metrics. Only a config file adds to them, so loading a run runs no code."""

import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from covid_jax.errors import UserError, format_error

CUSTOM_NETWORKS: dict[str, type] = {}  # Flax module classes by `model.name`
CUSTOM_FUNCTIONS: dict[str, Callable[..., Any]] = {}  # losses and metrics, by the name that a config gives


def register_network(name: str, config_module: ModuleType) -> None:
    """Registers `name` if it is a class in `config_module`, or an import path (installed, or beside the config)."""
    if isinstance(network_class := _resolve_name("model.name", name, config_module), type):
        CUSTOM_NETWORKS[name] = network_class


def register_functions(config: Mapping[str, Any], config_module: ModuleType) -> None:
    """Registers the functions of `config.custom_losses` and `config.custom_metrics`, in the same way."""
    for key, name in list_function_names(config).items():
        if callable(function := _resolve_name(key, name, config_module)):
            CUSTOM_FUNCTIONS[name] = function
    check_functions(config)


def check_functions(config: Mapping[str, Any]) -> None:
    """Raises a `UserError` if a custom loss or metric of `config` is not registered."""
    for name in list_function_names(config).values():
        get_function(name)


def list_function_names(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the name of each custom loss and metric function of `config`, by dotted key."""
    names = {f"custom_losses.{key}.function": loss["function"] for key, loss in config.get("custom_losses", {}).items()}
    return names | {f"custom_metrics.{key}": name for key, name in config.get("custom_metrics", {}).items()}


def get_function(name: str) -> Callable[..., Any]:
    """Returns the registered loss or metric function `name`."""
    if name not in CUSTOM_FUNCTIONS:
        raise UserError(
            f"Unknown function '{name}' in custom_losses or custom_metrics. Define it in the config file or name its "
            "import path, and give that file as --config."
        )
    return CUSTOM_FUNCTIONS[name]


def _resolve_name(key: str, name: str, config_module: ModuleType) -> object:
    """Returns the object at the import path `name`, or the attribute `name` of `config_module`, or None."""
    if "." not in name and ":" not in name:
        return getattr(config_module, name, None)
    sys.path.append(config_directory := str(Path(str(config_module.__file__)).parent.absolute()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        remedy = f"Install its module, or put it in {config_directory}."
        raise UserError(f"{key}='{name}' cannot be imported ({format_error(error)}). {remedy}") from error
    finally:
        sys.path.remove(config_directory)
