"""GeoQuery's format: families of sentences over one query, with variables for the values."""

import re
from collections.abc import Mapping
from typing import Any

from grpo_jax.types import InputError

_STRING = re.compile(r"('(?:[^']|'')*')")
_TABLE_ALIAS = r"\w+alias\d+"
_KEYWORDS = re.compile(
    r"\b(select|distinct|from|where|and|or|not|in|as|on|left|outer|join|group|order|by|having|"
    r"desc|limit|all|count|max|min|sum|avg)\b"
)


def expand(place: str, family: Mapping[str, Any]) -> list[dict[str, str]]:
    """The question, sql and split of each sentence, with its values in place."""
    try:
        examples = {variable["name"]: variable["example"] for variable in family["variables"]}
        expanded = []
        for sentence in family["sentences"]:
            values = examples | {k: v for k, v in sentence["variables"].items() if v}
            question, sql = _fill(sentence["text"], values), _fill_query(family["sql"][0], values)
            expanded.append({"question": question, "sql": sql, "split": sentence["question-split"]})
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{place}: not a family in GeoQuery's format ({error!r}).") from None
    return expanded


def shorter_spellings(sql: str) -> list[str]:
    """Without the tables' aliases, and then with short ones. They take most of a query's tokens."""
    numbers = {a: i for i, a in enumerate(dict.fromkeys(re.findall(_TABLE_ALIAS, sql)), start=1)}

    def without_aliases(code: str) -> str:
        return re.sub(rf" AS {_TABLE_ALIAS}|{_TABLE_ALIAS}\.", "", code)

    def short_aliases(code: str) -> str:
        return re.sub(_TABLE_ALIAS, lambda alias: f"t{numbers[alias[0]]}", code)

    parts = _STRING.split(sql.rstrip("; "))
    return [
        "".join(part if i % 2 else _tidy(shorten(part)) for i, part in enumerate(parts))
        for shorten in (without_aliases, short_aliases)
    ]


def _tidy(code: str) -> str:
    code = _KEYWORDS.sub(lambda word: word[0].upper(), code.lower())
    return re.sub(r"(?<=\() | (?=[),])", "", code)


def _fill(text: str, values: Mapping[str, str]) -> str:
    return re.sub(r"\w+", lambda word: values.get(word[0], word[0]), text)


def _fill_query(sql: str, values: Mapping[str, str]) -> str:
    """Strings go in single quotes: in double ones, SQLite would first look for such a column."""

    def fill(token: re.Match[str]) -> str:
        if token[1] is None:
            return _fill(token[0], values)
        return "'" + _fill(token[1], values).replace("'", "''") + "'"

    return re.sub(r'"([^"]*)"|\w+', fill, sql)
