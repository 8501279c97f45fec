"""Running an agent: one episode, or a group of chains of them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

from grpo_jax import seeds
from grpo_jax.types import Agent, Environment, Group, Memory, MemoryUse, Options, Task, Trajectory


@dataclass(frozen=True)
class Rollout:
    agent: Agent
    environment: Environment
    options: Options
    memory_use: MemoryUse = "unused"

    def fork(self, memory: Memory | None) -> Memory | None:
        """For one chain."""
        return None if memory is None else memory.fork(empty=self.memory_use == "private")

    def at_temperature(self, temperature: float) -> "Rollout":
        return replace(self, options=replace(self.options, temperature=temperature))

    async def episode(self, task: Task, memory: Memory | None, seed: int = 0) -> Trajectory:
        task = task.blind()
        async with self.environment.open(task) as session:
            return await self.agent(task, session, memory, replace(self.options, seed=seed))

    async def group(
        self, tasks: Sequence[Task], memories: Sequence[Memory | None], seed: int
    ) -> Group:
        """One chain through the tasks for each of the memories."""

        async def chain(member: int) -> tuple[Trajectory, ...]:
            episodes = [
                await self.episode(task, memories[member], seeds.derive(seed, task.id, member))
                for task in tasks
            ]
            return tuple(episodes)

        chains = await asyncio.gather(*map(chain, range(len(memories))))
        return Group(tuple(tasks), tuple(chains), seed)
