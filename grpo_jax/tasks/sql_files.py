"""Finds databases and questions at a path: a user's own, GeoQuery's or Spider's."""

import collections
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_jax.tasks import sql_geoquery
from grpo_jax.tasks.record_files import read_records, split_name
from grpo_jax.tools.sql_database import is_database
from grpo_jax.types import InputError

_QUESTION_ENDINGS = (".json", ".jsonl", ".csv", ".tsv")
_SPIDER_FILES = ("train_spider.json", "train_others.json", "dev.json")


@dataclass(frozen=True)
class Question:
    id: str  # Its file's name, and its place there.
    text: str
    sql: str
    shorter: list[str]  # Spellings to try in demonstrations. They may not mean the same.
    database: str  # Empty if the file does not say.
    split: str  # Likewise.


@dataclass(frozen=True)
class Source:
    question_files: tuple[Path, ...]
    databases: Mapping[str, Path]
    is_spider: bool = False

    def questions(self) -> Iterator[Question]:
        for file in self.question_files:
            split = self._split_of(file)
            for place, record in read_records(file, ["question"]):
                id = file.name + re.sub(r", line \d+(?=, item)", "", place.removeprefix(str(file)))
                if "sentences" in record:
                    for n, sentence in enumerate(sql_geoquery.expand(place, record), start=1):
                        shorter = sql_geoquery.shorter_spellings(sentence["sql"])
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


def locate(path: str) -> Source:
    """`path` is a folder, or a database or a file of questions within one."""
    given = Path(path).expanduser()
    if not path or not given.exists():
        raise InputError(f"There is nothing at {path!r}. Give a SQLite file and its questions.")
    folder = given if given.is_dir() else given.parent
    files = sorted(file for file in folder.glob("[!.~]*") if file.is_file())
    nested = [file for file in sorted(folder.glob("database/*/*")) if file.stem == file.parent.name]
    is_spider = bool(nested) and (folder / "tables.json").exists()

    databases = [file for file in [*files, *nested] if is_database(file)]
    questions = [file for file in files if file.suffix.lower() in _QUESTION_ENDINGS]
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
        endings = ", ".join(_QUESTION_ENDINGS)
        raise InputError(f"{folder} holds no questions. Put them in a file ending in {endings}.")
    name, count = collections.Counter(file.stem for file in databases).most_common(1)[0]
    if count > 1:
        raise InputError(f"{folder} holds {count} databases called {name}. Give the path of one.")
    return Source(tuple(questions), {file.stem: file for file in databases}, is_spider)


def _question(id: str, place: str, record: Mapping[str, Any], shorter: list[str]) -> Question:
    def text(*names: str) -> str:
        values = (record.get(name) for name in names)
        return next((str(value).strip() for value in values if isinstance(value, str | int)), "")

    question, sql = text("question"), text("sql", "query")
    if not question or not sql:
        raise InputError(f"{place}: there is no text under {'sql' if question else 'question'!r}.")
    split = split_name(place, record.get("split"))
    return Question(id, question, sql, shorter, text("database", "db_id"), split)
