"""`/v1/chat/completions`."""

import json
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from grpo_jax.clients.openai_wire import read_reply, write_completion
from grpo_jax.serving.wire import Fields, Heard, Listener
from grpo_jax.types import Message

_WHOLE = (None, "stop", "tool_calls")  # Some servers give no reason, unless they stream.


class ChatWire:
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
        message, choice = read_reply(json.dumps(body), "call"), body["choices"][0]
        failed = body.get("error") or choice["message"].get("refusal")
        is_cut = choice.get("finish_reason") not in _WHOLE
        return Heard(str(body.get("id", "")), replace(message, truncated=bool(failed or is_cut)))

    def listener(self) -> Listener:
        return _Listener()

    def write(self, fields: Fields, message: Message) -> dict[str, Any]:
        return write_completion(f"chatcmpl-memory-{uuid.uuid4().hex}", fields["model"], message)

    def events(self, fields: Fields, body: Fields) -> Iterator[str]:
        (choice,), head = body["choices"], {k: body[k] for k in ("id", "created", "model")}
        calls = enumerate(choice["message"].get("tool_calls", ()))
        deltas = [{"role": "assistant", "content": choice["message"]["content"]}]
        deltas += [{"tool_calls": [{"index": i, **call}]} for i, call in calls]
        parts = [(delta, None) for delta in deltas] + [({}, choice["finish_reason"])]
        chunks: list[dict[str, Any]] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": end}]}
            for delta, end in parts
        ]
        if (fields.get("stream_options") or {}).get("include_usage"):
            chunks.append({"choices": [], "usage": body["usage"]})
        for chunk in chunks:
            yield f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | chunk)}"
        yield "data: [DONE]"


class _Listener:
    """Joins the first choice's pieces."""

    def __init__(self) -> None:
        self._body: dict[str, Any] = {}
        self._texts = {"content": "", "refusal": ""}
        self._calls: dict[Any, dict[str, Any]] = {}
        self._finish: str | None = None

    def hear(self, event: Fields) -> Heard | None:
        self._body |= {key: event[key] for key in ("id", "usage", "error") if event.get(key)}
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                self._add(choice.get("delta") or {})
                self._finish = choice.get("finish_reason") or self._finish
        if self._finish is None:
            return None
        message = self._texts | {"tool_calls": list(self._calls.values())}
        choices = [{"message": message, "finish_reason": self._finish}]
        return ChatWire().read(self._body | {"choices": choices})

    def _add(self, delta: Fields) -> None:
        for name in self._texts:
            self._texts[name] += delta.get(name) or ""
        for piece in delta.get("tool_calls") or ():
            empty = {"function": {"name": "", "arguments": ""}}
            call = self._calls.setdefault(piece.get("index", piece.get("id")), empty)
            call["id"] = call.get("id") or piece.get("id")
            function, more = call["function"], piece.get("function") or {}
            if more.get("name") != function["name"]:  # Some servers repeat it in every piece.
                function["name"] += more.get("name") or ""
            function["arguments"] += more.get("arguments") or ""
