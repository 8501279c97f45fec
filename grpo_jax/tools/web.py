"""Offers the web `search` tool over any engine, and an offline engine in one SQLite file.

Results are terse: they have no addresses, and short snippets. SearXNG can serve the same file.
"""

import contextlib
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from grpo_jax.text import clip, split_words
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool, ToolError
from grpo_jax.types import InputError

_TITLE_CHARS = 80
_LAST_PAGE = 10
_SEPARATOR = " | "

# The ranking is stored with the table, so that a server needs only `ORDER BY rank`.
_SCHEMA = """
CREATE VIRTUAL TABLE pages USING fts5(title, url UNINDEXED, content, tokenize='porter unicode61');
INSERT INTO pages (pages, rank) VALUES ('rank', 'bm25(10.0, 0.0, 1.0)');
"""
_SEARCH = "SELECT title, url, content FROM pages WHERE pages MATCH ? ORDER BY rank LIMIT ? OFFSET ?"


@dataclass(frozen=True)
class Page:
    """Holds a search result or a stored page."""

    title: str
    url: str
    text: str


class SearchOutage(RuntimeError):
    """Reports that a search did not happen, which is not the same as finding nothing."""


class SearchEngine(Protocol):
    """Finds pages by their words."""

    def search(self, words: str, count: int, skip: int = 0) -> Sequence[Page]:
        """Returns up to `count` pages after the best `skip`. May raise `SearchOutage`."""


@dataclass(frozen=True)
class WebTools:
    """Offers an engine as the tool `search`, whose docstring is what the model is told."""

    engine: SearchEngine
    max_hits: int = 3
    snippet_chars: int = 240

    def __post_init__(self) -> None:
        if min(self.max_hits, self.snippet_chars) < 1:
            raise InputError("max_hits and snippet_chars must be at least 1.")

    def environment(self, instructions: str = "") -> FunctionEnvironment:
        """Returns an environment with `search` as its only tool."""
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
    """Returns a title as a result shows it: short, on one line and without the separator."""
    return clip(title.replace("|", "/"), _TITLE_CHARS)


def parse_hits(result: str) -> list[tuple[str, str]]:
    """Returns the title and the snippet of each page in a result of `search`."""
    parts = (line.partition(_SEPARATOR) for line in result.split("\n"))
    return [(title, snippet) for title, separator, snippet in parts if separator]


def write_pages(file: Path, pages: Iterable[Page]) -> None:
    """Writes the pages to a new full-text index, which `PageIndex` searches."""
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        database.executescript(_SCHEMA)
        rows = ((page.title, page.url, page.text) for page in pages)
        database.executemany("INSERT INTO pages VALUES (?, ?, ?)", rows)


class PageIndex:
    """Searches the file that `write_pages` wrote. Threads may share it."""

    def __init__(self, file: Path) -> None:
        self.file = file.resolve()

    def search(
        self, words: str, count: int, skip: int = 0, *, in_title: bool = False
    ) -> list[Page]:
        """Returns the pages that hold every word, with the most relevant first."""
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
