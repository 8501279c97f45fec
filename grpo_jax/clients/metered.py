"""Counts what a language model is asked for."""

from collections.abc import Sequence

from grpo_jax.types import LanguageModel, Message, Options, Tool, Usage


class Metered:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self.usages: list[Usage] = []  # One for each reply.

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        reply = await self._model.complete(messages, tools, options)
        self.usages.append(reply.usage)
        return reply
