"""An episode as reuse sees it: a query, steps of calls with their results, and a last reply."""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from grpo_jax.types import Message, ToolCall

Path = tuple[str | int, ...]  # Keys and list indices.
_DEEPEST = 32


def words(text: str) -> tuple[str, ...]:
    """What is left when case and punctuation are ignored. Operators are not punctuation."""
    return tuple(re.findall(r"\w+|[-+*/<>=]|!(?==)", text.casefold()))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]

    @functools.cached_property
    def key(self) -> tuple[str, str]:
        return self.name, json.dumps(self.arguments, sort_keys=True)

    @functools.cached_property
    def leaves(self) -> dict[Path, Any]:
        """Every scalar and empty container among the arguments."""
        return dict(_leaves(self.arguments, ())) if self.arguments else {}


def _leaves(data: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if len(path) > _DEEPEST:
        raise ValueError("The arguments are nested too deeply.")
    if data and isinstance(data, dict | list):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _leaves(value, (*path, key))
    else:
        yield path, data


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


def tool_names(turn: Turn) -> tuple[str, ...]:
    return () if isinstance(turn, str) else tuple(call.name for call in turn)


@dataclass(frozen=True)
class Episode:
    query: str
    steps: tuple[Step, ...] = ()
    reply: Turn | None = None  # The answer, or calls whose results never came. None if under way.

    @property
    def turns(self) -> tuple[Turn, ...]:
        calls = tuple(step.calls for step in self.steps)
        return calls if self.reply is None else (*calls, self.reply)

    @property
    def results(self) -> tuple[Result, ...]:
        return tuple(result for step in self.steps for result in step.results)

    @functools.cached_property
    def path(self) -> tuple[Any, ...]:
        """Equal for episodes that made the same calls and got the same results."""
        return tuple((turn_key(step.calls), step.results) for step in self.steps)

    def before(self, turn: int) -> "Episode":
        return Episode(self.query, self.steps[:turn])

    def next_turn(self, so_far: "Episode") -> Turn | None:
        """What this episode did after the very calls and results of `so_far`."""
        depth = len(so_far.steps)
        on_path = depth < len(self.turns) and self.path[:depth] == so_far.path
        return self.turns[depth] if on_path else None


def read_episode(messages: Sequence[Message]) -> Episode | None:
    """None for any other conversation, such as one with follow-up questions or broken calls."""
    spoken = list(itertools.dropwhile(lambda message: message.role == "system", messages))
    if not spoken or spoken[0].role != "user":
        return None
    query, *rest = spoken
    if re.search(r"[\ud800-\udfff]", query.content):  # The store keeps no half of a character.
        return None
    steps: list[Step] = []
    while rest:
        reply, *rest = rest
        if reply.role != "assistant" or reply.truncated:
            return None
        calls = read_turn(reply)
        if calls is not None and not rest:
            return Episode(query.content, tuple(steps), calls)
        if not isinstance(calls, tuple):
            return None
        by_id = {m.tool_call_id: Result(m.content, m.is_error) for m in rest[: len(calls)]}
        if len(by_id) < len(calls) or by_id.keys() != {call.id for call in reply.tool_calls}:
            return None
        steps.append(Step(calls, tuple(by_id[call.id] for call in reply.tool_calls)))
        rest = rest[len(calls) :]
    return Episode(query.content, tuple(steps))


def write_turn(turn: Turn) -> Message:
    if isinstance(turn, str):
        return Message("assistant", turn)
    calls = (
        ToolCall(f"call_{i}", call.name, json.dumps(call.arguments, ensure_ascii=False))
        for i, call in enumerate(turn)
    )
    return Message("assistant", tool_calls=tuple(calls))


def read_turn(reply: Message) -> Turn | None:
    """None if a call's arguments are not a JSON object."""
    if not reply.tool_calls:
        return reply.content
    try:
        calls = tuple(Call(c.name, json.loads(c.arguments or "{}")) for c in reply.tool_calls)
        sound = all(isinstance(c.arguments, dict) and c.leaves is not None for c in calls)
    except (ValueError, RecursionError):
        return None
    return calls if sound else None
