"""Finds HotpotQA's files, and reads their questions, and their Wikipedia paragraphs as pages."""

import hashlib
import html
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import pydantic

from grpo_jax.tasks import mail_files
from grpo_jax.tasks.checked_records import read_checked
from grpo_jax.tools.web import Page
from grpo_jax.types import InputError


@dataclass(frozen=True)
class Question:
    file: str
    question: str
    answer: str
    titles: tuple[str, ...]  # Of the pages that hold the answer.
    support: str  # The sentences there that do, the one with the answer first.


def _paired(left: str, right: str) -> pydantic.BeforeValidator:
    """Hugging Face's copy has two lists side by side, where the original has a list of pairs."""

    def pair(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        lefts, rights = value.get(left), value.get(right)
        if not (isinstance(lefts, list) and isinstance(rights, list)):
            raise ValueError(f"the lists {left!r} and {right!r} are needed")
        if len(lefts) != len(rights):
            raise ValueError(f"{left!r} has {len(lefts)} items, but {right!r} has {len(rights)}")
        return list(zip(lefts, rights, strict=True))

    return pydantic.BeforeValidator(pair)


class _Row(pydantic.BaseModel):
    context: Annotated[list[tuple[str, list[str]]], _paired("title", "sentences")]


class _AnsweredRow(_Row):
    question: str = pydantic.Field(pattern=r"\S")
    answer: str = pydantic.Field(pattern=r"\S")
    supporting_facts: Annotated[
        list[tuple[str, int]], pydantic.Field(min_length=1), _paired("title", "sent_id")
    ]


def locate(path: str) -> list[Path]:
    """The file that `path` is, or the JSON files that it holds."""
    source = Path(path).expanduser()
    if path and source.is_file():
        return [source]
    held = sorted(source.glob("[!.]*")) if path else []
    if files := [file for file in held if file.suffix.lower() in (".json", ".jsonl")]:
        return files
    raise InputError(f"There is no HotpotQA at {path!r}. Give a JSON file, or a folder of them.")


def fingerprint(files: Sequence[Path]) -> str:
    return hashlib.sha256("".join(map(mail_files.fingerprint, files)).encode()).hexdigest()[:16]


def read_pages(files: Sequence[Path]) -> list[Page]:
    """One page for each title, in the order of the titles."""
    texts: dict[str, str] = {}
    for file in files:
        for row in read_checked(file, _Row):
            for title, sentences in row.context:
                if (title := _tidy(title)) and (text := _tidy(" ".join(sentences))):
                    texts.setdefault(title, text)
    if not texts:
        raise InputError(f"There is no paragraph in {', '.join(map(str, files))}.")
    return [
        Page(title, f"https://en.wikipedia.org/wiki/{quote(title.replace(' ', '_'))}", text)
        for title, text in sorted(texts.items())
    ]


def read_questions(files: Sequence[Path]) -> Iterator[Question]:
    for file in files:
        for row in read_checked(file, _AnsweredRow):
            pages, answer, facts = dict(row.context), _tidy(row.answer), row.supporting_facts
            titles = tuple(dict.fromkeys(_tidy(title) for title, _ in facts))
            # Some facts point past the end of their page, or at a page that the row lacks.
            found = (_tidy(s) for title, n in facts for s in pages.get(title, [])[n : n + 1])
            support = " ".join(sorted(found, key=lambda sentence: answer not in sentence))
            yield Question(file.name, _tidy(row.question), answer, titles, support)


def _tidy(text: str) -> str:
    whole = html.unescape(text).encode(errors="replace").decode()  # No half of a surrogate pair.
    return " ".join(unicodedata.normalize("NFC", whole).split())
