"""Recognises dates and times in text, and compares them."""

import calendar
import contextlib
import datetime
import functools
import itertools
import re
from collections.abc import Mapping, Sequence

import dateutil.parser

_MONTH = "|".join([*calendar.month_name[1:], *calendar.month_abbr[1:]])
_WEEKDAY = "|".join([*calendar.day_name, *calendar.day_abbr])
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_YEAR = r"(?:19|20)\d\d"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?"
_HOUR = r"\d\d? ?[AaPp]\.?[Mm]"
_ZONED = rf"{_CLOCK}(?: ?[AaPp][Mm])?(?:Z|[+-]\d\d:?\d\d)?"
DATE = (
    r"\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    rf"|(?:{_MONTH})\.? +{_DAY},? +\d{{4}}|{_DAY} (?:{_MONTH}),? \d{{4}}"
)
EPOCH = r"[12]\d{9}(?:\d{3}|\.\d+)?"
TIME = (
    rf"(?:(?:{_WEEKDAY}),? )?(?:(?:{DATE})(?:(?:T|,? (?:at )?){_ZONED})?"
    rf"|(?:{_MONTH}) +\d\d? {_CLOCK} (?:[A-Z]+ )?\d{{4}})|{_ZONED}"
)
# Stored partition keys depend on `TIME`, so it must not change. Add new spellings below.
_ANY_MONTH = rf"{_MONTH}|Sept"
_SHORT_DATE = r"\d\d?[-/.]\d\d?[-/.]\d\d|\d\d?/\d\d?"
# A date or time in the prompt's fixed text, or part of one, as in "until March 2027" or "from 9am".
_PARTIAL = re.compile(
    rf"(?<![a-z0-9])(?:(?:{_ANY_MONTH})\.? +(?:{_YEAR}|{_DAY})|{_DAY}(?:-| | of )(?:{_ANY_MONTH})"
    rf"|{_SHORT_DATE}|{_YEAR}(?:-\d\d|\d{{4}})?|{_HOUR})(?![a-z0-9])",
    re.IGNORECASE,
)
_TIME_IN_DIGITS = (
    rf"{TIME}|{EPOCH}|{_SHORT_DATE}|{_HOUR}|\d\d?h\d\d|\d\d? o'clock|q[1-4]"
    rf"|{_YEAR}(?:\d{{4}}(?:T?\d{{4,6}}Z?)?|\d\d)?"
)
_TIME_IN_WORDS = (
    rf"{_ANY_MONTH}|{_WEEKDAY}|Tues|Weds|Thurs?|noon|midday|midnight"
    rf"|(?:{'|'.join(calendar.day_name)}|morning|afternoon|evening|night|weekend|weekday)s?"
)
_ANY_TIME = re.compile(
    rf"(?<![^\W_])(?:{_TIME_IN_DIGITS})(?![^\W_])"
    rf"|(?<![^\W_])(?:{_TIME_IN_WORDS})(?![^\W_])|\b\d\d?(?:{_ANY_MONTH})\d*\b",
    re.IGNORECASE,
)
_UNITS = ("year", "month", "day", "hour", "minute")
# A field that a text does not give comes out differently under these two defaults.
_DEFAULTS = (datetime.datetime(2000, 1, 1, 0, 0), datetime.datetime(2004, 3, 2, 1, 1))

Reading = Mapping[str, float]  # The units that a text gives; and `instant`, if it gives a zone.


def times_in(text: str) -> set[str]:
    """Returns the dates, weekdays, months, years, hours and parts of the day that a text names."""
    return {found.casefold() for found in _ANY_TIME.findall(text)}


def order(times: Sequence[str], fixed: str) -> list[object]:
    """Returns a value that changes when one of `times` passes another, or a date in `fixed`.

    `fixed` is the rest of the system prompt. A time that cannot be parsed is included as text, so
    any change in it counts. Both orders of day and month are tried.
    """
    others = _partial_times(fixed) if times else ()
    if len(times) + len(others) < 2:
        return []
    found: list[object] = [text for text in times if not _read(text, False)]
    pairs = [*itertools.combinations(times, 2), *itertools.product(times, others)]
    for (a, b), day_first in itertools.product(pairs, (False, True)):
        found.append(_compare(_read(a, day_first), _read(b, day_first)))
    found += (_undecided(_read(a, False), _read(b, False)) for a, b in pairs)
    return found


def numbers_of(time: str) -> set[tuple[str, float]]:
    """Returns the numbers by which a model might pass on part of a time, each with its unit."""
    found: set[tuple[str, float]] = set()
    for reading in (_read(time, False), _read(time, True)):
        found |= {(unit, reading[unit]) for unit in _UNITS if unit in reading}
        if "hour" in reading:
            found.add(("hour of twelve", reading["hour"] % 12))
        with contextlib.suppress(KeyError):
            _, week, day = datetime.date(*(int(reading[u]) for u in _UNITS[:3])).isocalendar()
            found |= {("week", week), ("weekday", day), ("from Monday", day - 1)}
            found |= {("from Sunday", day % 7), ("quarter", (reading["month"] + 2) // 3)}
    return found


@functools.lru_cache(256)
def _partial_times(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_PARTIAL.findall(text)))


@functools.lru_cache(4096)
def _read(text: str, day_first: bool) -> Reading:
    """Returns the units that a text gives for a time, or none if it cannot be parsed."""
    if re.fullmatch(EPOCH, text):
        text = datetime.datetime.fromtimestamp(int(text[:10]), datetime.UTC).isoformat()
    day_first = day_first and not text[:4].isdigit()
    try:
        a, b = (
            dateutil.parser.parse(text, default=default, dayfirst=day_first, tzinfos=_offset)
            for default in _DEFAULTS
        )
        reading = {
            unit: getattr(a, unit) for unit in _UNITS if getattr(a, unit) == getattr(b, unit)
        }
        return reading | ({"instant": a.timestamp()} if a == b and a.tzinfo else {})
    except (ValueError, OverflowError):
        return {}


def _offset(name: str | None, seconds: int | None) -> int | None:
    """Returns a zone's offset only if the text gives it, since zone names are ambiguous."""
    return seconds


def _undecided(time: Reading, other: Reading) -> list[float | None]:
    """Returns the units of `time` that must stay the same, where `other` is only part of a date.

    "30 June" is passed once in every year, so the year must. "2031" may be the readable part of any
    day in that year, so during that year the day must.
    """
    if "year" not in other:
        return [time.get("year")] if "month" in other else []
    is_within = "day" not in other and _compare(time, other)[0] == 0
    return [time.get(unit) for unit in ("month", "day")] if is_within else []


def _compare(a: Reading, b: Reading) -> list[int]:
    """Returns the sign of a - b in the units that both give, and as instants if both are."""
    signs = []
    for units in (_UNITS, ("instant",)):
        first, second = ([x[unit] for unit in units if unit in a and unit in b] for x in (a, b))
        signs.append((first > second) - (first < second))
    return signs
