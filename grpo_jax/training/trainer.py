"""The one training step: roll out, run the stages, update, remember.

A `Trainer` runs the step, and a `Trainee` is what it trains: some weights, and whatever acts with
them. Every method builds a `Trainer`, and none changes the step.
"""

import asyncio
import collections
import contextvars
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from grpo_jax import seeds
from grpo_jax.learning.learner import Learner, State
from grpo_jax.models.decoder import Weights
from grpo_jax.reporting.metrics import describe
from grpo_jax.sampling.local_model import LocalModel
from grpo_jax.training import concurrency, drawing, hosts
from grpo_jax.training.checkpoint import Progress
from grpo_jax.training.judges import Judges
from grpo_jax.training.rollout import Rollout, require_some_ran
from grpo_jax.types import Agent, Chain, Group, LanguageModel, Memory, Stage, Task, Trajectory

if TYPE_CHECKING:
    from grpo_jax.training.lookahead import Lookahead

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


class Guidance(Protocol):
    """Finds trajectories to imitate for the groups that had no success."""

    def stage(self, at: Progress) -> Stage:
        """Returns the stage that sets `Group.guides`, from nothing newer than `at`."""

    def after(self, at: Progress, groups: Sequence[Group]) -> Progress:
        """Returns the progress with what later steps should know of these groups."""


@dataclass(frozen=True)
class LanguageTrainee:
    """The `Trainee` of a local language model, which samples with the weights that it learns."""

    model: LocalModel
    learner: Learner
    shapes: Weights
    untrained: Callable[[], Weights]
    # The learner's frozen weights, and the same on this host's devices. `replace` shares them.
    _gathered: list[Weights] = field(default_factory=list, repr=False, compare=False)

    @property
    def mesh(self) -> Mesh:
        """Returns the learner's mesh."""
        return self.learner.mesh

    def init(self, trainable: Weights) -> State:
        """Returns a fresh training state that starts from these weights."""
        return self.learner.init(trainable)

    def warm_up(self, state: State) -> None:
        """Compiles every shape of the learner and the sampler."""
        self.act_with(state.trainable)
        # An accelerator has no room for both at once, and hosts must keep to one order.
        side_by_side = self.model.sampler.platform == "cpu" and jax.process_count() == 1
        with ThreadPoolExecutor(2 if side_by_side else 1) as pool:
            jobs = pool.submit(self.learner.warm_up, state), pool.submit(self.model.sampler.warm_up)
            for job in jobs:
                job.result()

    def act_with(self, trainable: Weights, version: int | None = None) -> None:
        """Loads these weights into the sampler. A training step gives their `version`."""
        if activations := self.model.sampler.activations:
            activations.start(None if version is None else trainable)
        self.model.sampler.work.clear()
        frozen = self.learner.frozen
        if not self._gathered or self._gathered[0] is not frozen:
            self._gathered[:] = frozen, hosts.local_copy(frozen, self.mesh)
        self.model.load(self._gathered[1] | hosts.local_copy(trainable, self.mesh), version or 0)

    def stop_acting(self) -> Metrics:
        """Frees the sampler's cache, and returns its token counts and times."""
        self.model.sampler.release()
        return dict(self.model.sampler.work)

    def learn(
        self, state: State, trajectories: Sequence[Trajectory], guides: Sequence[Trajectory] = ()
    ) -> tuple[State, Metrics]:
        """Updates the weights on scored trajectories, and in the same update imitates `guides`."""
        return learn(self.learner, state, trajectories, guides)


def learn(
    learner: Learner,
    state: State,
    trajectories: Sequence[Trajectory],
    guides: Sequence[Trajectory] = (),
) -> tuple[State, Metrics]:
    """Takes the updates on one batch, under any objective. With nothing to learn, it takes none."""
    parts = (_slices(each, learner.minibatches) for each in (trajectories, guides))
    packed = list(map(learner.pack, *parts))
    batches = list(itertools.chain(*packed))
    metrics: Metrics = {
        "tokens/update": sum(int((np.asarray(batch.ends) > 0).sum()) for batch in batches),
        "tokens/update_scored": sum(int((np.asarray(b.sources) >= 0).sum()) for b in batches),
        "tokens/update_padded": sum(np.size(batch.tokens) for batch in batches),
    }
    if learner.activations:
        reused = [b for b in packed[0] if learner.kept(state.trainable, b)]
        metrics["tokens/update_reused"] = sum(int(np.count_nonzero(b.ends)) for b in reused)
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
      make_agent: builds `rollout`'s agent on another model, if it is not the suite's agent.
      guidance: adds a last stage, which guides the groups that had no success.
      draws_by_family: whether chains are drawn by their family's recent rate of mixed groups.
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
    make_agent: Callable[[LanguageModel, int], Agent] | None = None
    guidance: Guidance | None = None
    draws_by_family: bool = False

    async def step(
        self, state: State, at: Progress, ahead: "Lookahead | None" = None
    ) -> tuple[State, Progress, list[Group], Metrics]:
        """Takes one step, and returns the new state and progress, the scored groups and metrics.

        With `ahead`, the step learns from rollouts that the step before it started, and leaves
        those of the next step running.
        """
        trainer, state, at = await self.scheduled(state, at)
        started = time.perf_counter()
        if ahead:
            trainer, rollouts, at = await ahead.advance(trainer, state, at)
        else:
            trainer.trainee.act_with(state.trainable, at.step)
            rollouts = StepRollouts(trainer, at)
        groups = await rollouts.collect()
        waited = time.perf_counter() - started
        call = concurrency.in_thread if ahead else concurrency.inline
        state, at, metrics = await call(trainer.update, state, at, groups)
        if ahead:  # The sampler's time overlaps the step before, so it is no part of this wait.
            metrics["seconds/waiting"] = waited
        else:
            timed = {name: x for name, x in metrics.items() if name.startswith("seconds/")}
            sampling = sum(timed.values()) - timed["seconds/update"]
            metrics["seconds/tools_and_stages"] = waited - sampling
        metrics["seconds/step"] = time.perf_counter() - started
        return state, at, groups, metrics

    async def scheduled(self, state: State, at: Progress) -> tuple["Trainer", State, Progress]:
        """Returns the trainer, the state and the progress that the schedule gives the next step."""
        if self.schedule is None:
            return self, state, at
        return await self.schedule(replace(self, schedule=None), state, at)

    def chain(self, seed: int, position: int) -> Chain:
        """Returns the chain at a position in an endless sequence, which is shuffled each epoch."""
        return drawing.in_epochs(self.chains, seed, position)

    async def roll_out(self, at: Progress, position: int, tasks: Chain | None = None) -> Group:
        """Returns one unscored group of attempts at `tasks`, or else at the chain at `position`.

        The agent acts with the weights that `trainee.act_with` was last given. A step's positions
        start at `at.tasks_drawn`.
        """
        forks = self._forks()
        group = await self._attempt(at, position, forks, tasks)
        _commit(forks)
        return group

    async def score(self, at: Progress, group: Group) -> Group:
        """Returns a group of the step after `at` with its rewards, advantages and any guides."""
        group = await self.stage(group)
        return await self.guidance.stage(at)(group) if self.guidance else group

    def update(
        self, state: State, at: Progress, groups: Sequence[Group]
    ) -> tuple[State, Progress, Metrics]:
        """Learns from scored groups and remembers them. Returns the state, progress and metrics."""
        chains = (chain for group in groups for chain in (*group.chains, *group.dropped))
        require_some_ran(list(itertools.chain(*chains)), f"step {at.step + 1}")
        work = self.trainee.stop_acting()
        started = time.perf_counter()
        chosen = _untied(groups) if self.refills else groups
        trajectories = [t for g in chosen for t in g.trajectories]
        if guides := [guide for g in chosen for guide in g.guides if guide]:
            assert isinstance(self.trainee, LanguageTrainee)
            state, metrics = self.trainee.learn(state, trajectories, guides)
        else:
            state, metrics = self.trainee.learn(state, trajectories)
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
        if self.guidance:
            at = self.guidance.after(at, groups)
        if self.draws_by_family:
            at = replace(at, mixed_rates=drawing.updated_rates(at.mixed_rates, groups))
        return state, at, metrics | {"seconds/update": seconds}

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
        if not tasks and self.draws_by_family:
            tasks = drawing.by_family(self.chains, at.seed, position, at.mixed_rates)
        return await self.rollout.group(tasks or self.chain(at.seed, position), forks, seed)


class StepRollouts:
    """Rolls out and scores one step's groups, which start running as soon as it is made.

    Args:
      trainer: gives the tasks, the agent, the memory and the stage.
      at: gives the step, and the position of its first group.
      context: the asyncio context to run in, which `PolicyModel` reads.

    Attributes:
      refill_position: the position of the next group that replaces a tied one.
    """

    def __init__(
        self, trainer: Trainer, at: Progress, context: contextvars.Context | None = None
    ) -> None:
        self.trainer, self._at = trainer, at
        self._context = contextvars.copy_context() if context is None else context
        self.refill_position = at.tasks_drawn + trainer.groups_per_step
        self._start(range(at.tasks_drawn, self.refill_position))

    async def collect(self) -> list[Group]:
        """Waits for every host's groups, and returns them with those that refill the tied ones."""
        try:
            groups = await self._finish()
            for _ in range(self.trainer.refills):
                if not (missing := self.trainer.groups_per_step - len(_untied(groups))):
                    break
                self._start(range(self.refill_position, self.refill_position + missing))
                self.refill_position += missing
                groups += await self._finish()
            return groups
        finally:
            await self.cancel()

    async def cancel(self) -> None:
        """Stops the groups that are still running."""
        await concurrency.cancel(self._tasks.values())

    def _start(self, positions: Sequence[int]) -> None:
        """Starts this host's share of the groups side by side. Each is scored once it ends."""
        trainer = self.trainer
        self._forks = forks = {position: trainer._forks() for position in positions}

        async def score(position: int) -> Group:
            group = await trainer._attempt(self._at, position, forks[position])
            return await trainer.score(self._at, group)

        self._tasks = {
            position: asyncio.create_task(score(position), context=self._context.copy())
            for position in hosts.my_share(positions)
        }

    async def _finish(self) -> list[Group]:
        groups = await hosts.share_out(self._tasks.__getitem__, list(self._forks))
        for forks in self._forks.values():  # Only now, so that memory does not depend on timing.
            _commit(forks)
        return groups


def _untied(groups: Sequence[Group]) -> list[Group]:
    return [g for g in groups if g.guides or any(t.advantage for t in g.trajectories)]


def _slices(trajectories: Sequence[Trajectory], count: int) -> list[Sequence[Trajectory]]:
    """Returns the minibatches. Each is contiguous, since neighbours share their prefixes."""
    cuts = [i * len(trajectories) // count for i in range(count + 1)]
    return [trajectories[start:end] for start, end in itertools.pairwise(cuts)]


def _commit(forks: Sequence[Memory | None]) -> None:
    for fork in filter(None, forks):
        fork.commit()
