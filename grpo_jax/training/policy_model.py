"""Lets one agent sample from two versions of the policy at once.

An agent is built once, around one model. Under `grpo.staleness=1` it runs the episodes of two steps
side by side, and each step has its own weights. A call's step is known from its asyncio context,
which every task inherits from the one that made it, so an agent need know nothing of this.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence

from grpo_jax.models.chat import ChatFormat
from grpo_jax.sampling.local_model import LocalModel
from grpo_jax.sampling.sampler import Sampler
from grpo_jax.types import Message, Options, Tool

# The policy whose calls are redirected in this context, and the model that takes them.
_REDIRECT: contextvars.ContextVar[tuple[LocalModel | None, LocalModel | None]] = (
    contextvars.ContextVar("redirect", default=(None, None))
)


class PolicyModel(LocalModel):
    """Samples as a `LocalModel` does, except in the context of a step, which has its own model."""

    def __init__(self, make_sampler: Callable[[], Sampler], chat: ChatFormat, context: int) -> None:
        super().__init__(make_sampler(), chat, context)
        self._make_sampler = make_sampler

    def model_for(self, step: int) -> LocalModel:
        """Returns the model of a step's rollouts. Neighbouring steps get different ones."""
        return self._step_models[step % 2]

    def context_for(self, step: int) -> contextvars.Context:
        """Returns a copy of the present context, in which calls go to `model_for(step)`."""
        context = contextvars.copy_context()
        context.run(_REDIRECT.set, (self, self.model_for(step)))
        return context

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        """Returns the next assistant message, from the model of the caller's step if it has one."""
        return await LocalModel.complete(self._for_caller(), messages, tools, options)

    async def score(self, messages: Sequence[Message], continuations: Sequence[str]) -> list[float]:
        """Returns the log-probability of each text, from the model that `complete` would use."""
        return await LocalModel.score(self._for_caller(), messages, continuations)

    def _for_caller(self) -> LocalModel:
        policy, model = _REDIRECT.get()
        return model if model and policy is self else self

    @functools.cached_property
    def _step_models(self) -> list[LocalModel]:
        return [LocalModel(self._make_sampler(), self.chat, self.context) for _ in range(2)]
