"""Our records as a chat completions request, and its reply as a record."""

import json
from collections.abc import Sequence
from typing import Any

import pydantic

from grpo_jax.types import Message, ModelError, Options, Tool, ToolCall, Usage


def write_request(
    model: str, messages: Sequence[Message], tools: Sequence[Tool], options: Options
) -> dict[str, Any]:
    request = {
        "model": model,
        "messages": [_write_message(message) for message in messages],
        "max_tokens": options.max_tokens,
        "temperature": options.temperature,
        "seed": options.seed % 2**31,  # Some servers hold it in 32 bits.
    }
    return request | {"tools": [_write_tool(tool) for tool in tools]} if tools else request


def _write_message(message: Message) -> dict[str, Any]:
    written: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.role == "tool":
        written["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        written["content"] = message.content or None
        written["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.tool_calls
        ]
    return written


def _write_tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


# The SDK does not validate replies, and its types are stricter than local servers are.
class _Function(pydantic.BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(pydantic.BaseModel):
    id: str | None = None
    function: _Function


class _Part(pydantic.BaseModel):
    text: str = ""


class _Message(pydantic.BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(pydantic.BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(pydantic.BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Reply(pydantic.BaseModel):
    choices: list[_Choice] = pydantic.Field(min_length=1)
    usage: _Usage | None = None


def read_reply(body: str, id_stem: str) -> Message:
    """A call that came without an id gets one that starts with `id_stem`."""
    try:
        reply = _Reply.model_validate_json(body)
    except pydantic.ValidationError:
        raise ModelError(f"The server's reply is not a chat completion: {body[:200]!r}") from None
    choice, usage = reply.choices[0], reply.usage or _Usage()
    message = choice.message
    content = message.content or message.refusal or ""
    return Message(
        "assistant",
        content if isinstance(content, str) else "".join(part.text for part in content),
        tuple(_read_call(c, f"{id_stem}_{i}") for i, c in enumerate(message.tool_calls or ())),
        reasoning=message.reasoning_content or message.reasoning or "",
        truncated=choice.finish_reason in ("length", "content_filter"),
        usage=Usage(usage.prompt_tokens or 0, usage.completion_tokens or 0),
    )


def _read_call(call: _Call, spare_id: str) -> ToolCall:
    arguments = call.function.arguments or "{}"
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(call.id or spare_id, call.function.name, text)
