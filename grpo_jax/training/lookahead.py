"""Starts each step's rollouts one step early, so that the devices need not wait for slow tools.

Under `grpo.staleness=1`, step t begins by starting the rollouts of step t+1. Only then does it wait
for its own, which step t-1 started, and update the weights from w[t] to w[t+1]:

    rollouts, even steps   [ 0 with w[0] ]        [ 2 with w[1] ]        [ 4 with w[3] ]
    rollouts, odd steps    [ 1 with w[0]   ]             [ 3 with w[2] ]
    updates                               [  0   ][  1  ]        [  2   ][  3  ]

Nothing that is sampled depends on the timing. A step's rollouts have the weights, the scheduled
trainer and the memory that the step before it began with, and their tasks are drawn at that moment
too. A checkpoint holds no rollouts: it holds those older weights and that older progress, from
which a resumed run starts the same rollouts again.

Rollouts that run ahead use this host's devices only. Whatever involves other hosts is done by the
step itself, one thing at a time, so all hosts do it in the same order.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax

from grpo_jax.learning.learner import State
from grpo_jax.memory.fork import Snapshot
from grpo_jax.memory.store import Store
from grpo_jax.models.chat import ChatFormat
from grpo_jax.models.decoder import Weights
from grpo_jax.sampling.local_model import LocalModel
from grpo_jax.sampling.sampler import Sampler
from grpo_jax.training.checkpoint import Progress
from grpo_jax.training.concurrency import in_thread
from grpo_jax.training.trainer import LanguageTrainee, StepRollouts, Trainer
from grpo_jax.types import InputError, Message, Options, Tool

# The policy whose calls are redirected in this context, and the model that takes them.
_REDIRECT: contextvars.ContextVar[tuple[LocalModel | None, LocalModel | None]] = (
    contextvars.ContextVar("redirect", default=(None, None))
)


class PolicyModel(LocalModel):
    """Samples as a `LocalModel` does, except in the context of a step, which has its own model.

    An agent is built once, around one model, yet runs the episodes of two steps side by side. A
    call's step is known from its asyncio context, which every task inherits from the one that made
    it, so an agent need know nothing of this.
    """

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


class Lookahead:
    """Holds the rollouts that run from one call of `Trainer.step` to the next. Close it after.

    Args:
      trainer: one that trains a `PolicyModel`. Any other is refused.
      steps: how many steps the run has. No rollouts are started for a later one.

    Attributes:
      weights: those that the next step's rollouts sample from, which a checkpoint must hold.
    """

    def __init__(self, trainer: Trainer, steps: int) -> None:
        self._policy, self._steps = _policy_of(trainer), steps
        self._started: dict[int, StepRollouts] = {}  # By step.
        self.weights: Weights | None = None

    async def resume(self, trainer: Trainer, state: State, at: Progress, weights: Weights) -> None:
        """Starts again the rollouts that were running when a checkpoint was saved."""
        assert at.previous
        self.weights = weights
        if trainer.schedule:
            # The checkpoint has the schedule's changes already, so it gets a copy to change.
            older = jax.tree.map(_copy, state._replace(trainable=weights))
            trainer = (await trainer.scheduled(older, at.previous))[0]
            del older
        await self._start(trainer, at.previous, at.step, at.next_position)

    async def advance(
        self, trainer: Trainer, state: State, at: Progress
    ) -> tuple[Trainer, StepRollouts, Progress]:
        """Starts the next step's rollouts with the present weights, and returns this step's.

        It also returns the trainer with this step's sampler, and the progress with a record of what
        was started.
        """
        self._started.pop(at.step - 1, None)
        self.weights = jax.tree.map(_copy, state.trainable)  # The update donates it.
        memory = trainer.memory
        position = memory.position if isinstance(memory, Store) else 0
        now = replace(at, memory_position=position, previous=None)
        if at.step not in self._started:  # The first step has no older weights.
            await self._start(trainer, now, at.step, at.tasks_drawn)
        rollouts = self._started[at.step]
        # The last step draws the next one's tasks too, so that an extended run is like a whole one.
        first = at.tasks_drawn + rollouts.trainer.groups_per_step
        rollouts.refill_position = first + trainer.groups_per_step
        if at.step + 1 < self._steps:
            await self._start(trainer, now, at.step + 1, first)
        at = replace(at, previous=now, next_position=first)
        return self._sampling_for(trainer, at.step), rollouts, at

    async def close(self) -> None:
        """Cancels the rollouts that are still running, and frees their samplers."""
        started, self._started, self.weights = self._started, {}, None
        for rollouts in started.values():
            await rollouts.cancel()
        for model in (self._policy.model_for(0), self._policy.model_for(1)):
            await model.idle()
            model.sampler.release()

    async def _start(self, trainer: Trainer, then: Progress, step: int, position: int) -> None:
        """Starts the rollouts of `step` at a position, with `weights` and the memory as it was."""
        assert self.weights is not None
        trainer.trainee.stop_acting()  # Frees what validation or the schedule sampled with.
        trainer = self._sampling_for(trainer, step)
        await in_thread(trainer.trainee.act_with, self.weights, then.step)
        if isinstance(trainer.memory, Store):
            trainer = replace(trainer, memory=Snapshot(trainer.memory, then.memory_position))
        at = replace(then, step=step, tasks_drawn=position)
        self._started[step] = StepRollouts(trainer, at, self._policy.context_for(step))

    def _sampling_for(self, trainer: Trainer, step: int) -> Trainer:
        """Returns the trainer with a trainee that loads and frees the sampler of `step`."""
        assert isinstance(trainer.trainee, LanguageTrainee)
        trainee = replace(trainer.trainee, model=self._policy.model_for(step))
        return replace(trainer, trainee=trainee)


def _copy(array: jax.Array) -> jax.Array:
    """Copies this host's shards of an array, which needs no program and no other host."""
    shards = [jax.device_put(shard.data, may_alias=False) for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def _policy_of(trainer: Trainer) -> PolicyModel:
    trainee = trainer.trainee
    if not (isinstance(trainee, LanguageTrainee) and isinstance(trainee.model, PolicyModel)):
        raise InputError(
            "grpo.staleness=1 samples from two versions of the language model that build_grpo "
            "trains, and this method trains something else. Set grpo.staleness=0."
        )
    return trainee.model
