"""Joins the chunks of a streamed chat completion, and cuts a completion into chunks.

The proxy and `MemoryClient` both use it. Providers agree on little in a stream: a call's `index`
may be 0 for every call or missing, and its id and name may come once, in every piece, or never.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from grpo_jax.clients.openai_wire import is_whole
from grpo_jax.records import parse_json

Fields = Mapping[str, Any]

_TEXTS = ("content", "refusal", "reasoning", "reasoning_content")


@dataclass
class _Call:
    index: Any
    id: str = ""
    name: str = ""
    arguments: str = ""
    others: dict[str, Any] = field(default_factory=dict)  # Such as a signature.

    @property
    def is_complete(self) -> bool:
        return self.arguments.rstrip().endswith("}") and parse_json(self.arguments) is not None

    def differs_from(self, arguments: str) -> bool:
        """Returns whether this call is complete, and `arguments` begin those of another."""
        if not (self.is_complete and arguments.lstrip().startswith("{")):
            return False
        ours, theirs = ("".join(text.split()) for text in (self.arguments, arguments))
        return ours != theirs and "{}" not in (ours, theirs)


class StreamedCompletion:
    """Collects the first choice of a stream. Its methods may raise on data of another form."""

    def __init__(self) -> None:
        self._body: dict[str, Any] = {}
        self._choice: dict[str, Any] = {}
        self._texts: dict[str, list[str]] = {}
        self._calls: list[_Call] = []
        self._last: _Call | None = None  # The call that the latest piece went to.

    def add(self, chunk: Fields) -> None:
        """Merges one parsed chunk into the completion."""
        self._body |= {key: chunk[key] for key in ("id", "usage", "error") if chunk.get(key)}
        if chunk.get("object") == "error":
            self._body["error"] = chunk
        for choice in chunk.get("choices") or ():
            if choice.get("index"):
                continue
            self._add_delta(choice.get("delta") or {})
            if is_whole(self._choice.get("finish_reason")):  # A later "stop" undoes no failure.
                ends = ("finish_reason", "native_finish_reason")
                self._choice |= {key: choice[key] for key in ends if choice.get(key)}
            if choice.get("error"):
                self._choice["error"] = choice["error"]

    def body(self) -> dict[str, Any] | None:
        """Returns the completion as it would be without a stream, or None until it has finished."""
        if "finish_reason" not in self._choice:
            return None
        message: dict[str, Any] = {name: "".join(parts) for name, parts in self._texts.items()}
        message["tool_calls"] = [
            call.others
            | {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
            for call in self._calls
        ]
        return self._body | {"choices": [self._choice | {"message": message}]}

    def _add_delta(self, delta: Fields) -> None:
        for name in _TEXTS:
            text = delta.get(name)
            if isinstance(text, list):  # Mistral sends thoughts as parts of the content.
                text = "".join(part["text"] for part in text if part.get("type", "text") == "text")
            if text:
                self._texts.setdefault(name, []).append(text)
        for piece in delta.get("tool_calls") or ():
            self._add_piece(piece)

    def _add_piece(self, piece: Fields) -> None:
        function = piece.get("function") or {}
        id, name = piece.get("id") or "", function.get("name") or ""
        more = function.get("arguments")
        arguments = json.dumps(more, ensure_ascii=False) if isinstance(more, dict) else more or ""
        call = self._continued(piece.get("index"), id, name, arguments)
        if call and call.differs_from(arguments):
            name, call = name or call.name, None
        if call is None:
            self._calls.append(call := _Call(piece.get("index")))
        self._last, call.id = call, call.id or id
        call.name = name if name.startswith(call.name) else call.name + name
        call.others |= {
            k: v for k, v in piece.items() if k not in ("index", "id", "function") and v
        }
        # Some servers open a call with "{}", and some send the whole arguments again at its end.
        if call.is_complete and arguments.lstrip().startswith("{"):
            call.arguments = call.arguments if arguments == "{}" else arguments
        else:
            call.arguments += arguments

    def _continued(self, index: Any, id: str, name: str, arguments: str) -> _Call | None:
        """Returns the call that a piece belongs to, or None if it begins one."""
        at_index = [call for call in self._calls if index is None or call.index == index]
        if not at_index:
            return None if name or id else self._last
        call = self._last if any(c is self._last for c in at_index) else at_index[-1]
        call = next((c for c in reversed(at_index) if id and c.id == id), call)
        assert call is not None
        has_new_id = bool(id and call.id and id != call.id)
        if not name:
            return None if has_new_id and call.is_complete and not arguments else call
        opens = arguments.lstrip().startswith("{")
        if has_new_id:
            return None if opens or not arguments else call
        if not call.is_complete:
            return call
        is_repeat = not opens or (bool(id) and call.arguments in ("{}", arguments))
        return call if name == call.name and is_repeat else None


def chunks_of(fields: Fields, body: Fields) -> Iterator[dict[str, Any]]:
    """Yields the chunks of the completion `body`, for a request with these `fields`."""
    (choice,), head = body["choices"], {key: body[key] for key in ("id", "created", "model")}
    head["object"], opening = "chat.completion.chunk", dict(choice["message"])
    calls = enumerate(opening.pop("tool_calls", ()))
    deltas = [opening, *({"tool_calls": [{"index": i, **call}]} for i, call in calls)]
    for delta, end in [*((delta, None) for delta in deltas), ({}, choice["finish_reason"])]:
        yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": end}]}
    if (fields.get("stream_options") or {}).get("include_usage"):
        yield head | {"choices": [], "usage": body["usage"]}
