"""RULER: rewards from a language model that sees the attempts, and no reference answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from grpo_jax import seeds
from grpo_jax.stages.base import Outcome, per_task
from grpo_jax.stages.ruler_transcript import Transcript, transcribe
from grpo_jax.types import Group, Stage, Task, Trajectory


@dataclass(frozen=True)
class Judgement:
    score: float | None  # From 0 to 1; None if the judge failed.
    reason: str
    shortened: bool = False  # The judge saw the transcript with long texts cut.


class Judge(Protocol):
    async def __call__(
        self, task: Task, transcripts: Sequence[Transcript], seed: int
    ) -> Sequence[Judgement]:
        """Returns one judgement for each of the distinct transcripts, in their order."""


def ruler(judge: Judge) -> Stage:
    """Sets the reward and the note "ruler". A failed judgement leaves a note and no reward.

    Beside a finished attempt, an unfinished one scores 0, however the judge likes it. Where none
    finished, the judge's scores stand: they are relative, and the only sign of progress.
    """

    async def score(task: Task, attempts: Sequence[Trajectory], seed: int) -> Outcome:
        transcripts = [transcribe(task, attempt) for attempt in attempts]
        distinct = list(dict.fromkeys(transcripts))
        judgements = await judge(task.blind(), distinct, seed)
        by_transcript = dict(zip(distinct, judgements, strict=True))
        counts = {
            "judge/judgements": len(judgements),
            "judge/failures": sum(judgement.score is None for judgement in judgements),
            "judge/shortened": sum(judgement.shortened for judgement in judgements),
        }
        pairs = zip(attempts, transcripts, strict=True)
        any_finished = any(attempt.status == "answered" for attempt in attempts)
        return [_record(a, by_transcript[seen], any_finished) for a, seen in pairs], counts

    return per_task(score)


async def score_together(
    judge: Judge, task: Task, attempts: Sequence[Trajectory]
) -> list[float | None]:
    """Returns the judge's scores, to be reported. Attempts that are all unfinished tie at 0."""
    if all(attempt.status != "answered" for attempt in attempts):
        return [0.0] * len(attempts)
    group = Group((task,), tuple((attempt,) for attempt in attempts), seeds.derive(task.prompt))
    return [attempt.rewards.get("ruler") for attempt in (await ruler(judge)(group)).trajectories]


def _record(attempt: Trajectory, judgement: Judgement, any_finished: bool) -> Trajectory:
    rewards = {name: reward for name, reward in attempt.rewards.items() if name != "ruler"}
    if judgement.score is not None:
        is_behind = any_finished and attempt.status != "answered"
        rewards["ruler"] = 0.0 if is_behind else judgement.score
    return replace(attempt, rewards=rewards, notes={**attempt.notes, "ruler": judgement.reason})
