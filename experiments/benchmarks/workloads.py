"""Builds each of the step benchmark's workloads into the `Trainer` that `train` uses."""

import asyncio
import collections
import contextlib
import itertools
import random
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.models.decoder import Weights
from grpo_jax.runs.config import from_fields, load_config, overridden
from grpo_jax.runs.warm_start import fine_tune
from grpo_jax.tasks.suite import build_suite
from grpo_jax.tools.functions import FunctionEnvironment, SimpleSession
from grpo_jax.training import policy
from grpo_jax.training.builders import build_trainer
from grpo_jax.training.evaluation import by_verifier
from grpo_jax.training.trainer import LanguageTrainee, Trainer
from grpo_jax.types import (
    Conversation,
    Environment,
    Message,
    Session,
    Task,
    Tokens,
    Tool,
    ToolCall,
    Trajectory,
    Verdict,
)

_GROUPS, _GROUP_SIZE = 2, 8
_SPARE_SLOTS = 32  # Two pages of cache for each episode, whose first and last are part empty.
_FIRST_PLAIN_TOKEN = 20  # Control tokens come before it.


@dataclass(frozen=True)
class Lengths:
    """Holds the token counts of a workload whose lengths are fixed."""

    prompt: int
    shared: int  # How much of the prompt all prompts have in common.
    completion: int


FIXED_LENGTHS = {"shared_prompt": Lengths(384, 320, 48), "long_completion": Lengths(32, 0, 192)}


def workload_config(workload: str, overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a workload's config, with `overrides` applied."""
    if workload not in FIXED_LENGTHS:
        return load_config("helpdesk", {"grpo.kl": 0.0, **overrides})  # The peers have no KL.
    lengths = FIXED_LENGTHS[workload]
    group = lengths.prompt + _GROUP_SIZE * lengths.completion
    step = _GROUPS * group - lengths.shared
    settings = {
        "model.context": lengths.prompt + lengths.completion,
        "agent.max_turns": 1,
        "agent.max_tokens": lengths.completion,
        "grpo.groups_per_step": _GROUPS,
        "grpo.group_size": _GROUP_SIZE,
        "system.max_batch": _GROUPS * _GROUP_SIZE,
        "system.cache_slots": step + _GROUPS * _GROUP_SIZE * _SPARE_SLOTS,
        "system.microbatch_tokens": step if lengths.shared else group,
    }
    return from_fields(settings | dict(overrides))


async def build(
    workload: str, config: ConfigDict, steps: int, start: Weights | None = None
) -> tuple[Trainer, Weights]:
    """Returns the workload's trainer, and the trainable weights that it starts from.

    Given the `start` of an earlier call, it does not make them again.
    """
    config = overridden(config, {"grpo.steps": steps})
    suite, plan = build_suite(config), policy.plan(config)
    untrained = start or policy.load_untrained(config, plan)
    if workload not in FIXED_LENGTHS:
        chat = policy.chat_format(config.model.name, config.model.call_syntax)
        trainer = build_trainer(config, suite, chat, plan)
        assert suite.verify
        assess = by_verifier(suite.verify)
        if not start:
            kind = config.warm_start.kind
            start, _ = await fine_tune(config, trainer.trainee, suite, assess, kind, untrained)
        return trainer, start

    lengths, rng = FIXED_LENGTHS[workload], np.random.default_rng(config.seed)
    tokens = (_FIRST_PLAIN_TOKEN, plan.decoder.architecture.vocab_size)
    prompts = rng.integers(*tokens, (steps * config.grpo.groups_per_step, lengths.prompt))
    prompts[:, : lengths.shared] = prompts[0, : lengths.shared]
    tasks = [Task(str(i), " ".join(map(str, prompt))) for i, prompt in enumerate(prompts)]
    grades, size = itertools.count(), config.grpo.group_size

    def grade(task: Task, trajectory: Trajectory) -> Verdict:
        """Returns a square, so that no member of a group sits at its mean and is dropped."""
        return Verdict(False, (next(grades) % size / size) ** 2, False)

    suite = replace(suite, environment=FunctionEnvironment([]), train=tasks, verify=grade)
    return build_trainer(config, suite, _DecimalTokens(), plan), untrained  # type: ignore[arg-type]


class SlowTools:
    """Wraps an environment so that each call first waits a uniform time, from 0 to `seconds`.

    The waits follow from the seed, the task and the number of the episode at that task.
    """

    def __init__(self, environment: Environment, seconds: float, seed: int) -> None:
        self._environment, self._seconds, self._seed = environment, seconds, seed
        self._episodes: collections.Counter[str] = collections.Counter()

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        """Starts a session whose calls are slow."""
        self._episodes[task.id] += 1
        rng = random.Random(seeds.derive(self._seed, "waits", task.id, self._episodes[task.id]))
        async with self._environment.open(task) as session:

            async def call(made: ToolCall) -> Message:
                await asyncio.sleep(rng.uniform(0, self._seconds))
                return await session.call(made)

            yield SimpleSession(session.instructions, session.tools, call)


def one_turn(
    prompt: np.ndarray, ids: np.ndarray, advantage: float, logprobs: np.ndarray | None = None
) -> Trajectory:
    """Returns a made-up trajectory of one turn, for the benchmarks that sample nothing."""
    arrays = prompt, ids, np.zeros(len(ids)) if logprobs is None else logprobs
    turn = Message("assistant", tokens=Tokens(*(tuple(x.tolist()) for x in arrays)))  # type: ignore[arg-type]
    return Trajectory((Conversation((turn,)),), advantage=advantage)


class _DecimalTokens:
    """Acts as a chat format whose prompts are ids in decimal, and whose turns never stop early."""

    stop_ids = thinking_end = ()

    def prompt(self, messages: Sequence[Message], *_: Any) -> tuple[int, ...]:
        return tuple(map(int, messages[-1].content.split()))

    def parse(self, ids: Sequence[int], tools: Sequence[Tool], thinking: bool) -> Message:
        return Message("assistant", truncated=True)


def trainee(trainer: Trainer) -> LanguageTrainee:
    """Returns the trainer's trainee, which in every workload is a language model."""
    assert isinstance(trainer.trainee, LanguageTrainee)
    return trainer.trainee
