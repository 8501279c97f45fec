"""Serves one stream by one system, and scores what it served."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from grpo_jax.experiments.benchmarks.reuse.streams import GoldCall, Stream, StreamRequest
from grpo_jax.experiments.benchmarks.reuse.systems import System
from grpo_jax.reuse.steps import Episode, Step, Turn, read_turn, write_turn
from grpo_jax.types import Conversation, Message, Tool, Trajectory

_WINDOW = 500


@dataclass
class Scorecard:
    """Records how one request was served."""

    turns: int = 0
    reused: int = 0  # The number of turns that came from memory.
    answered: bool = False  # Memory wrote the answer.
    adapted: bool = False  # Memory adapted a turn.
    wrong: bool = False  # A turn from memory was wrong.
    failed: bool = False  # Any turn was wrong.
    first: Turn = ""


def serve(stream: Stream, system: System, seed: int) -> list[Scorecard]:
    """Serves each request in turn and lets the system learn from it. Returns how each went."""
    rng, rows = random.Random(seed), []
    for request in stream.requests:
        served, trajectory = _episode(request, stream.tools, system)
        rows.append(served)
        if stream.rates_reuses:
            system.learn(trajectory, float(served.failed == (rng.random() < stream.wrong_feedback)))
        elif served.reused < served.turns and not is_held_out(stream, request):
            system.learn(trajectory, 1.0)  # No one notices a wrong turn from memory.
    return rows


def is_held_out(stream: Stream, request: StreamRequest) -> bool:
    """Returns whether the request is a probe that nothing may learn from."""
    return not stream.learns_from_probes and isinstance(request, GoldCall) and bool(request.probe)


def _episode(
    request: StreamRequest, tools: Sequence[Tool], system: System
) -> tuple[Scorecard, Trajectory]:
    """Runs one episode. It ends at a wrong turn, after which the stand-in has no script."""
    served, so_far = Scorecard(), Episode(request.query)
    messages = [Message("user", request.query)]
    while True:
        recalled = system.recall(messages, tools)
        turn = (read_turn(recalled) or "") if recalled else request.upstream(so_far)
        reply = recalled or write_turn(turn)
        messages.append(reply)
        served.first = served.first or turn
        served.turns += 1
        served.reused += recalled is not None
        served.adapted |= reply.action == "adapt"
        served.answered = bool(recalled) and isinstance(turn, str)
        served.failed = not request.is_right(so_far, turn)
        served.wrong = served.failed and recalled is not None
        if served.failed or isinstance(turn, str):
            break
        if not (results := tuple(filter(None, map(request.run, turn)))):
            break
        so_far = replace(so_far, steps=(*so_far.steps, Step(turn, results)))
        messages += [
            Message("tool", result.text, tool_call_id=call.id, is_error=result.is_error)
            for call, result in zip(reply.tool_calls, results, strict=True)
        ]
    return served, Trajectory((Conversation(tuple(messages), tuple(tools)),), reply.content)


def _tally(rows: Sequence[Scorecard]) -> dict[str, int]:
    return {
        "n": len(rows),
        "served": sum(row.reused > 0 for row in rows),
        "wrong": sum(row.wrong for row in rows),
        "turns": sum(row.turns for row in rows),
        "turns_saved": sum(row.reused - row.wrong for row in rows),
        "answers_served": sum(row.answered for row in rows),
    }


def score(stream: Stream, rows: Sequence[Scorecard]) -> dict[str, Any]:
    """Returns counts over the measured requests, over time, for each probe and by query."""
    measured = list(zip(stream.requests, rows, strict=True))[-stream.measured :]
    probes: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for request, row in measured:
        if isinstance(request, GoldCall) and request.probe:
            counts = probes[request.probe]
            counts["n"] += 1
            counts["served"] += row.reused
            counts["wrong"] += row.wrong
            counts["got_the_others_call"] += row.wrong and row.first == (request.other,)
    return _tally([row for _, row in measured]) | {
        "first_adapted": next((i + 1 for i, row in enumerate(rows) if row.adapted), None),
        "over_time": [_tally(rows[i : i + _WINDOW]) for i in range(0, len(rows), _WINDOW)],
        "by_query": {
            "served": [(request.query, row.reused > 0) for request, row in measured],
            "wrong": [(request.query, row.wrong) for request, row in measured if row.reused],
        },
        "probes": {kind: dict(counts) for kind, counts in probes.items()},
    }
