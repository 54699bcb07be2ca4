"""The last two stages, which add neighbouring slices, pleural effusion and chests without COVID-19."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from covid_jax.commands.train import train
from covid_jax.data.sources import find_cases
from covid_jax.runs.weights import Weights, load_weights
from covid_jax.utils import filesystem
from recipes import stages
from recipes.chests import write_chest_volumes
from recipes.consolidations import write_consolidations
from recipes.hard_negatives import write_hard_negatives
from recipes.pseudo_labels import write_pseudo_labels

FOLD_COUNT = 2
PSEUDO_LABELS, CHEST_VOLUMES = "labelled_for_fifth", "chests_for_fifth"  # directories in the workdir
FIFTH_STAGE_MEAN = "fifth.safetensors"  # the mean of the folds' weights, in the workdir


def train_fifth_stage(parent: Path, sources: stages.DataSources, workdir: Path, fold: int) -> Path:
    """Continues `parent` without every second training patient of the chests, and returns the run directory.

    `recipes.checks` scores each chest with the fold that has not seen it.
    """
    pseudo_labels, chest_volumes = workdir / PSEUDO_LABELS, workdir / CHEST_VOLUMES
    write_pseudo_labels([parent], sources.volumes, sources.images, pseudo_labels)
    write_chest_volumes(parent, sources.lesions, sources.chests, pseudo_labels, chest_volumes)
    held_out = sorted({case.patient for case in find_cases(sources.chests) if case.split == "train"})[fold::FOLD_COUNT]
    rows = [row for row in _read_rows(chest_volumes) if row["patient"] not in held_out]
    filesystem.write_csv(manifest := chest_volumes / f"fold_{fold}.csv", rows)
    return _train_stage(workdir / f"fold_{fold}", stages.FIFTH, parent, [sources.lesions, pseudo_labels, manifest])


def train_sixth_stage(folds: Sequence[Path], sources: stages.DataSources, workdir: Path) -> Path:
    """Continues the mean of the `folds` on all training patients, with hard negatives. Returns the run directory."""
    if not (parent := workdir / FIFTH_STAGE_MEAN).exists():
        average_weights([load_weights(fold) for fold in folds]).save(parent)
    directories = workdir / PSEUDO_LABELS, workdir / CHEST_VOLUMES
    manifests = [write_hard_negatives(directory, _read_rows(directory), sources.images) for directory in directories]
    manifests.append(write_consolidations(directories, workdir / "consolidations_for_sixth"))
    return _train_stage(workdir / "sixth", stages.SIXTH, parent, [sources.lesions, *manifests])


def average_weights(members: Sequence[Weights]) -> Weights:
    """Returns the first of `members` with the mean of their arrays. They must be fine-tuned from one parent."""
    variables = jax.tree.map(lambda *arrays: np.mean(arrays, axis=0), *(member.variables for member in members))
    return replace(members[0], variables=variables)


def _read_rows(directory: Path) -> list[dict[str, str]]:
    return list(csv.DictReader((directory / "manifest.csv").read_text(encoding="utf-8-sig").splitlines()))


def _train_stage(run: Path, overrides: Mapping[str, object], parent: Path, sources: Sequence[Path | str]) -> Path:
    train(stages.__file__, run, {**overrides, "data.source": ",".join(map(str, sources)), "start_from": str(parent)})
    return run
