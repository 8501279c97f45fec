"""Ways to make and combine stages."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace

from grpo_jax import seeds
from grpo_jax.types import Group, Stage, Task, Trajectory

# The attempts, changed but in the same order, and what to add to the group's counts.
Outcome = tuple[Sequence[Trajectory], Mapping[str, float]]


def chain(*stages: Stage) -> Stage:
    """Applies the stages in order."""

    async def chained(group: Group) -> Group:
        for stage in stages:
            group = await stage(group)
        return group

    return chained


def per_task(function: Callable[[Task, Sequence[Trajectory], int], Awaitable[Outcome]]) -> Stage:
    """Lifts a function of (a task, the G attempts at it, a seed) to all K tasks of a group."""

    async def stage(group: Group) -> Group:
        outcomes = await asyncio.gather(
            *(
                function(task, [member[k] for member in group.chains], seeds.derive(group.seed, k))
                for k, task in enumerate(group.tasks)
            )
        )
        counts = Counter(group.counts)
        for _, tallies in outcomes:
            counts.update(tallies)
        chains = tuple(zip(*(attempts for attempts, _ in outcomes), strict=True))
        return replace(group, chains=chains, counts=dict(counts))

    return stage


def per_trajectory(function: Callable[[Task, Trajectory], Trajectory]) -> Stage:
    """Lifts a function that needs no other attempt than its own."""

    async def each(task: Task, attempts: Sequence[Trajectory], seed: int) -> Outcome:
        return [function(task, attempt) for attempt in attempts], {}

    return per_task(each)


def with_rewards(trajectory: Trajectory, **rewards: float) -> Trajectory:
    return replace(trajectory, rewards={**trajectory.rewards, **rewards})
