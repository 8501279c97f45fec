"""A memory's successes as demonstrations for a model, and as a test of it."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from grpo_jax import seeds
from grpo_jax.memory.store import Store
from grpo_jax.reuse.episodes import (
    MOST_OF_ONE_QUERY,
    SUCCESS,
    Stored,
    trajectory_of,
    without_detours,
)
from grpo_jax.reuse.rewording import Rewording
from grpo_jax.reuse.steps import Episode, read_turn
from grpo_jax.stages.ruler import Judge, score_together
from grpo_jax.types import (
    ContextOverflow,
    LanguageModel,
    Message,
    ModelError,
    Options,
    Task,
    Trajectory,
)

_HELD_OUT = 5  # One query in this many, by its hash, so the same ones in every round.


@dataclass(frozen=True)
class Lesson:
    episode: Episode
    trajectory: Trajectory

    @property
    def is_held_out(self) -> bool:
        return seeds.derive("held out", self.episode.query) % _HELD_OUT == 0


def read_lessons(store: Store, partition: str | None) -> list[Lesson]:
    """For each query its newest success without detours, whichever model it came from."""
    by_query: dict[tuple[str, str], dict[str, Lesson]] = defaultdict(dict)
    for record in store.records(partition, SUCCESS):
        entry = record.entry
        if episode := Stored(entry).literal:
            found = by_query[entry.partition, entry.query]
            found[entry.id] = Lesson(episode, trajectory_of(entry))
            if len(found) > MOST_OF_ONE_QUERY:
                del found[next(iter(found))]
    return [
        found[without_detours({id: lesson.episode for id, lesson in found.items()})[-1]]
        for found in by_query.values()
    ]


@dataclass(frozen=True)
class Attempt:
    success: bool  # It made every stored call, and then answered.
    trajectory: Trajectory | None  # The stored steps with its own answer, where one is due.


async def attempt(
    model: LanguageModel, lesson: Lesson, options: Options, rewording: Rewording
) -> Attempt:
    """Each turn is asked for after the stored ones, so no tool is run."""
    (conversation,) = lesson.trajectory.conversations
    messages, tools = conversation.messages, conversation.tools

    async def reply_at(position: int) -> Message:
        try:
            return await model.complete(messages[:position], tools, options)
        except ContextOverflow:
            return Message("assistant", truncated=True)

    positions = [i for i, message in enumerate(messages) if message.role == "assistant"]
    replies = await asyncio.gather(*map(reply_at, positions))
    success = True
    for reply, stored in zip(replies, lesson.episode.turns, strict=True):
        turn = None if reply.truncated else read_turn(reply)
        both_answer = isinstance(turn, str) and isinstance(stored, str)
        success &= turn is not None and (both_answer or rewording.same(turn, stored))
    if not isinstance(lesson.episode.reply, str):
        return Attempt(success, None)
    last, ended = replies[-1], replace(conversation, messages=(*messages[:-1], replies[-1]))
    if last.truncated or last.tool_calls:
        return Attempt(
            success, Trajectory((ended,), "", "truncated" if last.truncated else "out_of_turns")
        )
    return Attempt(success, Trajectory((ended,), last.content))


async def judge_answers(
    judge: Judge, lessons: Sequence[Lesson], old: Sequence[Attempt], new: Sequence[Attempt]
) -> list[tuple[float, float]]:
    """The scores of the two answers to each query that has one. The judge sees no stored answer."""
    asked = [
        score_together(judge, Task("held out", lesson.episode.query), (a.trajectory, b.trajectory))
        for lesson, a, b in zip(lessons, old, new, strict=True)
        if a.trajectory and b.trajectory
    ]
    scores = [(a, b) for a, b in await asyncio.gather(*asked) if a is not None and b is not None]
    if 2 * len(scores) < len(asked):
        raise ModelError(f"The judge failed on {len(asked) - len(scores)} of {len(asked)} answers.")
    return scores
