"""An episode as reuse sees it: a query, steps of calls with their results, and an answer."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from grpo_jax.types import Message


def words(text: str) -> tuple[str, ...]:
    """What is left when case and punctuation are ignored. Operators are not punctuation."""
    return tuple(re.findall(r"\w+|[-+*/<>=]|!(?==)", text.casefold()))


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Any  # Parsed JSON.

    @property
    def key(self) -> tuple[str, ...]:
        """Equal for calls that differ only in case, punctuation or the order of arguments."""
        return (self.name, *words(json.dumps(self.arguments, sort_keys=True, ensure_ascii=False)))


@dataclass(frozen=True)
class Result:
    text: str
    is_error: bool = False


@dataclass(frozen=True)
class Step:
    calls: tuple[Call, ...]
    results: tuple[Result, ...]  # One for each call.


Turn = tuple[Call, ...] | str  # Calls, or the answer.


def turn_key(turn: Turn) -> tuple[Any, ...]:
    return words(turn) if isinstance(turn, str) else tuple(call.key for call in turn)


@dataclass(frozen=True)
class Episode:
    query: str
    steps: tuple[Step, ...] = ()
    answer: str | None = None  # None while it is under way.

    @property
    def results(self) -> tuple[Result, ...]:
        return tuple(result for step in self.steps for result in step.results)

    @property
    def path(self) -> tuple[Any, ...]:
        """Equal for episodes that made the same calls and got the same results."""
        return tuple((turn_key(step.calls), step.results) for step in self.steps)


def read_episode(messages: Sequence[Message]) -> Episode | None:
    """None for any other conversation, such as one with follow-up questions or broken calls."""
    spoken = [message for message in messages if message.role != "system"]
    if not spoken or spoken[0].role != "user":
        return None
    query, *rest = spoken
    steps: list[Step] = []
    while rest:
        reply, *rest = rest
        if reply.role != "assistant" or reply.truncated:
            return None
        if not reply.tool_calls:
            return None if rest else Episode(query.content, tuple(steps), reply.content)
        count = len(reply.tool_calls)
        by_id = {m.tool_call_id: Result(m.content, m.is_error) for m in rest[:count]}
        if len(by_id) < count or by_id.keys() != {call.id for call in reply.tool_calls}:
            return None
        try:
            calls = tuple(Call(c.name, json.loads(c.arguments or "{}")) for c in reply.tool_calls)
        except ValueError:
            return None
        steps.append(Step(calls, tuple(by_id[call.id] for call in reply.tool_calls)))
        rest = rest[count:]
    return Episode(query.content, tuple(steps))
