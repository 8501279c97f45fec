"""Serves one shifting stream four ways: with and without GRPO, with and without memory."""

import asyncio
import collections
import contextlib
import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from grpo_jax import methods
from grpo_jax.clients.costs import Cached
from grpo_jax.experiments.benchmarks.shift.traffic import AFTER, BEFORE, Mixture, shift_at
from grpo_jax.learning.learner import State
from grpo_jax.memory.store import Store
from grpo_jax.reporting.progress import progress
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.trial import ReusingModel, Served
from grpo_jax.runs import memory
from grpo_jax.runs.config import overridden
from grpo_jax.runs.warm_start import fine_tune
from grpo_jax.tasks.suite import Suite, build_suite, one_by_one
from grpo_jax.training import builders, evaluation, policy
from grpo_jax.training.checkpoint import Progress
from grpo_jax.training.trainer import LanguageTrainee, Trainer
from grpo_jax.types import InputError, LanguageModel, Task

# Changes to the `enron_web` config, which leave room for the incident desk's episodes too.
SETTINGS: dict[str, Any] = {"model.context": 512, "data.max_rows": 2, "agent.max_tokens": 32}
SETTINGS |= {"warm_start.demonstrations": 160, "grpo.steps": 15, "reuse.queries": 320}
# The start shows only the format, so that GRPO has something to learn from the stream.
SETTINGS |= {"warm_start.kind": "format", "grpo.guidance": "", "grpo.draw_by_family": False}
SETTINGS |= {"grpo.groups_per_step": 4, "grpo.group_size": 12, "grpo.kl": 0.1}
SETTINGS |= {"optimizer.learning_rate": 3e-4}


async def measure(config: ConfigDict, incident_log: str | None) -> dict[str, Any]:
    """Runs the four arms, and returns each one's success and model calls for every query.

    The model first trains for `grpo.steps` on incidents. The GRPO arms then train for about twice
    as many steps on the stream. In the result, `queries` gives repeats of a query one number.
    """
    if config.reuse.queries < 4 or not (incident_log or config.data.sample):
        raise InputError("shift needs --data, the incident log, and reuse.queries of at least 4.")
    policy.start_jax(config.system)
    desk = overridden(config, {"data.name": BEFORE, "data.path": incident_log or ""})
    mixture = Mixture({BEFORE: build_suite(desk), AFTER: build_suite(config)})
    suite = mixture.suite()
    stream = suite.stream(config.reuse.queries, config.data.seed)
    with contextlib.ExitStack() as cleanup:
        arms = _Arms(config, suite, await methods.build_grpo(config, suite), cleanup)
        await arms.prepare(mixture.training_tasks(BEFORE))
        size = config.reuse.concurrency
        blocks = [stream[start : start + size] for start in range(0, len(stream), size)]
        with progress("The stream", len(blocks)) as advance:
            for block in blocks:
                await arms.serve(block)
                if block is not blocks[-1]:
                    await arms.train(block, math.ceil(2 * config.grpo.steps / len(blocks)))
                advance()
    keys = [(task.prompt, *task.context.items()) for task in stream]
    return {
        "shift_at": shift_at(len(stream)),
        "queries": [keys.index(key) for key in keys],
        "arms": {
            name: {"success": [int(s.success) for s in served], "calls": [s.calls for s in served]}
            for name, served in arms.served.items()
        },
        "training_calls": arms.training_calls,
    }


class _Arms:
    """Holds the four arms. The two with GRPO share one training.

    Each query is served before anything learns from it.
    """

    def __init__(
        self, config: ConfigDict, suite: Suite, trainer: Trainer, cleanup: contextlib.ExitStack
    ) -> None:
        assert isinstance(trainer.trainee, LanguageTrainee)
        self._config, self._suite, self._cleanup = config, suite, cleanup
        self._trainee, self._at = trainer.trainee, Progress(config.seed)
        self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._store = cleanup.enter_context(memory.scratch_store(config, None))
        self._trainer = memory.remembering(trainer, self._store, config.model.name)
        self.served = collections.defaultdict[str, list[Served]](list)
        self.training_calls = 0

    async def prepare(self, tasks: Sequence[Task]) -> None:
        """Trains the weights that all arms start from, and fills both memories on the way."""
        config, trainee = self._config, self._trainee
        assert self._suite.verify
        assess, kind = evaluation.by_verifier(self._suite.verify), config.warm_start.kind
        start, _ = await fine_tune(config, trainee, self._suite, assess, kind, trainee.untrained())
        self._state: State = trainee.init(start)
        with progress(f"Training on {BEFORE}", config.grpo.steps) as advance:
            for _ in range(config.grpo.steps):
                await self.train(tasks, 1)
                advance()
        self.training_calls = 0
        self._frozen = jax.tree.map(lambda weight: weight.copy(), self._state.trainable)
        copy = self._cleanup.enter_context(memory.scratch_store(config, self._store.file))
        self._memories = {"memory only": self._reuse(copy), "both": self._reuse(self._store)}

    async def train(self, tasks: Sequence[Task], steps: int) -> None:
        trainer = replace(self._trainer, chains=one_by_one(tasks))
        for _ in range(steps):
            self._state, self._at, groups, _ = await trainer.step(self._state, self._at)
            self.training_calls += sum(len(t.turns) for g in groups for t in g.trajectories)

    async def serve(self, block: Sequence[Task]) -> None:
        name = self._config.model.name
        for plain, remembering, weights, version in (
            ("frozen", "memory only", self._frozen, -1),
            ("GRPO only", "both", self._state.trainable, self._at.step),
        ):
            self._trainee.act_with(weights)
            # Decoding is greedy, so the second arm need not compute the first one's turns again.
            model = Cached(self._trainee.model, version, self._folder / "replies.sqlite")
            self.served[plain] += await self._attempt(model, block)
            reuse = self._memories[remembering]
            found = await self._attempt(ReusingModel(model, reuse, name), block)
            for task, served in zip(block, found, strict=True):
                served.teach(reuse, name, task)
            self.served[remembering] += found

    async def _attempt(self, model: LanguageModel, block: Sequence[Task]) -> list[Served]:
        rollout = builders.build_rollout(self._config, self._suite, model).at_temperature(0.0)
        verify = self._suite.verify
        assert verify
        episodes = await asyncio.gather(*(rollout.episode(task, None) for task in block))
        pairs = zip(block, episodes, strict=True)
        return [Served(episode, verify(task, episode).success, 0.0) for task, episode in pairs]

    def _reuse(self, store: Store) -> Reuse:
        settings = self._config.reuse
        shares = {"error_budget": settings.error_budget, "audit_rate": settings.audit_rate}
        return Reuse(store, seed=self._config.seed, background=False, **shares)
