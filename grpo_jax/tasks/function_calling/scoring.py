"""Checks calls against a task's declared tools, and scores them by BFCL's syntax-tree rules.

`Task.reference` is a list of `[tool, {parameter: [the values that pass]}]`, empty if no call fits.
Success is each expected call once, in any order, and no other; each has its required parameters, no
unknown one, and an allowed value of the right type. Text is compared without case, spaces and
`,./-_*^`. An integer passes for a float, and not the reverse.

A message that is cut off, a call where none fits, and none where one does, earn 0. Other failures
earn the mean over the calls, at most 0.6: a right call counts 1, and the right tool 0.2 plus 0.4
times its share of right arguments.
"""

import contextlib
import json
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import jsonschema
from scipy.optimize import linear_sum_assignment

from grpo_jax import records
from grpo_jax.tools.functions import SimpleSession
from grpo_jax.types import Message, Session, Task, Tool, ToolCall, Trajectory, Verdict

NO_CALL = "none"
_INSTRUCTIONS = f"Call what fits, or reply {NO_CALL}."

OMITTED = ""  # Among a parameter's values, this allows leaving it out.

_CREDIT_FOR_TOOL = 0.2
_CREDIT_FOR_ARGUMENTS = 0.4
_IGNORED_IN_TEXT = re.compile(r"[ ,./\-_*^]")

Allowed = Mapping[str, Sequence[Any]]


def declare(tools: Sequence[Tool], system: str = "") -> dict[str, str]:
    """Returns the context of a task with these tools, and perhaps a system prompt of its own."""
    context = {"tools": json.dumps(list(map(records.to_data, tools)), ensure_ascii=False)}
    return context | ({"system": system} if system else {})


def tools_of(task: Task) -> dict[str, Tool]:
    """Returns the tools that `declare` put in a task's context, by name."""
    tools = (records.from_data(Tool, tool) for tool in json.loads(task.context["tools"]))
    return {tool.name: tool for tool in tools}


class DeclaredTools:
    """An environment that runs no tool, and only checks each call against its schema."""

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        """Opens a session with the task's own tools."""
        instructions = f"{_INSTRUCTIONS}\n{task.context.get('system', '')}".strip()
        tools = tools_of(task)

        async def check(call: ToolCall) -> Message:
            fault = _fault(call, tools)
            content = f"Error: {fault}" if fault else "ok"
            return Message("tool", content, tool_call_id=call.id, is_error=bool(fault))

        yield SimpleSession(instructions, tuple(tools.values()), check)


def _fault(call: ToolCall, tools: Mapping[str, Tool]) -> str:
    if call.name not in tools:
        return "no such tool"
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        return "the arguments are not JSON"
    errors = jsonschema.Draft202012Validator(tools[call.name].parameters).iter_errors(arguments)
    return next((error.message for error in errors), "")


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
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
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
