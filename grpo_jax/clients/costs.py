"""Counts a model's calls, prices its tokens, and caches its replies so none is paid for twice."""

import asyncio
import contextlib
import json
import logging
import math
import sqlite3
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from grpo_jax.memory.database import Database, Format
from grpo_jax.memory.records import digest
from grpo_jax.records import from_data, to_data
from grpo_jax.types import (
    InputError,
    LanguageModel,
    Message,
    Options,
    ScoringModel,
    StoreUnavailable,
    Tool,
    Usage,
)

_FORMAT = Format(
    "cache of replies",
    version=1,
    schema=("CREATE TABLE replies (request TEXT PRIMARY KEY, reply TEXT NOT NULL)",),
    probe="SELECT reply FROM replies LIMIT 1",
)

_log = logging.getLogger(__name__)


class Metered:
    """Wraps a model, and counts its `calls` and the token `usages` of its replies."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self.calls = 0
        self.usages: list[Usage] = []  # One for each reply.

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        """Returns the model's next turn, and counts the call."""
        self.calls += 1
        reply = await self._model.complete(messages, tools, options)
        self.usages.append(reply.usage)
        return reply

    async def score(self, messages: Sequence[Message], continuations: Sequence[str]) -> list[float]:
        """Returns the model's score for each continuation, and counts the call."""
        assert isinstance(self._model, ScoringModel)
        self.calls += 1
        return await self._model.score(messages, continuations)


class Cached:
    """Wraps a model, and keeps its whole replies in an SQLite file.

    A cached reply reports the usage that it first had.

    Args:
      model: is asked on a miss.
      identity: JSON data with all that distinguishes this model from others that share the file.
      file: is created if it does not exist.
    """

    def __init__(self, model: LanguageModel, identity: Any, file: Path) -> None:
        self._model, self._identity = model, identity
        self._database = Database(file, _FORMAT)
        self.hits = 0

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        """Returns the cached turn, or asks the model. At temperature 0 the seed is ignored."""

        async def ask() -> Any:
            return to_data(await self._model.complete(messages, tools, options))

        seeded = options if options.temperature else replace(options, seed=0)
        request = list(map(to_data, (*messages, *tools, seeded)))
        return from_data(Message, await self._get(request, ask, _is_whole))

    async def score(self, messages: Sequence[Message], continuations: Sequence[str]) -> list[float]:
        """Returns the cached scores of the continuations, or asks the model."""
        model = self._model
        assert isinstance(model, ScoringModel)
        request = [*map(to_data, messages), list(continuations)]
        return await self._get(request, lambda: model.score(messages, continuations))

    async def _get(
        self, request: Any, ask: Callable[[], Awaitable[Any]], keep: Callable[[Any], bool] = bool
    ) -> Any:
        key = digest([self._identity, request])
        if rows := await self._run("SELECT reply FROM replies WHERE request = ?", key):
            self.hits += 1
            return json.loads(rows[0][0])
        reply = await ask()
        if keep(reply):
            await self._run("REPLACE INTO replies VALUES (?, ?)", key, json.dumps(reply))
        return reply

    async def _run(self, sql: str, *values: str) -> list[Any]:
        try:
            return await asyncio.to_thread(self._database.run, sql, *values)
        except (sqlite3.Error, StoreUnavailable) as error:  # A broken cache must not stop a run.
            _log.warning("The cache of replies failed: %s", error)
            return []


def _is_whole(data: Any) -> bool:
    """Returns whether a reply may be cached. An empty or cut one may be a server's brief fault."""
    reply = from_data(Message, data)
    return bool(reply.content.strip() or reply.tool_calls) and not reply.truncated


class Price(NamedTuple):
    """Holds the price of a million prompt tokens, and of a million completion tokens."""

    read: float
    written: float

    def of(self, usage: Usage) -> float:
        """Returns the cost of this usage."""
        return (self.read * usage.prompt_tokens + self.written * usage.completion_tokens) / 1e6


Prices = Mapping[str, Price]  # By model.


def read_price(text: str) -> Price:
    """Parses a price that is written as `INPUT,OUTPUT`."""
    with contextlib.suppress(ValueError):
        read, written = map(float, text.split(","))
        if 0 <= read < math.inf and 0 <= written < math.inf:
            return Price(read, written)
    raise InputError(f"A price is INPUT,OUTPUT for a million tokens, not {text!r}.")


def read_prices(given: Sequence[str]) -> Prices:
    """Parses prices that are each written as `MODEL=INPUT,OUTPUT`."""
    parts = [text.rpartition("=") for text in given]
    if not all(model for model, _, _ in parts):
        raise InputError("Give each price as MODEL=INPUT,OUTPUT.")
    return {model: read_price(price) for model, _, price in parts}
