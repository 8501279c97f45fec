"""The web `search` tool, over any engine. Results are terse: no addresses, and short snippets."""

import contextlib
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from grpo_jax.tasks.enron.mailbox import split_words
from grpo_jax.text import clip
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool, ToolError
from grpo_jax.types import InputError

# MERGED: The web `search` tool, over any engine. Results are terse: no addresses, and short snippets.

_TITLE_CHARS = 80
_LAST_PAGE = 10
_SEPARATOR = " | "


@dataclass(frozen=True)
class Page:
    title: str
    url: str
    text: str


class SearchOutage(RuntimeError):
    """The search did not happen, which is not the same as finding nothing."""


class SearchEngine(Protocol):
    def search(self, words: str, count: int, skip: int = 0) -> Sequence[Page]:
        """Up to `count` pages after the best `skip`. May raise `SearchOutage`."""


@dataclass(frozen=True)
class WebTools:
    """The docstring of `search` is what the model is told."""

    engine: SearchEngine
    max_hits: int = 3
    snippet_chars: int = 240

    def __post_init__(self) -> None:
        if min(self.max_hits, self.snippet_chars) < 1:
            raise InputError("max_hits and snippet_chars must be at least 1.")

    def environment(self, instructions: str = "") -> FunctionEnvironment:
        return FunctionEnvironment([FunctionTool(self.search, replayable=True)], instructions)

    def search(self, words: str, page: int = 1) -> str:
        """Search the web."""
        if not split_words(words):
            raise ToolError("give words")
        if not 1 <= page <= _LAST_PAGE:
            raise ToolError(f"page must be from 1 to {_LAST_PAGE}")
        try:
            hits = self.engine.search(words, self.max_hits, (page - 1) * self.max_hits)
        except SearchOutage:
            raise ToolError("web search is down") from None
        lines = [
            f"{show_title(hit.title)}{_SEPARATOR}{clip(hit.text, self.snippet_chars)}"
            for hit in hits
        ]
        return "\n".join(lines) or "No page found."


def show_title(title: str) -> str:
    return clip(title.replace("|", "/"), _TITLE_CHARS)


def parse_hits(result: str) -> list[tuple[str, str]]:
    """The title and the snippet of each page in a result of `search`."""
    parts = (line.partition(_SEPARATOR) for line in result.split("\n"))
    return [(title, snippet) for title, separator, snippet in parts if separator]


# MERGED: An offline web: one SQLite file of pages, searched in process or served by SearXNG.

# The ranking is stored with the table, so that a server needs only `ORDER BY rank`.
_SCHEMA = """
CREATE VIRTUAL TABLE pages USING fts5(title, url UNINDEXED, content, tokenize='porter unicode61');
INSERT INTO pages (pages, rank) VALUES ('rank', 'bm25(10.0, 0.0, 1.0)');
"""
_SEARCH = "SELECT title, url, content FROM pages WHERE pages MATCH ? ORDER BY rank LIMIT ? OFFSET ?"


def write_pages(file: Path, pages: Iterable[Page]) -> None:
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        database.executescript(_SCHEMA)
        rows = ((page.title, page.url, page.text) for page in pages)
        database.executemany("INSERT INTO pages VALUES (?, ?, ?)", rows)


class PageIndex:
    """A `SearchEngine` over what `write_pages` wrote. Threads may share it."""

    def __init__(self, file: Path) -> None:
        self.file = file.resolve()

    def search(
        self, words: str, count: int, skip: int = 0, *, in_title: bool = False
    ) -> list[Page]:
        """Pages that hold every word, the most relevant first."""
        # A piece such as "O'Neil" is a phrase, as in the query of third_party/searxng.
        pieces = (" ".join(split_words(piece)) for piece in words.split())
        expression = " ".join(f'"{piece}"' for piece in pieces if piece)
        if not expression:
            return []
        if in_title:
            expression = f"title : ({expression})"
        try:
            address = f"{self.file.as_uri()}?mode=ro&immutable=1"
            with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
                return [Page(*row) for row in database.execute(_SEARCH, (expression, count, skip))]
        except sqlite3.Error as error:
            raise SearchOutage(f"Cannot search {self.file}: {error}.") from None
