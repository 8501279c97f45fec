"""Scores an order by the desk's final state, and a question by its answer."""

import json
from collections.abc import Sequence

from grpo_jax.tasks.incident_requests import Call, Reference
from grpo_jax.tools.incident_desk import Changes, Desk, Snapshot, normalise
from grpo_jax.tools.incidents import CHANGING
from grpo_jax.types import Task, Trajectory, Verdict

_CREDIT_FOR_TOOL = 0.1
_CREDIT_FOR_CALLS = 0.3
_COST_OF_NEEDLESS_CALL = 0.05
_MOST_CALLS_CHARGED = 4  # So that a wasteful success still beats every failure.


def verify(snapshot: Snapshot, task: Task, trajectory: Trajectory) -> Verdict:
    reference: Reference = task.reference
    needed, made = reference["calls"], _calls_that_ran(trajectory)
    called = [call.name for call in trajectory.tool_calls]
    right_tools = called == [name for name, _ in needed]
    if trajectory.status != "answered":
        return Verdict(False, 0.0, right_tools)
    changes = _final_state(snapshot, made)
    if not _triples(changes) <= _triples(reference["changes"]):
        return Verdict(False, 0.0, right_tools)  # A change that nobody asked for does harm.

    if reference["changes"]:
        success = changes == reference["changes"]
    else:
        # A lucky guess is no success: some call must have asked about the right incidents.
        looked = any(_pairs(needed[0]) <= _pairs(call) for call in made)
        success = looked and normalise(trajectory.answer) == normalise(reference["answer"])

    done = sum(any((n[0], _pairs(n)) == (m[0], _pairs(m)) for m in made) for n in needed)
    credit = _CREDIT_FOR_TOOL * (called[:1] == [needed[0][0]])
    credit += _CREDIT_FOR_CALLS * done / len(needed)
    needless = min(max(len(called) - len(needed), 0), _MOST_CALLS_CHARGED)
    reward = (1.0 if success else credit) - _COST_OF_NEEDLESS_CALL * needless
    return Verdict(success, round(max(reward, 0.0), 2), right_tools)


def _calls_that_ran(trajectory: Trajectory) -> list[Call]:
    return [
        (call.name, {key: str(value) for key, value in json.loads(call.arguments or "{}").items()})
        for call, result in zip(trajectory.tool_calls, trajectory.results, strict=False)
        if not result.is_error
    ]


def _final_state(snapshot: Snapshot, calls: Sequence[Call]) -> Changes:
    """The episode's desk is gone, but a fresh one under the same calls ends the same way."""
    desk = Desk(snapshot)
    for name, arguments in calls:
        if name in CHANGING:
            getattr(desk, name)(**arguments)
    return desk.changes()


def _triples(changes: Changes) -> set[tuple[str, str, str]]:
    return {(number, *change) for number, fields in changes.items() for change in fields.items()}


def _pairs(call: Call) -> set[tuple[str, str]]:
    return {(key, normalise(value)) for key, value in call[1].items() if value}
