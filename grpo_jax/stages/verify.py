"""Scores attempts with a verifier: a program that knows the right answer."""

from collections.abc import Sequence
from dataclasses import replace

from grpo_jax.stages.base import Outcome, per_task, with_rewards
from grpo_jax.types import GroupVerifier, Stage, Task, Trajectory, Verdict, Verifier


def verifier(verify: Verifier) -> Stage:
    """Returns a stage that sets the rewards "verifier", "success" (0 or 1) and any measures.

    An attempt that the verifier did not score gets only the measures.
    """

    def rewarded(attempt: Trajectory, verdict: Verdict) -> Trajectory:
        if verdict.reward is None:
            return with_rewards(attempt, **verdict.measures)
        rewards = {"verifier": float(verdict.reward), "success": float(verdict.success)}
        return with_rewards(attempt, **verdict.measures, **rewards)

    async def check(task: Task, attempts: Sequence[Trajectory], seed: int) -> Outcome:
        return list(map(rewarded, attempts, await verdicts_on(verify, task, attempts))), {}

    return per_task(check)


async def verdicts_on(
    verify: Verifier, task: Task, attempts: Sequence[Trajectory]
) -> list[Verdict]:
    """Returns the verifier's verdicts, in which an unfinished attempt is never a success."""
    if isinstance(verify, GroupVerifier):
        verdicts = await verify.score(task, attempts)
    else:
        verdicts = [verify(task, attempt) for attempt in attempts]
    return [
        verdict if attempt.status == "answered" else replace(verdict, success=False)
        for attempt, verdict in zip(attempts, verdicts, strict=True)
    ]
