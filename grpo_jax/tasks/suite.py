"""Everything that a run needs to know about one kind of task."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.types import (
    Agent,
    Chain,
    Environment,
    LanguageModel,
    MemoryUse,
    Stage,
    Task,
    Trajectory,
    Verifier,
)

# "format" shows how calls and answers are written, not which are right: what the suite is meant
# to teach, such as the tool or the field to answer with, is left to chance.
DemonstrationKind = Literal["format", "correct"]


def one_by_one(tasks: Sequence[Task], training: bool = False) -> list[Chain]:
    return [(task,) for task in tasks]


@dataclass(frozen=True)
class Suite:
    environment: Environment
    train: Sequence[Task]
    validation: Sequence[Task]
    test: Sequence[Task]
    verify: Verifier | None  # Without one, a judge scores and evaluates.
    # (task, kind, seed) -> an episode written by rule, with real tool results.
    demonstrate: Callable[[Task, DemonstrationKind, int], Awaitable[Trajectory]] | None
    # (n, seed) -> fresh queries in arrival order, as a deployed agent would get them.
    stream: Callable[[int, int], Sequence[Task]]
    # (model, the most turns) -> the agent that does these tasks.
    agent: Callable[[LanguageModel, int], Agent] = ToolLoop
    rubric: str = ""  # For a judge, unless the config has one.
    # (a split's tasks, whether to train on them) -> the chains that they are attempted in.
    chains: Callable[[Sequence[Task], bool], Sequence[Chain]] = one_by_one
    memory_use: MemoryUse = "unused"
    bonus: Stage | None = None  # Runs after the verifier, and sets the reward "bonus".
