"""Requests that need the right tool with the right arguments, or no call at all.

Each request comes with its own tools, and the agent writes one message. No tool is run. `files`
reads the cases, and `scoring` has the reward.

Cases stay in one split if they share a request, or the name of a function that they call (or offer,
where no call fits). So no function that the test calls was called in training, and scores are not
comparable with the leaderboard's.
"""

import collections
import json
import logging
import random
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.data.records import require_records
from grpo_jax.data.splits import split_tasks, warn_left_out
from grpo_jax.tasks.function_calling.files import locate, read_cases, write_sample_cases
from grpo_jax.tasks.function_calling.scoring import (
    NO_CALL,
    DeclaredTools,
    passing_arguments,
    tools_of,
    verify,
)
from grpo_jax.tasks.suite import DemonstrationKind, Suite, data_path, play, split_sizes
from grpo_jax.types import (
    LanguageModel,
    Memory,
    Message,
    Options,
    Session,
    Task,
    Tool,
    ToolCall,
    Trajectory,
)

# For "format" demonstrations.
_DECLINED_SHARE = 0.15
_GUESSED_SHARE = 0.5
_NUMBER = re.compile(r"\d{1,15}(?:\.\d+)?")

_Call = tuple[str, Any]

_log = logging.getLogger(__name__)


def build(config: ConfigDict) -> Suite:
    """Returns the cases at `data.path`: a folder of files in BFCL's format, or one such file."""
    with data_path(config, "a folder of BFCL's files", write_sample_cases) as path:
        files, others = locate(path)
        if others:
            names = ", ".join(file.name for file in others)
            _log.warning("Left out categories that cannot be scored here: %s.", names)
        cases = require_records(read_cases(files), files)
    tasks, left_out = [], collections.defaultdict(list)
    for task in cases:
        if flaw := _flaw(task):
            left_out[flaw].append(task.id)
        else:
            tasks.append(task)
    warn_left_out(left_out)
    return Suite(
        environment=DeclaredTools(),
        verify=verify,
        demonstrate=demonstrate,
        agent=lambda model, max_turns: SingleTurn(model),
        **vars(split_tasks(tasks, _ties, {}, split_sizes(config), config.data.seed)),
    )


def _flaw(task: Task) -> str:
    """Returns why a case cannot be scored, or "" if it can."""
    if not task.prompt.strip():
        return "the question is not one message from the user"
    tools = tools_of(task)
    for name, allowed in task.reference:
        if name not in tools or passing_arguments(tools[name], allowed) is None:
            return "no call can pass, since the ground truth contradicts the functions"
    return ""


def _ties(task: Task) -> list[Hashable]:
    """Returns a case's request and functions, which other categories may reuse."""
    names = [name for name, _ in task.reference] or list(tools_of(task))
    return [tuple(task.prompt.casefold().split()), *names]


@dataclass(frozen=True)
class SingleTurn:
    """An agent that writes one message. It sees no result, so it cannot repair a call."""

    model: LanguageModel

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Trajectory:
        """Runs one turn, and counts its calls as the answer."""
        episode = await ToolLoop(self.model, max_turns=1)(task, session, memory, options)
        return replace(episode, status="answered") if episode.status == "out_of_turns" else episode


async def demonstrate(task: Task, kind: DemonstrationKind, seed: int) -> Trajectory:
    """Returns an episode written by rule.

    A "correct" one makes the expected calls with the fewest arguments. A "format" one declines 15%
    of the time, or else calls any offered tool, with guesses for half of the values.
    """
    tools = tools_of(task)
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
    """Returns calls of a random tool, or none. Half of their plain values are guesses."""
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
    """Returns any value of the right type, from the request where it has one."""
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
