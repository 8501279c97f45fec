"""Function calls for the warm start."""

import json
import random
import re
from collections.abc import Mapping
from typing import Any

from grpo_jax import seeds
from grpo_jax.tasks.bfcl_agent import SingleTurn
from grpo_jax.tasks.bfcl_verifier import passing_arguments
from grpo_jax.tasks.scripted import play
from grpo_jax.tasks.suite import DemonstrationKind
from grpo_jax.tools.declared import NO_CALL, DeclaredTools, tools_of
from grpo_jax.types import Message, Task, Tool, ToolCall, Trajectory

_DECLINED_SHARE = 0.15
_GUESSED_SHARE = 0.5
_NUMBER = re.compile(r"\d{1,15}(?:\.\d+)?")

_Call = tuple[str, Any]


async def demonstrate(task: Task, kind: DemonstrationKind, seed: int) -> Trajectory:
    tools = {tool.name: tool for tool in tools_of(task)}
    calls = [(name, passing_arguments(tools[name], allowed)) for name, allowed in task.reference]
    if kind == "format":
        rng = random.Random(seeds.derive(seed, task.id, kind))
        calls = _random_calls(task.prompt, tools, calls, rng)
    written = tuple(
        ToolCall(f"call_{i}", name, json.dumps(arguments, ensure_ascii=False))
        for i, (name, arguments) in enumerate(calls)
    )
    reply = Message("assistant", tool_calls=written) if written else NO_CALL
    return await play(DeclaredTools(), task, lambda *_: reply, SingleTurn)


def _random_calls(
    prompt: str, tools: Mapping[str, Tool], right: list[_Call], rng: random.Random
) -> list[_Call]:
    """Whether to call, and what, is left to chance. Half of the values are guesses."""
    if not tools or rng.random() < _DECLINED_SHARE:
        return []
    tool = rng.choice(list(tools.values()))
    schemas = tool.parameters["properties"]
    unknown = {
        name: _guess(prompt, schemas.get(name), rng) for name in tool.parameters.get("required", ())
    }

    def blurred(name: str, value: Any) -> Any:
        if isinstance(value, list | dict) or rng.random() >= _GUESSED_SHARE:
            return value
        return _guess(prompt, schemas[name], rng)

    calls = [
        (tool.name, {name: blurred(name, value) for name, value in arguments.items()})
        for called, arguments in right
        if called == tool.name
    ]
    return calls or [(tool.name, unknown)]


def _guess(prompt: str, schema: Any, rng: random.Random) -> Any:
    """Any value of the right type, from the request where it has one."""
    match schema:
        case {"enum": [_, *_] as values}:
            return rng.choice(values)
        case {"type": "boolean"}:
            return rng.random() < 0.5
        case {"type": "integer" | "number" as kind}:
            number = float(rng.choice(_NUMBER.findall(prompt) or ["1"]))
            return int(number) if kind == "integer" or number.is_integer() else number
        case {"type": "array"}:
            return [_guess(prompt, schema.get("items"), rng)]
        case {"type": "object"}:
            return {}
    return rng.choice(re.findall(r"\w{4,}", prompt) or [prompt])
