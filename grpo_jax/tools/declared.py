"""Tools that a task declares and nothing runs: a call is only checked against its schema."""

import contextlib
import json
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import jsonschema

from grpo_jax import records
from grpo_jax.types import Message, Session, Task, Tool, ToolCall

NO_CALL = "none"
_INSTRUCTIONS = f"Call what fits, or reply {NO_CALL}."


def declare(tools: Sequence[Tool], system: str = "") -> dict[str, str]:
    """The context of a task with these tools, and perhaps a system prompt of its own."""
    context = {"tools": json.dumps(list(map(records.to_data, tools)), ensure_ascii=False)}
    return context | ({"system": system} if system else {})


def tools_of(task: Task) -> tuple[Tool, ...]:
    return tuple(records.from_data(Tool, tool) for tool in json.loads(task.context["tools"]))


class DeclaredTools:
    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        instructions = f"{_INSTRUCTIONS}\n{task.context.get('system', '')}".strip()
        yield _DeclaredSession(instructions, tools_of(task))


@dataclass(frozen=True)
class _DeclaredSession:
    instructions: str
    tools: tuple[Tool, ...]

    async def call(self, call: ToolCall) -> Message:
        fault = self._fault(call)
        content = f"Error: {fault}" if fault else "ok"
        return Message("tool", content, tool_call_id=call.id, is_error=bool(fault))

    def _fault(self, call: ToolCall) -> str:
        tool = next((tool for tool in self.tools if tool.name == call.name), None)
        if tool is None:
            return "no such tool"
        try:
            arguments = json.loads(call.arguments or "{}")
        except (ValueError, RecursionError):
            return "the arguments are not JSON"
        errors = jsonschema.Draft202012Validator(tool.parameters).iter_errors(arguments)
        return next((error.message for error in errors), "")
