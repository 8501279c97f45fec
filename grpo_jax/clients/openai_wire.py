"""Our records as a chat completions request or reply, and back."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pydantic

from grpo_jax.types import Message, ModelError, Options, Role, Tool, ToolCall, Usage


def write_request(
    model: str, messages: Sequence[Message], tools: Sequence[Tool], options: Options
) -> dict[str, Any]:
    request = {
        "model": model,
        "messages": [write_message(message) for message in messages],
        "max_tokens": options.max_tokens,
        "temperature": options.temperature,
        "seed": options.seed % 2**31,  # Some servers hold it in 32 bits.
    }
    return request | {"tools": [_write_tool(tool) for tool in tools]} if tools else request


def write_message(message: Message) -> dict[str, Any]:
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


def write_completion(id: str, model: str, message: Message) -> dict[str, Any]:
    finish = "length" if message.truncated else "tool_calls" if message.tool_calls else "stop"
    choice = {"index": 0, "message": write_message(message), "logprobs": None}
    usage = vars(message.usage)
    return {
        "id": id,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [choice | {"finish_reason": finish}],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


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
    type: str = "text"
    text: str = ""


class _Message(pydantic.BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _SentMessage(_Message):
    role: Role | Literal["developer"]
    tool_call_id: str | None = None
    audio: Any = None
    function_call: Any = None


class _Definition(pydantic.BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _SentTool(pydantic.BaseModel):
    function: _Definition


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


def read_message(data: Mapping[str, Any]) -> Message:
    """One message of a request. Raises `ValueError` for any that holds more than text and calls."""
    sent = _SentMessage.model_validate(data)
    parts = sent.content if isinstance(sent.content, list) else []
    if sent.refusal or sent.audio or sent.function_call or any(p.type != "text" for p in parts):
        raise ValueError("A message holds more than text and tool calls.")
    return Message(
        "system" if sent.role == "developer" else sent.role,
        sent.content if isinstance(sent.content, str) else "".join(part.text for part in parts),
        tuple(_read_call(call, "") for call in sent.tool_calls or ()),
        tool_call_id=sent.tool_call_id or "",
    )


def read_tool(data: Mapping[str, Any]) -> Tool:
    """Raises `ValueError` for anything but a function."""
    function = _SentTool.model_validate(data).function
    return Tool(function.name, function.description or "", function.parameters or {})


def _read_call(call: _Call, spare_id: str) -> ToolCall:
    arguments = call.function.arguments or "{}"
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(call.id or spare_id, call.function.name, text)
