"""Decides whether a run may start or resume in a directory, and whether it has finished."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from covid_jax.errors import UserError, format_list
from covid_jax.runs.identity import describe_image, describe_settings, find_differing_keys
from covid_jax.runs.run_directory import RunDirectory, RunRecord, SplitEntry, read_json
from covid_jax.settings import RUN_LENGTH_KEYS, Config, strip_directories


def plan_record(run: RunDirectory, config: Config, weight_ids: Mapping[str, str], device_count: int) -> RunRecord:
    """Returns the record with which `config` starts or resumes in `run`. Rejects another run and unrelated files.

    `weight_ids` is from `compute_weight_ids`. A resumed run keeps its batch size, whatever the `device_count`.
    """
    batch_size = config["train"]["batch_size"]
    if not run.exists():
        paths = run.path.iterdir() if run.path.exists() else []
        if any(not path.name.startswith(".") and path.suffix not in {".log", ".out"} for path in paths):
            raise UserError(f"{run.path} holds other files and no run. Give an empty or new directory as --workdir.")
        return RunRecord(config, batch_size or config["train"]["device_batch"] * device_count, weight_ids)
    recorded = run.read_record()
    # Weights that were deleted since, or whose ID was not recorded, can only be compared by their base name.
    comparable_keys = recorded.weight_ids.keys() & weight_ids.keys()
    old, new = (
        describe_settings(RunRecord(strip_directories(values), size, {key: ids[key] for key in comparable_keys}))
        for values, size, ids in (
            (recorded.config, recorded.batch_size, recorded.weight_ids),
            (config, batch_size or recorded.batch_size, weight_ids),
        )
    )
    changed_keys = find_differing_keys(old, new)
    if fixed_keys := [key for key in changed_keys if key not in RUN_LENGTH_KEYS]:
        differences = format_list((f"{key} was {old.get(key)}, now {new.get(key)}" for key in fixed_keys), 20)
        raise UserError(
            f"{run.path} holds a run with another config: {differences}. "
            "To resume with the recorded config, give --workdir alone. For a new run, use another --workdir."
        )
    if changed_keys and new["optimizer.schedule"] != "constant":
        changes = format_list(f"{key} from {old.get(key)} to {new.get(key)}" for key in changed_keys)
        raise UserError(
            f"Cannot change {changes} in {run.path}: the learning rate schedule "
            f"optimizer.schedule='{new['optimizer.schedule']}' depends on it. Use a new --workdir."
        )
    if changed_keys and run.tuning_folds.exists():
        raise UserError(f"Cannot change the length of {run.path}: its cross-validation used it. Use a new --workdir.")
    return replace(recorded, config=config)


def has_finished(run: RunDirectory, config: Config) -> bool:
    """Returns True if `run` has written its test metrics for the run length and the custom metrics in `config`."""
    if not run.exists() or not run.metrics.exists():
        return False
    recorded, steps, minutes = run.read_record().config["train"], config["train"]["steps"], config["train"]["minutes"]
    if (recorded["steps"], recorded["minutes"]) != (steps, minutes):
        return False
    # An extended run records its new length when it starts, but keeps the old metrics.json until it ends.
    metrics = read_json(run.metrics)
    if metrics.get("custom_metrics", {}) != dict(config.get("custom_metrics", {})):
        return False
    completed = metrics["training"]
    return bool(completed["steps"] >= steps if steps else completed.get("planned_minutes", minutes) >= minutes)


def check_split_unchanged(run: RunDirectory, split: Sequence[SplitEntry]) -> None:
    """Raises a `UserError` if `split` differs from the recorded split in its images, ground truth or order."""
    recorded = run.read_split()
    if not any(entry.masks for entry in recorded):  # format 1
        split = [replace(entry, masks=[]) for entry in split]
    old, new = ({entry.image: (describe_image(entry), entry.splits) for entry in each} for each in (recorded, split))
    if old and list(old.items()) != list(new.items()):
        raise UserError(
            f"data.source differs from the data that the run in {run.path} was trained on, "
            f"in {format_list(find_differing_keys(old, new)) or 'its order'}. Use a new directory."
        )
