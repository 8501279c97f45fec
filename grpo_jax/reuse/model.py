"""A language model that answers from memory when it safely can."""

from collections.abc import Sequence
from dataclasses import dataclass

from grpo_jax.reuse.episodes import SAMPLED
from grpo_jax.reuse.middleware import Reuse
from grpo_jax.types import LanguageModel, Message, Options, Tool


@dataclass(frozen=True)
class ReusingModel:
    """`name` is the model's name that episodes are remembered under."""

    model: LanguageModel
    reuse: Reuse
    name: str

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        context = {**options.context, SAMPLED: "true"} if options.temperature else options.context
        decision = self.reuse.decide(messages, tools, self.name, context)
        return decision.message or await self.model.complete(messages, tools, options)
