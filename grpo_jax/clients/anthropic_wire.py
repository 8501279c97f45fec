"""Converts the JSON of Anthropic's Messages API to that of chat completions and to our records.

The proxy and the reader of logs share it. Thinking blocks, signatures and `cache_control` are left
out of what it returns, so they are never stored and never set two requests apart.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from grpo_jax.clients.openai_wire import is_whole
from grpo_jax.models.call_syntax import json_object
from grpo_jax.types import Message, ToolCall, Usage

Block = Mapping[str, Any]

THINKING = ("thinking", "redacted_thinking")

_PROMPT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
# Claude Code opens its system prompt with this. It varies by request, and instructs no model.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:( *\w+=[\w.-]*;)+\s*")


def blocks_of(content: Any) -> list[Block]:
    """Returns a message's content, which may be plain text, as a list of blocks."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or ())


def chat_messages(system: Any, messages: Sequence[Block]) -> list[dict[str, Any]]:
    """Returns a conversation as chat messages.

    Each tool result becomes a message, before the text that came with it. Neighbouring messages of
    the assistant become one, as they do for the provider. A block that is neither text nor a call,
    such as an image, stays as a part with only its `type`.
    """
    chat: list[dict[str, Any]] = []
    if prompt := _content(blocks_of(system), "\n"):
        prompt = _ATTRIBUTION.sub("", prompt) if isinstance(prompt, str) else prompt
        chat.append({"role": "system", "content": prompt})
    turn: list[Block] = []
    for message in messages:
        blocks = blocks_of(message["content"])
        if message["role"] == "assistant":
            if turn:
                chat.pop()
            turn = [*turn, *blocks]
            chat.append(_assistant_message(turn))
            continue
        turn = []
        chat += (_tool_message(block) for block in blocks if block["type"] == "tool_result")
        if not holds_only_results(message):
            said = [block for block in blocks if block["type"] != "tool_result"]
            chat.append({"role": message["role"], "content": _content(said, "\n")})
    return chat


def holds_only_results(message: Block) -> bool:
    """Returns whether a user's message only answers calls, and so continues the model's turn."""
    return {block["type"] for block in blocks_of(message["content"])} == {"tool_result"}


def chat_tool(tool: Block) -> dict[str, Any]:
    """Returns a tool in the chat format. One that is not a plain function keeps only its `type`.

    Those are the tools that the provider defines or runs, and any that the model cannot yet call.
    """
    is_callable = not tool.get("defer_loading") and "direct" in (
        tool.get("allowed_callers") or ["direct"]
    )
    if (kind := tool.get("type") or "custom") != "custom" or not is_callable:
        return {"type": kind}
    function = {"name": tool["name"], "description": tool.get("description") or ""}
    return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}


def read_reply(body: Block) -> Message:
    """Returns the turn in a reply, marked `truncated` unless memory could give the same reply.

    So it is marked if it has more than text and calls, or ended at one of the `stop_sequences`.
    Its prompt tokens include those that were read from the cache or written to it.
    """
    turn, usage = _assistant_message(blocks_of(body["content"])), body.get("usage") or {}
    reason, is_text = body.get("stop_reason"), isinstance(turn["content"], str)
    has_ended = reason not in (None, "stop_sequence") and is_whole(reason)
    return Message(
        "assistant",
        turn["content"] if is_text else "".join(part.get("text", "") for part in turn["content"]),
        tuple(ToolCall(call["id"], **call["function"]) for call in turn.get("tool_calls", ())),
        truncated=not (has_ended and is_text),
        usage=Usage(
            sum(int(usage.get(name) or 0) for name in _PROMPT_COUNTS),
            int(usage.get("output_tokens") or 0),
        ),
    )


def write_reply(id: str, model: str, message: Message) -> dict[str, Any]:
    """Returns the body of a reply whose turn is `message`."""
    content: list[Block] = blocks_of(message.content or None)
    content += (
        {"type": "tool_use", "id": call.id, "name": call.name, "input": _input_of(call)}
        for call in message.tool_calls
    )
    reason = "max_tokens" if message.truncated else "tool_use" if message.tool_calls else "end_turn"
    usage = dict.fromkeys(_PROMPT_COUNTS, 0) | {"input_tokens": message.usage.prompt_tokens}
    return {
        "id": id,
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": reason,
        "stop_sequence": None,
        "usage": usage | {"output_tokens": message.usage.completion_tokens},
    }


def _input_of(call: ToolCall) -> Block:
    """Returns a call's arguments. The API has only objects, so a model's broken text is wrapped."""
    arguments = json_object(call.arguments)
    return {"invalid_json": call.arguments} if arguments is None else arguments


def _assistant_message(blocks: Sequence[Block]) -> dict[str, Any]:
    said = [block for block in blocks if block["type"] not in (*THINKING, "tool_use")]
    calls = [
        {"id": block["id"], "type": "function", "function": _function(block)}
        for block in blocks
        if block["type"] == "tool_use"
    ]
    message = {"role": "assistant", "content": _content(said, "")}
    return message | {"tool_calls": calls} if calls else message


def _function(block: Block) -> dict[str, str]:
    return {"name": block["name"], "arguments": json.dumps(block["input"], ensure_ascii=False)}


def _tool_message(block: Block) -> dict[str, Any]:
    """Returns a result as a chat message. That has no flag for an error, so its text says so."""
    content = _content(blocks_of(block.get("content")), "\n")
    has_failed = block.get("is_error") or block.get("status") == "failed"
    if has_failed and isinstance(content, str) and not content.lower().startswith("error"):
        content = f"Error: {content}"
    if block.get("status") == "running":  # More of it is to come.
        content = [{"type": "running"}]
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": content}


def _content(blocks: Sequence[Block], between: str) -> Any:
    """Returns the blocks' text, or a list of parts if any block is not text."""
    if all(block["type"] == "text" for block in blocks):
        return between.join(block["text"] for block in blocks)
    return [{key: block[key] for key in ("type", "text") if key in block} for block in blocks]
