"""The one training step: roll out, run the stages, update, remember.

A `Trainer` runs the step, and a `Trainee` is what it trains: some weights, and whatever acts with
them. Every method builds a `Trainer`, and none changes the step.
"""

import collections
import functools
import itertools
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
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
from grpo_jax.training.judges import Judges
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import Chain, Group, Memory, Stage, Task, Trajectory

Metrics = dict[str, float]
# Returns the trainer, the state and the progress with which to take the next step. The trainer must
# follow from the progress alone, so that a resumed run finds it again.
Schedule = Callable[["Trainer", State, Progress], Awaitable[tuple["Trainer", State, Progress]]]


class Trainee(Protocol):
    """Some trainable weights, with the means to act with them and to update them."""

    @property
    def mesh(self) -> Mesh:
        """Returns the mesh that holds the weights."""

    @property
    def shapes(self) -> Weights:
        """Returns the shapes of the trainable weights, with their shardings."""

    @property
    def untrained(self) -> Callable[[], Weights]:
        """Returns a function that makes the trainable weights as they are before any training."""

    def init(self, trainable: Weights) -> State:
        """Returns a fresh training state that starts from these weights."""

    def warm_up(self, state: State) -> None:
        """Compiles every shape now, so that no step has to."""

    def act_with(self, trainable: Weights, version: int = 0) -> None:
        """Makes the agent use these weights."""

    def stop_acting(self) -> Metrics:
        """Frees what acting needed, and returns the work done since `act_with`."""

    def learn(self, state: State, trajectories: Sequence[Trajectory]) -> tuple[State, Metrics]:
        """Updates the weights on scored trajectories. The metrics include "skipped_updates"."""


@dataclass(frozen=True)
class LanguageTrainee:
    """The `Trainee` of a local language model, which samples with the weights that it learns."""

    model: LocalModel
    learner: Learner
    shapes: Weights
    untrained: Callable[[], Weights]

    @property
    def mesh(self) -> Mesh:
        """Returns the learner's mesh."""
        return self.learner.mesh

    def init(self, trainable: Weights) -> State:
        """Returns a fresh training state that starts from these weights."""
        return self.learner.init(trainable)

    def warm_up(self, state: State) -> None:
        """Compiles every shape of the learner and the sampler."""
        self.learner.warm_up(state)
        self.act_with(state.trainable)
        self.model.sampler.warm_up()

    def act_with(self, trainable: Weights, version: int = 0) -> None:
        """Loads these weights into the sampler."""
        self.model.sampler.work.clear()
        self.model.load(hosts.local_copy(self.learner.frozen | trainable, self.mesh), version)

    def stop_acting(self) -> Metrics:
        """Frees the sampler's cache, and returns its token counts and times."""
        self.model.sampler.release()
        return dict(self.model.sampler.work)

    def learn(self, state: State, trajectories: Sequence[Trajectory]) -> tuple[State, Metrics]:
        """Updates the weights on scored trajectories."""
        return learn(self.learner, state, trajectories)


def learn(
    learner: Learner, state: State, trajectories: Sequence[Trajectory]
) -> tuple[State, Metrics]:
    """Takes the updates on one batch, under any objective. With nothing to learn, it takes none."""
    # Neighbouring trajectories share prefixes, so each minibatch is a contiguous slice.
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


@dataclass(frozen=True)
class Trainer:
    """Everything that a training step needs. A method builds one from a config and a suite.

    Attributes:
      chains: the training tasks. A chain's tasks are attempted in turn, on one fork of the memory.
      trainee: what is trained.
      rollout: how the agent is run, in training and in evaluation.
      stage: takes a group from its rollouts to its rewards and advantages.
      groups_per_step: how many chains a step draws.
      group_size: how many attempts at each are rolled out. A stage may keep fewer.
      refills: how many times a step may replace its tied groups with fresh ones (DAPO).
      memory: the run's memory, which the run sets.
      remember: stores a scored trajectory in the memory.
      schedule: changes the trainer or its state as training goes on.
      judges: the judges that `stage` uses, so that a run does not load them twice.
      includes: the names of the methods whose parts `methods.build_grpo` put in.
    """

    chains: Sequence[Chain]
    trainee: Trainee
    rollout: Rollout
    stage: Stage
    groups_per_step: int
    group_size: int
    refills: int = 0
    memory: Memory | None = None
    remember: Callable[[Memory, Task, Trajectory], None] | None = None
    schedule: Schedule | None = None
    judges: Judges | None = None
    includes: Sequence[str] = ()

    async def step(
        self, state: State, at: Progress
    ) -> tuple[State, Progress, list[Group], Metrics]:
        """Takes one step, and returns the new state and progress, the scored groups and metrics."""
        trainer, state, at = await self.scheduled(state, at)
        started = time.perf_counter()
        trainer.trainee.act_with(state.trainable, at.step)
        groups = await trainer._collect(at)
        rolled_out = time.perf_counter()
        state, at, metrics = trainer.update(state, at, groups)
        timed = (
            x for k, x in metrics.items() if k.startswith("seconds/") and k != "seconds/update"
        )
        metrics["seconds/tools_and_stages"] = rolled_out - started - sum(timed)
        metrics["seconds/step"] = time.perf_counter() - started
        return state, at, groups, metrics

    async def scheduled(self, state: State, at: Progress) -> tuple["Trainer", State, Progress]:
        """Returns the trainer, the state and the progress that the schedule gives the next step."""
        if self.schedule is None:
            return self, state, at
        return await self.schedule(replace(self, schedule=None), state, at)

    def chain(self, seed: int, position: int) -> Chain:
        """Returns the chain at a position in an endless sequence, which is shuffled each epoch."""
        epoch, index = divmod(position, len(self.chains))
        return self.chains[_order(len(self.chains), seeds.derive(seed, "epoch", epoch))[index]]

    async def roll_out(self, at: Progress, position: int, tasks: Chain | None = None) -> Group:
        """Returns one unscored group of attempts at `tasks`, or else at the chain at `position`.

        The agent acts with the weights that `trainee.act_with` was last given. A step's positions
        start at `at.tasks_drawn`.
        """
        forks = self._forks()
        group = await self._attempt(at, position, forks, tasks)
        _commit(forks)
        return group

    def update(
        self, state: State, at: Progress, groups: Sequence[Group]
    ) -> tuple[State, Progress, Metrics]:
        """Learns from scored groups and remembers them. Returns the state, progress and metrics."""
        work = self.trainee.stop_acting()
        started = time.perf_counter()
        chosen = _untied(groups) if self.refills else groups
        state, metrics = self.trainee.learn(state, [t for g in chosen for t in g.trajectories])
        seconds = time.perf_counter() - started

        if self.remember and self.memory is not None:
            for group in groups:
                for chain in group.chains:
                    for task, trajectory in zip(group.tasks, chain, strict=True):
                        self.remember(self.memory, task.blind(), trajectory)
        # Include dropped chains, so that selection does not bias the metrics.
        metrics |= describe([replace(g, chains=g.chains + g.dropped) for g in groups]) | work
        at = replace(
            at,
            step=at.step + 1,
            tasks_drawn=at.tasks_drawn + len(groups),
            skipped_updates=at.skipped_updates + int(metrics["skipped_updates"]),
        )
        return state, at, metrics | {"seconds/update": seconds}

    async def _collect(self, at: Progress) -> list[Group]:
        """Returns a step's scored groups, with those that refill its tied ones."""
        groups: list[Group] = []
        missing = self.groups_per_step
        for _ in range(1 + self.refills):
            first = at.tasks_drawn + len(groups)
            groups += await self._scored(at, range(first, first + missing))
            if not (missing := self.groups_per_step - len(_untied(groups))):
                break
        return groups

    async def _scored(self, at: Progress, positions: Sequence[int]) -> list[Group]:
        """Rolls out groups side by side, and scores each as soon as it ends."""
        forks = {position: self._forks() for position in positions}

        async def score(position: int) -> Group:
            return await self.stage(await self._attempt(at, position, forks[position]))

        groups = await hosts.share_out(score, positions)
        for position in positions:  # Only now, so that the memory does not depend on timing.
            _commit(forks[position])
        return groups

    def _forks(self) -> list[Memory | None]:
        return [self.rollout.fork(self.memory) for _ in range(self.group_size)]

    async def _attempt(
        self,
        at: Progress,
        position: int,
        forks: Sequence[Memory | None],
        tasks: Chain | None = None,
    ) -> Group:
        seed = seeds.derive(at.seed, at.step, position)
        return await self.rollout.group(tasks or self.chain(at.seed, position), forks, seed)


def _untied(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if any(t.advantage for t in group.trajectories)]


def _commit(forks: Sequence[Memory | None]) -> None:
    for fork in filter(None, forks):
        fork.commit()


@functools.lru_cache(maxsize=2)
def _order(size: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(size), size)
