"""How well an agent does on a fixed list of tasks, with greedy decoding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from grpo_jax import hosts
from grpo_jax.reporting import intervals
from grpo_jax.reporting.progress import progress
from grpo_jax.rollout import Rollout
from grpo_jax.types import Group, Memory, Task, Verifier


async def attempt(
    name: str, rollout: Rollout, verify: Verifier, tasks: Sequence[Task], memory: Memory | None
) -> list[Group]:
    """One verified episode for each task. What the agent adds to the memory is discarded."""
    greedy = rollout.greedy()
    with progress(name, len(hosts.my_share(tasks))) as advance:

        async def one(task: Task) -> Group:
            episode = await greedy.episode(task, None if memory is None else memory.fork())
            verdict = verify(task, episode)
            advance()
            rewards = {"success": float(verdict.success), "right_tools": float(verdict.right_tools)}
            return Group((task,), ((replace(episode, rewards=rewards),),))

        return await hosts.share_out(one, tasks)


def summarise(groups: Sequence[Group]) -> dict[str, Any]:
    """Means with 95% intervals, and each task's outcome for paired comparisons."""
    episodes = [episode for group in groups for episode in group.trajectories]
    outcomes = [int(episode.rewards["success"]) for episode in episodes]
    estimates = {
        "success": intervals.share(outcomes),
        "tool_accuracy": intervals.share(episode.rewards["right_tools"] for episode in episodes),
        "turns": intervals.mean(len(episode.turns) for episode in episodes),
        "tokens": intervals.mean(episode.generated_tokens for episode in episodes),
    }
    summary: dict[str, Any] = {"n": len(episodes)}
    for name, (mean, low, high) in estimates.items():
        summary |= {name: mean, f"{name}_interval": [low, high]}
    return summary | {"outcomes": outcomes}
