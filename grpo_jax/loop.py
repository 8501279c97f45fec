"""The one training step: roll out, run the stages, update, remember."""

import functools
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from grpo_jax import hosts, seeds
from grpo_jax.checkpoint import Progress
from grpo_jax.learning.learner import State
from grpo_jax.reporting.tallies import describe
from grpo_jax.rollout import Rollout
from grpo_jax.trainee import Metrics, Trainee
from grpo_jax.types import Chain, Group, Memory, Stage, Task, Trajectory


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
