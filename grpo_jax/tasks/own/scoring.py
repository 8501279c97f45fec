"""Scores an answer by how well it matches a reference.

Words are compared after NFKC normalisation, without case or punctuation, and numbers by their exact
value:

    Same                            Different
    1,250 and 1250; 12.50 and 12.5  1,25 and 125 or 1.25, since a comma only groups digits
    -$5, $-5 and ($5)               -5 and 5
    $5 and 5; 50% and 50            $5 and €5; 50% and 0.5
    3/4 and ¾                       3/4 and 3-4
    **José**. and josé              007 and 7; 1.2.10 and 1.2.1; C++ and C#

Where 3.10 is a version and not a number, write a reward.
"""

import re
import unicodedata
from collections import Counter
from decimal import Decimal
from typing import Any, NamedTuple

from grpo_jax.types import Task, Trajectory, Verdict

LOST_STATE = ""  # In place of the final state's JSON, if a tool that hung took the state along.

_DASHES = dict.fromkeys(map(ord, "\u02d7\u2010\u2011\u2012\u2013\u2014\u2015\u2796"), "-")

# NFKC would run these into the digits before them, and make 5² into 52.
_POWER = re.compile("[\u00b2\u00b3\u00b9\u2070\u2074-\u207b]+")
_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_THOUSANDS_MARK = re.compile(r"(?<=\d)[\u00a0\u2009\u202f'\u2019](?=\d{3}(?!\d))")
# Chinese and Japanese put no space between a word and a number.
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]+")
_QUOTIENT = re.compile(r"(?<![\d/])(\d+) ?/ ?(?=\d+(?![\d/]))")  # 3/4, but not 3/4/2016.
# Commas may group thousands, or lakhs. Anything else, such as 007, 1,25 or 1.2.10, is a word.
_NUMBER = re.compile(r"[-+]?(0|[1-9]\d*|[1-9]\d{0,2}(,\d\d)*(,\d{3})+|(?=\.))(\.\d+)?(e[-+]?\d+)?")


def _characters(*categories: str) -> str:
    """Returns the characters of these Unicode categories, for use between a pattern's brackets."""
    found = (c for c in map(chr, range(0x20000)) if unicodedata.category(c) in categories)
    return re.escape("".join(found))


_LETTER = rf"[\w{_characters('Mn', 'Mc')}]"  # `\w` alone drops the vowel signs of Indic scripts.
_CURRENCY = rf"[{_characters('Sc')}]"
_MINUS_BEFORE_CURRENCY = re.compile(rf"(?<![\w%])-([a-z]{{0,3}}{_CURRENCY} ?)(?=\.?\d)")
_DEBIT = re.compile(rf"\A\s*\(({_CURRENCY}) ?([\d.,]+)\)\s*\Z")  # ($5), as accounts write -$5.

_TOKEN = re.compile(
    rf"""
    (?:(?P<before>{_CURRENCY})\ ?)?
    (?P<number>(?:(?<![\w%])[-+])?(?:\d+|(?<![\w.])\.\d+)(?:[.,]\d+)*(?:e[-+]?\d{{1,3}}\b)?)
    (?:\ ?(?P<after>%|{_CURRENCY}(?!-?\.?\d)))?
    | {_LETTER}+(?:(?<=\d)[.,]\d+)*
    # The signs of C++, C#, A-, x < 5 and 2*3, but not Markdown's.
    | (?![|~])[{_characters("Sm")}^] | (?<=\w)[\#-](?!\w) | (?<=\d)\*(?=\d) | (?<=\d\ )\*(?=\ \d)
    """,
    re.VERBOSE,
)


class _Token(NamedTuple):
    value: str | Decimal
    unit: str = ""  # A number's currency sign or percent sign.


def verify_by_reference(task: Task, trajectory: Trajectory) -> Verdict:
    """Scores a finished episode by how well its answer matches the reference, and any other 0."""
    is_whole = trajectory.status == "answered" and trajectory.notes.get("state") != LOST_STATE
    score = matches_reference(trajectory.answer, task.reference) if is_whole else 0.0
    return Verdict(score == 1, score, None)


def matches_reference(answer: str, reference: Any) -> float:
    """Returns 1 for the same words and numbers in the same order, or else half their F1.

    Any of a list of references will do. A unit counts only where both sides give one.
    """
    if isinstance(reference, list):
        choices = (one for one in reference if one is not None and str(one).strip())
        return max((matches_reference(answer, one) for one in choices), default=0.0)
    given, wanted = _tokens(answer), _tokens(str(reference))
    is_same_text = _folded(answer).split() == _folded(str(reference)).split()
    if is_same_text or (len(given) == len(wanted) and all(map(_agree, given, wanted))):
        return 1.0
    shared = Counter(token.value for token in given) & Counter(token.value for token in wanted)
    return shared.total() / (len(given) + len(wanted))


def _agree(one: _Token, other: _Token) -> bool:
    return one.value == other.value and (one.unit == other.unit or not (one.unit and other.unit))


def _tokens(text: str) -> list[_Token]:
    text = _folded(_THOUSANDS_MARK.sub(",", text))
    text = re.sub(r"(?<![\w%)] )\u2212 ?|\u2212", "-", text).translate(_DASHES)
    text = _MINUS_BEFORE_CURRENCY.sub(r"\1-", _UNSPACED.sub(r" \g<0> ", text))
    text = _QUOTIENT.sub("\\1\u00f7", _DEBIT.sub(r"\1-\2", text))
    return [_token(found) for found in _TOKEN.finditer(text)] or [_Token(text.strip())]


def _token(found: re.Match[str]) -> _Token:
    if not (written := found["number"]):
        return _Token(found[0])
    value = Decimal(written.replace(",", "")) if _NUMBER.fullmatch(written) else written
    return _Token(value, found["before"] or found["after"] or "")


def _folded(text: str) -> str:
    """Returns text in NFKC and without case, with ASCII digits and no invisible characters."""
    text = _FRACTION.sub(r" \g<0>", _POWER.sub(r"^\g<0>", text))
    text = "".join(c for c in text if unicodedata.category(c) != "Cf")
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    text = text.replace("\u2044", "/").replace("\u066b", ".").replace("\u066c", ",")
    return re.sub(r"\d", lambda digit: str(int(digit[0])), text)
