"""The web `search` tool, over any engine. Results are terse: no addresses, and short snippets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from grpo_jax.text import clip
from grpo_jax.tools.calls import ToolError
from grpo_jax.tools.email_index import split_words
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool
from grpo_jax.types import InputError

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
