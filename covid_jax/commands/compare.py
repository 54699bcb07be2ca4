"""The `compare` command: ranks finished runs and evaluations in one table and one report."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from covid_jax.errors import UserError, format_list
from covid_jax.evaluation.comparison import RunResult, rank_experiments
from covid_jax.reports.comparison import build_comparison_report, build_comparison_rows
from covid_jax.reports.folds import build_fold_rows
from covid_jax.reports.rendering import format_number
from covid_jax.runs.identity import compute_experiment_id, read_experiment
from covid_jax.runs.resumption import has_finished
from covid_jax.runs.run_directory import EvaluationDirectory, RunDirectory, get_evaluation_directory, read_json
from covid_jax.utils.filesystem import PathLike, write_csv

log = logging.getLogger(__name__)


def compare(runs: PathLike | Sequence[PathLike], out: PathLike) -> list[dict[str, Any]]:
    """Writes comparison.csv, report.html, figures/ and tables/ into `out`, and returns the rows of comparison.csv.

    Cross-validated experiments also get folds.csv.
    Each of `runs` is a run directory, an output directory of `evaluate`, or a directory that contains those.
    """
    output = get_comparison_directory(out)
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    directories = {str(run.path): run for path in paths for run in _find_results(RunDirectory(path), str(output.path))}
    if unfinished := [
        path for path, run in directories.items() if run.exists() and not has_finished(run, run.read_record().config)
    ]:
        raise UserError(f"These runs have not finished: {format_list(unfinished)}. Resume them, or omit them.")
    rankings = rank_experiments([_read_result(run) for run in directories.values()])
    rows = build_comparison_rows(rankings)
    write_csv(output.path / "comparison.csv", rows)
    if fold_rows := build_fold_rows(rankings):
        write_csv(output.path / "folds.csv", fold_rows)
    build_comparison_report(rankings).write(output.report)
    for set_number, ranking in enumerate(rankings, start=1):
        log.info(f"Test set {set_number}, {ranking[0].experiment.metric}:")
        for experiment in (entry.experiment for entry in ranking):
            log.info(f"  {format_number(experiment.scores[experiment.metric].value)}  {experiment.title}")
    log.info(f"Report: {output.report}")
    return rows


def get_comparison_directory(out: PathLike) -> EvaluationDirectory:
    """Returns the output directory `out`. Rejects one whose report would be overwritten."""
    output = get_evaluation_directory(out)
    if output.metrics.exists():
        raise UserError(f"--out is {out}, which holds an evaluation whose report would be lost. Use another directory.")
    return output


def _find_results(directory: RunDirectory, output_path: str) -> list[RunDirectory]:
    """Returns `directory` if it holds a run or an evaluation, and otherwise its subdirectories that do."""
    for candidates in ([directory], directory.list_subdirectories()):
        if results := [candidate for candidate in candidates if candidate.exists() or candidate.metrics.exists()]:
            return results
    if str(directory.path) == output_path:  # an earlier comparison, which the glob runs/* also matches
        return []
    raise UserError(f"{directory.path} is not a run directory, an output of evaluate, or a directory of those.")


def _read_result(run: RunDirectory) -> RunResult:
    metrics, examples = read_json(run.metrics), read_json(run.examples) if run.examples.exists() else {}
    if run.exists():
        settings = read_experiment(run)
        return RunResult(
            metrics, settings, examples, compute_experiment_id(settings), run.read_record().config["data"]["fold"]
        )
    threshold = metrics.get("threshold") and round(metrics["threshold"], 3)  # finer than a uint8 probability
    model = metrics.get("model", f"{run.path.parent.name}/{run.path.name}")  # another tool's masks have no model ID
    return RunResult(metrics, {"model": model, "threshold": threshold}, examples)
