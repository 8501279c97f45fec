"""Reads messages and tools as users log them, and gives them in the chat completions format.

They may be OpenAI's (chat or Responses) or Anthropic's, and a value may be JSON inside a string.
Thinking is left out, neighbouring messages of the assistant become one turn, and a call without an
id is given one.
"""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from grpo_jax.clients import anthropic_wire
from grpo_jax.records import parse_json
from grpo_jax.types import InputError

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "function": "tool"}
_ITEMS = ("function_call", "function_call_output", "reasoning")  # Of Responses. They have no role.
_TEXTS = ("text", "input_text", "output_text")
_IMAGES = ("image", "image_url", "input_image")
_THOUGHTS = (*anthropic_wire.THINKING, "reasoning")

_log = logging.getLogger(__name__)


def read_messages(place: str, said: Any) -> list[dict[str, Any]]:
    """Returns `chat_messages` of a value that should be a list of messages, or refuses it."""
    if not isinstance(said, list) or not all(map(is_message, said := [*map(unpacked, said)])):
        raise InputError(f"{place}: expected a list of messages that each have a role and content.")
    with naming_malformed(place):
        return chat_messages(place, said)


def chat_messages(place: str, said: Sequence[Any], system: Any = None) -> list[dict[str, Any]]:
    """Returns messages in the chat format, after any `system` prompt.

    `content` is text, unless it has parts such as images. Each call has an id and its arguments as
    text, and its result follows its turn if it has one.
    """
    messages = anthropic_wire.chat_messages(system, [])
    for message in said:
        messages += _as_chat(place, message)
    return _with_call_ids(place, _with_turns_joined(messages))


def chat_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the description of a tool in the chat format."""
    if "input_schema" in tool:
        return anthropic_wire.chat_tool(tool)
    if (kind := tool.get("type") or "function") != "function":
        return {"type": kind}
    function = tool.get("function") or tool
    named = {"name": str(function["name"]), "description": str(function.get("description") or "")}
    parameters = unpacked(function.get("parameters")) or {}
    return {"type": "function", "function": named | {"parameters": {**parameters}}}


@contextlib.contextmanager
def naming_malformed(place: str) -> Iterator[None]:
    """Turns the error that a malformed message or tool causes in the block into an `InputError`."""
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        lacking = f" It lacks {error}." if isinstance(error, KeyError) else ""
        raise InputError(
            f"{place}: a message or tool is in neither OpenAI's nor Anthropic's form.{lacking}"
        ) from None


def is_message(value: Any) -> bool:
    """Returns whether a value is a message, or an item of the Responses API."""
    return isinstance(value, dict) and ("role" in value or value.get("type") in _ITEMS)


def unpacked(value: Any) -> Any:
    """Returns the list or object in a string of JSON, or else the value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        return parse_json(value, value)
    return value


def _as_chat(place: str, message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns a message of any of the formats as chat messages, whose ids may yet be None."""
    match message.get("type"):
        case "reasoning":
            return []
        case "function_call":
            call = {"id": message["call_id"], "function": message}
            message = {"role": "assistant", "tool_calls": [call]}
        case "function_call_output":
            result = {"tool_call_id": message["call_id"], "content": message["output"]}
            message = {"role": "tool"} | result
    if not (role := _ROLES.get(str(message["role"]).strip().lower())):
        raise InputError(
            f"{place}: the role {message['role']!r} is not one of {', '.join(_ROLES)}."
        )
    content = message.get("content")
    if content is not None and not isinstance(content, str) and not _are_parts(content, role):
        content = json.dumps(content, ensure_ascii=False)  # A result that was logged as data.
    parts = [
        {**part, "type": "text"} if part["type"] in _TEXTS else part
        for part in anthropic_wire.blocks_of(content)
        if part["type"] not in _THOUGHTS
    ]
    chat = anthropic_wire.chat_messages(None, [{"role": role, "content": parts}])
    if role == "tool":
        chat[-1]["tool_call_id"] = message.get("tool_call_id")
    old_style = [{"function": old}] if (old := message.get("function_call")) else []
    if calls := unpacked(message.get("tool_calls")) or old_style:
        chat[-1]["tool_calls"] = list(map(_chat_call, calls))
    if role == "assistant" and message.get("weight") == 0:
        chat[-1]["weight"] = 0
    return chat


def _are_parts(content: Any, role: str) -> bool:
    """Returns whether content is a list of parts. A tool's rows may have a `type` of their own."""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return False
    kinds = [part.get("type") for part in content]
    return all(kinds) and (role != "tool" or any(kind in (*_TEXTS, *_IMAGES) for kind in kinds))


def _chat_call(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call.get("function") or call
    arguments = function.get("arguments") or function.get("args") or "{}"
    if isinstance(arguments, dict):  # Arrow gives each call the arguments of all, as None.
        arguments = {name: value for name, value in arguments.items() if value is not None}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    function = {"name": str(function["name"]), "arguments": text}
    return {"id": call.get("id"), "type": "function", "function": function}


def _with_turns_joined(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    joined: list[dict[str, Any]] = []
    for message in messages:
        if not (joined and joined[-1]["role"] == message["role"] == "assistant"):
            joined.append(message)
            continue
        turn = joined[-1]
        both = [content for content in (turn["content"], message["content"]) if content]
        if all(isinstance(content, str) for content in both):
            turn["content"] = "\n\n".join(both)
        else:
            turn["content"] = [p for content in both for p in anthropic_wire.blocks_of(content)]
        if "tool_calls" in message:
            turn["tool_calls"] = turn.get("tool_calls", []) + message["tool_calls"]
        if "weight" in message:
            turn["weight"] = message["weight"]
    return joined


def _with_call_ids(place: str, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Gives ids to the calls that lack them, and their results in order.

    A result whose call is not there is left out, as at the start of a history that was trimmed.
    """
    kept, waiting = [], list[str]()
    for number, message in enumerate(messages):
        if message["role"] == "assistant":
            for i, call in enumerate(calls := message.get("tool_calls", ())):
                call["id"] = str(call["id"] or f"call_{number}_{i}")
            waiting = [call["id"] for call in calls]
        elif message["role"] == "tool":
            message["tool_call_id"] = id = str(message["tool_call_id"] or next(iter(waiting), ""))
            if id not in waiting:
                _log.warning("%s: skipped a tool's result that answers no call.", place)
                continue
            waiting.remove(id)
        kept.append(message)
    return kept
