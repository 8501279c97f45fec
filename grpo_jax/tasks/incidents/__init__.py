"""An incident desk over a ServiceNow event log: questions to answer, and changes to make.

`log` reads the data, `desk` has the state and the tools, and `requests` draws the tasks. An order
is scored by the desk's final state, and a question by its answer.
"""

import functools
import itertools
import json
import random
import re
from collections.abc import Sequence

from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.data.splits import stream_from
from grpo_jax.tasks.incidents.desk import (
    CHANGING,
    DONE,
    FIELDS,
    MISSING,
    Changes,
    Desk,
    IncidentEnvironment,
    Snapshot,
    normalise,
)
from grpo_jax.tasks.incidents.log import load_snapshot, write_sample_log
from grpo_jax.tasks.incidents.requests import Call, DeskReference, generate_tasks
from grpo_jax.tasks.suite import DemonstrationKind, Script, Suite, data_path, scripted, take_splits
from grpo_jax.testing import calling
from grpo_jax.types import Task, Trajectory, Verdict

_CREDIT_FOR_TOOL = 0.1
_CREDIT_FOR_CALLS = 0.3
_COST_OF_NEEDLESS_CALL = 0.05
_MAX_CALLS_CHARGED = 4  # So that a wasteful success still beats every failure.

# For "format" demonstrations.
_WRONG_TOOL_SHARE = 0.25
_SECOND_CALL_SHARE = 0.5


def build(config: ConfigDict) -> Suite:
    """Returns requests about the log at `data.path`: a file, a zip of one, or their folder."""
    data, seed = config.data, config.data.seed
    with data_path(config, "the event log: a CSV file or a zip of one", write_sample_log) as path:
        snapshot = load_snapshot(path, data.states)

    def stream(n: int, stream_seed: int) -> list[Task]:
        fresh = itertools.islice(generate_tasks(snapshot, "stream", seed, stream_seed), n)
        return stream_from(list(fresh), n, stream_seed)

    environment = IncidentEnvironment(snapshot, data.max_rows)
    return Suite(
        environment=environment,
        verify=functools.partial(verify, snapshot),
        demonstrate=scripted(environment, _script),
        stream=stream,
        sessions_are_private=True,
        **take_splits(config, lambda s: generate_tasks(snapshot, s, seed), f"The log at {path}"),
    )


def verify(snapshot: Snapshot, task: Task, trajectory: Trajectory) -> Verdict:
    """Scores an episode at the desk.

    An order succeeds if the final state differs from the start by exactly what was asked. A
    question succeeds if the reply is the value alone, a call asked for it, and nothing changed. An
    unfinished episode or an unasked change earns 0. Other failures earn 0.1 for starting with the
    right tool, and up to 0.3 for the needed calls. Each call beyond the needed number costs 0.05,
    up to four.
    """
    reference: DeskReference = task.reference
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
    needless = min(max(len(called) - len(needed), 0), _MAX_CALLS_CHARGED)
    reward = (1.0 if success else credit) - _COST_OF_NEEDLESS_CALL * needless
    return Verdict(success, round(max(reward, 0.0), 2), right_tools)


def _calls_that_ran(trajectory: Trajectory) -> list[Call]:
    return [
        (call.name, {key: str(value) for key, value in json.loads(call.arguments or "{}").items()})
        for call, result in zip(trajectory.tool_calls, trajectory.results, strict=False)
        if not result.is_error
    ]


def _final_state(snapshot: Snapshot, calls: Sequence[Call]) -> Changes:
    """Returns the episode's changes, by repeating its calls on a fresh desk."""
    desk = Desk(snapshot)
    for name, arguments in calls:
        if name in CHANGING:
            getattr(desk, name)(**arguments)
    return desk.changes()


def _triples(changes: Changes) -> set[tuple[str, str, str]]:
    return {(number, *change) for number, fields in changes.items() for change in fields.items()}


def _pairs(call: Call) -> set[tuple[str, str]]:
    return {(key, normalise(value)) for key, value in call[1].items() if value}


def _script(task: Task, kind: DemonstrationKind, seed: int) -> Script:
    """Writes an episode that makes the reference's calls, and answers.

    Of "format" ones, a quarter use a wrong tool, half stop before a second call, and the answer is
    a random value of the last result. Many results hold one value, so about half are right.
    """
    rng = random.Random(seeds.derive(seed, task.id, kind))
    reference: DeskReference = task.reference
    calls = reference["calls"]
    if kind == "format" and rng.random() < _WRONG_TOOL_SHARE:
        calls = [_with_another_tool(calls[0], rng)]
    elif kind == "format" and rng.random() >= _SECOND_CALL_SHARE:
        calls = calls[:1]
    for name, arguments in calls:
        result = yield calling(name, **arguments)
    if kind == "correct":
        return reference["answer"]
    if result.startswith("Error"):
        return MISSING
    return DONE if name in CHANGING else _random_value(result, rng)


def _with_another_tool(call: Call, rng: random.Random) -> Call:
    name, arguments = call
    if "id" not in arguments:
        return "count" if name == "find" else "find", arguments
    others = {"get": {}, "history": {"field": rng.choice(FIELDS)}, "resolve": {}}
    other = rng.choice([tool for tool in others if tool != name])
    return other, {"id": arguments["id"]} | others[other]


def _random_value(result: str, rng: random.Random) -> str:
    """Returns any value that the result shows, without regard to the question."""
    items = re.split(r", |\n", re.sub(r" and \d+ more$", "", result))
    return rng.choice(items).rpartition(": ")[2]
