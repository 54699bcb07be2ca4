"""Parses a column of dates as spreadsheets write them. A text with several possible meanings is never guessed."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta

NUMERIC_PATTERN = re.compile(r"(\d{1,4}) ?([-/., 年년]) ?(\d\d?) ?[-/., 月월] ?(\d{1,4})(?![\d:])")
SERIAL_PATTERN = re.compile(r"(\d{5})([.,]\d+)?")
SERIAL_EPOCH = date(1899, 12, 30)  # of spreadsheets' serial dates
YEAR_RANGE = range(1971, 2300)  # from the first CT; de-identification shifts dates by up to two centuries

Readings = dict[str, date]  # the valid dates of a text, by field order: "ymd", "dmy" or "mdy"


def parse_dates(texts: Iterable[str]) -> dict[str, date]:
    """Returns the date of each unambiguous text.

    03/04/2020 and 20-03-25 are included if only one field order is valid for all `texts` of the same notation.
    """
    notations: dict[str, dict[str, Readings]] = defaultdict(dict)
    for text in set(texts):
        notation, readings = _list_readings(text)
        if readings := {order: day for order, day in readings.items() if day.year in YEAR_RANGE}:
            notations[notation][text] = readings
    dates = {}
    for readings_by_text in notations.values():
        common_orders = set.intersection(*map(set, readings_by_text.values()))
        for text, readings in readings_by_text.items():
            if len(days := {readings[order] for order in common_orders or readings}) == 1:
                (dates[text],) = days
    return dates


def _list_readings(text: str) -> tuple[str, Readings]:
    """Returns a key that texts of one notation share, and the possible dates of `text`."""
    if serial := SERIAL_PATTERN.fullmatch(text):
        return "serial", {"ymd": SERIAL_EPOCH + timedelta(int(serial[1]))}
    if not (match := NUMERIC_PATTERN.match(text)):
        return "other", _parse_with_dateutil(text)
    first, separator, middle, last = match.groups()
    fields = {"ymd": (first, middle, last), "dmy": (last, middle, first), "mdy": (last, first, middle)}
    readings = {}
    for order, (year, month, day) in fields.items():
        if order != "mdy" or separator != ".":  # no locale writes month.day.year
            with suppress(ValueError):
                year_format = "%y" if len(year) == 2 else "%Y"
                readings[order] = datetime.strptime(f"{year} {month} {day}", f"{year_format} %m %d").date()
    return f"{separator} {len(first) > 2} {len(last) > 2}", readings


def _parse_with_dateutil(text: str) -> Readings:
    """Parses a date with a month's name, or without separators. 200403 is refused, since it has no evident order."""
    from dateutil.parser import parse

    with suppress(ValueError, OverflowError):
        # A missing field is filled in from `default`, so two defaults give two dates, which fail to unpack.
        defaults = datetime(2000, 1, 1), datetime(2004, 3, 3)
        (day,) = {parse(text, default=default, ignoretz=True).date() for default in defaults}
        if re.search(r"[A-Za-z]{3}|^\d{8}", text):
            return {"ymd": day}
    return {}
