"""Implements `/v1/responses`, and keeps the responses that memory wrote."""

import collections
import json
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from grpo_jax.reuse.examples import with_note
from grpo_jax.reuse.requests import Bypass
from grpo_jax.reuse.tracking import EpisodeState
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
_MAX_BYTES = 64 * 2**20  # Of the requests whose responses are kept.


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
        return ParsedReply(str(body.get("id") or ""), message)

    def stream_parser(self) -> StreamParser:
        """Returns a parser for one streamed reply."""
        return _ResponsesStreamParser().on_event

    def write(self, fields: Fields, message: Message) -> dict[str, Any]:
        """Returns the body of a reply to this request, with a new id."""
        output: list[dict[str, Any]] = [
            {"type": "function_call", "id": _new_id("fc"), "call_id": call.id}
            | {"name": call.name, "arguments": call.arguments}
            for call in message.tool_calls
        ]
        if message.content or not output:
            output[:0] = (_message_item(phase, text) for phase, text in _texts(message))
        read, written = message.usage.prompt_tokens, message.usage.completion_tokens
        return {name: fields.get(name) for name in _ECHOED} | {
            "id": _new_id("resp"),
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


class _Kept(NamedTuple):
    size: int
    episode: EpisodeState
    items: list[Any]  # That its id stands for.
    response: Fields | None = None  # None for one item of a response.


class StoredResponses:
    """Keeps in RAM, as a provider would, the latest responses that memory wrote.

    The provider has never seen them, so a request that refers to one is written out in full. After
    a restart the provider refuses such an id.
    """

    def __init__(self) -> None:
        self._kept = collections.OrderedDict[tuple[str, str], _Kept]()  # By tenant and id.
        self._bytes = 0

    def keep(
        self, tenant: str, episode: EpisodeState, fields: Fields, response: Fields, size: int
    ) -> None:
        """Keeps a response and its items. `size` is that of the request, in bytes."""
        if fields.get("store") is False:
            return
        size, output = max(size, 1024), response["output"]
        items = [*_input_items(fields), *output]
        self._kept[tenant, response["id"]] = _Kept(size, episode, items, response)
        self._kept.update({(tenant, item["id"]): _Kept(size, episode, [item]) for item in output})
        self._bytes += size * (1 + len(output))
        while self._bytes > _MAX_BYTES:
            self._bytes -= self._kept.popitem(last=False)[1].size

    def held(self) -> list[tuple[EpisodeState, Any]]:
        """Returns all the text that is kept, with the episode that each part came from."""
        return [(kept.episode, (kept.items, kept.response)) for kept in self._kept.values()]

    def drop_forgotten(self) -> None:
        """Drops the responses of the episodes that are marked as forgotten."""
        for key in [key for key, kept in self._kept.items() if kept.episode.is_forgotten]:
            self._bytes -= self._kept.pop(key).size

    def has(self, tenant: str, request: Incoming) -> bool:
        """Returns whether the request's path names one of the tenant's kept responses."""
        return (tenant, request.path.rpartition("/")[2]) in self._kept

    def answer(self, tenant: str, request: Incoming) -> Reply | None:
        """Retrieves or deletes one of ours. Any other request is the provider's."""
        route, _, id = request.path.rpartition("/")
        kept = self._kept.get((tenant, id)) if route.endswith("/responses") else None
        if kept is None or kept.response is None:
            return None
        if request.method == "GET":
            streams = ("stream", "true") in parse_qsl(request.query)
            return reply_with(ResponsesWire(), {"stream": streams}, kept.response)
        if request.method == "DELETE":
            for part in (kept.response, *kept.response["output"]):
                self._bytes -= self._kept.pop((tenant, part["id"])).size
            return json_reply({"id": id, "object": "response", "deleted": True})
        return None

    def spell_out(self, tenant: str, fields: Fields) -> Fields:
        """Returns the request without our ids. One that is no longer kept is left as it is."""
        given = _input_items(fields)
        earlier = self._items(tenant, fields.get("previous_response_id"))
        items = list(earlier or ())
        for item in given:
            items += (_is_reference(item) and self._items(tenant, item["id"])) or [item]
        items = [_without_our_id(item) for item in items]
        if items == given:
            return fields
        rest = {k: v for k, v in fields.items() if k != "previous_response_id" or not earlier}
        return rest | {"input": items}

    def _items(self, tenant: str, id: Any) -> list[Any] | None:
        return kept.items if (kept := self._kept.get((tenant, id))) else None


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
    item = {"type": "message", "id": _new_id("msg"), "role": "assistant", "content": [part]}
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


def _new_id(kind: str) -> str:
    return f"{kind}{OURS}{uuid.uuid4().hex}"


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
        yield (
            "output_item.added",
            {"output_index": index, "item": item | empty | {"status": "in_progress"}},
        )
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
