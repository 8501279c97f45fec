"""Counts what a language model is asked for."""

from collections.abc import Sequence

from grpo_jax.types import LanguageModel, Message, Options, ScoringModel, Tool, Usage


class Metered:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self.calls = 0
        self.usages: list[Usage] = []  # One for each reply.

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        self.calls += 1
        reply = await self._model.complete(messages, tools, options)
        self.usages.append(reply.usage)
        return reply

    async def score(self, messages: Sequence[Message], continuations: Sequence[str]) -> list[float]:
        assert isinstance(self._model, ScoringModel)
        self.calls += 1
        return await self._model.score(messages, continuations)
