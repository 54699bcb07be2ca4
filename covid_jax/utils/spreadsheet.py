"""Reading a table from a CSV or .xlsx file as text, whatever its delimiter and title lines."""

import csv
import datetime
import io
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from covid_jax.errors import UserError, format_list, translate_read_errors

SPREADSHEET_SUFFIXES = (".csv", ".tsv", ".xlsx")
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # by priority
MAX_TITLE_ROWS = 20
MAX_EXACT_NUMBER = 10**15  # a spreadsheet stores 15 significant digits
# Windows-1252 decodes almost any bytes. Western text lacks these sequences, which GBK, Shift-JIS and Cyrillic produce.
NON_WESTERN_BYTES = re.compile(
    rb"[\xa1-\xff]{3}|(?<![A-Za-z])[\xa1-\xff]{2}(?![A-Za-z])|([\x80-\x9f][@-\xff]){2}"
    rb"|(?<![^,;\t\n])([\xe0-\xff]|[\x82-\x9f][@-\xff])(?![^,;\t\r\n])"
)


class Row(NamedTuple):
    line: int  # 1-based number of its first line in the file, or of its row in the sheet
    cells: list[str]  # without surrounding whitespace; an empty cell is ""
    has_unclosed_quote: bool = False


class Table(NamedTuple):
    header: list[str]  # as spelled, so names may repeat (see `make_names_unique`); an unnamed column is `column_N`
    rows: list[Row]  # each has `len(header)` cells, of which at least one is not empty
    delimiter: str = ""  # "" for a workbook


def read_table(path: Path, count_known_columns: Callable[[Sequence[str]], int] = lambda cells: 0) -> Table:
    """Returns the table in `path`, without title lines, comments, repeated headers, and empty rows and columns.

    The header is the row with the highest `count_known_columns(cells)`, and then the first one that spans the rows
    below it. The same rule selects the delimiter or the sheet. An empty file gives an empty table.
    """
    is_workbook = path.suffix.lower() == ".xlsx"
    with translate_read_errors(path):
        grids = _read_sheets(path) if is_workbook else _split_text(_decode_text(path))
    scores = {
        (name, start): (count_known_columns(row.cells), *_score_header_shape(rows, start))
        for name, rows in grids.items()
        for start, row in enumerate(rows[:MAX_TITLE_ROWS])
    }
    if not scores:
        return Table([], [])
    if is_workbook and len(sheets := dict.fromkeys(name for (name, _), score in scores.items() if score[0])) > 1:
        raise UserError(f"{path} has a table on each of the sheets {format_list(sheets)}. Keep or unhide only one.")
    name, start = max(scores, key=scores.__getitem__)
    if malformed := next((row for row in grids[name] if row.has_unclosed_quote), None):
        raise UserError(
            f'Line {malformed.line} of {path} opens a quote (") that is not closed. Close it, or remove it.'
        )
    table = _build_table(grids[name][start].cells, grids[name][start + 1 :], path)
    return table if is_workbook else table._replace(delimiter=name)


def make_names_unique(names: Sequence[str]) -> list[str]:
    """Returns `names` with a number appended to each repetition, as in CRP, CRP_2."""
    unique: list[str] = []
    for name in names:
        candidate, number = name, 1
        while candidate in unique or (number > 1 and candidate in names):
            number += 1
            candidate = f"{name}_{number}"
        unique.append(candidate)
    return unique


def _score_header_shape(rows: Sequence[Row], start: int) -> tuple[bool, int, int]:
    """Ranks `rows[start]` as a header: the first row that spans the following ones, or else the widest."""
    header, body = rows[start].cells, [row.cells for row in rows[start + 1 : start + 1 + MAX_TITLE_ROWS]]
    name_count = sum(map(bool, header))
    is_spanning = 2 * name_count > max([2, *(sum(map(bool, cells)) for cells in body)]) and 2 * sum(
        len(cells) == len(header) for cells in body
    ) > len(body)
    return is_spanning, -start if is_spanning else 0, name_count


def _build_table(header: list[str], body: Sequence[Row], path: Path) -> Table:
    rows = [row for row in body if row.cells != header and not row.cells[0].startswith("# ")]
    if overlong := next((row for row in rows if any(row.cells[len(header) :])), None):
        raise UserError(f"Line {overlong.line} of {path} has more cells than the header. Quote cells with a delimiter.")
    rows = [Row(row.line, row.cells + [""] * (len(header) - len(row.cells))) for row in rows]
    indices = [index for index, name in enumerate(header) if name or any(row.cells[index] for row in rows)]
    return Table(
        [header[index] or f"column_{index + 1}" for index in indices],
        [Row(row.line, [row.cells[index] for index in indices]) for row in rows],
    )


def _decode_text(path: Path) -> str:
    from charset_normalizer import from_bytes

    content = path.read_bytes()
    # The library's own ranking prefers Windows-1252 for some short UTF-8 files.
    matches = from_bytes(content, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if match is None or (match.encoding == "cp1252" and NON_WESTERN_BYTES.search(content)):
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8 or as .xlsx.")
    return str(match).lstrip("\ufeff")


def _split_text(text: str) -> dict[str, list[Row]]:
    """Returns the non-empty rows of `text` for each delimiter."""
    # With the appended line breaks, an unclosed quote spans several lines even in the last row.
    lines = io.StringIO(text + "\n\n", newline=None).readlines()
    return {delimiter: list(_parse_rows(lines, delimiter)) for delimiter in ",;\t|"}


def _parse_rows(lines: list[str], delimiter: str) -> Iterator[Row]:
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for cells in reader:
            if reader.line_num > start + 1:  # a stray quote within one line is harmless, and strict mode rejects it
                list(csv.reader(lines[start : reader.line_num], reader.dialect, strict=True))
                if any(cell.startswith("\n") and cell.endswith(delimiter) for cell in cells):
                    raise csv.Error("ditto marks in the last column")
            if any(cells := [cell.strip("\0").strip() for cell in cells]):
                yield Row(start + 1, cells)
            start = reader.line_num
    except csv.Error:
        yield Row(start + 1, [""], has_unclosed_quote=True)


def _read_sheets(path: Path) -> dict[str, list[Row]]:
    """Returns the non-empty rows of each visible sheet. A formula gives its stored result."""
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
        workbook = openpyxl.load_workbook(path, data_only=True)
    sheets = {}
    for sheet in workbook.worksheets:
        grid = [[_format_cell(cell.value, cell.number_format) for cell in cells] for cells in sheet.iter_rows()]
        for merged in sheet.merged_cells.ranges:  # such as one patient id beside several scans
            for cells in grid[merged.min_row : merged.max_row]:
                cells[merged.min_col - 1] = grid[merged.min_row - 1][merged.min_col - 1]
        if sheet.sheet_state == "visible":
            sheets[sheet.title] = [Row(line, cells) for line, cells in enumerate(grid, start=1) if any(cells)]
    return sheets


def _format_cell(value: object, number_format: str) -> str:
    """Returns `value` as displayed, except that a date is in ISO 8601 and a number has all of its stored digits."""
    if isinstance(value, datetime.datetime):
        return str(value if "h" in number_format.lower() and value.time() != datetime.time() else value.date())
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return "" if value is None else str(value).strip()
    if abs(value) >= MAX_EXACT_NUMBER:
        return f"{value:.14E}"
    if number_format.endswith("%"):
        return f"{100 * value:.15g}%"
    if (padding := re.fullmatch(r'((?:"[^"]*"|\\.)*)(0+)', number_format)) and value == int(value):  # 000 or "P"000
        return re.sub(r'["\\]', "", padding[1]) + str(int(value)).zfill(len(padding[2]))
    return f"{value:.15g}"
