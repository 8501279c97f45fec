"""What every session does around a call: it names failures, and bounds time and size."""

import asyncio
from collections.abc import Awaitable, Iterable
from dataclasses import replace

from grpo_jax.types import InputError, Message, Tool, ToolCall


class ToolError(Exception):
    """A failure whose message is meant for the model."""


def no_such_tool(names: Iterable[str]) -> ToolError:
    return ToolError(f"no such tool; use {', '.join(names)}")


def distinct_names(tools: Iterable[Tool]) -> list[str]:
    names = [tool.name for tool in tools]
    if len(set(names)) < len(names):
        raise InputError(f"Tools need distinct names, but they are called {names}.")
    return names


async def tool_result(call: ToolCall, running: Awaitable[str]) -> Message:
    try:
        content, is_error = await running, False
    except Exception as error:  # Whatever a tool raises costs the turn, not the run.
        content, is_error = f"Error: {error if isinstance(error, ToolError) else repr(error)}", True
    content = content.encode(errors="replace").decode()  # A tokenizer takes no half character.
    return Message("tool", content, tool_call_id=call.id, is_error=is_error)


async def bounded_result(
    call: ToolCall, running: Awaitable[str], seconds: float, characters: int
) -> Message:
    """For other people's tools, which may hang or return megabytes."""
    result = await tool_result(call, _within(seconds, running))
    if (length := len(result.content)) <= characters:
        return result
    return replace(result, content=f"{result.content[:characters]} [cut from {length}]")


async def _within(seconds: float, running: Awaitable[str]) -> str:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await running
    except TimeoutError:
        if not limit.expired():  # The tool's own.
            raise
        raise ToolError(f"no result after {seconds:g} s") from None
