"""Scores attempts with a verifier: a program that knows the right answer."""

from dataclasses import replace

from grpo_jax.stages.base import per_trajectory, with_rewards
from grpo_jax.types import Stage, Task, Trajectory, Verdict, Verifier


def verifier(verify: Verifier) -> Stage:
    """Returns a stage that sets the rewards "verifier", "success" (0 or 1) and any measures."""

    def check(task: Task, attempt: Trajectory) -> Trajectory:
        verdict = verdict_on(verify, task, attempt)
        rewards = {"verifier": float(verdict.reward), "success": float(verdict.success)}
        return with_rewards(attempt, **verdict.measures, **rewards)

    return per_trajectory(check)


def verdict_on(verify: Verifier, task: Task, attempt: Trajectory) -> Verdict:
    """Returns the verifier's verdict, in which an unfinished attempt is never a success."""
    verdict = verify(task, attempt)
    return verdict if attempt.status == "answered" else replace(verdict, success=False)
