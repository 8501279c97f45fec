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
    """Sets the reward and the note "ruler". A failed judgement leaves a note and no reward."""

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
        return [_record(attempt, by_transcript[seen]) for attempt, seen in pairs], counts

    return per_task(score)


async def score_together(
    judge: Judge, task: Task, attempts: Sequence[Trajectory]
) -> list[float | None]:
    group = Group((task,), tuple((attempt,) for attempt in attempts), seeds.derive(task.prompt))
    return [attempt.rewards.get("ruler") for attempt in (await ruler(judge)(group)).trajectories]


def _record(attempt: Trajectory, judgement: Judgement) -> Trajectory:
    rewards = {name: reward for name, reward in attempt.rewards.items() if name != "ruler"}
    if judgement.score is not None:
        # An unfinished episode scores 0, though a judge that likes brevity may rank it first.
        rewards["ruler"] = judgement.score if attempt.status == "answered" else 0.0
    return replace(attempt, rewards=rewards, notes={**attempt.notes, "ruler": judgement.reason})
