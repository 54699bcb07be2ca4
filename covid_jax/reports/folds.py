"""The tables of `compare` over cross-validation folds: each fold's row, their mean and their standard deviation."""

from collections.abc import Sequence

from covid_jax.evaluation.comparison import Experiment, RankedExperiment
from covid_jax.evaluation.confidence_intervals import Estimate
from covid_jax.reports.document import Table, format_estimate, format_metric_name
from covid_jax.runs.migrations import JsonDict

SUMMARY_TITLES = {"mean": "Mean", "sd": "SD"}  # in the order of `Experiment.summarise_folds`


def build_fold_rows(rankings: Sequence[Sequence[RankedExperiment]]) -> list[JsonDict]:
    """Returns the rows of folds.csv. `fold` is a fold's index, "mean" or "sd"."""
    return [
        {"config": entry.experiment.name, "variant": entry.experiment.variant, "test_set": set_number, **row}
        for set_number, ranking in enumerate(rankings, start=1)
        for entry in ranking
        for row in _build_experiment_rows(entry.experiment)
    ]


def build_fold_tables(experiments: Sequence[Experiment], file_prefix: str, heading: str) -> list[Table]:
    """Returns one table with the ranking metric and the custom metrics, or none without cross-validation."""
    names = list(dict.fromkeys(name for each in experiments for name in (each.metric, *each.custom_metrics)))
    rows = [
        [experiment.title, SUMMARY_TITLES.get(row["fold"], str(row["fold"])), str(row.get("patients", ""))]
        + [format_estimate(Estimate(row.get(name))) for name in names]
        for experiment in experiments
        for row in _build_experiment_rows(experiment)
    ]
    caption = f"Each test fold of {heading}, with the unweighted mean and sample standard deviation (SD) over folds."
    header = ["Experiment", "Fold", "Patients", *map(format_metric_name, names)]
    return [Table(f"{file_prefix}_folds", caption, header, rows)] if rows else []


def _build_experiment_rows(experiment: Experiment) -> list[JsonDict]:
    rows: list[JsonDict] = []
    for fold, scores in experiment.fold_scores.items():
        patients = {sample.patient for run in experiment.runs if run.fold == fold for sample in run.rows}
        rows.append({"fold": fold, "patients": len(patients), **scores})
    for index, statistic in enumerate(SUMMARY_TITLES if rows else ()):
        rows.append({"fold": statistic} | {name: experiment.summarise_folds(name)[index] for name in experiment.scores})
    return rows
