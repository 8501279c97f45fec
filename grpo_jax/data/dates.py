"""Reads dates as exports and people spell them.

    Year first       2016-03-31T14:05+01:00, 2016/3/31 14:05
    Year last        31.03.2016 14:05, 3/31/2016 2:05 PM, 31.03.2016 14.05
    Two-digit year   16-03-31, 31.03.16, 3/31/16 (between 1969 and today)
    Named month      31-Mar-16 14:05, March 31, 2016 (in English)
    A number         a spreadsheet's days (the 1900 system), or Unix seconds or milliseconds

A time zone's abbreviation other than UTC or GMT is refused, since it can name several zones.
"""

import contextlib
import re
from datetime import date, datetime, timedelta
from typing import NamedTuple

import dateutil.parser

_SHORT_FIRST = re.compile(r"(\d\d?)[/.-](\d\d?)[/.-](\d{4}|\d\d?)((?:[ ,T].*)?)")
_YEAR_FIRST = re.compile(r"(\d{4})[/.-](\d\d?)[/.-](\d\d?)((?:[ ,T].*)?)")
_MONTH_NAME = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
_NO_SEPARATORS = re.compile(r"(19|20)\d{6}(\d{6})?(?!\d)")
_SPREADSHEET_DAYS = re.compile(r"\d{5}([.,]\d+)?")
_UNIX_TIME = re.compile(r"(1\d{9})(\d{3})?(\.\d+)?")
_DOTTED_CLOCK = re.compile(r"^[ ,T]+\d\d?(\.\d\d){1,2}")


class Readings(NamedTuple):
    """The time that a text means in each order of its numbers, or None if it can mean none.

    All three are equal where the spelling shows the order.
    """

    day_first: datetime | None
    month_first: datetime | None
    year_first: datetime | None


def read_date(text: str) -> Readings:
    """Returns every reading of the time at which something happened.

    A year of two digits is never read as one in the future, so `16-03-31` is not in 2031.
    """
    text = " ".join(text.split())
    if not (parts := _SHORT_FIRST.fullmatch(text)):
        time = _unambiguous(text)
        return Readings(time, time, time)
    first, second, third, clock = parts.groups()
    can_start_with_year = len(first) == 2 and len(third) <= 2
    return Readings(
        _from_parts(third, second, first, clock),
        _from_parts(third, first, second, clock),
        _from_parts(first, second, third, clock) if can_start_with_year else None,
    )


def _unambiguous(text: str) -> datetime | None:
    """Returns the time of a text whose spelling shows the order of its parts, or None."""
    if parts := _YEAR_FIRST.fullmatch(text):
        return _from_parts(*parts.groups())
    if _SPREADSHEET_DAYS.fullmatch(text):
        seconds = round(float(text.replace(",", ".")) * 86_400)
        return datetime(1899, 12, 30) + timedelta(seconds=seconds)
    if parts := _UNIX_TIME.fullmatch(text):
        return datetime(1970, 1, 1) + timedelta(seconds=int(parts[1]))
    if _MONTH_NAME.search(text):
        time = _parse(text)
        return time if time and str(time.year) in text else _unless_future(time)
    time = _parse(text) if _NO_SEPARATORS.match(text) else None
    return time if time and text.startswith(str(time.year)) else None


def _from_parts(year: str, month: str, day: str, clock: str) -> datetime | None:
    if len(year) == 1:
        return None
    if len(year) == 2:
        in_full = str(datetime.strptime(year, "%y").year)
        return _unless_future(_from_parts(in_full, month, day, clock))
    # Python would read 14.05 as a fraction of a second past 14:00.
    clock = _DOTTED_CLOCK.sub(lambda dotted: dotted[0].replace(".", ":"), clock)
    # dateutil would swap a month of 13 with the day.
    return _parse(f"{year}-{month:0>2}-{day:0>2}{clock}") if 1 <= int(month) <= 12 else None


def _unless_future(time: datetime | None) -> datetime | None:
    """Returns `time` if it has passed. Two days of slack cover every time zone."""
    return time if time and time.date() <= date.today() + timedelta(days=2) else None


def _parse(text: str) -> datetime | None:
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text)  # Far faster, and the usual case.
    text = re.sub(r"(GMT|UTC)(?=[+-])", "", text)  # dateutil reads GMT+1 as an hour behind.
    with contextlib.suppress(ValueError, ArithmeticError):
        # A part that the text lacks comes from the default, and so shows as a difference.
        one, other = (
            dateutil.parser.parse(text, default=default, tzinfos=_offset)
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
        )
        one.utcoffset()  # It raises for an offset of a day or more.
        return one if one == other else None
    return None


def _offset(zone: str | None, seconds: int | None) -> int | None:
    if zone and seconds is None:
        raise ValueError(f"{zone} can name several time zones.")
    return seconds
