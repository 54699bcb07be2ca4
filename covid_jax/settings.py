"""Loads a config, applies overrides and validates the result. docs/configuration.md lists the keys."""

import ast
import dataclasses
import functools
import importlib.util
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from absl import flags
from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from covid_jax import config_validation, configs, registry
from covid_jax.configs import common
from covid_jax.data.augmentation import Augmentation
from covid_jax.errors import UserError

Config = Mapping[str, Any]  # a resolved config: a ConfigDict, or the JSON that a run records
Overrides = Mapping[str, Any]  # dotted keys to values, or to strings as typed on a command line
PACKAGED_CONFIG_DIRECTORY = Path(configs.__path__[0])
PATH_KEYS = {"data.source", "data.segmenter", "data.split_from", "pretrained", "start_from"}
BUILTIN_NAMES = {"phantom", "covid19_ct_seg", "bundled"}  # values of PATH_KEYS that are not paths
# `training.planning` derives these from the data set where they are None.
DERIVED_KEYS = ("patch.spacing_mm", "patch.depth", "patch.size", "model.planar_stages")
RUN_LENGTH_KEYS = {"train.steps", "train.minutes"}


def list_packaged_configs() -> list[str]:
    return sorted({path.stem for path in PACKAGED_CONFIG_DIRECTORY.glob("*.py")} - {"common", "__init__"})


@functools.cache
def list_packaged_defaults() -> list[dict[str, Any]]:
    """Returns each packaged config's full-scale values by dotted key."""
    modules = (importlib.import_module(f"{configs.__name__}.{name}") for name in list_packaged_configs())
    return [_flatten_full_scale(module.get_config()) for module in modules]


def load_config(name: str, overrides: Overrides | None = None) -> ConfigDict:
    """Returns the locked, validated config for `name`, a packaged config's name or a config file's path.

    If `data.source` is "phantom", the config's `phantom` section replaces its defaults; `overrides` replace both.
    A user-defined network, losses and metrics are added to the registry.
    """
    module, overrides = _import_config_module(name), dict(overrides or {})
    config = module.get_config()
    if not isinstance(config, ConfigDict) or "phantom" not in config:
        raise UserError(f"get_config() in {name} must return a ConfigDict that is built on one of configs/common.py.")
    phantom_defaults = flatten_config(config.phantom.to_dict())
    del config.phantom
    if overrides.get("data.source", config.data.source) == "phantom":
        superseded = RUN_LENGTH_KEYS if RUN_LENGTH_KEYS & overrides.keys() else set()
        overrides = {key: value for key, value in phantom_defaults.items() if key not in superseded} | overrides
    _apply_overrides(config.lock(), overrides)
    leaves, packaged = flatten_config(config.to_dict()), list_packaged_defaults()
    defaults = _get_task_defaults(config.task)
    optional_keys = {key for other in packaged if other["task"] == config.task for key in other}
    config_validation.check_keys(leaves, defaults, optional_keys)
    config_validation.check_values(leaves, defaults)
    if not config.start_from:
        config.train.fine_tune = None
    registry.register_network(config.model.name, module)
    registry.register_functions(config, module)
    return config


def describe_phantom_scaling(name: str, config: ConfigDict) -> str:
    """Returns a sentence that lists how `config`, resolved for phantoms, departs from the full-scale config `name`."""
    full_scale = flatten_config(_import_config_module(name).get_config().to_dict())
    changes = [
        f"{key}={value} (full scale: {full_scale[key]})"
        for key, value in flatten_config(config.to_dict()).items()
        if (f"phantom.{key}" in full_scale or key in RUN_LENGTH_KEYS) and value != full_scale[key]
    ]
    return f"Scaled for the phantoms: {', '.join(changes) or 'nothing'}."


def restore_config(recorded: Config, overrides: Overrides | None = None) -> ConfigDict:
    """Returns the config that a run `recorded`, plus `overrides`, without reading the original config file."""
    config = common.base(recorded["name"], recorded["task"])  # supplies the types of keys whose value is None
    del config.phantom
    config.update(_map_leaves(recorded, lambda _, value: tuple(value) if isinstance(value, list) else value))
    _apply_overrides(config.lock(), overrides or {})
    config_validation.check_values(flatten_config(config.to_dict()), _get_task_defaults(config.task))
    registry.check_functions(config)
    return config


def copy_derived_values(config: ConfigDict, source: Config) -> None:
    """Sets each of the `DERIVED_KEYS` that is None in `config` to its value in `source`."""
    values, source_values = flatten_config(config.to_dict()), flatten_config(source)
    config.update_from_flattened_dict(
        {key: source_values.get(key) for key in DERIVED_KEYS if values.get(key, 0) is None}
    )


def flatten_config(config: Config, prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of nested dicts by dotted key. `flax.traverse_util` would import JAX."""
    leaves: dict[str, Any] = {}
    for key, value in config.items():
        leaves |= flatten_config(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return leaves


def strip_directories(config: Config) -> Config:
    """Returns `config` as JSON would load it, with each path reduced to its base name, to compare across machines."""
    return _map_paths(json.loads(json.dumps(config)), lambda path: Path(path).name)


def make_paths_absolute(config: Config) -> Config:
    """Returns `config` with each existing path made absolute, so that a run resumes from any working directory."""
    return _map_paths(
        config, lambda path: str(Path(path).absolute()) if path not in BUILTIN_NAMES and Path(path).exists() else path
    )


def get_source_names(source: str) -> list[str]:
    """Returns a display name for each comma-separated path in `source`: its stem, or a manifest.csv's directory."""
    paths = (Path(path).absolute() for path in source.split(","))
    return [path.parent.name if path.stem == "manifest" else path.stem for path in paths]


def _get_task_defaults(task: str) -> dict[str, Any]:
    config = (common.classifier if task == "classification" else common.segmenter)("name", "network")
    return _flatten_full_scale(common.against_patchgan(config, "name") if task == "adversarial" else config)


def _flatten_full_scale(config: ConfigDict) -> dict[str, Any]:
    return flatten_config({key: value for key, value in config.to_dict().items() if key != "phantom"})


def _map_paths(config: Config, function: Callable[[str], str]) -> Config:
    def map_leaf(key: str, value: Any) -> object:
        if key not in PATH_KEYS or not value:
            return value
        return ",".join(function(path.strip()) for path in ([value] if Path(value).exists() else value.split(",")))

    return _map_leaves(config, map_leaf)


def _map_leaves(config: Config, function: Callable[[str, Any], object], prefix: str = "") -> Config:
    """Replaces each leaf by `function(dotted_key, value)`."""
    return {
        key: _map_leaves(node, function, f"{prefix}{key}.") if isinstance(node, dict) else function(prefix + key, node)
        for key, node in config.items()
    }


def _import_config_module(name: str) -> ModuleType:
    packaged = list_packaged_configs()
    path = PACKAGED_CONFIG_DIRECTORY / f"{name}.py" if name in packaged else Path(name)
    spec = importlib.util.spec_from_file_location("covid_jax_config", path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise UserError(f"There is no config '{name}'. Give a config file's path, or one of: {', '.join(packaged)}.")
    # A dataclass, such as a Flax module, looks up its defining module in sys.modules.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, "get_config"):
        raise UserError(f"The config file {path} does not define get_config(). Start from a copy of configs/cgan.py.")
    return module


def _apply_overrides(config: ConfigDict, overrides: Overrides) -> None:
    """Sets `overrides` in `config`, in place."""
    with config.unlocked():  # a config lists only the augmentations that it uses, but an override may enable any
        for field in dataclasses.fields(Augmentation):
            if f"augment.{field.name}" in overrides and field.name not in config.augment:
                config.augment[field.name] = placeholder(int if field.default is None else type(field.default))
        for key in overrides:
            if key.startswith("custom_metrics.") and key.count(".") == 1:  # any config can be given another metric
                config.update({"custom_metrics": {key.removeprefix("custom_metrics."): ""}})
    if overrides.keys() >= RUN_LENGTH_KEYS:
        raise UserError("Set train.steps or train.minutes, not both.")
    valid_keys = flatten_config(config.to_dict())
    for key, value in overrides.items():
        if key not in valid_keys:
            raise UserError(f"The config has no key '{key}'.{config_validation.suggest_keys(key, valid_keys)}")
        _set_value(config, key, value)
    if overrides.keys() & RUN_LENGTH_KEYS:
        config.train["minutes" if "train.steps" in overrides else "steps"] = None


def _set_value(config: ConfigDict, key: str, value: object) -> None:
    """Sets the dotted `key`. `config_flags` parses a string `value` according to the key's type."""
    from ml_collections.config_flags import config_flags  # not needed by `predict`

    value_type = config_flags.GetType(key, config)
    try:
        if value is None or value == "None":  # which config_flags has no syntax for
            config_flags.SetValue(key, config, None)
        elif not isinstance(value, str):
            config_flags.SetValue(key, config, str(value) if value_type is str else value)
        elif value_type in (str, bool, int, float, tuple):
            flag_values = flags.FlagValues()
            config_flags.DEFINE_config_dict("config", config, flag_values=flag_values, sys_argv=[f"--config.{key}"])
            flag_values[f"config.{key}"].parse(value)
        else:  # a list or an untyped None in a user's config, for which config_flags has no parser
            config_flags.SetValue(key, config, ast.literal_eval(value))
    except (flags.Error, TypeError, ValueError, SyntaxError):
        raise UserError(f"{key} takes a value of type {value_type.__name__}, not '{value}'.") from None
