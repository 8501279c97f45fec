"""How a model is told about tools and writes calls: the interface, and the two JSON dialects."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from grpo_jax.types import Tool


class Turn(NamedTuple):
    role: str
    content: str


class Call(NamedTuple):
    """A call that cannot be read keeps its text as `arguments`, which a session then rejects."""

    name: str
    arguments: str


class CallSyntax(Protocol):
    def frame(
        self, turns: Sequence[Turn], tools: Sequence[Tool]
    ) -> tuple[Sequence[Turn], Sequence[Tool]]:
        """Returns the turns and tools to hand to the chat template."""

    def write(self, content: str, calls: Sequence[Call], tools: Sequence[Tool]) -> str:
        """Returns the text of an assistant message."""

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
        """Undoes `write`, and accepts any text."""


def json_at(text: str, start: int = 0) -> tuple[Any, int] | None:
    """The JSON value that begins at `start`, and where it ends."""
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None


def json_object(text: str) -> dict[str, Any] | None:
    text = text.strip()
    value, end = json_at(text) or (None, 0)
    return value if isinstance(value, dict) and end == len(text) else None


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_call(call: Call, arguments_key: str) -> str:
    return f'{{"name": {to_json(call.name)}, "{arguments_key}": {call.arguments or "{}"}}}'


def _read_call(text: str) -> Call:
    call = json_object(text)
    if call is None or not isinstance(call.get("name"), str):
        name = re.search(r'"name"\s*:\s*"([^"]*)"', text)
        return Call(name[1] if name else "", text.strip())
    arguments = call.get("arguments", call.get("parameters", {}))
    return Call(call["name"], arguments if isinstance(arguments, str) else to_json(arguments))


class _NativeSyntax:
    def frame(
        self, turns: Sequence[Turn], tools: Sequence[Tool]
    ) -> tuple[Sequence[Turn], Sequence[Tool]]:
        return turns, tools


class QwenSyntax(_NativeSyntax):
    """Qwen2.5 and Qwen3: one JSON object in each pair of `<tool_call>` tags."""

    _WHOLE = r'(?:"(?:[^"\\\n]|\\.)*+"|[^"<])*+(?=</tool_call>|\Z)'  # A tag in a string is text.
    _BLOCK = re.compile(rf"<tool_call>({_WHOLE}|.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)

    def write(self, content: str, calls: Sequence[Call], tools: Sequence[Tool]) -> str:
        blocks = [f"<tool_call>\n{_write_call(call, 'arguments')}\n</tool_call>" for call in calls]
        return "\n".join(filter(None, [content, *blocks]))

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
        return self._BLOCK.sub("", text), [_read_call(body) for body in self._BLOCK.findall(text)]


class LlamaSyntax(_NativeSyntax):
    """Llama 3: bare JSON objects, perhaps after `<|python_tag|>`."""

    # Asking for both keys leaves an answer such as {"name": "Ada"} an answer.
    _FIRST_CALL = re.compile(
        r"<\|python_tag\|>"
        r'|^[ \[]*\{\s*("type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(parameters|arguments)"',
        re.MULTILINE,
    )
    _SEPARATOR = re.compile(r"(<\|python_tag\|>|[\s;,\[\]])*")
    _AFTER_CALLS = re.compile(r"\A[\s;,\]}]*")

    def write(self, content: str, calls: Sequence[Call], tools: Sequence[Tool]) -> str:
        objects = [_write_call(call, "parameters") for call in calls]
        return "\n".join(filter(None, [content, *objects]))

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
        prose, calls = [], []
        while first := self._FIRST_CALL.search(text):
            prose.append(text[: first.start()].removesuffix("\n"))
            text = text[first.start() :]
            while True:
                text = self._SEPARATOR.sub("", text, count=1)
                _, end = json_at(text) or (None, len(text))
                calls += [_read_call(text[:end])] if text else []
                text = text[end:]
                if not self._is_another_call(text, tools):
                    break
            text = self._AFTER_CALLS.sub("", text)
        return "\n".join(filter(None, [*prose, text])), calls

    def _is_another_call(self, text: str, tools: Sequence[Tool]) -> bool:
        """Returns whether the text after a call starts with a call, and not with prose or data."""
        rest = self._SEPARATOR.sub("", text, count=1)
        match json_at(rest):
            case {"name": str(name)} as value, _:
                has_arguments = "parameters" in value or "arguments" in value
                return has_arguments or any(tool.name == name for tool in tools)
            case None:
                return re.match(r'\{\s*"(name|type)"', rest) is not None  # A broken one.
        return False


def last_json(text: str, opening: str) -> Any:
    """The last JSON value that starts as `opening` does, whatever fence or prose surrounds it."""
    found, position = None, 0
    for start in re.finditer(opening, text):
        if start.start() >= position and (decoded := json_at(text, start.start())):
            found, position = decoded
    return found
