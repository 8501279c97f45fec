"""Defines a stream of requests, each with a stand-in for the model that knows the right turns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from grpo_jax.reuse.steps import Call, CallResult, Episode, Turn
from grpo_jax.types import Tool


class StreamRequest(Protocol):
    """Holds one query with its right turns.

    The system under test sees only `query`, and what `upstream` and `run` return.
    """

    query: str

    def upstream(self, so_far: Episode) -> Turn:
        """Returns the turn that the stand-in for the model writes."""

    def run(self, call: Call) -> CallResult | None:
        """Returns a call's result, or None to end the episode at its calls."""

    def is_right(self, so_far: Episode, turn: Turn) -> bool:
        """Returns whether a turn is right at this point."""


@dataclass
class GoldCall:
    """Holds a request of one turn, which is right only if it equals the gold call.

    Attributes:
      query: the user's message.
      gold: the right call.
      written: the stand-in's call, if it makes a mistake.
      probe: the kind of near miss or paraphrase that the query is, if any.
      other: for a probe, the call of the stored query that it resembles.
    """

    query: str
    gold: Call
    written: Call | None = None
    probe: str = ""
    other: Call | None = None

    def upstream(self, so_far: Episode) -> Turn:
        """Returns the gold call, or the stand-in's mistake."""
        return (self.written or self.gold,)

    def run(self, call: Call) -> None:
        """Returns no result, which ends the episode."""

    def is_right(self, so_far: Episode, turn: Turn) -> bool:
        """Returns whether the turn is exactly the gold call."""
        return turn == (self.gold,)


@dataclass(frozen=True)
class Stream:
    """Holds requests in the order in which they are served.

    Attributes:
      tools: the tools on offer.
      requests: the requests.
      measured: how many of the last requests the figures cover.
      rates_reuses: whether every episode is rated by its outcome. Otherwise an episode gets 1 if
        the stand-in wrote part of it, and no rating if memory wrote all of it.
      wrong_feedback: the share of those ratings that are flipped.
      learns_from_probes: whether probes are stored like other requests.
    """

    tools: Sequence[Tool]
    requests: Sequence[StreamRequest]
    measured: int
    rates_reuses: bool = False
    wrong_feedback: float = 0.0
    learns_from_probes: bool = True


MakeStream = Callable[[int], Stream]  # From a seed, which decides the order.


def tools_for(calls: Sequence[Call]) -> list[Tool]:
    """Returns replayable tools whose schemas name the calls' arguments, and nothing else."""
    names: dict[str, dict[str, Any]] = {}
    for call in calls:
        names.setdefault(call.name, {}).update({argument: {} for argument in call.arguments})
    return [
        Tool(name, "", {"type": "object", "properties": dict(sorted(found.items()))}, True)
        for name, found in sorted(names.items())
    ]
