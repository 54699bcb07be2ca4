"""The manuscript figures of a study. They show `MAIN_MEASURES`, so that no figure is selected by its result."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from sklearn.metrics import roc_curve

from covid_jax.analysis.dataset import MAX_CT_SCORE, MEASURE_TITLES, Outcome
from covid_jax.analysis.study import Study
from covid_jax.analysis.tables import MAIN_MEASURES, describe_adjustment, describe_outcome, format_title, get_estimate
from covid_jax.evaluation.confidence_intervals import Agreement
from covid_jax.reports.figures import LABEL_WIDTH, Chart, create_figure, plot_bland_altman, plot_intervals

LINE_STYLES = ("-", "--", "-.", (0, (1, 1)))  # distinguish the curves in greyscale


def build_distribution_charts(study: Study) -> list[Chart]:
    charts = []
    for name in filter(study.measures.__contains__, MAIN_MEASURES):
        values, title = study.measures[name][study.outcome.values.notna()].dropna(), MEASURE_TITLES[name]
        caption = f"{title} by {format_title(study.outcome.name)} in {len(values):,} patients."
        if study.outcome.labels:
            caption += " Boxes show the median and quartiles, and whiskers extend up to 1.5 interquartile ranges."
        charts.append(Chart(f"distribution_{name}", caption, _plot_distribution(values, title, study.outcome)))
    return charts


def build_association_charts(study: Study) -> list[Chart]:
    """Returns the ROC curves and the forest plot, if they have an estimate to show."""
    associations, outcome, charts = study.associations, describe_outcome(study), []
    if study.outcome.labels and (aucs := associations["auc"].reindex(MAIN_MEASURES).dropna()).size:
        charts.append(Chart("roc", f"ROC curves for {outcome}, unadjusted.", _plot_roc_curves(study, aucs)))
    column = "odds_ratio" if study.outcome.labels else "correlation"
    rows = associations[associations[column].notna()].iterrows()
    if not (estimates := [(MEASURE_TITLES[name], get_estimate(row, column)) for name, row in rows]):
        return charts
    if not study.outcome.labels:
        caption = f"Rank correlations with {outcome}, unadjusted, with 95% confidence intervals."
        return [Chart("correlations", caption, plot_intervals(estimates, "Spearman's rho", vline=0))]
    figure = plot_intervals(estimates, "Odds ratio per SD", vline=1)
    axes = figure.axes[0]
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(2 if high / low < 60 else 10, numticks=7))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
    caption = f"Odds ratios for {outcome}, {describe_adjustment(study)}, with 95% confidence intervals."
    return [*charts, Chart("odds_ratios", f"{caption} SD, standard deviation.", figure)]


def build_agreement_charts(scores: Agreement) -> list[Chart]:
    limits = -1, MAX_CT_SCORE + 1
    labels = {"xlabel": "Reader's CT score", "ylabel": "Automatic CT score"}
    figure, axes = create_figure({**labels, "xlim": limits, "ylim": limits, "aspect": "equal"}, height=4)
    pairs, counts = np.unique([scores.ground_truth, scores.prediction], axis=1, return_counts=True)
    axes.scatter(pairs[0], pairs[1], s=counts * min(16, 120 / counts.max()), linewidths=0)
    axes.axline((0, 0), slope=1, color="grey", linestyle=":")
    subject = f"the automatic CT score against the reader's in {len(scores.prediction):,} patients"
    bland_altman = plot_bland_altman(scores)
    bland_altman.axes[0].set(xlabel="Mean of both CT scores", ylabel="Automatic \N{MINUS SIGN} reader (points)")
    return [
        Chart("agreement", f"Plot of {subject}. A marker's area is proportional to its patients.", figure),
        Chart("bland_altman", f"Bland-Altman plot of {subject}. Equal points overlap.", bland_altman),
    ]


def _plot_distribution(values: pd.Series, title: str, outcome: Outcome) -> Figure:
    """Plots `values` against a continuous `outcome`, or as a box with jittered points for each outcome group."""
    figure, axes = create_figure({"ylabel": title})
    axes.set_xlabel(textwrap.fill(format_title(outcome.name), 50), parse_math=False)
    axes.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    positions = outcome.values[values.index]
    if outcome.labels:
        groups = [values[positions == value] for value in (0, 1)]
        axes.boxplot(groups, positions=[0, 1], widths=0.6, showfliers=False, medianprops={"color": "black", "lw": 2})
        labels = [textwrap.fill(label, LABEL_WIDTH - 10) for label in outcome.labels]
        labels = [f"{label}\n(n = {len(group):,})" for label, group in zip(labels, groups, strict=True)]
        axes.set_xticks([0, 1], labels, parse_math=False)
        axes.grid(False, axis="x")
        positions = positions + np.random.default_rng(0).uniform(-0.22, 0.22, len(positions))
    axes.plot(
        positions, values, "o", markersize=3.5 if len(values) < 300 else 2, markeredgewidth=0, alpha=0.6, zorder=1
    )
    return figure


def _plot_roc_curves(study: Study, aucs: pd.Series) -> Figure:
    labels = {"xlabel": "1 \N{MINUS SIGN} specificity", "ylabel": "Sensitivity"}
    figure, axes = create_figure({**labels, "aspect": "equal"}, height=4.6)
    for (name, auc), style in zip(aucs.items(), LINE_STYLES, strict=False):
        is_known = study.outcome.values.notna() & study.measures[name].notna()
        curve = roc_curve(study.outcome.values[is_known], study.measures[name][is_known])[:2]
        axes.plot(*curve, linestyle=style, label=f"{MEASURE_TITLES[name]}, AUC {auc:.2f}")
    axes.plot([0, 1], [0, 1], color="grey", linewidth=0.7)
    axes.legend(loc="lower right", fontsize=8)
    return figure
