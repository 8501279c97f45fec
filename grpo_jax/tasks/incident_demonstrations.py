"""Episodes at the incident desk for the warm start."""

import random
import re

from grpo_jax import seeds
from grpo_jax.tasks.incident_requests import Call, Reference
from grpo_jax.tasks.scripted import play
from grpo_jax.tasks.suite import DemonstrationKind
from grpo_jax.testing import calling
from grpo_jax.tools.incident_desk import FIELDS, MISSING
from grpo_jax.tools.incidents import CHANGING, DONE
from grpo_jax.types import Environment, Message, Task, Trajectory

_WRONG_TOOL_SHARE = 0.25
_SECOND_CALL_SHARE = 0.5


async def demonstrate(
    environment: Environment, task: Task, kind: DemonstrationKind, seed: int
) -> Trajectory:
    rng = random.Random(seeds.derive(seed, task.id, kind))
    reference: Reference = task.reference
    calls = reference["calls"]
    if kind == "format" and rng.random() < _WRONG_TOOL_SHARE:
        calls = [_with_another_tool(calls[0], rng)]
    elif kind == "format" and rng.random() >= _SECOND_CALL_SHARE:
        calls = calls[:1]

    def turn(number: int, result: str) -> Message | str:
        if number < len(calls):
            name, arguments = calls[number]
            return calling(name, **arguments)
        if kind == "correct":
            return reference["answer"]
        if result.startswith("Error"):
            return MISSING
        return DONE if calls[-1][0] in CHANGING else _random_value(result, rng)

    return await play(environment, task, turn)


def _with_another_tool(call: Call, rng: random.Random) -> Call:
    name, arguments = call
    if "id" not in arguments:
        return "count" if name == "find" else "find", arguments
    others = {"get": {}, "history": {"field": rng.choice(FIELDS)}, "resolve": {}}
    other = rng.choice([tool for tool in others if tool != name])
    return other, {"id": arguments["id"]} | others[other]


def _random_value(result: str, rng: random.Random) -> str:
    """Knows nothing of the question: any value that the result shows."""
    items = re.split(r", |\n", re.sub(r" and \d+ more$", "", result))
    return rng.choice(items).rpartition(": ")[2]
