"""The one training step: roll out, run the stages, update, remember."""

import collections
import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from grpo_jax import seeds
from grpo_jax.learning.learner import Learner, State
from grpo_jax.models.decoder import Weights
from grpo_jax.reporting.metrics import describe
from grpo_jax.sampling.local_model import LocalModel
from grpo_jax.training import hosts
from grpo_jax.training.checkpoint import Progress
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import Chain, Group, Memory, Stage, Task, Trajectory

# MERGED: What the loop trains: some weights, and whatever acts with them.

Metrics = dict[str, float]


class Trainee(Protocol):
    @property
    def mesh(self) -> Mesh: ...

    @property
    def shapes(self) -> Weights:
        """Of the trainable weights, with their shardings."""

    @property
    def untrained(self) -> Callable[[], Weights]: ...

    def init(self, trainable: Weights) -> State: ...

    def warm_up(self, state: State) -> None:
        """Compiles every shape now, so that no step has to."""

    def act_with(self, trainable: Weights, version: int = 0) -> None:
        """Makes the agent use these weights."""

    def stop_acting(self) -> Metrics:
        """Frees what acting needed, and returns the work done since `act_with`."""

    def learn(self, state: State, trajectories: Sequence[Trajectory]) -> tuple[State, Metrics]: ...


@dataclass(frozen=True)
class LanguageTrainee:
    """A local language model."""

    model: LocalModel
    learner: Learner
    shapes: Weights
    untrained: Callable[[], Weights]

    @property
    def mesh(self) -> Mesh:
        return self.learner.mesh

    def init(self, trainable: Weights) -> State:
        return self.learner.init(trainable)

    def warm_up(self, state: State) -> None:
        self.learner.warm_up(state)
        self.act_with(state.trainable)
        self.model.sampler.warm_up()

    def act_with(self, trainable: Weights, version: int = 0) -> None:
        self.model.sampler.work.clear()
        self.model.load(hosts.local_copy(self.learner.frozen | trainable, self.mesh), version)

    def stop_acting(self) -> Metrics:
        self.model.sampler.release()
        return dict(self.model.sampler.work)

    def learn(self, state: State, trajectories: Sequence[Trajectory]) -> tuple[State, Metrics]:
        return learn(self.learner, state, trajectories)


def learn(
    learner: Learner, state: State, trajectories: Sequence[Trajectory]
) -> tuple[State, Metrics]:
    """The updates on one batch, under any objective. With nothing to learn, there are none."""
    # Neighbours share their openings, so they stay in one minibatch.
    cuts = [i * len(trajectories) // learner.minibatches for i in range(learner.minibatches + 1)]
    packed = [learner.pack(trajectories[start:end]) for start, end in itertools.pairwise(cuts)]
    batches = list(itertools.chain(*packed))
    metrics: Metrics = {
        "tokens/update": sum(int((np.asarray(batch.ends) > 0).sum()) for batch in batches),
        "tokens/update_scored": sum(int((np.asarray(b.sources) >= 0).sum()) for b in batches),
        "tokens/update_padded": sum(np.size(batch.tokens) for batch in batches),
    }
    prepared = iter(learner.whiten([learner.prepare(state, batch) for batch in batches]))
    minibatches = [[next(prepared) for _ in part] for part in packed if part]
    history = collections.defaultdict(list)
    for minibatch in minibatches * learner.updates_per_batch:
        state, measured = learner.update(state, minibatch)
        for name, value in jax.device_get(measured).items():
            history[name].append(float(value))
    metrics |= {name: statistics.fmean(values) for name, values in history.items()}
    return state, metrics | {"skipped_updates": sum(history["skipped_updates"])}


# MERGED: The one training step: roll out, run the stages, update, remember.


@dataclass(frozen=True)
class Trainer:
    chains: Sequence[Chain]
    trainee: Trainee
    rollout: Rollout
    stage: Stage
    groups_per_step: int
    group_size: int  # As rolled out. A stage may keep fewer.
    refills: int = 0  # How many times a step may replace its tied groups with fresh ones (DAPO).
    memory: Memory | None = None
    remember: Callable[[Memory, Task, Trajectory], None] | None = None  # After the scoring.

    def chain(self, seed: int, position: int) -> Chain:
        """The chains go round without end, in a new order each epoch."""
        epoch, index = divmod(position, len(self.chains))
        return self.chains[_order(len(self.chains), seeds.derive(seed, "epoch", epoch))[index]]

    async def step(
        self, state: State, at: Progress
    ) -> tuple[State, Progress, list[Group], Metrics]:
        started = time.perf_counter()
        self.trainee.act_with(state.trainable, at.step)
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
        work = self.trainee.stop_acting()
        rolled_out = time.perf_counter()

        chosen = untied if self.refills else groups
        state, metrics = self.trainee.learn(state, [t for g in chosen for t in g.trajectories])
        updated = time.perf_counter()

        if self.remember and self.memory is not None:
            for group in groups:
                for chain in group.chains:
                    for task, trajectory in zip(group.tasks, chain, strict=True):
                        self.remember(self.memory, task.blind(), trajectory)
        sampling = sum(seconds for name, seconds in work.items() if name.startswith("seconds/"))
        # Those that a selection kept would flatter the policy.
        metrics |= describe([replace(g, chains=g.chains + g.dropped) for g in groups]) | work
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
            position: [self.rollout.fork(self.memory) for _ in range(self.group_size)]
            for position in positions
        }

        async def collect(position: int) -> Group:
            tasks, seed = self.chain(at.seed, position), seeds.derive(at.seed, at.step, position)
            return await self.stage(await self.rollout.group(tasks, forks[position], seed))

        groups = await hosts.share_out(collect, positions)
        for fork in (fork for position in positions for fork in forks[position] if fork):
            fork.commit()
        return groups


@functools.lru_cache(maxsize=2)
def _order(size: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(size), size)
