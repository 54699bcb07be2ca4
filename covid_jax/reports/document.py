"""A report page with its figures and tables, which are also written as files for a manuscript."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from etils import epath
from tabulate import LATEX_ESCAPE_RULES, tabulate

from covid_jax.evaluation.confidence_intervals import ALPHA, Estimate
from covid_jax.reports.figures import Chart
from covid_jax.reports.rendering import format_interval, format_number, render_template
from covid_jax.utils.filesystem import format_csv, write_atomic

INTERVAL_NOTE = "95% confidence intervals are given for five or more patients."
METRIC_TITLES = {"iou": "IoU", "auc": "AUC", "f1": "F1", "surface_dice": "Surface Dice (2 mm)", "hd95_mm": "HD95 (mm)"}
# tabulate leaves these unescaped. LaTeX would read a row's leading [ or * as an argument of the preceding \\.
LATEX_ESCAPES = str.maketrans(
    LATEX_ESCAPE_RULES
    | {"[": "{[}", "*": "{*}", "|": r"\textbar{}", "\N{EN DASH}": "--", "\N{MINUS SIGN}": "$-$"}
    | {"\N{GREATER-THAN OR EQUAL TO}": r"$\geq$", "\N{LESS-THAN OR EQUAL TO}": r"$\leq$"}
)
# Widths are in digits, each 0.5 em. `LATEX_WIDTH` of them at 8 pt fill a line of the `article` class.
LATEX_WIDTH = 80
HTML_WIDTH = 100  # fits A4, and a window of 960 pixels
CELL_PADDING = 2
WRAP_WIDTH = 16  # a longer cell may wrap; this keeps a confidence interval on one line
MAX_WORD_LENGTH = 22  # a longer word may break
MAX_FLOAT_LINES = 45  # a longer table breaks across pages


@dataclass(frozen=True)
class Table:
    """Formatted cells. Every output format escapes them, so a user's text stays text."""

    name: str  # the stem of its files
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def split_columns(self, max_width: int = HTML_WIDTH) -> list["Table"]:
        """Returns the fewest parts no wider than `max_width` when wrapped. Each repeats the first column."""
        widths, value_columns = self._measure_columns(WRAP_WIDTH) + CELL_PADDING, np.arange(1, len(self.header))
        for part_count in range(1, max(len(self.header), 2)):
            parts = [[0, *columns] for columns in np.array_split(value_columns, part_count)]
            if max(widths[columns].sum() for columns in parts) <= max_width:
                break
        cells = ([[row[column] for column in columns] for row in (self.header, *self.rows)] for columns in parts)
        return [replace(self, header=header, rows=rows) for header, *rows in cells]

    def to_csv(self) -> bytes:
        rows = [dict(zip(self.header, row, strict=True)) for row in self.rows]
        return format_csv(rows).encode("utf-8-sig")  # Excel needs the byte order mark

    def to_markdown(self) -> str:
        def escape_text(text: str) -> str:
            return re.sub(r"([\\`*_|<>\[\]&$~])", r"\\\1", " ".join(text.split()))

        cells = [[escape_text(text) for text in row] for row in (self.header, *self.rows)]
        alignments = ["left"] + ["right"] * (len(self.header) - 1) if self.rows else None
        table = tabulate(cells, "firstrow", "pipe", colalign=alignments, disable_numparse=True)
        return f"{table}\n\n{escape_text(self.caption)}\n"

    def to_latex(self) -> str:
        """Returns the table at 8 pt, never scaled: cells wrap, and columns that do not fit continue below."""
        parts, line_count = [], 0
        for part in self.split_columns(LATEX_WIDTH):
            widths, cells = part._fit_columns(LATEX_WIDTH), [part.header, *part.rows]
            header, *rows = (" & ".join(map(_escape_latex, row)) + r" \\" for row in cells)
            parts.append((widths / 2, header, rows))
            line_count += sum(np.ceil(np.max(list(map(_measure_text, row)) / widths)) for row in cells)
        context = {"parts": parts, "caption": _escape_latex(self.caption), "is_long": line_count > MAX_FLOAT_LINES}
        return render_template("table.tex", **context)

    def _measure_columns(self, wrap_width: int) -> np.ndarray:
        """Returns each column's width if its heading wraps at every space, and its cells at `wrap_width`."""
        widths = []
        for title, *cells in zip(self.header, *self.rows, strict=True):
            words = [word[:MAX_WORD_LENGTH] for text in (title, *cells) for word in text.split()]
            widths.append(max([1, *map(_measure_text, words), *(min(_measure_text(c), wrap_width) for c in cells)]))
        return np.array(widths, float)

    def _fit_columns(self, total_width: int) -> np.ndarray:
        """Returns the widths of the columns, which share the slack of `total_width` to wrap as little as possible."""
        widths = self._measure_columns(WRAP_WIDTH)
        shortfalls = self._measure_columns(total_width) - widths
        slack = max(total_width - (widths + CELL_PADDING).sum(), 0)
        return widths + shortfalls * min(slack / max(shortfalls.sum(), 1), 1)


def _measure_text(text: str) -> float:
    """Estimates the width of `text` in digits."""
    return len(text) + 0.6 * len(re.findall(r"[A-Zmw%&<>=+@\N{MINUS SIGN}]", text))


def _escape_latex(text: str) -> str:
    """Escapes `text`, and lets a word over `MAX_WORD_LENGTH` break between any two characters."""
    separators = {False: "", True: r"\allowbreak{}"}
    return " ".join(
        separators[len(word) > MAX_WORD_LENGTH].join(character.translate(LATEX_ESCAPES) for character in word)
        for word in text.split()
    )


@dataclass(frozen=True)
class Report:
    html: str
    charts: Sequence[Chart]
    tables: Sequence[Table]

    def write(self, path: epath.Path) -> None:
        """Writes the page to `path`, and the directories figures/ and tables/ beside it."""
        for chart in self.charts:
            for suffix, content in chart.files.items():
                write_atomic(path.parent / "figures" / f"{chart.name}.{suffix}", content)
        for table in self.tables:
            write_atomic(path.parent / "tables" / f"{table.name}.csv", table.to_csv())
            write_atomic(path.parent / "tables" / f"{table.name}.md", table.to_markdown())
            write_atomic(path.parent / "tables" / f"{table.name}.tex", table.to_latex())
        write_atomic(path, self.html)


def format_metric_name(name: str) -> str:
    return METRIC_TITLES.get(name, name.replace("_", " ").capitalize().replace(" dice", " Dice"))


def format_estimate(estimate: Estimate | None) -> str:
    """Formats `estimate` as `0.800 (0.743 to 0.845)`."""
    text = format_number(estimate.value if estimate else None)
    text += f" ({format_interval(estimate.interval)})" if estimate and estimate.interval else ""
    return text.replace("-", "\N{MINUS SIGN}")  # a spreadsheet would read a leading hyphen as a formula


def format_patient_count(estimate: Estimate | None) -> str:
    return format_number(estimate.patient_count if estimate else None, 0)


def format_gain(gain: Estimate | None) -> str:
    """Formats a paired difference with its interval, its verdict and its p-value."""
    if not gain or gain.value is None:
        return format_number(None)
    p_value = "" if gain.p_value is None else f", {format_p_value(gain.p_value)}"
    return f"{format_estimate(gain)}, {gain.verdict}{p_value}"


def format_p_value(p_value: float) -> str:
    """Formats three decimals, or a bound where they would be 0 or would contradict the significance at `ALPHA`."""
    for bound in (0.001, ALPHA):
        if p_value < bound and (bound < ALPHA or round(p_value, 3) == bound):
            return f"p < {bound}"
    return f"p = {p_value:.3f}"
