"""Trains fast.safetensors and views.safetensors from scratch, in WORKDIR. The same command resumes.

usage: python -m recipes LESIONS VOLUMES IMAGES CHESTS WORKDIR

LESIONS has slices with masks, VOLUMES thin-slice scans with masks, IMAGES slices with class labels, and CHESTS scans
without COVID-19, some with an `effusion` mask. Each is a data source whose manifest gives the splits.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from covid_jax import runtime
from covid_jax.commands.train import train
from covid_jax.runs.run_directory import RunDirectory
from covid_jax.runs.weights import Weights, load_weights
from recipes import stages
from recipes.pseudo_labels import write_pseudo_labels
from recipes.routine_stages import FIFTH_STAGE_MEAN, FOLD_COUNT, average_weights, train_fifth_stage, train_sixth_stage
from recipes.views import train_view_classifier

# COVID-19-CT-Seg also contains the Radiopaedia patients, under other ids.
PATIENT_ALIASES = {
    f"radiopaedia_{name}": f"radiopaedia_{alias}" for name, alias in zip("abceg", (7, 10, 4, 29, 40), strict=True)
}


def train_bundled_weights(sources: stages.DataSources, workdir: Path) -> None:
    """Trains or resumes every stage under `workdir`, and exports the mean of the last two."""
    runs = train_covid_stages(sources, workdir)
    folds = [train_fifth_stage(runs[-1], sources, workdir, fold) for fold in range(FOLD_COUNT)]
    runs += [*folds, train_sixth_stage(folds, sources, workdir)]
    # Halfway back to the fifth stage, it finds more of an unseen effusion and still as much of a consolidation.
    weights = average_weights([load_weights(runs[-1]), load_weights(workdir / FIFTH_STAGE_MEAN)])
    publish_patients(weights, runs).save(workdir / "fast.safetensors")
    train_view_classifier(sources, workdir)


def train_covid_stages(sources: stages.DataSources, workdir: Path) -> list[Path]:
    """Self-training: each later stage starts from the previous one, and adds pseudo-labels from the last two."""
    runs: list[Path] = []
    for name, overrides in stages.STAGES.items():
        data_overrides = {"data.source": sources.lesions}
        if runs:
            pseudo_labels = workdir / f"labelled_for_{name}"
            write_pseudo_labels(runs[-2:], sources.volumes, sources.images, pseudo_labels)
            data_overrides = {"data.source": f"{sources.lesions},{pseudo_labels}", "start_from": str(runs[-1])}
        train(stages.__file__, workdir / name, {**overrides, **data_overrides})
        runs.append(workdir / name)
    return runs


def publish_patients(weights: Weights, runs: Sequence[Path]) -> Weights:
    """Keeps the patients of `runs`, whose data is public, in the exported model, also under `PATIENT_ALIASES`."""
    patients = {entry.patient for run in runs for entry in RunDirectory(run).read_split()}
    index = weights.training_data_index.publish_ids(patients)
    aliases = {(split, PATIENT_ALIASES[name]) for split, name in index.public_ids if name in PATIENT_ALIASES}
    return replace(weights, training_data_index=replace(index, public_ids=index.public_ids | aliases))


if __name__ == "__main__":
    if len(sys.argv) != 6:
        sys.exit(__doc__)
    runtime.restart_with_huge_pages()
    runtime.configure_logging()
    runtime.tune_process()
    train_bundled_weights(stages.DataSources(*sys.argv[1:5]), Path(sys.argv[5]).absolute())
