"""Parses a spreadsheet's columns as numbers or categories. A cell with several possible meanings is never guessed."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unicodedata import normalize

import pandas as pd

from covid_jax.errors import UserError
from covid_jax.utils.spreadsheet import make_names_unique, read_table

MISSING_PATTERN = re.compile(
    r"[-\N{EN DASH}\N{EM DASH}_.?/ ]*|n[./]? ?[ad]\.?|k\. ?a\.?|nan|<na>|null|missing|unk(nown)?|unbekannt"
    r"|not (available|applicable|done|recorded|measured|known)|#(n/a|nv|[a-z/0]+[!?])"
)
NUMBER_PATTERNS = {  # by decimal mark
    mark: re.compile(
        rf"[+-]?(\d+|[1-9]\d{{0,2}}([{separator} '\u2019])\d{{3}}(\2\d{{3}})*|(?=[{mark}]\d))([{mark}]\d*)?(e[+-]?\d+)?"
    )
    for mark, separator in (".,", ",.")
}
UNIT_PATTERN = re.compile(r"(?<=\d)( ?%| [^\W\d_]\S*)$")
CENSORED_PATTERN = re.compile(r"[<>\u2264\u2265]=? ?[\d.,]+.*|\d+\+")
MISSING_CODE_PATTERN = re.compile(r"-1|-?9{1,5}|888+")
MISSING_CODE_FACTOR = 3  # a positive code exceeds every other value by this factor
LEVEL_SPELLINGS = (  # by priority
    {"male": "m male man männlich", "female": "f w female woman weiblich"},
    {"yes": "1 y yes t true j ja wahr oui vrai si sí sim", "no": "0 n no f false nein falsch non faux não"},
    {"positive": "+ pos positive positiv", "negative": "- neg negative negativ"},
    {"dead": "dead died death deceased expired", "alive": "alive survived survivor living"},
)


@dataclass(frozen=True)
class Sheet:
    """The table in the file `path`. `cells` holds its text, indexed by line number."""

    path: Path
    cells: pd.DataFrame
    delimiter: str  # "" for a workbook
    repeated_names: frozenset[str]  # of the header; their later columns in `cells` have a numeric suffix

    @classmethod
    def read(cls, path: Path, count_known_columns: Callable[[Sequence[str]], int]) -> "Sheet":
        table = read_table(path, count_known_columns)
        rows, lines = [row.cells for row in table.rows], [row.line for row in table.rows]
        cells = pd.DataFrame(rows, lines, make_names_unique(table.header), dtype=object)
        return cls(path, cells, table.delimiter, frozenset(name for name in cells if table.header.count(name) > 1))

    def parse_column(self, column: str, lines: Sequence[int]) -> pd.Series:
        """Returns the cells of `column` on `lines` as floats or as category names. A missing value is NaN.

        Raises UserError if most cells are numbers and another one is not, or if a number is ambiguous.
        """
        texts = self.cells.loc[lines, column].map(normalize_cell)
        is_sign = texts.isin(["+", "-"]) & texts.eq("+").any()
        texts = texts[is_sign | ~texts.map(is_missing).astype(bool)]
        is_number = texts.map(lambda text: bool(_list_readings(UNIT_PATTERN.sub("", text)))).astype(bool)
        is_censored = texts.map(lambda text: bool(CENSORED_PATTERN.fullmatch(text))).astype(bool)
        if level_by_spelling := _select_spellings(texts, is_number):
            values = texts.map(lambda text: level_by_spelling.get(text, text))
        elif is_number.all() or (is_number.any() and (is_number | is_censored).mean() > 0.5):
            remedy = "Replace it with a number, or empty the cell."
            self.reject_cells(column, is_censored, f"is a limit and not a value. {remedy}")
            self.reject_cells(column, ~is_number, f"is not a number, unlike most of the column. {remedy}")
            values = self._parse_numbers(column, texts)
        else:
            values = self.cells.loc[texts.index, column].groupby(texts).transform("first")
        return values.reindex(lines)

    def reject_cells(self, column: str, is_invalid: pd.Series, problem: str) -> None:
        """Raises UserError for the first line where `is_invalid` is True. `problem` completes "..., which"."""
        if lines := sorted(is_invalid.index[is_invalid]):
            others = f" {len(lines) - 1} more cell(s) of the column are affected." if len(lines) > 1 else ""
            text = self.cells.at[lines[0], column]
            raise UserError(f"Line {lines[0]} of {self.path} has '{text}' in '{column}', which {problem}{others}")

    def _parse_numbers(self, column: str, texts: pd.Series) -> pd.Series:
        units = texts.map(lambda text: "".join(UNIT_PATTERN.findall(text)).strip())
        is_other_unit = ~units.isin(units.mode()[:1])
        self.reject_cells(column, is_other_unit, "differs in its unit from most of the column. Write bare numbers.")
        readings = texts.map(lambda text: _list_readings(UNIT_PATTERN.sub("", text)))
        is_ambiguous = readings.map(lambda by_mark: len(set(by_mark.values())) > 1).astype(bool)
        marks = self._infer_decimal_marks(column, texts[is_ambiguous]) if is_ambiguous.any() else {"."}
        problem = "may have a decimal mark or a thousands separator. Remove the separators, or add a decimal digit."
        self.reject_cells(column, is_ambiguous & (len(marks) != 1), problem)
        values = readings.map(lambda by_mark: by_mark[min(marks & by_mark.keys() or by_mark)]).astype(float)
        is_code = texts.map(lambda text: bool(MISSING_CODE_PATTERN.fullmatch(text))).astype(bool)
        if (others := values[~is_code]).nunique() > 1:
            is_outside = ((values < 0) & (others.min() >= 0)) | (values > MISSING_CODE_FACTOR * others.abs().max())
            problem = "looks like a code for a missing value. Empty the cell, or append .0 as text if it is a value."
            self.reject_cells(column, is_code & is_outside, problem)
        return values

    def _infer_decimal_marks(self, column: str, ambiguous_texts: pd.Series) -> set[str]:
        """Returns the decimal marks for which `column`, or else the file, has evidence."""
        if marks := self._marks_by_column[column]:
            return marks
        has_points = not ambiguous_texts.str.contains(",").any()
        if not self.delimiter:  # a workbook's numeric cells are read with a point, whatever the locale of its text
            return {"."} if has_points else set()
        return set().union(*self._marks_by_column.values()) or (
            {"."} if has_points and self.delimiter == "," else set()
        )

    @cached_property
    def _marks_by_column(self) -> dict[str, set[str]]:
        """The decimal marks of each column's numbers that are valid with only one mark."""
        marks = {}
        for column, cells in self.cells.items():
            readings = (_list_readings(UNIT_PATTERN.sub("", normalize_cell(cell))) for cell in set(cells))
            marks[column] = {mark for by_mark in readings if len(by_mark) == 1 for mark in by_mark}
        return marks


def normalize_cell(cell: str) -> str:
    """Returns `cell` in lower case, with single spaces, an ASCII minus and no leading apostrophe."""
    return " ".join(normalize("NFKC", cell).casefold().replace("\N{MINUS SIGN}", "-").removeprefix("'").split())


def is_missing(cell: str) -> bool:
    return bool(MISSING_PATTERN.fullmatch(normalize_cell(cell)))


def is_numeric(values: pd.Series) -> bool:
    return bool(pd.api.types.is_float_dtype(values))


def _list_readings(text: str) -> dict[str, float]:
    """Returns the value of `text` for each decimal mark under which it is a finite number."""
    marks = [mark for mark, pattern in NUMBER_PATTERNS.items() if pattern.fullmatch(text)]
    readings = {mark: float(re.sub(rf"[^\de+{mark}-]", "", text).replace(",", ".")) for mark in marks}
    return {mark: value for mark, value in readings.items() if math.isfinite(value)}


def _select_spellings(texts: pd.Series, is_number: pd.Series) -> dict[str, str]:
    """Returns spelling -> level for the `LEVEL_SPELLINGS` that cover the majority of `texts`, or an empty dict."""
    candidates = [
        {text: level for level, line in levels.items() for text in line.split()} for levels in LEVEL_SPELLINGS
    ]
    best = max(candidates, key=lambda candidate: texts.isin(list(candidate)).sum())
    is_known = texts.isin(list(best))
    return best if is_known.mean() > 0.5 and (is_known & ~is_number).any() else {}
