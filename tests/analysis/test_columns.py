import openpyxl
import pandas as pd
import pytest

from covid_jax import UserError
from covid_jax.analysis.columns import Sheet


def parse_values(path):
    sheet = Sheet.read(path, lambda cells: "value" in cells)
    return [None if pd.isna(value) else value for value in sheet.parse_column("value", list(sheet.cells.index))]


def parse_cells(directory, cells, other_cell="1", delimiter=";"):
    rows = [["other", "value"], *([other_cell, f'"{cell}"'] for cell in cells)]
    (path := directory / "table.csv").write_text("\n".join(map(delimiter.join, rows)), encoding="utf-8")
    return parse_values(path)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", "1.234", "2.345,25"], [1.5, 1234, 2345.25]),
        (["1.5", "1,234", "1,000,000"], [1.5, 1234, 1e6]),
        (["0.125", "1.234"], [0.125, 1.234]),
        (["1\N{NO-BREAK SPACE}234,5", "1'234.5", "\N{MINUS SIGN}2", "1,5E+02", ",5"], [1234.5, 1234.5, -2, 150, 0.5]),
        (["12%", "7,5 %"], [12, 7.5]),
        (["84 mg/L", "5 mg/l"], [84, 5]),
        (["3", "", "NA", "n/a", "#N/A", "-", "?", "k.A.", "#DIV/0!", "Unknown"], [3, *[None] * 9]),
        (["45", "99", "60"], [45, 99, 60]),
        (["Yes", "y", "TRUE", "1", "nein", "0", "N"], [*["yes"] * 4, *["no"] * 3]),
        (["+", "-", ""], ["positive", "negative", None]),
        (["F", "female", "m"], ["female", "female", "male"]),
        (["None", "Former", "former"], ["None", "Former", "Former"]),
        (["<65", ">=65"], ["<65", ">=65"]),
        (["", "NA"], [None, None]),
    ],
)
def test_cells_are_parsed_as_a_person_reads_them(tmp_path, cells, expected):
    assert parse_cells(tmp_path, cells) == expected


@pytest.mark.parametrize(
    ("other_cell", "delimiter", "expected"), [("2,5", ";", 1234), ("2.5", ";", 1.234), ("2", ",", 1.234)]
)
def test_other_columns_and_the_delimiter_give_the_decimal_mark(tmp_path, other_cell, delimiter, expected):
    assert parse_cells(tmp_path, ["1.234", "7"], other_cell, delimiter) == [expected, 7]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["7", "1.234"], "Line 3 .* '1.234' in 'value', which may have a decimal mark or a thousands separator"),
        (["1,5", "2.5", "1,234"], "Line 4 .* decimal mark"),
        (["7", "<5", "<5"], "Line 3 .* '<5' .* is a limit.* 1 more cell"),
        (["7", "8", "01. Mai"], "Line 4 .* is not a number"),
        (["12%", "0.3", "15%"], "Line 3 .* unit"),
        (["45", "60", "999"], "Line 4 .* code for a missing value"),
        (["45", "60", "-99"], "Line 4 .* code for a missing value"),
        (["0", "1", "9"], "Line 4 .* code for a missing value"),
    ],
)
def test_doubtful_cell_is_named(tmp_path, cells, message):
    with pytest.raises(UserError, match=message):
        parse_cells(tmp_path, cells)


def test_number_in_a_workbook_is_not_read_by_the_locale_of_its_text(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["other", "value"], ["2,5", 1.234], ["3,5", 7]):
        workbook.active.append(row)
    workbook.save(tmp_path / "table.xlsx")
    assert parse_values(tmp_path / "table.xlsx") == [1.234, 7]
