"""What a stream is, and the stand-in for a model that answers with known calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from grpo_jax.reuse.steps import Call, Episode, Result, Turn
from grpo_jax.types import Tool


class Request(Protocol):
    """The system under test sees `query`, and what `upstream` and `run` return. Nothing else."""

    query: str

    def upstream(self, so_far: Episode) -> Turn: ...

    def run(self, call: Call) -> Result | None:
        """None ends the episode at its calls."""

    def is_right(self, so_far: Episode, turn: Turn) -> bool: ...


@dataclass
class GoldCall:
    """One turn, which is right if it is the gold call exactly."""

    query: str
    gold: Call
    written: Call | None = None  # What the stand-in returns, if it makes a mistake.
    probe: str = ""  # A kind of near miss or paraphrase,
    other: Call | None = None  # and the call of the stored query that it resembles.

    def upstream(self, so_far: Episode) -> Turn:
        return (self.written or self.gold,)

    def run(self, call: Call) -> None:
        return None

    def is_right(self, so_far: Episode, turn: Turn) -> bool:
        return turn == (self.gold,)


@dataclass(frozen=True)
class Stream:
    tools: Sequence[Tool]
    requests: Sequence[Request]
    measured: int  # How many of the last requests the figures are over.
    rates_reuses: bool = False  # Otherwise each episode that the stand-in had a part in gets 1.
    wrong_feedback: float = 0.0
    learns_from_probes: bool = True


MakeStream = Callable[[int], Stream]  # From a seed, which decides the order.


def tools_for(calls: Sequence[Call]) -> list[Tool]:
    """Schemas that name each tool's arguments, and say nothing of their values."""
    names: dict[str, dict[str, Any]] = {}
    for call in calls:
        names.setdefault(call.name, {}).update({argument: {} for argument in call.arguments})
    return [
        Tool(name, "", {"type": "object", "properties": dict(sorted(found.items()))}, True)
        for name, found in sorted(names.items())
    ]
