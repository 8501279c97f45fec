"""Reads ProductQA: a folder for each category, with `metadata.json` and `qa.jsonl`."""

import contextlib
import html
import re
import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pydantic

from grpo_jax.tasks.checked_records import read_checked
from grpo_jax.tools.products import KEY, NOTHING, TABLE
from grpo_jax.types import InputError

QUESTIONS, PRODUCTS = "qa.jsonl", "metadata.json"

Products = Mapping[str, Mapping[str, str]]  # By asin, and then by column.

_SELECT = re.compile(r"^\s*SELECT\s+\w+\s+FROM\s+\S+?(\s+|;|$)", re.IGNORECASE)
_Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]
_METADATA = pydantic.TypeAdapter(dict[str, dict[str, str | int | float | None]])


@dataclass(frozen=True)
class Question:
    asin: str
    question: str
    answers: tuple[str, ...]  # For a search, every product that fits.
    explanation: str
    knowledge: str
    sql: str  # Empty unless it is a search.


class _Match(pydantic.BaseModel):
    asin: _Text


class _Extra(pydantic.BaseModel):
    knowledge: str = ""
    sql: str = ""


class _Row(pydantic.BaseModel):
    asin: _Text
    question: _Text
    short_answer: _Text | list[_Match]
    long_answer: str = ""
    extra_data: _Extra | None = None


def locate(path: str) -> list[Path]:
    """The folders of the categories, at or below `path`."""
    root = Path(path).expanduser()
    files = (file for depth in range(3) for file in root.glob("*/" * depth + QUESTIONS))
    if not (folders := sorted(file.parent for file in files) if path else []):
        raise InputError(f"There is no ProductQA at {path!r}: no folder there has a {QUESTIONS}.")
    if len({folder.name for folder in folders}) < len(folders):
        raise InputError(f"Two categories in {path} have the same name.")
    return folders


def read_questions(folder: Path) -> Iterator[Question]:
    for row in read_checked(folder / QUESTIONS, _Row):
        given, extra = row.short_answer, row.extra_data or _Extra()
        answers = (given,) if isinstance(given, str) else tuple(m.asin for m in given) or (NOTHING,)
        yield Question(row.asin, row.question, answers, row.long_answer, extra.knowledge, extra.sql)


def read_products(folder: Path) -> Products:
    file = folder / PRODUCTS
    try:
        products = _METADATA.validate_json(file.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except pydantic.ValidationError as invalid:
        reason = invalid.errors()[0]["msg"]
        raise InputError(f"{file} must map each asin to its features: {reason}.") from None
    return {
        asin: {_column(name): html.unescape(str(x)) for name, x in found.items() if x is not None}
        for asin, found in products.items()
    }


def write_table(file: Path, products: Products) -> None:
    """Numbers are published as text, and the gold queries ignore case, as MySQL does."""
    names = list(
        dict.fromkeys(name for found in products.values() for name in found if name != KEY)
    )
    columns = [f"{KEY} TEXT", *(f'"{name}" NUMERIC COLLATE NOCASE' for name in names)]
    rows = [(asin, *map(found.get, names)) for asin, found in products.items()]
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        database.execute(f"CREATE TABLE {TABLE} ({', '.join(columns)})")
        database.executemany(f"INSERT INTO {TABLE} VALUES ({', '.join('?' * len(columns))})", rows)


def clauses_of(sql: str) -> str:
    """What `search` takes for a gold query: no SELECT or LIMIT 1, and standard quotes."""
    rest = re.sub(r"(?i)\s*(LIMIT 1)?\s*;?\s*$", "", _SELECT.sub("", sql), count=1)
    rest = re.sub(r"(?i)\bFROM\s+(`[^`]*`|\w+)", f"FROM {TABLE}", rest)
    return re.sub(r'"([^"]*)"', lambda text: "'" + text[1].replace("'", "''") + "'", rest)


def _column(name: str) -> str:
    return "_".join(re.findall(r"\w+", name.lower())) or "_"
