"""Measures how well an agent does on a fixed list of tasks."""

import asyncio
import collections
import itertools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from grpo_jax import seeds
from grpo_jax.data.splits import text_of, tied_sets
from grpo_jax.memory.records import digest
from grpo_jax.reporting import intervals, scores
from grpo_jax.reporting.progress import progress
from grpo_jax.stages.rewards import lower_unfinished
from grpo_jax.stages.ruler import Judge, score_together, transcribe
from grpo_jax.stages.verify import verdicts_on
from grpo_jax.training import hosts
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import (
    Chain,
    Group,
    InputError,
    Memory,
    ModelError,
    Task,
    Trajectory,
    Verdict,
    Verifier,
)

Assess = Callable[[Task, Trajectory], Awaitable[Verdict | None]]  # None if a judge failed.


def by_verifier(verify: Verifier) -> Assess:
    """Returns an assessor that asks a verifier."""

    async def assess(task: Task, episode: Trajectory) -> Verdict:
        return (await verdicts_on(verify, task, [episode]))[0]

    return assess


def by_judge(judge: Judge) -> Assess:
    """Returns an assessor that asks a judge for absolute scores. Unfinished episodes score 0."""

    async def assess(task: Task, episode: Trajectory) -> Verdict | None:
        if episode.status != "answered":
            return Verdict(False, 0.0, None)
        (found,) = await judge(task.blind(), [transcribe(task, episode)], seeds.derive(task.id))
        return None if found.score is None else Verdict(found.score > 0.5, found.score, None)

    return assess


async def attempt(
    name: str,
    rollout: Rollout,
    assess: Assess,
    chains: Sequence[Chain],
    memory: Memory | None,
    temperature: float = 0.0,
) -> list[Group]:
    """Makes one assessed attempt at each chain. What the agent adds to the memory is discarded.

    A task whose request a provider refused is counted and left out of its group, since a refusal
    says nothing of the model.
    """
    rollout = rollout.at_temperature(temperature)
    with progress(name, sum(map(len, hosts.my_share(chains)))) as advance:

        async def one(chain: Chain) -> Group:
            fork, tasks, episodes = rollout.fork(memory), [], []
            counts: collections.Counter[str] = collections.Counter()
            for task in chain:
                try:
                    episode = await rollout.episode(task, fork, seeds.derive("test", task.id))
                except ModelError:
                    counts["refused"] += 1
                else:
                    if (verdict := await assess(task, episode)) is None:
                        counts["unjudged"] += 1
                    tasks.append(task)
                    episodes.append(_assessed(episode, verdict))
                advance()
            return Group(tuple(tasks), (tuple(episodes),), counts=dict(counts))

        return await hosts.share_out(one, chains)


async def reassess(assess: Assess, chains: Sequence[Chain], stored: Sequence[Group]) -> list[Group]:
    """Assesses again the attempts at `chains` that an earlier `attempt` made."""
    groups = []
    for chain, group in zip(chains, stored, strict=True):
        pairs = zip(chain, group.trajectories, strict=True)
        episodes = [_assessed(episode, await assess(task, episode)) for task, episode in pairs]
        groups.append(Group(tuple(chain), (tuple(episodes),)))
    return groups


def summarise(groups: Sequence[Group], needs_a_score: bool = True) -> dict[str, Any]:
    """Returns each measure's mean and 95% interval, and its values for paired comparisons.

    It also gives the success of each part of the tasks, under the names in `scores.BREAKDOWNS`.
    Without `needs_a_score`, the rewards may have scored no task, as by chance in a small
    validation. The summary then has no "reward".
    """
    tasks = [task for group in groups for task in group.tasks]
    counts = {
        name: count
        for name in ("unjudged", "refused")
        if (count := sum(group.counts.get(name, 0) for group in groups))
    }
    _require_most_judged(counts.get("unjudged", 0), len(tasks))
    if cut := sum(bool(x.whole) for g in groups for t in g.trajectories for x in t.messages):
        counts["cut_results"] = cut
    measured = _measures(groups)
    if needs_a_score and tasks and "reward" not in measured:
        raise InputError(f"Your rewards gave None for all {len(tasks)} tasks, so none has a score.")
    if unscored := len(tasks) - len(measured.get("reward", ())) - counts.get("unjudged", 0):
        counts["unscored"] = unscored
    summary = {
        "n": len(tasks),
        **counts,
        "values": {name: list(found.values()) for name, found in measured.items()},
        "positions": {name: list(x) for name, x in measured.items() if len(x) < len(tasks)},
        "clusters": _clusters(groups),
        "tasks": tasks_digest(tasks),
        "labels": _labels(groups),
    }
    return scores.with_breakdowns(scores.with_intervals(summary))


def tasks_digest(tasks: Iterable[Task]) -> str:
    """Returns a digest of the tasks. Two results can be paired only if theirs are equal."""
    return digest([[task.id, task.prompt, *map(text_of, task.messages)] for task in tasks])


async def win_rate(judge: Judge, new: Sequence[Group], old: Sequence[Group]) -> dict[str, Any]:
    """Returns the share of tasks on which the judge prefers the new attempt. A tie counts half."""
    judging = [
        score_together(judge, task, attempts)
        for ours, theirs in zip(new, old, strict=True)
        for task, *attempts in zip(ours.tasks, ours.trajectories, theirs.trajectories, strict=True)
    ]
    wins, clusters = [], []
    for (a, b), cluster in zip(await asyncio.gather(*judging), _clusters(new), strict=True):
        if a is not None and b is not None:
            wins.append(0.5 if a == b else float(a > b))
            clusters.append(cluster)
    _require_most_judged(len(judging) - len(wins), len(judging))
    return {"n": len(wins), **scores.as_data(intervals.share(wins, clusters))}


def _assessed(episode: Trajectory, verdict: Verdict | None) -> Trajectory:
    """Records a verdict. An episode without one is no success, and has no reward."""
    if verdict is None:
        return replace(episode, rewards={"success": 0.0}, reward=None)
    found = {**verdict.measures, "success": verdict.success, "right_tools": verdict.right_tools}
    rewards = {name: float(value) for name, value in found.items() if value is not None}
    reward = None if verdict.reward is None else float(verdict.reward)
    return replace(episode, rewards=rewards, reward=reward)


def _measures(groups: Sequence[Group]) -> dict[str, dict[int, float]]:
    """Returns each measure's values, by the position of the task. A chain's is its first task's."""
    measured: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for position, episode in enumerate(
        lower_unfinished([e for g in groups for e in g.trajectories])
    ):
        for name, value in _measures_of(episode).items():
            measured[name][position] = value
    if any(len(group.tasks) > 1 for group in groups):
        starts = itertools.accumulate((len(group.tasks) for group in groups), initial=0)
        for start, group in zip(starts, groups, strict=False):
            if not group.counts.get("refused"):
                passed = all(episode.rewards["success"] for episode in group.trajectories)
                measured["chain_success"][start] = int(passed)
    return measured


def _measures_of(episode: Trajectory) -> dict[str, float]:
    others = dict(episode.rewards)
    found: dict[str, float] = {"success": int(others.pop("success"))}
    if episode.reward is not None:
        found["reward"] = episode.reward
    if (right_tools := others.pop("right_tools", None)) is not None:
        others["tool_accuracy"] = int(right_tools)
    else:
        others["used_tools"] = int(bool(episode.tool_calls))
        others["had_tool_error"] = int(any(message.is_error for message in episode.messages))
    return found | others | {"turns": len(episode.turns), "tokens": episode.generated_tokens}


def _labels(groups: Sequence[Group]) -> dict[str, list[str]]:
    """Returns each task's part in each breakdown.

    Where no task says how many calls it needs, the calls that the agent made stand in for them.
    """
    tasks = [task for group in groups for task in group.tasks]
    labels = {"by_family": [task.family or scores.UNLABELLED for task in tasks]}
    if any(task.calls_needed is not None for task in tasks):
        needed = (task.calls_needed for task in tasks)
        return labels | {"by_calls": [scores.UNLABELLED if n is None else str(n) for n in needed]}
    made = (len(episode.tool_calls) for group in groups for episode in group.trajectories)
    return labels | {"by_calls_made": list(map(str, made))}


def _clusters(groups: Sequence[Group]) -> list[int]:
    """Numbers each task's cluster. Tasks are in one if they share a chain or a tie."""
    linked = tied_sets((i, task.ties) for i, group in enumerate(groups) for task in group.tasks)
    numbers: dict[int, int] = {}
    roots = (linked[index] for index, group in enumerate(groups) for _ in group.tasks)
    return [numbers.setdefault(root, len(numbers)) for root in roots]


def _require_most_judged(failures: float, n: int) -> None:
    if 2 * failures > n:
        raise InputError(f"The judge failed on {failures} of {n} tasks. Try `grpo-jax judge`.")
