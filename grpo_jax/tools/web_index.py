"""An offline web: one SQLite file of pages, searched in process or served by SearXNG."""

import contextlib
import sqlite3
from collections.abc import Iterable
from pathlib import Path

from grpo_jax.tools.email_index import split_words
from grpo_jax.tools.web import Page, SearchOutage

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
