"""How well an agent does on a fixed list of tasks."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from grpo_jax import hosts, seeds
from grpo_jax.memory.records import digest
from grpo_jax.reporting import intervals
from grpo_jax.reporting.progress import progress
from grpo_jax.rollout import Rollout
from grpo_jax.stages.ruler import Judge, score_together
from grpo_jax.stages.ruler_transcript import transcribe
from grpo_jax.types import Chain, Group, InputError, Memory, Task, Trajectory, Verdict, Verifier

Assess = Callable[[Task, Trajectory], Awaitable[Verdict | None]]  # None if a judge failed.


def by_verifier(verify: Verifier) -> Assess:
    async def assess(task: Task, episode: Trajectory) -> Verdict:
        return verify(task, episode)

    return assess


def by_judge(judge: Judge) -> Assess:
    """The judge's scores must be absolute. No tool is known to be right, only free of errors."""

    async def assess(task: Task, episode: Trajectory) -> Verdict | None:
        no_error = not any(message.is_error for message in episode.messages)
        if episode.status != "answered":
            return Verdict(False, 0.0, no_error)
        (found,) = await judge(task.blind(), [transcribe(task, episode)], seeds.derive(task.id))
        return None if found.score is None else Verdict(found.score > 0.5, found.score, no_error)

    return assess


async def attempt(
    name: str,
    rollout: Rollout,
    assess: Assess,
    chains: Sequence[Chain],
    memory: Memory | None,
    temperature: float = 0.0,
) -> list[Group]:
    """One assessed attempt at each chain. What the agent adds to the memory is discarded."""
    rollout = rollout.at_temperature(temperature)
    with progress(name, sum(map(len, hosts.my_share(chains)))) as advance:

        async def one(chain: Chain) -> Group:
            fork, episodes, unjudged = rollout.fork(memory), [], 0
            for task in chain:
                episode = await rollout.episode(task, fork, seeds.derive("test", task.id))
                found = await assess(task, episode)
                advance()
                verdict, unjudged = found or Verdict(False, 0.0, False), unjudged + (not found)
                flags = {"success": verdict.success, "right_tools": verdict.right_tools}
                rewards = {name: float(x) for name, x in {**verdict.measures, **flags}.items()}
                episodes.append(replace(episode, rewards=rewards))
            return Group(
                chain, (tuple(episodes),), counts={"unjudged": unjudged} if unjudged else {}
            )

        return await hosts.share_out(one, chains)


def summarise(groups: Sequence[Group]) -> dict[str, Any]:
    """Each measure's mean and 95% interval, and its values for paired comparisons."""
    samples = _samples(groups)
    summary: dict[str, Any] = {"n": len(samples["success"])}
    for name, sample in samples.items():
        mean, *interval = intervals.of_measure(name, sample)
        bounded = interval if all(map(math.isfinite, interval)) else None
        summary |= {name: mean, f"{name}_interval": bounded}
    if unjudged := sum(group.counts.get("unjudged", 0) for group in groups):
        _require_most_judged(unjudged, summary["n"])
        summary["unjudged"] = unjudged
    asked = tasks_digest(task for group in groups for task in group.tasks)
    return summary | {"values": samples, "tasks": asked}


def tasks_digest(tasks: Iterable[Task]) -> str:
    """Outcomes can be paired task by task only where this is equal."""
    return digest([[task.id, task.prompt] for task in tasks])


def _samples(groups: Sequence[Group]) -> dict[str, list[float]]:
    """The usual measures, the verifier's own, and the chains without a failure, if tasks chain."""
    episodes = [episode for group in groups for episode in group.trajectories]
    samples: dict[str, list[float]] = {
        "success": [int(episode.rewards["success"]) for episode in episodes],
        "tool_accuracy": [int(episode.rewards["right_tools"]) for episode in episodes],
        "turns": [len(episode.turns) for episode in episodes],
        "tokens": [episode.generated_tokens for episode in episodes],
    }
    for episode in episodes:
        for name, value in episode.rewards.items():
            if name not in ("success", "right_tools"):
                samples.setdefault(name, []).append(value)
    if any(len(group.tasks) > 1 for group in groups):
        samples["chain_success"] = [
            min(episode.rewards["success"] for episode in group.trajectories) for group in groups
        ]
    return samples


async def win_rate(judge: Judge, new: Sequence[Group], old: Sequence[Group]) -> dict[str, Any]:
    """The share of tasks on which the judge prefers the new attempt. A tie counts half."""
    judging = (
        score_together(judge, ours.tasks[0], (*ours.trajectories, *theirs.trajectories))
        for ours, theirs in zip(new, old, strict=True)
    )
    pairs = [(a, b) for a, b in await asyncio.gather(*judging) if a is not None and b is not None]
    _require_most_judged(len(new) - len(pairs), len(new))
    mean, *interval = intervals.share(0.5 if a == b else a > b for a, b in pairs)
    return {"n": len(pairs), "mean": mean, "interval": interval}


def _require_most_judged(failures: float, n: int) -> None:
    if 2 * failures > n:
        raise InputError(f"The judge failed on {failures} of {n} tasks. Try `grpo-jax judge`.")
