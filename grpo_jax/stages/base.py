"""Makes and combines stages. A stage is an async function from a `Group` to a `Group`."""

import asyncio
import inspect
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace

from grpo_jax import seeds
from grpo_jax.types import Group, InputError, Stage, Task, Trajectory

# The attempts, changed but in the same order, and what to add to the group's counts.
Outcome = tuple[Sequence[Trajectory], Mapping[str, float]]


def chain(*stages: Stage) -> Stage:
    """Returns a stage that applies the stages in order."""

    async def chained(group: Group) -> Group:
        for stage in stages:
            group = await stage(group)
        return group

    return chained


def per_task(function: Callable[[Task, Sequence[Trajectory], int], Awaitable[Outcome]]) -> Stage:
    """Returns a stage that calls `function(task, attempts, seed)` for each task of a group."""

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
    """Returns a stage that replaces each trajectory by `function(task, trajectory)`."""

    async def each(task: Task, attempts: Sequence[Trajectory], seed: int) -> Outcome:
        return [function(task, attempt) for attempt in attempts], {}

    return per_task(each)


def with_rewards(trajectory: Trajectory, **rewards: float) -> Trajectory:
    """Returns the trajectory with these named rewards added. Its mixed `reward` is unchanged."""
    return replace(trajectory, rewards={**trajectory.rewards, **rewards})


def checked(
    function: Callable[[Group], Group | Awaitable[Group]], name: str, after_advantages: bool
) -> Stage:
    """Returns a stage that runs a user's function, plain or async, and checks what it returns.

    Only a stage that runs `after_advantages` may set them, since they would be overwritten.
    """

    def number(value: float | None) -> float | None:
        if value is not None and not math.isfinite(value):
            raise InputError(
                f"The stage {name} set a reward or an advantage to {value}. "
                "Use None for one that could not be computed."
            )
        return None if value is None else float(value)  # A NumPy or JAX scalar is not JSON.

    def cleaned(attempt: Trajectory) -> Trajectory:
        if not isinstance(attempt, Trajectory):
            raise InputError(f"The stage {name} put a {type(attempt).__name__} in a chain.")
        if attempt.advantage is not None and not after_advantages:
            raise InputError(
                f"The stage {name} sets advantages, which are computed after it. Put the word "
                "advantages before it in grpo.stages. Under PPO, set the reward instead."
            )
        named = {key: x for key, v in attempt.rewards.items() if (x := number(v)) is not None}
        reward, advantage = number(attempt.reward), number(attempt.advantage)
        return replace(attempt, rewards=named, reward=reward, advantage=advantage)

    async def stage(group: Group) -> Group:
        result = function(group)
        result = await result if inspect.isawaitable(result) else result
        if not isinstance(result, Group):
            raise InputError(f"The stage {name} must return a Group, not {type(result).__name__}.")
        chains = tuple(tuple(map(cleaned, member)) for member in result.chains)
        if any(len(member) != len(result.tasks) for member in chains):
            raise InputError(f"The stage {name} must leave each chain one attempt at each task.")
        return replace(result, chains=chains)

    return stage
