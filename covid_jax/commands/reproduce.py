"""`reproduce`: the experiments of Ngong and Baykan and of Iyer et al., as three sweeps."""

from typing import Any

from covid_jax import models
from covid_jax.commands.sweep import build_override_filter, get_run_directory, sweep
from covid_jax.runs.run_directory import RunDirectory
from covid_jax.settings import Overrides, load_config
from covid_jax.utils.filesystem import PathLike, to_absolute_path

SweepEntry = list[str]  # a config's name, followed by its own overrides as "key=value"
NETWORKS = ("unet", "unetpp", "segnet", "pspnet", "hrnet", "vgg_unet")
CLEANING_NETWORKS = ("unet", "segnet", "hrnet", "vgg_unet")  # those of Iyer et al.
CLEANING_METHODS = ("body_mask", "mean_filter", "region_growing")
SEGMENTERS = [["cgan"], ["cgan_alone"], *([name + suffix] for name in NETWORKS for suffix in ("", "_gan"))]
CLEANING = [[name, f"preprocess.cleaning={method}"] for name in CLEANING_NETWORKS for method in CLEANING_METHODS]
CLASSIFIERS = [
    [*entry, f"data.split_by={unit}"]
    for entry in (["cnn"], ["capsnet"], *(["patch_cnn", f"model.patch={size}"] for size in (16, 32, 64, 128)))
    for unit in ("patient", "slice")
]


def reproduce(
    lesions: PathLike,
    out: PathLike,
    *,
    classes: PathLike | None = None,
    folds: int | None = None,
    seeds: int = 1,
    overrides: Overrides | None = None,
) -> dict[str, list[dict[str, Any]]]:
    """Runs or resumes the sweeps `segmenters`, `cleaning` and `classifiers` in `out`, and returns their rows by name.

    `lesions` is a data source with masks. `classes` is one with class labels, for which the first cGAN run generates
    the masks; without it, no classifier is trained. `folds`, `seeds` and `overrides` are as in `sweep`.
    """
    root, overrides = to_absolute_path(out), overrides or {}
    select_overrides = build_override_filter((name for name, *_ in SEGMENTERS + CLASSIFIERS), overrides)
    input_size = overrides.get("preprocess.size")

    def run_sweep(name: str, entries: list[SweepEntry], data: Overrides, **options: Any) -> list[dict[str, Any]]:
        configs = [":".join(_ensure_valid_input_size(entry, input_size)) for entry in entries]
        shared = {key: value for config, *_ in entries for key, value in select_overrides(config).items()}
        return sweep(configs, root / name, folds=folds, seeds=seeds, overrides={**shared, **data}, **options)

    tables = {"segmenters": run_sweep("segmenters", SEGMENTERS, {"data.source": str(lesions)})}
    runs = filter(RunDirectory.exists, RunDirectory(root / "segmenters").list_subdirectories())
    baselines = [run.path for run in runs if run.read_record().config["name"] in CLEANING_NETWORKS]
    tables["cleaning"] = run_sweep("cleaning", CLEANING, {"data.source": str(lesions)}, beside=baselines)
    if classes:
        name, *assignments = _ensure_valid_input_size(["cgan"], input_size)
        fold, seed = 0 if folds else None, int(overrides.get("seed", 0))
        segmenter = get_run_directory(root / "segmenters", name, assignments, fold, seed)
        data = {"data.source": str(classes), "data.segmenter": str(segmenter.path)}
        tables["classifiers"] = run_sweep("classifiers", CLASSIFIERS, data)
    return tables


def _ensure_valid_input_size(entry: SweepEntry, input_size: int | str | None) -> SweepEntry:
    """Pins `entry` to its default size if its network cannot take `input_size`: no small size suits every network."""
    name, *assignments = entry
    overrides = {"data.source": "any"} | dict(assignment.split("=") for assignment in assignments)
    default_size = load_config(name, overrides).preprocess.size
    config = load_config(name, overrides | {"preprocess.size": input_size or default_size})
    is_valid = config.preprocess.size % models.build(config).size_divisor == 0
    return entry if is_valid else [*entry, f"preprocess.size={default_size}"]
