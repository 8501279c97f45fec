"""What the proxy needs to know about one API's requests and replies."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from grpo_jax.serving.http import Reply, json_reply
from grpo_jax.types import Message

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Heard:
    """A whole reply. `message.truncated` marks any that is cut short, refused or not understood."""

    id: str
    message: Message
    as_sent: Fields = field(default_factory=dict)  # A chat message, with the provider's own fields.


class Listener(Protocol):
    def hear(self, event: Fields) -> Heard | None:
        """Takes a stream's next event. Returns the reply, if it is whole so far."""


class Wire(Protocol):
    """Its methods may raise anything on data of another form."""

    history: str  # The field of a request that holds the conversation.

    def as_chat(self, fields: Fields) -> Fields:
        """The request as a chat completions request. Raises `Bypass`."""

    def thread(self, fields: Fields) -> tuple[Any, Sequence[str]]:
        """The last thing that the user said, and the ids of the calls answered since."""

    def read(self, body: Fields) -> Heard: ...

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
