"""Implements Anthropic's `/v1/messages`, and keeps memory's turns within its rules on thinking.

Only the provider can sign a thinking block, so a turn from memory has none. Adaptive thinking
allows that anywhere. With a thinking budget, the first message after a user's must start with one
for as long as calls continue it, or the provider refuses the request or silently stops thinking.
There memory serves answers and later calls, and leaves the first calls to the model.
"""

import json
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from grpo_jax.clients import anthropic_wire
from grpo_jax.clients.anthropic_wire import THINKING, blocks_of, holds_only_results
from grpo_jax.reuse.handover import Provider, is_from_memory, told_call
from grpo_jax.reuse.requests import MUST_THINK, Bypass
from grpo_jax.serving.chat_wire import Fields, ParsedReply, StreamParser
from grpo_jax.types import Message

_HELD_BY_PROVIDER = ("container", "thread", "compaction", "resumption", "fallback_credit_token")
_TRANSLATED = ("system", "stop_sequences", "output_config", "output_format")
# These do not change what a good reply is. Any other field scopes the memory.
_ROUTINE = ("thinking", "cache_control", "diagnostics", "speed", "top_k")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_ABOUT_A_CALL = re.compile(r"thinking|reasoning|signature|tool.(use|call)")
_PREFIX_CHANGED = "bound to a different conversation"


class MessagesWire:
    """The wire format of `/v1/messages`."""

    history = "messages"

    def as_chat(self, fields: Fields) -> Fields:
        """Returns the request as a chat completions request. Raises `Bypass`."""
        if any(map(fields.get, _HELD_BY_PROVIDER)):
            raise Bypass("provider_state")
        tools = [anthropic_wire.chat_tool(tool) for tool in fields.get("tools") or ()]
        if fields.get("mcp_servers") or any(tool["type"] != "function" for tool in tools):
            raise Bypass("other_tools")
        if fields.get("max_tokens") in (0, 1):  # It only warms the provider's cache.
            raise Bypass("other_conversation")
        chat = {k: v for k, v in fields.items() if k not in (*_TRANSLATED, *_ROUTINE)}
        choice = fields.get("tool_choice") or {"type": "auto"}
        output = dict(fields.get("output_config") or {})
        if form := output.pop("format", None) or fields.get("output_format"):
            schema = {"schema": form["schema"]}
            chat["response_format"] = {"type": "json_schema", "json_schema": schema}
        return chat | {
            "messages": anthropic_wire.chat_messages(fields.get("system"), fields["messages"]),
            "tools": tools,
            "tool_choice": _CHOICES.get(choice["type"])
            or {"type": "function", "function": {"name": choice["name"]}},
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
            "stop": fields.get("stop_sequences"),
            "user": (fields.get("metadata") or {}).get("user_id"),
            "reasoning_effort": output.pop("effort", None),
            "output_config": output or None,
            MUST_THINK: _must_think(fields) or None,
        }

    def transcript(self, fields: Fields) -> Sequence[Fields]:
        """Returns the history as chat messages, whether or not memory could serve it."""
        return anthropic_wire.chat_messages(fields.get("system"), fields["messages"])

    def with_note(self, fields: Fields, index: int, text: str) -> Fields:
        """Returns the request with `text` after the user's `index`-th message."""
        messages = list(fields["messages"])
        at = [i for i, message in enumerate(messages) if _is_said_by_user(message)][index]
        content = [*blocks_of(messages[at]["content"]), *blocks_of(text)]
        messages[at] = {**messages[at], "content": content}
        return {**fields, "messages": messages}

    def read(self, body: Fields) -> ParsedReply:
        """Returns the reply in a body that was not streamed."""
        return ParsedReply(str(body.get("id") or ""), anthropic_wire.read_reply(body))

    def stream_parser(self) -> StreamParser:
        """Returns a parser for one streamed reply."""
        return _MessageStreamParser().on_event

    def write(self, fields: Fields, message: Message) -> dict[str, Any]:
        """Returns the body of a reply to this request, with a new id."""
        id = f"msg_memory_{uuid.uuid4().hex}"
        return anthropic_wire.write_reply(id, fields["model"], message)

    def events(self, fields: Fields, body: Fields) -> Iterator[str]:
        """Yields the reply `body` as server-sent events."""
        for name, data in _events(body):
            yield f"event: {name}\ndata: {json.dumps({'type': name} | data)}"


class MessagesAttempts:
    """Gives the forms in which a Messages request is sent, as `handover.Attempts` does for others.

    A request goes as it came, unless the provider refuses it on our account.

    - If it refuses memory's calls, they are told as text, and memory makes no more for an hour.
    - A provider may bind each thinking block to all that stood before it. If an example that stood
      there has gone, as after a restart, the request is sent without its thinking blocks.

    Args:
      may_have_changed: whether the proxy may have added text to this conversation's requests.
    """

    def __init__(self, provider: Provider, fields: Fields, may_have_changed: bool = False) -> None:
        self._provider, self._fields = provider, fields
        self._as_text, self._drops_thinking = not provider.takes_calls, False
        try:
            self._has_our_calls = any(map(_our_calls, fields["messages"]))
        except (LookupError, TypeError, AttributeError):  # That is the provider's to refuse.
            self._has_our_calls = may_have_changed = False
        self.holds_our_turn = self._has_our_calls or may_have_changed
        self._may_have_changed = may_have_changed

    @property
    def changed(self) -> dict[str, Any] | None:
        """Returns the request to send, or None if it goes as it came."""
        messages = self._fields.get("messages")
        try:
            if self._as_text and self._has_our_calls:
                messages = _with_our_calls_as_text(self._fields["messages"])
            if self._drops_thinking:
                messages = _without_thinking(messages or ())
        except (LookupError, TypeError, AttributeError):
            return None
        is_same = messages == self._fields.get("messages")
        return None if is_same else {**self._fields, "messages": messages}

    def try_again(self, status: int | None, error: str = "") -> bool:
        """Takes the provider's error status, or None. Returns whether `changed` is a new form."""
        if status is None and self._as_text and self._provider.takes_calls:
            self._provider.refused_calls = time.monotonic()
        if status not in (400, 422):
            return False
        earlier = self.changed
        if _PREFIX_CHANGED in error and (self._may_have_changed or earlier):
            self._drops_thinking = True
        elif self._has_our_calls and _ABOUT_A_CALL.search(error.lower()):
            self._as_text = True
        return self.changed != earlier


def _is_said_by_user(message: Fields) -> bool:
    return message["role"] == "user" and not holds_only_results(message)


def _must_think(fields: Fields) -> bool:
    """Returns whether calls at this point would need a thinking block before them."""
    if (fields.get("thinking") or {}).get("type") != "enabled":
        return False
    opening: list[Fields] = []  # The blocks of the first message since the user last spoke.
    for message in fields["messages"]:
        if _is_said_by_user(message):
            opening = []
        elif message["role"] == "assistant":
            opening = opening or blocks_of(message["content"])
    return not opening or opening[0]["type"] not in THINKING


def _our_calls(message: Fields) -> dict[str, Fields]:
    """Returns a message's calls by id, if memory wrote them all."""
    calls = {b["id"]: b for b in blocks_of(message["content"]) if b["type"] == "tool_use"}
    return calls if all(map(is_from_memory, calls)) else {}


def _with_our_calls_as_text(messages: Sequence[Fields]) -> list[Fields]:
    """Returns the history with memory's calls and their results told in the message before them."""
    told: list[Fields] = []
    calls: dict[str, Fields] = {}
    for message in messages:
        if ours := _our_calls(message):
            calls = ours
        elif calls and message["role"] == "user":
            said = [new for b in blocks_of(message["content"]) for new in _as_text(b, calls)]
            if told and told[-1]["role"] == "user":
                said[:0] = blocks_of(told.pop()["content"])
            told.append({**message, "content": said})
        else:
            told.append(message)
            calls = {}
    return told


def _as_text(block: Fields, calls: dict[str, Fields]) -> list[Fields]:
    if not (call := calls.get(block.get("tool_use_id", ""))):
        return [block]
    heading = told_call(call["name"], json.dumps(call["input"], ensure_ascii=False))
    heading += " It failed." if block.get("is_error") else ""
    *blocks, last = [*blocks_of(heading), *blocks_of(block.get("content") or None)]
    marker = {"cache_control": block["cache_control"]} if "cache_control" in block else {}
    return [*blocks, {**last, **marker}]


def _without_thinking(messages: Sequence[Fields]) -> list[Fields]:
    kept = []
    for message in messages:
        blocks = blocks_of(message["content"])
        if said := [block for block in blocks if block["type"] not in THINKING]:
            kept.append(message if said == blocks else {**message, "content": said})
    return kept


class _MessageStreamParser:
    """Puts a streamed reply together. It is whole only at `message_stop`, with no error."""

    def __init__(self) -> None:
        self._body: dict[str, Any] = {}
        self._blocks: dict[int, tuple[Fields, list[str]]] = {}  # With the pieces of each.
        self._has_failed = False

    def on_event(self, event: Fields) -> ParsedReply | None:
        match event.get("type"):
            case "message_start":
                self._body = dict(event["message"])
            case "content_block_start":
                self._blocks[event["index"]] = (event["content_block"], [])
            case "content_block_delta":
                delta = event["delta"]
                piece = delta.get("text") or delta.get("partial_json") or ""
                self._blocks[event["index"]][1].append(piece)
            case "message_delta":  # Its counts are totals, and those that it lacks still stand.
                counts = {k: v for k, v in (event.get("usage") or {}).items() if v is not None}
                self._body |= event["delta"] | {"usage": (self._body.get("usage") or {}) | counts}
            case "error":
                self._has_failed = True
                return self._reply() if self._body else None
            case "message_stop":
                return self._reply()
        return None

    def _reply(self) -> ParsedReply:
        content = list(self._body.get("content") or ())
        for block, pieces in self._blocks.values():
            text = "".join(pieces)
            if block["type"] == "text":
                block = {**block, "text": block.get("text", "") + text}
            elif block["type"] == "tool_use" and text:
                try:
                    block = {**block, "input": json.loads(text)}
                except ValueError:  # Arguments that are streamed eagerly are not checked.
                    self._has_failed = True
            content.append(block)
        failure = {"stop_reason": None} if self._has_failed else {}
        return MessagesWire().read(self._body | {"content": content} | failure)


def _events(body: Fields) -> Iterator[tuple[str, dict[str, Any]]]:
    usage = body["usage"]
    begun = {**body, "content": [], "stop_reason": None, "usage": usage | {"output_tokens": 0}}
    yield "message_start", {"message": begun}
    for index, block in enumerate(body["content"]):
        empty: Fields
        if block["type"] == "text":
            empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            arguments = json.dumps(block["input"])
            empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": arguments}
        yield "content_block_start", {"index": index, "content_block": block | empty}
        yield "content_block_delta", {"index": index, "delta": delta}
        yield "content_block_stop", {"index": index}
    ending = {name: body[name] for name in ("stop_reason", "stop_sequence")}
    yield "message_delta", {"delta": ending, "usage": usage}
    yield "message_stop", {}
