"""Finds databases and their questions (a user's own, GeoQuery's or Spider's), and makes some up.

A user's question has `question`, `sql` or `query`, and perhaps `database` (the file's name without
its ending) and `split`. Beside other files, one called `validation` or `test` gives that split.
GeoQuery has families of sentences over one query, with variables for the values. Spider has
`tables.json`, `database/NAME/NAME.sqlite` and `dev.json`, which is the test if there are training
files.
"""

import collections
import contextlib
import random
import re
import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_jax.data.records import TEXT_ENDINGS, read_records, split_name, write_json_lines
from grpo_jax.tasks.suite import existing
from grpo_jax.tools.sql import is_database
from grpo_jax.types import InputError

# For respelling GeoQuery's queries.
_STRING = re.compile(r"('(?:[^']|'')*')")
_TABLE_ALIAS = r"\w+alias\d+"
_KEYWORDS = re.compile(
    r"\b(select|distinct|from|where|and|or|not|in|as|on|left|outer|join|group|order|by|having|"
    r"desc|limit|all|count|max|min|sum|avg)\b"
)

_SPIDER_FILES = ("train_spider.json", "train_others.json", "dev.json")

# The values of the sample database.
_TOWNS = ("Ashby", "Brook", "Corve", "Dunmere", "Elwick")
_SHOPS = tuple(
    f"{colour} {animal}"
    for colour in ("Red", "Blue", "Gold", "Grey")
    for animal in ("Fox", "Owl", "Elk", "Hen", "Ram")
)
_ABOUT_A_SHOP = {
    "Where is {}?": "SELECT town FROM shop WHERE name = '{}'",
    "How many people work at {}?": "SELECT staff FROM shop WHERE name = '{}'",
    "Which county is {} in?": (
        "SELECT county FROM town JOIN shop ON town.name = shop.town WHERE shop.name = '{}'"
    ),
}
_ABOUT_A_TOWN = {
    "How many shops has {}?": "SELECT count(*) FROM shop WHERE town = '{}'",
    "List the shops of {}, largest first.": (
        "SELECT name FROM shop WHERE town = '{}' ORDER BY staff DESC"
    ),
}


@dataclass(frozen=True)
class SqlQuestion:
    """One question, with the query that answers it."""

    id: str  # Its file's name, and its place there.
    text: str
    sql: str
    shorter: list[str]  # Spellings to try in demonstrations. They may not mean the same.
    database: str  # Empty if the file does not say.
    split: str  # Likewise.


@dataclass(frozen=True)
class SqlSource:
    """The files of questions and the databases, by name, that a path holds."""

    question_files: tuple[Path, ...]
    databases: Mapping[str, Path]
    is_spider: bool = False

    def questions(self) -> Iterator[SqlQuestion]:
        """Yields the questions of every file."""
        for file in self.question_files:
            split = self._split_of(file)
            for place, record in read_records(file, ["question"]):
                id = file.name + re.sub(r", line \d+(?=, item)", "", place.removeprefix(str(file)))
                if "sentences" in record:
                    for n, sentence in enumerate(_expand(place, record), start=1):
                        shorter = _shorter_spellings(sentence["sql"])
                        yield _question(f"{id}.{n}", place, sentence, shorter)
                else:
                    named = {"split": record.get("split") or split}
                    yield _question(id, place, record | named, [])

    def _split_of(self, file: Path) -> str:
        if len(self.question_files) == 1:  # It has to serve for every split.
            return ""
        if self.is_spider:  # Its test is its dev set.
            return "test" if file.name == "dev.json" else ""
        return file.stem.lower() if file.stem.lower() in ("validation", "test") else ""


def locate(path: str) -> SqlSource:
    """Returns the data at `path`: a folder, or a database or a file of questions within one."""
    given = existing(path, "nothing", "a SQLite file and its questions")
    folder = given if given.is_dir() else given.parent
    files = sorted(file for file in folder.glob("[!.~]*") if file.is_file())
    nested = [file for file in sorted(folder.glob("database/*/*")) if file.stem == file.parent.name]
    is_spider = bool(nested) and (folder / "tables.json").exists()

    databases = [file for file in [*files, *nested] if is_database(file)]
    questions = [file for file in files if file.suffix.lower() in TEXT_ENDINGS]
    if is_spider:
        questions = [file for file in questions if file.name in _SPIDER_FILES]
    if is_database(given):
        databases = [given]
        questions = [file for file in questions if file.stem == given.stem] or questions
    elif given.is_file():
        questions = [given]

    if not databases:
        raise InputError(f"{folder} holds no SQLite file. Put the database beside its questions.")
    if not questions:
        endings = ", ".join(TEXT_ENDINGS)
        raise InputError(f"{folder} holds no questions. Put them in a file ending in {endings}.")
    name, count = collections.Counter(file.stem for file in databases).most_common(1)[0]
    if count > 1:
        raise InputError(f"{folder} holds {count} databases called {name}. Give the path of one.")
    return SqlSource(tuple(questions), {file.stem: file for file in databases}, is_spider)


def _question(id: str, place: str, record: Mapping[str, Any], shorter: list[str]) -> SqlQuestion:
    def text(*names: str) -> str:
        values = (record.get(name) for name in names)
        return next((str(value).strip() for value in values if isinstance(value, str | int)), "")

    question, sql = text("question"), text("sql", "query")
    if not question or not sql:
        raise InputError(f"{place}: there is no text under {'sql' if question else 'question'!r}.")
    split = split_name(place, record.get("split"))
    return SqlQuestion(id, question, sql, shorter, text("database", "db_id"), split)


def _expand(place: str, family: Mapping[str, Any]) -> list[dict[str, str]]:
    """Returns the question, sql and split of each sentence in a GeoQuery family."""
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


def _shorter_spellings(sql: str) -> list[str]:
    """Returns a query without its tables' long aliases, and with short ones, to save tokens."""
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
    """Fills in a query's values, in single quotes: SQLite takes double ones for a column first."""

    def fill(token: re.Match[str]) -> str:
        if token[1] is None:
            return _fill(token[0], values)
        return "'" + _fill(token[1], values).replace("'", "''") + "'"

    return re.sub(r'"([^"]*)"|\w+', fill, sql)


def write_sample_database(folder: Path, seed: int) -> None:
    """Writes `shops.sqlite` and `shops.jsonl`."""
    rng = random.Random(seed)
    towns = [(town, rng.choice(["North", "South", "West"])) for town in _TOWNS]
    shops = zip(_SHOPS, _TOWNS * 4, rng.sample(range(2, 90), len(_SHOPS)), strict=True)
    with contextlib.closing(sqlite3.connect(folder / "shops.sqlite")) as database, database:
        database.execute("CREATE TABLE town (name TEXT PRIMARY KEY, county TEXT)")
        database.execute("CREATE TABLE shop (name TEXT, town TEXT REFERENCES town, staff INTEGER)")
        database.executemany("INSERT INTO town VALUES (?, ?)", towns)
        database.executemany("INSERT INTO shop VALUES (?, ?, ?)", shops)
    rows = [
        {"question": question.format(name), "sql": sql.format(name)}
        for names, templates in ((_SHOPS, _ABOUT_A_SHOP), (_TOWNS, _ABOUT_A_TOWN))
        for name in names
        for question, sql in templates.items()
    ]
    write_json_lines(folder / "shops.jsonl", rows)
