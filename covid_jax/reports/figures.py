"""Matplotlib figures for training, evaluation, comparison and analysis reports."""

import base64
import io
import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter
from numpy.typing import ArrayLike

from covid_jax.evaluation.confidence_intervals import Agreement, Estimate
from covid_jax.reports.slice_views import SliceView

Curve = tuple[ArrayLike, ArrayLike]  # x and y
LABEL_WIDTH = 32  # characters per line; an experiment's title can list many settings, and would squeeze the axes
PANEL_TITLE_WIDTH = 26  # characters per line that fit one panel of `plot_overlays`
OUTLINE_STYLES = {"truth": ("Ground truth", "#35e07c"), "lesion": ("Prediction", "#ff5a3c")}


@dataclass(frozen=True)
class Chart:
    name: str  # the stem of its files
    caption: str
    figure: Figure

    @cached_property
    def files(self) -> dict[str, bytes]:
        """The figure as a reproducible SVG and a 300 dpi PNG, by suffix."""
        svg, png = io.BytesIO(), io.BytesIO()
        with matplotlib.rc_context({"svg.hashsalt": "covid_jax"}):
            self.figure.savefig(svg, format="svg", dpi=300, metadata={"Date": None})
        self.figure.set_layout_engine("none")  # the layout takes most of the time, and holds for both formats
        self.figure.savefig(png, format="png", dpi=300)
        return {"svg": svg.getvalue(), "png": png.getvalue()}

    @property
    def svg_base64(self) -> str:
        return base64.b64encode(self.files["svg"]).decode()


def plot_curves(
    curves: Mapping[str, Curve], *, vline: float | None = None, diagonal: bool = False, **axes_properties: object
) -> Figure:
    """Plots named `curves`, with an optional vertical line at x = `vline` and the `diagonal` y = x."""
    figure, axes = create_figure(axes_properties, vline=vline)
    for name, (x, y) in curves.items():
        axes.plot(x, y, marker="o" if np.size(x) < 30 else None, markersize=3, label=name.replace("_", " "))
    if diagonal:
        axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    if axes.get_yscale() == "log":
        _format_log_axis(axes.yaxis)
    if len(curves) > 1:
        _add_legend(axes)
    return figure


def plot_intervals(estimates: Sequence[tuple[str, Estimate]], xlabel: str, *, vline: float | None = None) -> Figure:
    """Draws a forest plot of named `estimates`, from the top down."""
    labels = [textwrap.wrap(name, LABEL_WIDTH) for name, _ in estimates]
    row_height = 0.12 + 0.16 * max(map(len, labels), default=1)
    figure, axes = create_figure({"xlabel": xlabel}, height=1 + row_height * len(estimates), vline=vline)
    for row, (_, estimate) in enumerate(estimates):
        if estimate.interval:
            axes.plot(estimate.interval, [row, row], color="C0")
        axes.plot(np.array(estimate.value, float), row, "o", color="C0")
    axes.set_yticks(range(len(estimates)), ["\n".join(label) for label in labels], parse_math=False)
    axes.set_ylim(len(estimates) - 0.5, -0.5)
    axes.locator_params("x", nbins=5)
    return figure


def plot_scatter(points: Sequence[tuple[str, float, float]], xlabel: str, ylabel: str) -> Figure:
    """Plots (label, x, y) `points`, on a logarithmic x axis if x spans more than a decade."""
    x_values = [x for _, x, _ in points]
    xscale = "log" if max(x_values) > 10 * min(x_values) else "linear"
    figure, axes = create_figure({"xlabel": xlabel, "ylabel": ylabel, "xscale": xscale})
    # A legend, because labels at the points overlap where experiments are similar.
    labels = [textwrap.fill(name, 2 * LABEL_WIDTH) for name, _, _ in points]
    markers = itertools.cycle("osD^vPX")
    handles = [axes.plot(x, y, next(markers), alpha=0.8)[0] for _, x, y in points]
    legend = figure.legend(handles, labels, loc="outside lower center", frameon=False, fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.set_figheight(3 + 0.17 * sum(label.count("\n") + 1 for label in labels))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(NullFormatter())
    return figure


def plot_bland_altman(agreement: Agreement) -> Figure:
    prediction, ground_truth = agreement.prediction, agreement.ground_truth
    xlabel = "Mean of prediction and ground truth (% of the lungs)"
    figure, axes = create_figure({"xlabel": xlabel, "ylabel": "Prediction \N{MINUS SIGN} ground truth (points)"})
    axes.plot((prediction + ground_truth) / 2, prediction - ground_truth, "o", markersize=4)
    axes.axhline(agreement.bias.value or 0, color="C1", label="Bias")
    for limit, label in zip(agreement.limits or (), ("95% limits of agreement", None), strict=False):
        axes.axhline(limit, color="C1", linestyle="--", label=label)
    _add_legend(axes)
    return figure


def plot_overlays(panels: Sequence[tuple[str, SliceView]]) -> Figure:
    """Draws titled slices in rows of three, which fit the width of a page, with their outlines and a legend."""
    column_count, row_count = min(len(panels), 3), math.ceil(len(panels) / 3)
    panels = [(textwrap.fill(title, PANEL_TITLE_WIDTH), view) for title, view in panels]
    # Heights in inches. Matplotlib's layout engines can push the title of a fixed-aspect panel off the figure.
    image_height, legend_height = 2.1, 0.35
    title_height = 0.15 + 0.15 * max(title.count("\n") + 1 for title, _ in panels)
    height = (title_height + image_height) * row_count + legend_height
    figure = Figure(figsize=(max(2.2 * column_count, 2.8), height))
    margins = {"left": 0.01, "right": 0.99, "bottom": legend_height / height, "top": 1 - title_height / height}
    grid = figure.add_gridspec(row_count, column_count, wspace=0.04, hspace=title_height / image_height, **margins)
    for index, (title, view) in enumerate(panels):
        axes = figure.add_subplot(grid[index])
        image = cv2.imdecode(np.frombuffer(base64.b64decode(view["image"]), np.uint8), cv2.IMREAD_GRAYSCALE)
        axes.imshow(np.asarray(image), cmap="gray", vmin=0, vmax=255, interpolation="none")
        for name, path in view["outlines"].items():
            # One line draws all of the SVG path's polygons, each closed and followed by a NaN gap.
            rings = [np.array(ring.split(), float).reshape(-1, 2) for ring in path.replace("M", "").split("Z") if ring]
            points = np.concatenate([np.zeros((0, 2)), *(np.vstack([ring, ring[0], [np.nan] * 2]) for ring in rings)])
            axes.plot(*points.T, color=OUTLINE_STYLES[name][1], linewidth=0.8, scalex=False, scaley=False)
        axes.set_title(title, fontsize=8, parse_math=False)
        axes.set_axis_off()
    handles = [Line2D([], [], color=colour, label=label) for label, colour in OUTLINE_STYLES.values()]
    figure.legend(handles=handles, loc="lower center", ncols=2, frameon=False, fontsize=8)
    return figure


def create_figure(
    axes_properties: Mapping[str, object], *, height: float = 3.0, vline: float | None = None
) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.6, height), layout="constrained")
    axes = figure.add_subplot(**axes_properties)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if vline is not None:
        axes.axvline(vline, color="grey", linestyle="--")
    return figure, axes


def _format_log_axis(axis: Axis) -> None:
    """Labels the ticks as decimals, because the exponents of the default labels are smaller than 8 pt."""
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def _add_legend(axes: Axes) -> None:
    axes.legend(frameon=False, fontsize=8, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
