"""Exported tables and curves, against text and points that were worked out by hand."""

import re

import numpy as np
import pytest

from covid_jax.evaluation.classification import ClassificationResult, ClassifierScores
from covid_jax.evaluation.metrics import estimate_classification_metrics
from covid_jax.reports.document import Table
from covid_jax.reports.evaluation import plot_classifier_curves
from covid_jax.reports.figures import plot_overlays
from covid_jax.reports.slice_views import create_slice_view

TABLE = Table("t", "50% of a_b", ["Name", "Dice"], [["[a]|b\n& c", "0.500"], ["007", "\N{MINUS SIGN}1"]])


def split_lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def plot_curves_by_name(labels, probabilities):
    labels, probabilities = np.array(labels, bool), np.array(probabilities)
    scores = ClassifierScores(
        probabilities, estimate_classification_metrics(labels, probabilities, ["a"] * len(labels))
    )
    charts = plot_classifier_curves(ClassificationResult([], labels, "covid", scores, {}, {}, {}, "", []))
    return {chart.name: chart.figure.axes[0].lines[0].get_xydata() for chart in charts}


def test_markdown_escapes_cells_and_keeps_numbers_as_written():
    header, separator, *rest = split_lines(TABLE.to_markdown())
    assert header == "| Name | Dice |"
    assert separator.replace("-", "") == "|:|:|"
    assert rest == [r"| \[a\]\|b \& c | 0.500 |", "| 007 | \N{MINUS SIGN}1 |", "", r"50% of a\_b"]


def test_latex_escapes_cells_and_caption():
    lines = split_lines(TABLE.to_latex())
    assert r"\caption{50\% of a\_b}" in lines
    assert lines[lines.index(r"\toprule") + 1 : lines.index(r"\bottomrule")] == [
        r"Name & Dice \\",
        r"\midrule",
        r"{[}a]\textbar{}b \& c & 0.500 \\",
        r"007 & $-$1 \\",
    ]


@pytest.mark.parametrize(("row_count", "environment"), [(2, "tabular"), (60, "longtable")])
def test_wide_latex_table_keeps_every_column_within_the_line_at_8_pt(row_count, environment):
    header = ["Experiment", *(f"Metric {index}" for index in range(11))]
    latex = Table("t", "", header, [["a_" * 30, *["0.800 (0.743 to 0.845)"] * 11]] * row_count).to_latex()
    specifications = [line for line in latex.splitlines() if line.startswith(rf"\begin{{{environment}}}")]
    widths_em = [list(map(float, re.findall(r"p\{([\d.]+)em\}", line))) for line in specifications]
    assert sum(len(widths) - 1 for widths in widths_em) == 11
    # At \footnotesize an em is 8.5 pt, each column has 8 pt of padding, and the article class has 345 pt lines.
    assert max(sum(8.5 * width + 8 for width in widths) for widths in widths_em) <= 345
    assert latex.count("0.800 (0.743 to 0.845)") == 11 * row_count


@pytest.mark.parametrize("panel_count", [1, 4])
def test_long_overlay_titles_stay_inside_the_figure(panel_count):
    view = create_slice_view(np.zeros((8, 8), np.uint8))
    figure = plot_overlays(
        [("unet (preprocess.cleaning=body_mask model.width=0.5, synthetic) " * 2, view)] * panel_count
    )
    figure.draw_without_rendering()
    corners = [corner for axes in figure.axes for corner in axes.title.get_window_extent().corners()]
    assert all(figure.bbox.contains(*corner) for corner in corners)


def test_roc_and_calibration_curves_match_manual_calculation():
    curves = plot_curves_by_name([0, 0, 1, 1], [0.1, 0.6, 0.6, 0.9])
    np.testing.assert_allclose(curves["roc"], [[0, 0], [0, 0.5], [0.5, 1], [1, 1]])
    np.testing.assert_allclose(curves["calibration"], [[0.1, 0], [0.6, 0.5], [0.9, 1]])


def test_single_class_has_no_roc_curve():
    assert list(plot_curves_by_name([1, 1], [0.3, 0.9])) == ["calibration"]
