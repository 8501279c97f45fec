"""Passes every text of an episode through the user's function, before it is stored."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from grpo_jax.types import Message, Trajectory

Redact = Callable[[str], str]


def guarded(redact: Redact) -> Redact:
    """If the function fails, nothing is stored, and its error does not carry the text to a log."""

    def run(text: str) -> str:
        try:
            result = redact(text)
        except Exception as error:
            raise RuntimeError(f"The redaction raised {type(error).__name__}.") from None
        if not isinstance(result, str):
            raise RuntimeError(f"The redaction returned {type(result).__name__}, not text.")
        return result

    return run


def redacted_trajectory(trajectory: Trajectory, redact: Redact) -> Trajectory:
    conversations = tuple(
        replace(
            conversation,
            messages=tuple(redacted_message(m, redact) for m in conversation.messages),
            tools=tuple(
                replace(
                    tool,
                    description=_text(tool.description, redact),
                    parameters=redacted_data(dict(tool.parameters), redact),
                )
                for tool in conversation.tools
            ),
        )
        for conversation in trajectory.conversations
    )
    return replace(trajectory, conversations=conversations, answer=_text(trajectory.answer, redact))


def redacted_message(message: Message, redact: Redact) -> Message:
    calls = (replace(call, arguments=_text(call.arguments, redact)) for call in message.tool_calls)
    return replace(
        message,
        content=_text(message.content, redact),
        reasoning=_text(message.reasoning, redact),
        tool_calls=tuple(calls),
    )


def redacted_data(data: Any, redact: Redact) -> Any:
    if isinstance(data, dict):
        return {key: redacted_data(value, redact) for key, value in data.items()}
    if isinstance(data, list):
        return [redacted_data(value, redact) for value in data]
    return _text(data, redact) if isinstance(data, str) else data


def _text(text: str, redact: Redact) -> str:
    plain = text
    # In JSON, an escape would hide "é", or the start of a line, from the function.
    if "\\" in text:
        with contextlib.suppress(ValueError, RecursionError):
            plain = json.dumps(redacted_data(data := json.loads(text), redact), ensure_ascii=False)
            if redact(plain) == json.dumps(data, ensure_ascii=False):
                return text
    return redact(plain) if plain else plain
