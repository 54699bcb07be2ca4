"""Checks a config's keys and values, so that a mistake is reported before any work starts."""

import dataclasses
import difflib
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from covid_jax.data.augmentation import Augmentation
from covid_jax.errors import UserError, format_list

Leaves = Mapping[str, Any]  # a config's values by dotted key
AUGMENTATION_DEFAULTS = {f"augment.{name}": value for name, value in dataclasses.asdict(Augmentation()).items()}
CHOICES = {
    "task": ("supervised", "adversarial", "classification"),
    "data.split_by": ("patient", "slice"),
    "data.input": ("mask", "image", "both"),
    "preprocess.cleaning": ("none", "body_mask", "mean_filter", "region_growing"),
    "optimizer.name": ("adam", "muon"),
    "optimizer.schedule": ("constant", "decay"),
}
# A pattern of keys, the condition on their numbers, and that condition in words.
NUMBER_RULES = (
    (
        r"train\.(steps|minutes|batch_size|device_batch|validations|checkpoint_\w+)|optimizer\.rate"
        r"|model\.width|preprocess\.size|augment\.(zoom|crop)"
        r"|model\.planar_stages|patch\.(spacing_mm|depth|size|voxels)",
        lambda number: number > 0,
        "above 0",
    ),
    (
        r"train\.(positive_share|patient_balance|average)|adversary\.label_smoothing"
        r"|augment\.(any_angle|scanner|lesion_focus|paint|haze|fat)",
        lambda number: 0 <= number <= 1,
        "from 0 to 1",
    ),
    (r"optimizer\.beta\d|patch\.overlap", lambda number: 0 <= number < 1, "at least 0 and below 1"),
    (r"preprocess\.slice_offsets_mm", lambda number: number != 0, "nonzero distances, such as (-10,-5,5,10)"),
    (r"seed", lambda number: 0 <= number < 2**32, f"from 0 to {2**32 - 1}"),
    (
        r"(loss|adversary|optimizer|augment)\.(?!air|tissue)\w+|speck_ml|preprocess\.context_mm"
        r"|custom_losses\.\w+\.weight",
        lambda number: number >= 0,
        "0 or more",
    ),
)
CUSTOM_KEYS = re.compile(r"custom_losses\.\w+\.(function|weight)|custom_metrics\.\w+")
RESERVED_LOSS_NAMES = {"adversarial", "discriminator", "step"}  # beside the keys under `loss`
# The keys of metrics.json, and the columns of patients.csv, comparison.csv and folds.csv.
RESERVED_METRIC_NAMES = re.compile(
    r"(((surface|pooled|slice|lung|ground_glass|consolidation)_)?dice|iou|accuracy|precision|sensitivity|specificity"
    r"|hd95_mm)(_low|_high|_fold_mean|_fold_sd)?"
    r"|(true_)?lesion_(percent|pixels)|false_positive_(pixels|ml)|lesion_free_slices_percent|without_lesions"
    r"|patients?|sources?|slices|by_patient|test_set|agreement|threshold|speck|seconds_per_slice|custom_metrics|task"
    r"|config|data|split|synthetic|leaking|notes|left_out|model|parameters|steps?|train(ed|ing|ing_minutes)|report"
    r"|baselines|gain_over_start|variant|rank|runs|fold|versus_\w+|\w+_interval",
    re.IGNORECASE,  # table headings are capitalized
)
RANGE_KEYS = ("augment.zoom", "augment.air", "augment.tissue")
# Keys that None may unset although their default is a number or a string.
NULLABLE_KEYS = re.compile(r"train\.steps|loss\.(cross_entropy|dice|l1)")


def suggest_keys(key: str, valid_keys: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the `valid_keys` that are nearest to `key`, or "" if none is near."""
    matches = " or ".join(difflib.get_close_matches(key, sorted(valid_keys), cutoff=0.5))
    return f" Did you mean {matches}?" if matches else ""


def check_keys(leaves: Leaves, defaults: Leaves, optional_keys: Collection[str]) -> None:
    """Rejects a config that lacks a key of `defaults`, those of its task, or has one that nothing reads.

    Keys under `model` are checked by `models.build`, and a segmenter's under `loss` against the data's masks.
    """
    task, valid_keys = leaves["task"], {*defaults, *optional_keys, *AUGMENTATION_DEFAULTS}
    if task not in CHOICES["task"]:
        return  # `check_values` reports it
    sections_with_defaults = ("augment.", "preprocess.")  # dataclasses
    required_keys = (
        key for key in defaults if defaults[key] is not None and not key.startswith(sections_with_defaults)
    )
    if missing_keys := [key for key in required_keys if key not in leaves]:
        raise UserError(f"task='{task}' needs the keys {format_list(missing_keys)}. Start from a config of that task.")
    if task != "classification":
        targets = [key.removeprefix("loss.") for key in leaves if key.startswith("loss.")]
        valid_keys |= {f"{section}.{target}" for section in ("loss", "classes") for target in targets}
    for key in leaves:
        if key.startswith(("custom_losses", "custom_metrics")) and task != "classification":
            _check_custom_key(key, leaves)
        elif key not in valid_keys and not key.startswith("model."):
            raise UserError(
                f"The config sets '{key}', which is no key of task='{task}'.{suggest_keys(key, valid_keys)}"
            )


def check_values(leaves: Leaves, defaults: Leaves) -> None:
    """Rejects an invalid value. `defaults` are those of the config's task."""
    defaults = {**AUGMENTATION_DEFAULTS, **defaults}
    for key, value in leaves.items():
        if requirement := _find_unmet_requirement(
            key.replace("adversary.optimizer", "optimizer"), value, defaults.get(key)
        ):
            raise UserError(f"{key} is {value!r}. It must be {requirement}.")
    if not leaves["train.steps"] and not leaves["train.minutes"]:
        raise UserError("train.steps and train.minutes are both None. Set one of them.")
    fold, fold_count = leaves["data.fold"], leaves["data.folds"]
    if (fold, fold_count) != (None, None) and not (fold_count and fold_count > 1 and fold in range(fold_count)):
        remedy = "Set 2 or more folds, and a fold from 0 to folds - 1."
        raise UserError(f"data.fold is {fold} and data.folds is {fold_count}. {remedy}")
    loss_keys = ("loss.cross_entropy", "loss.dice", "loss.l1")
    functions = (key for key in leaves if re.fullmatch(r"custom_losses\.\w+\.function", key))
    has_custom_loss = any(leaves.get(key.removesuffix("function") + "weight", 1) for key in functions)
    if leaves["task"] == "supervised" and not any(map(leaves.get, loss_keys)) and not has_custom_loss:
        raise UserError(f"{format_list(loss_keys)} are all 0, so nothing would be trained. Set one above 0.")


def _check_custom_key(key: str, leaves: Leaves) -> None:
    """Rejects a malformed entry of `custom_losses` or `custom_metrics`, and a name that a built-in output has."""
    section, _, path = key.partition(".")
    name, is_loss = path.partition(".")[0], section == "custom_losses"
    function_key = f"{section}.{name}.function" if is_loss else key
    if not CUSTOM_KEYS.fullmatch(key) or not isinstance(leaves.get(function_key), str):
        raise UserError(
            f"{key} is {leaves[key]!r}. Name each function by a string, and use letters, digits and _ in keys, as in "
            'custom_losses = {"tversky": {"function": "tversky_loss", "weight": 1.0}} and '
            'custom_metrics = {"volume_error": "compute_volume_error"}.'
        )
    targets = {other.removeprefix("loss.") for other in leaves if other.startswith("loss.")}
    classes = (item for other, items in leaves.items() if other.startswith("classes.") for item in items)
    taken = RESERVED_LOSS_NAMES | targets if is_loss else {f"{item}_dice" for item in (*targets, *classes)}
    if name in taken or (not is_loss and RESERVED_METRIC_NAMES.fullmatch(name)):
        raise UserError(f"The name '{name}' in {section} is used by a built-in output. Use another, such as my_{name}.")


def _find_unmet_requirement(key: str, value: Any, default: object) -> str | None:
    """Returns what `value` must be, in words, or None if it is valid."""
    if key in CHOICES:
        return None if value in CHOICES[key] else f"one of: {', '.join(CHOICES[key])}"
    items = value if isinstance(value, tuple | list) else [value]
    numbers = [item for item in items if isinstance(item, int | float)]
    if key in RANGE_KEYS and not (len(numbers) == len(items) == 2 and numbers[0] <= numbers[1]):
        return "a minimum and a maximum, such as 0.9,1.1"
    if not all(map(math.isfinite, numbers)):
        return "finite"
    is_required = default is not None and not isinstance(default, bool) and not NULLABLE_KEYS.fullmatch(key)
    if value is None and not is_required:
        return None
    for pattern, is_valid, requirement in NUMBER_RULES:
        if re.fullmatch(pattern, key) and not (len(numbers) == len(items) and all(map(is_valid, numbers))):
            return requirement
    return "set" if is_required and value in (None, "") else None
