"""Finds the values in a message that a later call could copy, and says where each one stands.

A value's place is described by its sources, from the most general to the most specific. In a result
these are its field's name and its path. In prose they are its shape, such as `#A9`, with its length
and its neighbours. A source is kept only as a hash, since a key that looks like a field's name may
be someone's data.
"""

import ast
import functools
import json
import re
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from grpo_jax.reuse.prompt_values import split_prompt

_MAX_VALUES = 400  # In one message.
_MAX_VALUE_LENGTH = 120
_MAX_TEXT_LENGTH = 20_000  # Prose is read up to here.
_MAX_LITERAL_LENGTH = 100_000
_MAX_DEPTH = 8
_WORD_BUCKETS = 1024  # A neighbouring word is hashed so coarsely that it cannot be recovered.
_CACHED_MESSAGES = 1024

_LETTER = r"[^\W\u2e80-\ud7ff]"  # Chinese, Japanese and Korean put no space around an id.
_TOKEN = re.compile(rf"#?{_LETTER}+(?:(?:://|[.@+\-/:]){_LETTER}+)*|\S")
_QUOTED = re.compile(
    r"(?<!\w)[\"'\u201c\u2018`]([^\"'\u201d\u2019`\n]{2,80})[\"'\u201d\u2019`](?!\w)"
)
_ALPHANUMERIC = re.compile(r"[^\W_]+")
_FIELD_NAME = re.compile(r"[a-z_][A-Za-z_]*\d?|[A-Z][A-Za-z]*")
_LINE = re.compile(r"\s*(-\s+)?(?:([A-Za-z_][\w ]{0,40}):\s+)?(.*?)\s*", re.DOTALL)


class Found(NamedTuple):
    """Holds one occurrence of a value.

    Attributes:
      text: the value as `as_text` writes it.
      sources: the hashes of its sources, the most general first.
      record: the position of each list item or object that encloses it, outermost first.
      position: its position among the tokens of prose, or among its siblings in a result.
      words: its stemmed words, by which a person may mention it.
    """

    text: str
    sources: tuple[int, ...]
    record: tuple[int, ...]
    position: int
    words: tuple[str, ...]


def hashed(*parts: object) -> int:
    """Returns a 32-bit hash of strings and numbers, which is the same in every process."""
    return zlib.crc32(ascii(parts).encode())


def as_text(value: Any) -> str:
    """Returns a JSON value in the form in which values are compared: 42 and "42" are the same."""
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def stems(text: str) -> tuple[str, ...]:
    """Returns a text's words in lower case, cut so that most forms of a word are equal."""
    words = _ALPHANUMERIC.findall(text[:_MAX_TEXT_LENGTH].casefold())
    return tuple(word.removesuffix("s")[:6] if word.isalpha() else word for word in words)


@functools.lru_cache(_CACHED_MESSAGES)
def vocabulary(text: str) -> frozenset[str]:
    """Returns the set of a message's `stems`."""
    return frozenset(stems(text))


@functools.lru_cache(_CACHED_MESSAGES)
def in_user_message(text: str) -> tuple[Found, ...]:
    """Returns the ids, numbers, names and quoted phrases in a user's message."""
    return tuple(islice(_in_prose("", text), _MAX_VALUES))


@functools.lru_cache(_CACHED_MESSAGES)
def in_system_prompt(text: str) -> tuple[Found, ...]:
    """Returns a system prompt's ids and addresses. Each is known by its place among them."""
    spans = enumerate(split_prompt(text)[1])
    return tuple(_found(s.text, (hashed("prompt", i),), (), i) for i, s in spans if not s.is_time)


@functools.lru_cache(_CACHED_MESSAGES)
def in_result(tool: str, text: str) -> tuple[Found, ...]:
    """Returns the values in a tool's result: JSON, a Python literal, or lines of text."""
    data = _parsed(text)
    found = _in_lines(tool, text) if data is None else _in_data(tool, data, (), ())
    return tuple(islice((f for f in found if f.text), _MAX_VALUES))


def kind_of_error(text: str) -> int:
    """Returns a coarse hash of an error's first plain words, which tells an outage from a miss."""
    words = [word for word in text[:_MAX_VALUE_LENGTH].split() if word.strip(":.,").isalpha()]
    return hashed(*words[:3]) % _WORD_BUCKETS


def clear_caches() -> None:
    """Drops the text that this module keeps in RAM."""
    for cache in (vocabulary, in_user_message, in_system_prompt, in_result):
        cache.cache_clear()


def _found(text: str, sources: tuple[int, ...], record: tuple[int, ...], position: int) -> Found:
    return Found(text, sources, record, position, stems(text))


def _parsed(text: str) -> Any:
    """Returns a result's data, or None if it is neither JSON nor a printed list or dict."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        if not text.startswith(("[", "{")) or len(text) > _MAX_LITERAL_LENGTH:
            return None
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def _is_copyable(data: Any) -> bool:
    return type(data) is int or (type(data) is str and len(data) <= _MAX_VALUE_LENGTH)


def _in_data(
    tool: str, data: Any, path: tuple[str, ...], record: tuple[int, ...], position: int = 0
) -> Iterator[Found]:
    """Yields the leaves of JSON data. A list's indices, and keys that are data, are wildcards."""

    def at(value: Any, *end: str) -> Found:
        field = next((key for key in reversed(path) if key != "*"), tool)
        sources = hashed("field", field, *end), hashed("path", tool, *path, *end)
        return _found(as_text(value), sources, record, position)

    if _is_copyable(data):
        yield at(data)
    elif len(path) >= _MAX_DEPTH:
        return
    elif isinstance(data, list | tuple):
        if 1 < len(data) <= 20 and all(map(_is_copyable, data)):
            yield at(data, "whole list")
        for i, item in enumerate(data):
            yield from _in_data(tool, item, (*path, "*"), (*record, i), i)
    elif isinstance(data, dict):
        is_table = _is_keyed_by_data(data)
        for i, (key, item) in enumerate(data.items()):
            if is_table and _is_copyable(key):
                yield at(key, "key")._replace(record=(*record, i), position=i)
            is_own_record = is_table or isinstance(item, dict | list | tuple)
            inner = (*record, i) if is_own_record else record
            step = "*" if is_table else str(key)
            yield from _in_data(tool, item, (*path, step), inner, record[-1] if record else 0)


def _is_keyed_by_data(data: dict[Any, Any]) -> bool:
    """Returns whether an object's keys are data, as in `{"card_9513926": {...}}`."""
    fields = sum(isinstance(key, str) and bool(_FIELD_NAME.fullmatch(key)) for key in data)
    layouts = {tuple(item) if isinstance(item, dict) else None for item in data.values()}
    has_like_rows = len(data) > 2 and len(layouts) == 1 and None not in layouts
    return has_like_rows or fields < 0.7 * len(data)


def _in_lines(tool: str, text: str) -> Iterator[Found]:
    """Yields the value of each line, as in YAML or a plain list, and then the ids within them."""
    lines, item = text[:_MAX_TEXT_LENGTH].strip().splitlines(), 0
    for line in lines:
        dash, label, value = _LINE.fullmatch(line[: 2 * _MAX_VALUE_LENGTH]).groups()  # type: ignore[union-attr]
        item += bool(dash or not label)
        if len(line) <= _MAX_VALUE_LENGTH:
            place = label or ("line" if dash or len(lines) > 1 else "whole")
            sources = hashed("field", label or tool), hashed("line", tool, place)
            yield _found(value.strip("'\""), sources, (item,), item - 1)
    if " " in text:
        yield from (found for found in _in_prose(tool, text) if not found.text.isalpha())


def _in_prose(speaker: str, text: str) -> Iterator[Found]:
    """Yields each token that is no plain word, each run of capitalised words, and each quote."""
    text = text[:_MAX_TEXT_LENGTH]
    matches = list(_TOKEN.finditer(text))
    shapes = [_shape(match[0]) for match in matches]
    # A plain word stands for itself beside a value. Any other token is known by its shape.
    marks = [
        hashed(match[0]) % _WORD_BUCKETS if shape == "a" else shape
        for match, shape in zip(matches, shapes, strict=True)
    ]
    marks = ["", *marks, ""]

    def span(first: int, last: int, shape: str) -> Found:
        value = text[matches[first].start() : matches[last].end()]
        length = min(len(value), 40) if "a" not in shape else 0
        before, after = marks[first], marks[last + 2]
        contexts = ((), (length,), (before, None), (None, after), (before, after))
        return _found(value, tuple(hashed(speaker, shape, *c) for c in contexts), (), first)

    run = 0
    for i, (match, shape) in enumerate(zip(matches, shapes, strict=True)):
        if (shape != "a" and 1 < len(match[0]) <= _MAX_VALUE_LENGTH) or shape == "9":
            yield span(i, i, shape)
        run = run + 1 if shape == "Aa" else 0
        if 1 < run <= 5 and shapes[i + 1 : i + 2] != ["Aa"]:
            yield span(i - run + 1, i, "Aa Aa")
    for quote in _QUOTED.finditer(text):
        yield _found(quote[1], (hashed(speaker, "quoted"),), (), 0)


def _shape(token: str) -> str:
    """Returns a token with a class in place of each run of letters and digits: `a_a_9`."""

    def of_run(run: re.Match[str]) -> str:
        if run[0].isdigit():
            return "9"
        if run[0].isalpha():
            return "A" if run[0].isupper() else "Aa" if run[0][0].isupper() else "a"
        return "X" if run[0].isupper() else "x"

    return "address" if "@" in token[1:] else _ALPHANUMERIC.sub(of_run, token)
