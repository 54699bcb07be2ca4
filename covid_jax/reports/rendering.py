"""Jinja rendering with autoescaping, number formats, and the axes of the SVG charts that templates draw.

Templates draw `predict`'s charts themselves, because importing Matplotlib would slow its start.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jinja2
import numpy as np


def format_number(value: float | None, digits: int = 3) -> str:
    """Formats `value` with `digits` decimals and thousands separators, and None as a dash."""
    return "\N{EN DASH}" if value is None else f"{value:,.{digits}f}"


def format_interval(interval: Sequence[float] | None, digits: int = 3) -> str:
    return " to ".join(format_number(bound, digits) for bound in interval) if interval else format_number(None)


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("covid_jax.reports"),
    autoescape=jinja2.select_autoescape(disabled_extensions=["tex"], default=True),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters |= {"number": format_number, "interval": format_interval}


def render_template(template: str, **context: object) -> str:
    """Renders `template` from templates/. In HTML, every value is escaped, so a case's name stays text."""
    return _environment.get_template(template).render(context)


class Histogram(NamedTuple):
    edges: list[float]
    counts: list[int]
    ticks: list[float]  # of the count axis
    quartiles: list[float]


def compute_ticks(maximum: float, max_intervals: int = 4, min_step: float = 0) -> list[float]:
    """Returns ticks from 0 to at least `maximum`, spaced by 1, 2 or 5 times a power of ten."""
    raw_step = max(maximum / max_intervals, min_step)
    magnitude = 10 ** math.floor(math.log10(raw_step))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= raw_step)
    return [round(step * index, 6) for index in range(max(math.ceil(maximum / step), 1) + 1)]


def compute_histogram(values: Sequence[float], min_range: float, min_bin_width: float = 0) -> Histogram:
    """Bins non-negative `values` from 0 to at least `min_range`."""
    edges = compute_ticks(1.001 * max(min_range, *values), 26, min_bin_width)
    counts = np.histogram(values, edges)[0].tolist()
    return Histogram(edges, counts, compute_ticks(max(counts), 3, 1), np.percentile(values, [25, 50, 75]).tolist())
