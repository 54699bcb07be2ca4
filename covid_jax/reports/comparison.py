"""The report and the table of `compare`, with one section for each test set."""

from collections.abc import Sequence
from dataclasses import dataclass

from covid_jax.evaluation.comparison import Experiment, RankedExperiment
from covid_jax.evaluation.confidence_intervals import Estimate
from covid_jax.reports.document import (
    INTERVAL_NOTE,
    Report,
    Table,
    format_estimate,
    format_gain,
    format_metric_name,
    format_patient_count,
)
from covid_jax.reports.figures import Chart, plot_intervals, plot_overlays, plot_scatter
from covid_jax.reports.folds import build_fold_tables
from covid_jax.reports.rendering import format_number, render_template
from covid_jax.reports.slice_views import SliceView
from covid_jax.runs.migrations import JsonDict

Ranking = Sequence[RankedExperiment]  # of one test set, best first
# The columns of comparison.csv that the ranking table repeats, with their decimals.
COST_COLUMNS = {"runs": 0, "steps": 0, "training_minutes": 1, "parameters": 0}
GAIN_CAPTIONS = {"best": "Paired difference from the best", "alone": "Each GAN against its generator alone"}
MAX_OVERLAY_PATIENTS = 3
DIFFERENCE_NOTE = (
    "Differences are paired by patient, and their 95% confidence intervals and p-values are Bonferroni-corrected."
)


@dataclass(frozen=True)
class ComparisonSection:
    heading: str
    conclusion: str
    notes: list[str]
    synthetic: bool
    tables: list[Table]
    charts: list[Chart]
    slices: dict[str, list[tuple[str, SliceView]]]  # by patient, each experiment's title and view


def build_comparison_report(rankings: Sequence[Ranking]) -> Report:
    sections, charts, tables = [], [], []
    for set_number, ranking in enumerate(rankings, start=1):
        sections.append(section := _build_section(ranking, f"set{set_number}"))
        tables += section.tables
        charts += section.charts
        for number, panels in enumerate(section.slices.values(), start=1):
            charts.append(Chart(f"set{set_number}_patient{number}", "", plot_overlays(panels)))
    return Report(render_template("comparison.html", sections=sections), charts, tables)


def build_comparison_rows(rankings: Sequence[Ranking]) -> list[JsonDict]:
    """Returns the rows of comparison.csv, one for each experiment."""
    rows = []
    for set_number, ranking in enumerate(rankings, start=1):
        for rank, entry in enumerate(ranking, start=1):
            experiment, metadata = entry.experiment, entry.experiment.metadata
            row: JsonDict = {"config": experiment.name, "variant": experiment.variant, "test_set": set_number}
            row["rank"] = rank if len(ranking) > 1 and experiment.is_trained else None
            gains = {"best": Estimate(), "alone": Estimate()} | entry.gains
            differences = {f"versus_{key}": gain for key, gain in gains.items()}
            for name, by_reference in entry.custom_differences.items():
                differences |= {f"{name}_versus_{key}": difference for key, difference in by_reference.items()}
            for name, estimate in (experiment.scores | differences).items():
                low, high = estimate.interval or (None, None)
                row |= {name: estimate.value, f"{name}_low": low, f"{name}_high": high}
                row |= {f"{name}_p_value": estimate.p_value} if name in differences else {}
            for name in (experiment.metric, *experiment.custom_metrics) if experiment.fold_scores else ():
                row[f"{name}_fold_mean"], row[f"{name}_fold_sd"] = experiment.summarise_folds(name)
            for name in metadata.get("baselines", {}):
                row[f"{name}_auc"] = experiment.average_metric("baselines", name, "auc")
            row |= {"runs": len(experiment.runs), "patients": len(set(experiment.patients))}
            row |= {"parameters": metadata.get("parameters"), "steps": experiment.average_metric("training", "steps")}
            row["training_minutes"] = experiment.average_metric("training", "minutes")
            row |= {"synthetic": metadata["synthetic"], "leaking": metadata["leaking"]}
            rows.append(row | {"trained": experiment.is_trained, "data": metadata.get("data")})
    return rows


def _build_section(ranking: Ranking, file_prefix: str) -> ComparisonSection:
    experiments = [entry.experiment for entry in ranking]
    run_metrics = [run.metrics for experiment in experiments for run in experiment.runs]
    sources = dict.fromkeys(f"{metrics['data']} ({metrics['split']})" for metrics in run_metrics if "data" in metrics)
    patient_count = len(set(experiments[0].patients))
    heading = f"{patient_count} patient{'s' * (patient_count > 1)}" + (f" of {', '.join(sources)}" if sources else "")
    notes = [note for entry in ranking for note in entry.notes + entry.experiment.diagnoses]
    notes += [note for metrics in run_metrics for note in metrics["notes"]]
    views = [
        (experiment.title, {patient: view for run in experiment.runs[::-1] for patient, view in run.examples.items()})
        for experiment in experiments
    ]
    patients = sorted(set.intersection(*(set(by_patient) for _, by_patient in views)))[:MAX_OVERLAY_PATIENTS]
    return ComparisonSection(
        heading=heading,
        conclusion=_format_conclusion([entry for entry in ranking if entry.experiment.is_trained]),
        notes=list(dict.fromkeys(notes)),
        synthetic=experiments[0].metadata["synthetic"],
        tables=[
            *_build_tables(ranking, file_prefix, heading),
            *_build_custom_metric_tables(ranking, file_prefix, heading),
            *build_fold_tables(experiments, file_prefix, heading),
        ],
        charts=_plot_charts(ranking, file_prefix),
        slices={patient: [(title, by_patient[patient]) for title, by_patient in views] for patient in patients},
    )


def _build_tables(ranking: Ranking, file_prefix: str, heading: str) -> list[Table]:
    """Returns the ranking table and the table of all metrics."""
    metric, experiments = ranking[0].experiment.metric, [entry.experiment for entry in ranking]
    baselines = list(dict.fromkeys(name for entry in ranking for name in entry.gains))
    method = _describe_method(experiments)
    ranking_table = Table(
        f"{file_prefix}_ranking",
        f"{format_metric_name(metric)} on {heading}. {method}{f' {DIFFERENCE_NOTE}' if baselines else ''}",
        ["Experiment", "Patients", format_metric_name(metric)]
        + [f"Against {format_metric_name(name).lower()}" for name in baselines]
        + ["Runs", "Steps", "Minutes", "Parameters"],
        [
            [entry.experiment.title, format_patient_count(entry.experiment.scores[metric])]
            + [format_estimate(entry.experiment.scores[metric])]
            + [format_gain(entry.gains.get(name)) for name in baselines]
            + [format_number(row[column], digits) for column, digits in COST_COLUMNS.items()]
            for entry, row in zip(ranking, build_comparison_rows([ranking]), strict=True)
        ],
    )
    estimates = (item for experiment in experiments for item in experiment.scores.items())
    names = list(dict.fromkeys(name for name, estimate in estimates if estimate.value is not None))
    rows = [
        [experiment.title, *(_format_with_count(experiment.scores.get(name)) for name in names)]
        for experiment in experiments
    ]
    caption = f"All metrics on {heading}, each over the n patients for whom it is defined. {method} {INTERVAL_NOTE}"
    return [
        ranking_table,
        Table(f"{file_prefix}_scores", caption, ["Experiment", *map(format_metric_name, names)], rows),
    ]


def _format_with_count(estimate: Estimate | None) -> str:
    has_value = estimate and estimate.value is not None
    return format_estimate(estimate) + (f", n = {format_patient_count(estimate)}" if has_value else "")


def _describe_method(experiments: Sequence[Experiment]) -> str:
    """States the thresholds of `experiments`, and whether any of them averages over folds or seeds."""
    repetitions = {
        "folds": any(len(experiment.fold_scores) > 1 for experiment in experiments),
        "seeds": any(len(experiment.runs) > max(len(experiment.fold_scores), 1) for experiment in experiments),
    }
    averaged = " and ".join(filter(repetitions.get, repetitions))
    sentences = [f"Runs are averaged over {averaged}."] if averaged else []
    if experiments[0].runs[0].is_classifier:
        return " ".join([*sentences, "All metrics but AUC use a probability threshold of 0.5."])
    thresholds = []
    for experiment in experiments:
        if values := [run.metrics["threshold"] for run in experiment.runs if "threshold" in run.metrics]:
            bounds = dict.fromkeys(f"{value:.4g}" for value in (min(values), max(values)))
            thresholds.append(f"{' to '.join(bounds)} for {experiment.title}")
    return " ".join([*sentences, f"Threshold: {'; '.join(thresholds)}."] if thresholds else sentences)


def _build_custom_metric_tables(ranking: Ranking, file_prefix: str, heading: str) -> list[Table]:
    """Returns a table of paired differences for each custom metric that several experiments have."""
    tables = []
    for name in dict.fromkeys(name for entry in ranking for name in entry.custom_differences):
        differences = [(entry.experiment, entry.custom_differences.get(name, {})) for entry in ranking]
        if not (references := list(dict.fromkeys(key for _, by_reference in differences for key in by_reference))):
            continue
        caption = (
            f"{format_metric_name(name)} on {heading}. The best experiment is that with the highest Dice. "
            f"{DIFFERENCE_NOTE}"
        )
        header = ["Experiment", format_metric_name(name), *(f"Against {key}" for key in references)]
        rows = [
            [experiment.title, _format_with_count(experiment.scores.get(name))]
            + [format_gain(by_reference.get(key)) for key in references]
            for experiment, by_reference in differences
        ]
        tables.append(Table(f"{file_prefix}_custom_{name}", caption, header, rows))
    return tables


def _format_conclusion(ranking: Ranking) -> str:
    """States which experiments the best one beats significantly. Empty for fewer than two experiments."""
    if len(ranking) < 2:
        return ""
    best, others, metric = ranking[0].experiment.title, ranking[1:], format_metric_name(ranking[0].experiment.metric)
    if equal := [entry.experiment.title for entry in others if entry.gains["best"].value == 0]:
        return f"{'; '.join([best, *equal])} are tied for the highest {metric}."
    if any(entry.gains["best"].interval is None for entry in others):
        return f"{best} has the highest {metric}, but there are too few patients to test whether it is better."
    if not (tied := [entry.experiment.title for entry in others if entry.gains["best"].verdict != "lower"]):
        return f"{best} is better than every other experiment."
    remainder = f" It is better than the other {len(others) - len(tied)}." if len(tied) < len(others) else ""
    return f"{best} has the highest {metric}, but does not differ significantly from {'; '.join(tied)}.{remainder}"


def _plot_charts(ranking: Ranking, file_prefix: str) -> list[Chart]:
    metric, label = ranking[0].experiment.metric, format_metric_name(ranking[0].experiment.metric)
    scores = [(entry.experiment.title, entry.experiment.scores[metric]) for entry in ranking]
    charts = [Chart(f"{file_prefix}_scores", f"{label}, with 95% confidence intervals", plot_intervals(scores, label))]
    for baseline, caption in GAIN_CAPTIONS.items():
        if gains := [(entry.experiment.title, entry.gains[baseline]) for entry in ranking if baseline in entry.gains]:
            figure = plot_intervals(gains, f"Difference in {label}", vline=0)
            charts.append(Chart(f"{file_prefix}_against_{baseline}", caption, figure))
    points = [
        (title, parameter_count, score.value)
        for entry, (title, score) in zip(ranking, scores, strict=True)
        if (parameter_count := entry.experiment.metadata.get("parameters")) and score.value
    ]
    if len({parameter_count for _, parameter_count, _ in points}) > 1:
        figure = plot_scatter(points, "Parameters", label)
        charts.append(Chart(f"{file_prefix}_parameters", f"{label} against parameter count", figure))
    return charts
