"""`/v1/chat/completions`."""

import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from grpo_jax.clients.openai_wire import read_reply, write_completion
from grpo_jax.clients.streams import StreamedCompletion, chunks_of
from grpo_jax.serving.http import Reply, json_reply
from grpo_jax.types import Message

# MERGED: What the proxy needs to know about one API's requests and replies.

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class ParsedReply:
    """A whole reply. `message.truncated` marks any that is cut short, refused or not understood."""

    id: str
    message: Message
    as_sent: Fields = field(default_factory=dict)  # A chat message, with the provider's own fields.


class Listener(Protocol):
    def hear(self, event: Fields) -> ParsedReply | None:
        """Takes a stream's next event. Returns the reply, if it is whole so far."""


class Wire(Protocol):
    """Its methods may raise anything on data of another form."""

    history: str  # The field of a request that holds the conversation.

    def as_chat(self, fields: Fields) -> Fields:
        """The request as a chat completions request. Raises `Bypass`."""

    def thread(self, fields: Fields) -> tuple[Any, Sequence[str]]:
        """The last thing that the user said, and the ids of the calls answered since."""

    def read(self, body: Fields) -> ParsedReply: ...

    def listener(self) -> Listener: ...

    def write(self, fields: Fields, message: Message) -> dict[str, Any]:
        """The body of a reply to this request, with a new id."""

    def events(self, fields: Fields, body: Fields) -> Iterator[str]:
        """The same reply as server-sent events."""


def reply_with(wire: Wire, fields: Fields, body: Fields) -> Reply:
    if not fields.get("stream"):
        return json_reply(body)
    headers = [("content-type", "text/event-stream"), ("cache-control", "no-cache")]
    return Reply(
        200, headers, "".join(f"{event}\n\n" for event in wire.events(fields, body)).encode()
    )


class EventReader:
    """Server-sent events, from chunks that may end anywhere."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> Iterator[Fields]:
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
                if data and data != b"[DONE]":
                    yield json.loads(data)


# MERGED: `/v1/chat/completions`.


class ChatWire:
    history = "messages"

    def as_chat(self, fields: Fields) -> Fields:
        return fields

    def thread(self, fields: Fields) -> tuple[Any, Sequence[str]]:
        said, answered = None, list[str]()
        for message in fields["messages"]:
            if message["role"] == "user":
                said, answered = message["content"], []
            elif message["role"] == "tool":
                answered.append(message["tool_call_id"])
        return said, answered

    def read(self, body: Fields) -> ParsedReply:
        message = read_reply(json.dumps(body), "call")
        return ParsedReply(str(body.get("id") or ""), message, body["choices"][0]["message"])

    def listener(self) -> Listener:
        return _Listener()

    def write(self, fields: Fields, message: Message) -> dict[str, Any]:
        return write_completion(f"chatcmpl-memory-{uuid.uuid4().hex}", fields["model"], message)

    def events(self, fields: Fields, body: Fields) -> Iterator[str]:
        yield from (f"data: {json.dumps(chunk)}" for chunk in chunks_of(fields, body))
        yield "data: [DONE]"


class _Listener:
    def __init__(self) -> None:
        self._stream = StreamedCompletion()

    def hear(self, event: Fields) -> ParsedReply | None:
        self._stream.add(event)
        return ChatWire().read(body) if (body := self._stream.body()) else None
