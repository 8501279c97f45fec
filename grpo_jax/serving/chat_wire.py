"""Defines what the proxy needs of a wire format, and implements `/v1/chat/completions`.

It also reads server-sent events, which all formats use.
"""

import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from grpo_jax.clients.openai_wire import error_status, read_reply, write_completion
from grpo_jax.clients.streams import StreamedCompletion, chunks_of
from grpo_jax.reuse.examples import with_note
from grpo_jax.reuse.handover import new_completion_id
from grpo_jax.serving.http import BrokenStream, Reply, json_reply
from grpo_jax.types import Message

Fields = Mapping[str, Any]

_OPENING_EVENTS = ["response.created", "response.queued", "response.in_progress"]
_OPENING_EVENTS += ["message_start", "ping"]
_LAST_EVENTS = ["response.completed", "response.incomplete", "message_stop"]


@dataclass(frozen=True)
class ParsedReply:
    """Holds a reply. `message.truncated` marks one that is cut short, refused or unknown."""

    id: str
    message: Message
    as_sent: Fields = field(default_factory=dict)  # A chat message or a Response, as it came.


# Takes a stream's next event, and returns the reply if it is whole so far.
StreamParser = Callable[[Fields], ParsedReply | None]


class Wire(Protocol):
    """Converts one API's requests and replies. Its methods may raise on malformed data."""

    history: str  # The field of a request that holds the conversation.

    def as_chat(self, fields: Fields) -> Fields:
        """Returns the request as a chat completions request. Raises `Bypass`."""

    def transcript(self, fields: Fields) -> Sequence[Fields]:
        """Returns the history as chat messages, even that of a request which bypasses the memory.

        Only their roles, texts and call ids are read, to follow the conversation.
        """

    def with_note(self, fields: Fields, index: int, text: str) -> Fields:
        """Returns the request with `text` appended to one of its user messages, by its index."""

    def read(self, body: Fields) -> ParsedReply:
        """Returns the reply in a body that was not streamed."""

    def stream_parser(self) -> StreamParser:
        """Returns a parser for one streamed reply."""

    def write(self, fields: Fields, message: Message) -> dict[str, Any]:
        """Returns the body of a reply to this request, with a new id."""

    def events(self, fields: Fields, body: Fields) -> Iterator[str]:
        """Yields the reply `body` as server-sent events."""


def reply_with(wire: Wire, fields: Fields, body: Fields) -> Reply:
    """Returns `body` as a reply, streamed if the request asked for that."""
    if not fields.get("stream"):
        return json_reply(body)
    headers = [("content-type", "text/event-stream"), ("cache-control", "no-cache")]
    return Reply(
        200, headers, "".join(f"{event}\n\n" for event in wire.events(fields, body)).encode()
    )


class EventReader:
    """Reads server-sent events from chunks that may end anywhere.

    Attributes:
      has_ended: whether the API's last event has come, after which a client reads no further.
    """

    def __init__(self) -> None:
        self.has_ended = False
        self._rest = bytearray()
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> Iterator[Fields]:
        """Yields the events that this chunk completes."""
        self._rest += chunk
        if b"\n" not in chunk:  # A line may run to megabytes.
            return
        *lines, rest = bytes(self._rest).replace(b"\r\n", b"\n").split(b"\n")
        self._rest = bytearray(rest)
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line.removeprefix(b"data:").strip())
            elif not line:
                data, self._data = b"\n".join(self._data), []
                if data == b"[DONE]":
                    self.has_ended = True
                elif data:
                    event = json.loads(data)
                    self.has_ended |= isinstance(event, dict) and event.get("type") in _LAST_EVENTS
                    yield event


async def peek(reply: Reply) -> tuple[Reply, int | None, str]:
    """Reads just enough of a reply to see whether it is an error, which may be inside a 200.

    Returns the same reply to relay, the error's status or None, and the text that was read.
    """
    rest, read, events = reply.chunks(), bytearray(), EventReader()
    is_stream, is_broken = reply.status == 200 and reply.is_stream, False
    data: Any = None
    try:
        async for chunk in rest:
            read += chunk
            if is_stream and (data := next(filter(_has_content, list(events.feed(chunk))), None)):
                break
        if not is_stream:
            data = json.loads(read)
    except BrokenStream:
        is_broken = True
    except (ValueError, AttributeError):
        pass

    async def again() -> AsyncIterator[bytes]:
        yield bytes(read)
        if is_broken:
            raise BrokenStream
        async for chunk in rest:
            yield chunk

    status = reply.status if reply.status != 200 else status_within(data)
    text = json.dumps(data) if is_stream else read.decode(errors="replace")
    return replace(reply, body=again()), status, text


def status_within(data: Any) -> int | None:
    """Returns the status of an error inside a 200 or an event, or None if there is none."""
    kind = data.get("type") if isinstance(data, dict) else None
    if kind == "message_start":  # Its `message` is the reply, not an error's text.
        return None
    return error_status(data["response"] if kind == "response.failed" else data)


def _has_content(event: Fields) -> bool:
    return event.get("type") not in _OPENING_EVENTS and (
        event.get("choices") != [] or "error" in event
    )


class ChatWire:
    """The wire format of `/v1/chat/completions`."""

    history = "messages"

    def as_chat(self, fields: Fields) -> Fields:
        """Returns the request, which already has that form."""
        return fields

    def transcript(self, fields: Fields) -> Sequence[Fields]:
        """Returns the history, which already has that form."""
        return fields["messages"]

    def with_note(self, fields: Fields, index: int, text: str) -> Fields:
        """Returns the request with `text` appended to one of its user messages, by its index."""
        return {**fields, "messages": with_note(fields["messages"], index, text)}

    def read(self, body: Fields) -> ParsedReply:
        """Returns the reply in a body that was not streamed."""
        message = read_reply(json.dumps(body), "call")
        return ParsedReply(str(body.get("id") or ""), message, body["choices"][0]["message"])

    def stream_parser(self) -> StreamParser:
        """Returns a parser for one streamed reply."""
        stream = StreamedCompletion()

        def parse(event: Fields) -> ParsedReply | None:
            stream.add(event)
            return self.read(body) if (body := stream.body()) else None

        return parse

    def write(self, fields: Fields, message: Message) -> dict[str, Any]:
        """Returns the body of a reply to this request, with a new id."""
        return write_completion(new_completion_id(), fields["model"], message)

    def events(self, fields: Fields, body: Fields) -> Iterator[str]:
        """Yields the reply `body` as server-sent events."""
        yield from (f"data: {json.dumps(chunk)}" for chunk in chunks_of(fields, body))
        yield "data: [DONE]"


async def with_unique_id(
    chunks: AsyncIterator[bytes], unique_id: Callable[[str], Awaitable[str]]
) -> AsyncIterator[bytes]:
    """Yields a chat stream, with its id changed in each chunk if `unique_id` gives another."""
    rest, given, own = b"", "", ""
    async for chunk in chunks:
        if given and own == given:
            yield chunk
            continue
        *lines, rest = (rest + chunk).split(b"\n")
        for i, line in enumerate(lines):
            if event := _event_with_id(line):
                given = given or str(event["id"])
                own = own or await unique_id(given)
                if own != given:
                    lines[i] = f"data: {json.dumps(event | {'id': own})}".encode()
        passed = b"".join(line + b"\n" for line in lines)
        if given and own == given:
            passed, rest = passed + rest, b""
        yield passed
    yield rest


def _event_with_id(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, AttributeError):
        if line.startswith(b"data:") and (event := json.loads(line[5:])).get("id"):
            return event
    return None
