"""The one training step: roll out, run the stages, update, remember."""

import collections
import functools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from grpo_jax import hosts, seeds
from grpo_jax.checkpoint import Progress
from grpo_jax.learning.learner import Learner, State
from grpo_jax.models.decoder import Weights
from grpo_jax.reporting.tallies import describe
from grpo_jax.rollout import Rollout
from grpo_jax.sampling.local_model import LocalModel
from grpo_jax.types import Group, Memory, Stage, Task, Trajectory

Metrics = dict[str, float]


@dataclass(frozen=True)
class Trainer:
    tasks: Sequence[Task]
    model: LocalModel
    rollout: Rollout
    stage: Stage
    learner: Learner
    groups_per_step: int
    group_size: int
    refills: int = 0  # How many times a step may replace its tied groups with fresh ones (DAPO).
    memory: Memory | None = None
    remember: Callable[[Task, Trajectory], None] | None = None

    def act_with(self, trainable: Weights, version: int = 0) -> None:
        """Makes the agent's model use these weights."""
        self.model.load(
            hosts.local_copy(self.learner.frozen | trainable, self.learner.mesh), version
        )

    def warm_up(self, state: State) -> None:
        """Compiles every shape now, so that no step has to."""
        self.learner.warm_up(state)
        self.act_with(state.trainable)
        self.model.sampler.warm_up()

    def task(self, seed: int, position: int) -> Task:
        """The tasks go round without end, in a new order each epoch."""
        epoch, index = divmod(position, len(self.tasks))
        return self.tasks[_order(len(self.tasks), seeds.derive(seed, "epoch", epoch))[index]]

    async def step(
        self, state: State, at: Progress
    ) -> tuple[State, Progress, list[Group], Metrics]:
        started = time.perf_counter()
        self.model.sampler.work.clear()
        self.act_with(state.trainable, at.step)
        groups: list[Group] = []
        untied: list[Group] = []
        for _ in range(1 + self.refills):
            first = at.tasks_drawn + len(groups)
            groups += await self._collect(
                at, range(first, first + self.groups_per_step - len(untied))
            )
            untied = [group for group in groups if any(t.advantage for t in group.trajectories)]
            if len(untied) == self.groups_per_step:
                break
        self.model.sampler.release()
        rolled_out = time.perf_counter()

        chosen = untied if self.refills else groups
        state, metrics = learn(self.learner, state, [t for g in chosen for t in g.trajectories])
        updated = time.perf_counter()

        if self.remember:
            for group in groups:
                for chain in group.chains:
                    for task, trajectory in zip(group.tasks, chain, strict=True):
                        self.remember(task.blind(), trajectory)
        work = self.model.sampler.work
        sampling = sum(seconds for name, seconds in work.items() if name.startswith("seconds/"))
        metrics |= describe(groups) | work
        metrics |= {
            "seconds/tools_and_stages": rolled_out - started - sampling,
            "seconds/update": updated - rolled_out,
            "seconds/step": time.perf_counter() - started,
        }
        at = replace(
            at,
            step=at.step + 1,
            tasks_drawn=at.tasks_drawn + len(groups),
            skipped_updates=at.skipped_updates + int(metrics["skipped_updates"]),
        )
        return state, at, groups, metrics

    async def _collect(self, at: Progress, positions: Sequence[int]) -> list[Group]:
        """A group goes to the stages as soon as it ends, while the others are still decoding."""
        forks = {
            position: [self.memory and self.memory.fork() for _ in range(self.group_size)]
            for position in positions
        }

        async def collect(position: int) -> Group:
            tasks, seed = [self.task(at.seed, position)], seeds.derive(at.seed, at.step, position)
            return await self.stage(await self.rollout.group(tasks, forks[position], seed))

        groups = await hosts.share_out(collect, positions)
        for fork in (fork for position in positions for fork in forks[position] if fork):
            fork.commit()
        return groups


def learn(
    learner: Learner, state: State, trajectories: Sequence[Trajectory]
) -> tuple[State, Metrics]:
    """The updates on one batch, for SFT and GRPO alike. With nothing to learn, there are none."""
    batches = learner.pack(trajectories)
    metrics: Metrics = {
        "tokens/update": sum(int((np.asarray(batch.ends) > 0).sum()) for batch in batches),
        "tokens/update_scored": sum(int((np.asarray(b.sources) >= 0).sum()) for b in batches),
        "tokens/update_padded": sum(np.size(batch.tokens) for batch in batches),
    }
    batches = [learner.prepare(state, batch) for batch in batches]
    history = collections.defaultdict(list)
    for _ in range(learner.updates_per_batch if batches else 0):
        state, measured = learner.update(state, batches)
        for name, value in jax.device_get(measured).items():
            history[name].append(float(value))
    metrics |= {name: statistics.fmean(values) for name, values in history.items()}
    return state, metrics | {"skipped_updates": sum(history["skipped_updates"])}


@functools.lru_cache(maxsize=2)
def _order(size: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(size), size)
