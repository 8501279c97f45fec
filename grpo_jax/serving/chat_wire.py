"""`/v1/chat/completions`."""

import json
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from grpo_jax.clients.openai_wire import read_reply, write_completion
from grpo_jax.reuse.chat_streams import StreamedCompletion, chunks_of
from grpo_jax.serving.wire import Fields, Heard, Listener
from grpo_jax.types import Message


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

    def read(self, body: Fields) -> Heard:
        message = read_reply(json.dumps(body), "call")
        return Heard(str(body.get("id") or ""), message, body["choices"][0]["message"])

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

    def hear(self, event: Fields) -> Heard | None:
        self._stream.add(event)
        return ChatWire().read(body) if (body := self._stream.body()) else None
