"""Provides scripted models and turns, for tests and for demonstrations written by rule."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from grpo_jax.types import Message, Options, Tool, ToolCall


def calling(name: str, /, **arguments: Any) -> Message:
    """Returns an assistant message that calls one tool."""
    return Message("assistant", tool_calls=(ToolCall("call_0", name, json.dumps(arguments)),))


class ScriptedModel:
    """Replies by a function of the conversation, as a `LanguageModel`, and keeps its requests."""

    def __init__(self, reply: Callable[[Sequence[Message]], Message | str]) -> None:
        self._reply = reply
        self.requests: list[Sequence[Message]] = []

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        """Returns the function's reply to the messages."""
        self.requests.append(messages)
        reply = self._reply(messages)
        return Message("assistant", reply) if isinstance(reply, str) else reply
