"""Counts what a language model is asked for."""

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
from grpo_jax.types import InputError, LanguageModel, Message, Options, ScoringModel, Tool, Usage

# MERGED: Counts what a language model is asked for.


class Metered:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self.calls = 0
        self.usages: list[Usage] = []  # One for each reply.

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        self.calls += 1
        reply = await self._model.complete(messages, tools, options)
        self.usages.append(reply.usage)
        return reply

    async def score(self, messages: Sequence[Message], continuations: Sequence[str]) -> list[float]:
        assert isinstance(self._model, ScoringModel)
        self.calls += 1
        return await self._model.score(messages, continuations)


# MERGED: Keeps a model's replies on disk, so that nothing is paid for twice.

_FORMAT = Format(
    "cache of replies",
    version=1,
    schema=("CREATE TABLE replies (request TEXT PRIMARY KEY, reply TEXT NOT NULL)",),
    probe="SELECT reply FROM replies LIMIT 1",
)

_log = logging.getLogger(__name__)


class Cached:
    """`identity` is all that sets the model apart. A reply keeps the usage that it first had."""

    def __init__(self, model: LanguageModel, identity: Any, file: Path) -> None:
        self._model, self._identity = model, identity
        self._database = Database(file, _FORMAT)
        self.hits = 0

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        async def ask() -> Any:
            return to_data(await self._model.complete(messages, tools, options))

        seeded = options if options.temperature else replace(options, seed=0)
        request = list(map(to_data, (*messages, *tools, seeded)))
        return from_data(Message, await self._get(request, ask, _is_whole))

    async def score(self, messages: Sequence[Message], continuations: Sequence[str]) -> list[float]:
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
        except sqlite3.Error as error:  # A run must not end for want of its cache.
            _log.warning("The cache of replies failed: %s", error)
            return []


def _is_whole(data: Any) -> bool:
    """An empty or cut reply may be the server's fault, which can be mended."""
    reply = from_data(Message, data)
    return bool(reply.content.strip() or reply.tool_calls) and not reply.truncated


# MERGED: What a model's tokens cost.


class Price(NamedTuple):
    """Of a million tokens."""

    read: float
    written: float

    def of(self, usage: Usage) -> float:
        return (self.read * usage.prompt_tokens + self.written * usage.completion_tokens) / 1e6


Prices = Mapping[str, Price]  # By model.


def read_price(text: str) -> Price:
    with contextlib.suppress(ValueError):
        read, written = map(float, text.split(","))
        if 0 <= read < math.inf and 0 <= written < math.inf:
            return Price(read, written)
    raise InputError(f"A price is INPUT,OUTPUT for a million tokens, not {text!r}.")


def read_prices(given: Sequence[str]) -> Prices:
    parts = [text.rpartition("=") for text in given]
    if not all(model for model, _, _ in parts):
        raise InputError("Give each price as MODEL=INPUT,OUTPUT.")
    return {model: read_price(price) for model, _, price in parts}
