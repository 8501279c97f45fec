"""Implements `/v1/responses`, and answers for the responses that no provider has seen."""

import json
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from grpo_jax.reuse.examples import with_note
from grpo_jax.reuse.requests import Bypass
from grpo_jax.serving.chat_wire import Fields, ParsedReply, StreamParser, reply_with
from grpo_jax.serving.http import Incoming, Reply, json_reply
from grpo_jax.types import Message, ToolCall, Usage

OURS = "_memory_"  # In the id of a response or an item that the provider has never seen.

_HELD_BY_PROVIDER = ("previous_response_id", "conversation", "prompt", "background")
_TRANSLATED = ("input", "instructions", "text", "include", "reasoning", "truncation")
_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "text", "top_p")
_BETWEEN_ITEMS = "\n\n"  # Joins the messages of one turn into one text.
_PLAIN_ITEMS = ("message", "function_call", "function_call_output")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# An item's id has its response's number, and ends in its place there.
_OUR_ID = re.compile(rf"[a-z]+{OURS}([0-9a-f]{{28}})[0-9a-f]{{4}}")


def with_stored_items(
    turn: Message, asked: Sequence[Message], stored: Sequence[Message]
) -> Message:
    """Returns a turn from memory, divided into messages as the stored one was, with their phases.

    `asked` is the request's conversation, and `stored` the one that the turn was served from.
    """
    turns = [message for message in stored if message.role == "assistant"]
    if not turn.tool_calls:
        return _divided_like(turn, turns[-1]) if turns and not turns[-1].tool_calls else turn
    # Text beside calls is not traced, so it is served only in the very same conversation, and
    # only if its numbers stand there.
    seen = [
        [m.content for m in said[: len(asked)] if m.role != "assistant"] for said in (asked, stored)
    ]
    if turn.action != "replay" or len(stored) <= len(asked) or seen[0] != seen[1]:
        return turn
    original, known = stored[len(asked)], " ".join(seen[0])
    if not original.tool_calls or any(n not in known for n in re.findall(r"\d+", original.content)):
        return turn
    # A turn that was read from a later request's history has no parts of its own.
    phase = "commentary" if any(phase for m in turns for phase, _ in m.parts) else ""
    parts = original.parts or ((phase, len(original.content)),)
    return replace(turn, content=original.content, parts=parts)


class ResponsesWire:
    """The wire format of `/v1/responses`.

    A reply from memory keeps its messages and their `phase`, but never its reasoning.
    """

    history = "input"

    def as_chat(self, fields: Fields) -> Fields:
        """Returns the request as a chat completions request. Raises `Bypass`."""
        items = _input_items(fields)
        if any(map(fields.get, _HELD_BY_PROVIDER)) or any(map(_is_reference, items)):
            raise Bypass("provider_state")
        if any("logprobs" in name for name in fields.get("include") or ()):
            raise Bypass("logprobs")
        if any(tool["type"] != "function" for tool in fields.get("tools") or ()):
            raise Bypass("other_tools")
        chat = {name: value for name, value in fields.items() if name not in _TRANSLATED}
        chat["tools"] = [{"function": tool} for tool in fields.get("tools") or ()]
        chat["max_completion_tokens"] = chat.pop("max_output_tokens", None)
        if isinstance(choice := fields.get("tool_choice"), dict) and "name" in choice:
            chat["tool_choice"] = {"type": choice["type"], "function": {"name": choice["name"]}}
        text = dict(fields.get("text") or {})
        if form := dict(text.pop("format", None) or {}):
            chat["response_format"] = {"type": form.pop("type")}
            if form:
                chat["response_format"]["json_schema"] = form
        instructions = fields.get("instructions")
        system = [{"role": "system", "content": instructions}] if instructions else []
        return chat | text | {"messages": system + _as_messages(items)}

    def transcript(self, fields: Fields) -> Sequence[Fields]:
        """Returns the history as chat messages, without the items and parts that are not text."""
        items = []
        for item in _input_items(fields):
            if (item.get("type") or "message") in _PLAIN_ITEMS and not _is_reference(item):
                texts = {key: _text_in(item[key]) for key in item.keys() & {"content", "output"}}
                items.append({**item, **texts})
        system = {"role": "system", "content": fields.get("instructions")}
        return [system, *_as_messages(items)]

    def with_note(self, fields: Fields, index: int, text: str) -> Fields:
        """Returns the request with `text` appended to one of its user messages, by its index."""
        return {**fields, "input": with_note(_input_items(fields), index, text, "input_text")}

    def read(self, body: Fields) -> ParsedReply:
        """Returns the reply in a body that was not streamed."""
        items = [item for item in body["output"] if item["type"] != "reasoning"]
        parts = [part for item in items if item["type"] == "message" for part in item["content"]]
        calls = [item for item in items if item["type"] == "function_call"]
        kinds = {found["type"] for found in (*items, *parts)}
        is_plain = kinds <= {"message", "output_text", "function_call"}
        statuses = {found.get("status") or "completed" for found in (body, *items)}
        said = [
            (item.get("phase") or "", text)
            for item in items
            if (text := "".join(part.get("text", "") for part in item.get("content") or ()))
        ]
        is_divided = len(said) > 1 or any(phase for phase, _ in said)
        usage = body.get("usage") or {}
        message = Message(
            "assistant",
            _BETWEEN_ITEMS.join(text for _, text in said),
            tuple(ToolCall(call["call_id"], call["name"], call["arguments"]) for call in calls),
            truncated=not is_plain or statuses != {"completed"} or bool(body.get("error")),
            usage=Usage(*(int(usage.get(f"{kind}_tokens") or 0) for kind in ("input", "output"))),
            parts=tuple((phase, len(text)) for phase, text in said if is_divided),
        )
        return ParsedReply(str(body.get("id") or ""), message, body)

    def stream_parser(self) -> StreamParser:
        """Returns a parser for one streamed reply."""
        return _ResponsesStreamParser().on_event

    def write(self, fields: Fields, message: Message) -> dict[str, Any]:
        """Returns the body of a reply to this request, with a new id."""
        output: list[dict[str, Any]] = [
            {"type": "function_call", "call_id": call.id}
            | {"name": call.name, "arguments": call.arguments}
            for call in message.tool_calls
        ]
        if message.content or not output:
            output[:0] = (_message_item(phase, text) for phase, text in _texts(message))
        number = uuid.uuid4().hex[:28]
        for place, item in enumerate(output):
            kind = "msg" if item["type"] == "message" else "fc"
            item["id"] = f"{kind}{OURS}{number}{place:04x}"
        read, written = message.usage.prompt_tokens, message.usage.completion_tokens
        return {name: fields.get(name) for name in _ECHOED} | {
            "id": _response_id(number),
            "object": "response",
            "created_at": int(time.time()),
            "model": fields["model"],
            "status": "incomplete" if message.truncated else "completed",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if message.truncated else None,
            "output": [item | {"status": "completed"} for item in output],
            "parallel_tool_calls": fields.get("parallel_tool_calls") is not False,
            "tool_choice": fields.get("tool_choice") or "auto",
            "tools": fields.get("tools") or [],
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            },
        }

    def events(self, fields: Fields, body: Fields) -> Iterator[str]:
        """Yields the reply `body` as server-sent events."""
        for number, (name, data) in enumerate(_events(body)):
            event = {"type": f"response.{name}", "sequence_number": number} | data
            yield f"event: {event['type']}\ndata: {json.dumps(event)}"


class KeptResponse(NamedTuple):
    """Holds a response that no provider has seen, and the input that it answered.

    Whoever wrote it keeps it, as a provider would, since later requests may refer to it.
    """

    input: list[Any]
    response: Fields

    @classmethod
    def of(cls, fields: Fields, response: Fields) -> "KeptResponse":
        """Returns what there is to keep of a request and its response."""
        return cls(_input_items(fields), response)

    def answer(self, request: Incoming) -> Reply:
        """Returns the reply to a request that `response_named` has found to be for it."""
        if request.method == "DELETE":
            return json_reply({"id": self.response["id"], "object": "response", "deleted": True})
        streams = ("stream", "true") in parse_qsl(request.query)
        return reply_with(ResponsesWire(), {"stream": streams}, self.response)


def response_named(request: Incoming) -> str | None:
    """Returns the id of our response that a request retrieves or deletes, if it does."""
    route, _, id = request.path.rpartition("/")
    is_for_one = request.method in ("GET", "DELETE") and route.endswith("/responses")
    return id if is_for_one and _response_of(id) == id else None


def responses_needed(fields: Fields) -> set[str]:
    """Returns the ids of our responses that `spell_out` needs for a request."""
    ids = [item["id"] for item in _input_items(fields) if _is_reference(item)]
    return set(filter(None, map(_response_of, [fields.get("previous_response_id"), *ids])))


def spell_out(fields: Fields, kept: Mapping[str, KeptResponse]) -> Fields:
    """Returns the request without our ids. One that is not in `kept` is left as it is."""

    def in_full(item: Fields) -> Fields:
        found = kept.get(_response_of(item["id"]) or "") if _is_reference(item) else None
        output = found.response["output"] if found else ()
        return next((ours for ours in output if ours["id"] == item["id"]), item)

    given, earlier = _input_items(fields), kept.get(str(fields.get("previous_response_id")))
    items = [*earlier.input, *earlier.response["output"]] if earlier else []
    items = [_without_our_id(item) for item in (*items, *map(in_full, given))]
    if items == given:
        return fields
    rest = {k: v for k, v in fields.items() if k != "previous_response_id" or not earlier}
    return rest | {"input": items}


def _without_our_id(item: Fields) -> Fields:
    if OURS not in str(item.get("id")) or _is_reference(item):
        return item
    return {name: value for name, value in item.items() if name != "id"}


class _ResponsesStreamParser:
    def __init__(self) -> None:
        self._items: list[Fields] = []  # Some servers leave them out of the last event.
        self._has_failed = False

    def on_event(self, event: Fields) -> ParsedReply | None:
        kind = event.get("type")
        self._has_failed |= kind == "error" or bool(event.get("error"))
        if kind == "response.output_item.done":
            self._items.append(event["item"])
        if kind not in _LAST_EVENTS:
            return None
        body = {**event["response"], "output": event["response"].get("output") or self._items}
        is_whole = kind == "response.completed" and not self._has_failed
        return ResponsesWire().read(body if is_whole else body | {"status": "failed"})


def _input_items(fields: Fields) -> list[Any]:
    given = fields.get("input") or []
    return [{"role": "user", "content": given}] if isinstance(given, str) else list(given)


def _is_reference(item: Fields) -> bool:
    return item.get("type") == "item_reference" or item.keys() == {"id"}


def _message_item(phase: str, text: str) -> dict[str, Any]:
    part = {"type": "output_text", "text": text, "annotations": []}
    item = {"type": "message", "role": "assistant", "content": [part]}
    return {**item, "phase": phase} if phase else item


def _texts(message: Message) -> list[tuple[str, str]]:
    """Returns the phase and text of each of a turn's messages."""
    texts, start = [], 0
    for phase, length in message.parts or [("", len(message.content))]:
        texts.append((phase, message.content[start : start + length]))
        start += length + len(_BETWEEN_ITEMS)
    return texts


def _divided_like(answer: Message, stored: Message) -> Message:
    """Divides by paragraphs, since an adapted answer has other values and so other lengths."""
    if not stored.parts or answer.content == stored.content:
        return replace(answer, parts=stored.parts)
    *leading, (last_phase, _) = _texts(stored)
    paragraphs, parts = answer.content.split(_BETWEEN_ITEMS), []
    for phase, text in leading:
        if (count := len(text.split(_BETWEEN_ITEMS))) < len(paragraphs):
            parts.append((phase, len(_BETWEEN_ITEMS.join(paragraphs[:count]))))
            paragraphs = paragraphs[count:]
    return replace(answer, parts=(*parts, (last_phase, len(_BETWEEN_ITEMS.join(paragraphs)))))


def _response_id(number: str) -> str:
    return f"resp{OURS}{number}0000"


def _response_of(id: Any) -> str | None:
    """Returns the id of our response that this id names, or names an item of."""
    return _response_id(found[1]) if (found := _OUR_ID.fullmatch(str(id))) else None


def _as_messages(items: Sequence[Fields]) -> list[dict[str, Any]]:
    """Returns the items as chat messages, one for each assistant turn, without reasoning."""
    messages: list[dict[str, Any]] = []
    for item in items:
        kind = item.get("type") or "message"
        if kind == "function_call_output":
            result = {"tool_call_id": item["call_id"], "content": _as_text(item["output"])}
            messages.append({"role": "tool"} | result)
        elif kind == "message" and item["role"] != "assistant":
            messages.append({"role": item["role"], "content": _as_text(item["content"])})
        elif kind in ("message", "function_call"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            if kind == "message":
                texts = (messages[-1]["content"], _as_text(item["content"]))
                messages[-1]["content"] = _BETWEEN_ITEMS.join(filter(None, texts))
            else:
                function = {"name": item["name"], "arguments": item["arguments"]}
                messages[-1]["tool_calls"].append({"id": item["call_id"], "function": function})
        elif kind != "reasoning":
            raise Bypass("other_tools")
    return messages


def _as_text(content: Any) -> str:
    parts = () if isinstance(content, str) else content
    if any(part["type"] not in ("input_text", "output_text") for part in parts):
        raise Bypass("not_text")
    return _text_in(content)


def _text_in(content: Any) -> str:
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _events(body: Fields) -> Iterator[tuple[str, dict[str, Any]]]:
    begun: Fields = {**body, "status": "in_progress", "output": [], "usage": None}
    yield from (("created", {"response": begun}), ("in_progress", {"response": begun}))
    for index, item in enumerate(body["output"]):
        at = {"output_index": index, "item_id": item["id"]}
        empty: Fields = {"content": []} if item["type"] == "message" else {"arguments": ""}
        added = item | empty | {"status": "in_progress"}
        yield "output_item.added", {"output_index": index, "item": added}
        if item["type"] == "message":
            (part,), at = item["content"], at | {"content_index": 0}
            yield "content_part.added", at | {"part": part | {"text": ""}}
            yield "output_text.delta", at | {"delta": part["text"], "logprobs": []}
            yield "output_text.done", at | {"text": part["text"], "logprobs": []}
            yield "content_part.done", at | {"part": part}
        else:
            yield "function_call_arguments.delta", at | {"delta": item["arguments"]}
            yield "function_call_arguments.done", at | {k: item[k] for k in ("name", "arguments")}
        yield "output_item.done", {"output_index": index, "item": item}
    yield body["status"], {"response": body}
