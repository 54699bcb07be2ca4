"""`sweep`: trains several configs sequentially over folds and seeds, then compares them."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from etils import epath

from covid_jax import distributed
from covid_jax.commands.compare import compare, get_comparison_directory
from covid_jax.commands.train import RunPlan, plan_run, set_up_run, train
from covid_jax.errors import UserError, format_list
from covid_jax.runs.resumption import has_finished
from covid_jax.runs.run_directory import RunDirectory, RunRecord
from covid_jax.settings import Overrides, flatten_config, load_config
from covid_jax.utils.filesystem import PathLike, to_absolute_path

log = logging.getLogger(__name__)


class SweepRun(NamedTuple):
    config: str  # a name or a path
    overrides: Overrides
    finished_plan: RunPlan | None  # None if the run has yet to train


def sweep(
    configs: Sequence[str],
    out: PathLike,
    *,
    folds: int | None = None,
    seeds: int = 1,
    overrides: Overrides | None = None,
    beside: Sequence[PathLike] = (),
) -> list[dict[str, Any]]:
    """Trains each config for each fold and seed, skipping finished runs, and returns the rows of `compare`.

    Args:
        configs: Config names or paths, each optionally with its own overrides, as in `unet:model.width=0.5:seed=3`.
        out: Output directory for the run directories and the comparison.
        folds: Number of cross-validation folds, or None for a single split.
        seeds: Number of consecutive seeds, starting at each config's `seed`.
        overrides: Values by dotted key, for every config that has the key.
        beside: Other run or evaluation directories to include in the comparison.
    """
    if seeds < 1:
        raise UserError(f"--seeds is {seeds}. It is the number of seeds, so it must be at least 1.")
    if folds is not None and folds < 2:
        raise UserError(f"--folds is {folds}. Cross-validation needs at least 2 folds.")
    distributed.initialize_cluster()
    with distributed.exit_all_on_error():
        get_comparison_directory(out)
        plans = _plan_runs(configs, out, folds, seeds, overrides or {})
        distributed.sync_processes("sweep planned")

    failed = []
    for position, (path, (name, run_overrides, finished_plan)) in enumerate(plans.items(), start=1):
        log.info(f"[{position}/{len(plans)}] {path.name}" + (": finished earlier" if finished_plan else ""))
        try:
            if finished_plan:
                with distributed.exit_all_on_error():
                    set_up_run(finished_plan)  # rejects changed images and masks
            else:
                train(name, path, run_overrides)
        except UserError as error:
            log.error(f"{path.name} failed. {error}")
            failed.append(path)
        jax.clear_caches()
    succeeded = [path for path in plans if path not in failed]
    rows = compare([*succeeded, *beside], out) if succeeded and distributed.is_primary_process() else []
    if failed:
        raise UserError(f"These runs failed, with the errors above: {format_list(path.name for path in failed)}.")
    return rows


def _plan_runs(
    configs: Sequence[str], out: PathLike, folds: int | None, seeds: int, overrides: Overrides
) -> dict[epath.Path, SweepRun]:
    """Validates every run before the first one trains, and returns the runs by directory."""
    entries = [re.split(r":(?=[\w.]+=)", entry) for entry in configs]
    names = [name for name, *_ in entries]
    select_overrides, unique_names = build_override_filter(names, overrides), _assign_unique_names(names)
    shared_metrics = _share_custom_metrics(names)
    runs, records = {}, dict[epath.Path, RunRecord]()
    for offset, fold, (name, *pairs) in itertools.product(range(seeds), range(folds) if folds else [None], entries):
        run_overrides: dict[str, Any] = {"name": unique_names[name]} | shared_metrics[name] | select_overrides(name)
        run_overrides |= dict(pair.split("=", 1) for pair in pairs)
        run_overrides |= {"data.fold": fold, "data.folds": folds} if folds else {}
        config = load_config(name, run_overrides)
        run_overrides["seed"] = config.seed + offset
        run = get_run_directory(out, config.name, pairs, fold, run_overrides["seed"])
        plan = plan_run(name, run.path, run_overrides)
        if records.setdefault(run.path, plan.record) != plan.record:
            raise UserError(f"Two different configs would train in {run.path}. Name one, as in {name}:name=NAME.")
        runs[run.path] = SweepRun(name, run_overrides, plan if has_finished(run, plan.record.config) else None)
    return runs


def _share_custom_metrics(configs: Sequence[str]) -> dict[str, dict[str, str]]:
    """Returns, by config, the overrides that give each segmenter the others' custom metrics, for paired comparisons."""
    loaded = {name: load_config(name) for name in configs}
    metrics = {key: value for config in loaded.values() for key, value in config.get("custom_metrics", {}).items()}
    return {
        name: {
            f"custom_metrics.{key}": function
            for key, function in metrics.items()
            if config.task != "classification" and key not in config.get("custom_metrics", {})
        }
        for name, config in loaded.items()
    }


def _assign_unique_names(configs: Sequence[str]) -> dict[str, str]:
    """Returns each config's `name` or, if another one shares it, the shortest distinct end of its file's path."""
    names = {config: str(load_config(config).name) for config in configs}
    parts = {config: Path(config).absolute().with_suffix("").parts for config in configs}
    for length in range(1, max(map(len, parts.values()), default=0)):
        owners = Counter(name for name, _ in {(names[config], parts[config]) for config in configs})
        names |= {config: "-".join(parts[config][-length:]) for config, name in names.items() if owners[name] > 1}
    return names


def build_override_filter(config_names: Iterable[str], overrides: Overrides) -> Callable[[str], dict[str, Any]]:
    """Returns a function from a config's name to its `overrides`, without the keys that only other configs have."""
    keys = {name: flatten_config(load_config(name).to_dict()).keys() for name in set(config_names)}
    all_keys = {key for key in itertools.chain(*keys.values()) if not key.startswith(("augment.", "custom_metrics."))}
    return lambda name: {key: value for key, value in overrides.items() if key not in all_keys - keys[name]}


def get_run_directory(root: PathLike, name: str, assignments: list[str], fold: int | None, seed: int) -> RunDirectory:
    """Returns the directory of one run under `root`, such as `unet-model.width=0.5-fold0-seed1`."""
    parts = [name, *assignments, *([] if fold is None else [f"fold{fold}"]), f"seed{seed}"]
    return RunDirectory(to_absolute_path(root) / re.sub(r"[^\w.=-]+", "_", "-".join(parts)))
