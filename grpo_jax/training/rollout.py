"""Runs an agent: for one episode, or for a group of chains of episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from grpo_jax import seeds
from grpo_jax.tasks.suite import one_by_one
from grpo_jax.training import concurrency
from grpo_jax.types import (
    Agent,
    Chain,
    Environment,
    Group,
    InputError,
    Memory,
    MemoryUse,
    Options,
    Task,
    Trajectory,
)


@dataclass(frozen=True)
class Rollout:
    """An agent in its environment.

    Attributes:
      memory_use: what of the run's memory a chain starts with.
      evaluation_chains: returns the chains in which held-out tasks are attempted.
    """

    agent: Agent
    environment: Environment
    options: Options
    memory_use: MemoryUse = "unused"
    evaluation_chains: Callable[[Sequence[Task]], Sequence[Chain]] = one_by_one

    def fork(self, memory: Memory | None) -> Memory | None:
        """Returns a private overlay of `memory` for one chain."""
        return None if memory is None else memory.fork(empty=self.memory_use == "private")

    def at_temperature(self, temperature: float) -> "Rollout":
        """Returns the same rollout with another sampling temperature."""
        return replace(self, options=replace(self.options, temperature=temperature))

    async def episode(self, task: Task, memory: Memory | None, seed: int = 0) -> Trajectory:
        """Runs the agent on one task, whose reference it does not see."""
        task = task.blind()
        async with self.environment.open(task) as session:
            return await self.agent(task, session, memory, replace(self.options, seed=seed))

    async def group(
        self, tasks: Sequence[Task], memories: Sequence[Memory | None], seed: int
    ) -> Group:
        """Runs one chain through the tasks for each of the memories, side by side."""

        async def chain(member: int) -> tuple[Trajectory, ...]:
            episodes = [
                await self.episode(task, memories[member], seeds.derive(seed, task.id, member))
                for task in tasks
            ]
            return tuple(episodes)

        chains = await concurrency.gather(*map(chain, range(len(memories))))
        return Group(tuple(tasks), tuple(chains), seed)


def require_some_ran(episodes: Sequence[Trajectory], where: str) -> None:
    """Raises an `InputError` with one's traceback, if the agent failed in all of these episodes."""
    errors = [
        episode.notes.get("error")
        for episode in episodes
        if episode.status == "failed" or not episode.turns
    ]
    if episodes and len(errors) == len(episodes) and all(errors):
        raise InputError(
            f"Your agent failed in all {len(episodes)} episodes of {where}. The first:\n{errors[0]}"
        )
