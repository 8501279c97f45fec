"""Requests that need the right tool with the right arguments, or no call at all.

Each request comes with its own tools, and the agent writes one message. No tool is run. `files`
reads the cases, which are scored by BFCL's syntax-tree rules.

Cases stay in one split if they share a request, or the name of a function that they call (or offer,
where no call fits). So no function that the test calls was called in training, and scores are not
comparable with the leaderboard's.

`Task.reference` is a list of `[tool, {parameter: [the values that pass]}]`, empty if no call fits.
Success is each expected call once, in any order, and no other; each has its required parameters, no
unknown one, and an allowed value of the right type. Text is compared without case, spaces and
`,./-_*^`. An integer passes for a float, and not the reverse.

A message that is cut off, a call where none fits, and none where one does, earn 0. Other failures
earn the mean over the calls, at most 0.6: a right call counts 1, and the right tool 0.2 plus 0.4
times its share of right arguments.
"""

import collections
import contextlib
import json
import logging
import random
import re
from collections.abc import AsyncIterator, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jsonschema
from ml_collections import ConfigDict
from scipy.optimize import linear_sum_assignment

from grpo_jax import seeds
from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.data.records import require_records
from grpo_jax.data.splits import split_tasks, warn_left_out
from grpo_jax.models.call_syntax import json_object
from grpo_jax.tasks.function_calling.files import locate, read_cases, tools_of, write_sample_cases
from grpo_jax.tasks.suite import DemonstrationKind, Script, Suite, data_path, scripted, split_sizes
from grpo_jax.tools.functions import SimpleSession, ToolError, tool_result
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
    Verdict,
)

# For "format" demonstrations.
_DECLINED_SHARE = 0.15
_GUESSED_SHARE = 0.5
_NUMBER = re.compile(r"\d{1,15}(?:\.\d+)?")

_Call = tuple[str, Any]


NO_CALL = "none"
_INSTRUCTIONS = f"Call what fits, or reply {NO_CALL}."

OMITTED = ""  # Among a parameter's values, this allows leaving it out.

_CREDIT_FOR_TOOL = 0.2
_CREDIT_FOR_ARGUMENTS = 0.4
_IGNORED_IN_TEXT = re.compile(r"[ ,./\-_*^]")

Allowed = Mapping[str, Sequence[Any]]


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
        demonstrate=scripted(DeclaredTools(), _script, SingleTurn),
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


def _script(task: Task, kind: DemonstrationKind, seed: int) -> Script:
    """Writes an episode's one message.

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
    if written:
        yield Message("assistant", tool_calls=written)  # `SingleTurn` ends the episode here.
    return NO_CALL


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


class DeclaredTools:
    """An environment that runs no tool, and only checks each call against its schema."""

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        """Opens a session with the task's own tools."""
        instructions = f"{_INSTRUCTIONS}\n{task.context.get('system', '')}".strip()
        tools = tools_of(task)
        offered = tuple(tools.values())
        yield SimpleSession(instructions, offered, lambda c: tool_result(c, _check(c, tools)))


async def _check(call: ToolCall, tools: Mapping[str, Tool]) -> str:
    """Returns "ok" for a call that fits its tool's schema, or raises `ToolError`."""
    if call.name not in tools:
        raise ToolError("no such tool")
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        raise ToolError("the arguments are not JSON") from None
    errors = jsonschema.Draft202012Validator(tools[call.name].parameters).iter_errors(arguments)
    if error := next(errors, None):
        raise ToolError(error.message)
    return "ok"


def verify(task: Task, trajectory: Trajectory) -> Verdict:
    """Scores an episode's calls, as this module's docstring says."""
    calls, expected = trajectory.tool_calls, task.reference
    right_tools = sorted(call.name for call in calls) == sorted(name for name, _ in expected)
    if trajectory.status != "answered":
        return Verdict(False, 0.0, False)
    if not calls or not expected:
        declined = right_tools and bool(trajectory.answer.strip())
        return Verdict(declined, float(declined), right_tools)
    tools = tools_of(task)
    scores = [[_score(call, tools[name], allowed) for name, allowed in expected] for call in calls]
    # Parallel calls may come in any order. A right call outweighs any sum of part credit.
    weights = [[s + len(calls) * (s == 1) for s in row] for row in scores]
    pairs = zip(*linear_sum_assignment(weights, maximize=True), strict=True)
    mean = sum(scores[i][j] for i, j in pairs) / max(len(calls), len(expected))
    if mean == 1:
        return Verdict(True, 1.0, right_tools)
    return Verdict(
        False, round(min(mean, _CREDIT_FOR_TOOL + _CREDIT_FOR_ARGUMENTS), 2), right_tools
    )


def passing_arguments(tool: Tool, allowed: Allowed) -> dict[str, Any] | None:
    """Returns the fewest arguments that pass, or None if the case contradicts its own schema."""
    arguments = _example(allowed, tool.parameters.get("required", ()))
    return arguments if all(_marks(arguments, tool, allowed)) else None


def _example(allowed: Allowed, required: Sequence[str] = ()) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        return _example(_choices(value)) if isinstance(value, dict) else value

    return {
        name: plain(next((value for value in values if value != OMITTED), OMITTED))
        for name, values in allowed.items()
        if OMITTED not in values or name in required
    }


def _score(call: ToolCall, tool: Tool, allowed: Allowed) -> float:
    if call.name != tool.name:
        return 0.0
    if (arguments := json_object(call.arguments or "{}")) is None:
        return _CREDIT_FOR_TOOL / 2
    marks = _marks(arguments, tool, allowed)
    return 1.0 if all(marks) else _CREDIT_FOR_TOOL + _CREDIT_FOR_ARGUMENTS * sum(marks) / len(marks)


def _marks(arguments: Mapping[str, Any], tool: Tool, allowed: Allowed) -> list[bool]:
    """Returns, for each parameter that is given or needed, whether it is right."""
    schemas = tool.parameters.get("properties", {})

    def is_right(name: str) -> bool:
        if name not in arguments or name not in schemas:
            return False
        value, values = arguments[name], allowed.get(name, ())
        if isinstance(value, float) and _type(schemas[name]) == "integer":
            values = [other for other in values if isinstance(other, float)]
        if value == OMITTED and _type(schemas[name]) not in ("string", None):
            return False
        return any(_equal(value, other) for other in values)

    needed = [name for name, values in allowed.items() if OMITTED not in values]
    return list(map(is_right, {*arguments, *needed, *tool.parameters.get("required", ())}))


def _type(schema: Any) -> Any:
    return schema.get("type") if isinstance(schema, Mapping) else None


def _equal(value: Any, expected: Any) -> bool:
    match value, expected:
        case str(), str():
            return _plain_text(value) == _plain_text(expected)
        case list(), list():
            return len(value) == len(expected) and all(map(_equal, value, expected))
        case dict(), dict():
            return value.keys() <= expected.keys() and all(
                any(_equal(value.get(key, OMITTED), choice) for choice in choices)
                for key, choices in _choices(expected).items()
            )
    return isinstance(value, bool) == isinstance(expected, bool) and value == expected


def _choices(expected: Mapping[str, Any]) -> Allowed:
    """Returns the values that pass under each key of an object. A few cases give one bare value."""
    return {key: value if isinstance(value, list) else [value] for key, value in expected.items()}


def _plain_text(text: str) -> str:
    return _IGNORED_IN_TEXT.sub("", text).lower().replace("'", '"')
