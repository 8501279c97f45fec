"""A memory's successes as demonstrations for a model, and as a test of it."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from urllib.parse import quote

from grpo_jax import seeds
from grpo_jax.memory.records import digest
from grpo_jax.memory.store import Store
from grpo_jax.reuse.episodes import (
    MOST_OF_ONE_QUERY,
    SUCCESS,
    Stored,
    partition_key,
    trajectory_of,
    without_detours,
)
from grpo_jax.reuse.prompt_values import PromptValues
from grpo_jax.reuse.rewording import Rewording
from grpo_jax.reuse.steps import Episode, read_turn
from grpo_jax.stages.ruler import Judge, score_together
from grpo_jax.types import (
    ContextOverflow,
    Entry,
    LanguageModel,
    Message,
    ModelError,
    Options,
    Task,
    Trajectory,
)

_HELD_OUT = 5  # One query in this many, by its hash, so the same ones in every round.
_TENANT_KEYS = ("proxy.tenant", "client.tenant")
_CALLER_PREFIXES = ("proxy.", "client.")
_CALLER_FIELDS = ("extra_headers", "extra_query")
_USER_FIELDS = ("user", "safety_identifier", "speaker")


@dataclass(frozen=True)
class Lesson:
    episode: Episode
    trajectory: Trajectory
    partition: str
    tenant: str

    @property
    def is_held_out(self) -> bool:
        return seeds.derive("held out", self.episode.query) % _HELD_OUT == 0


def tenant_of(entry: Entry) -> str:
    """Returns the name of whoever an episode belongs to, such as `name:acme/user=ann`.

    It starts with the credential, or with `default` if the entry records none. The headers and
    the user that set the caller apart follow. A run's own episodes are all `default`: their
    context is a task's, whereas a request's fields are stored as JSON.
    """
    context = entry.payload["context"]
    is_request = any(key.startswith(_CALLER_PREFIXES) for key in context)
    fields = {
        key: _json_text(value) or value
        for key, value in context.items()
        if is_request or _json_text(value) is not None
    }
    parts = [context[key] for key in _TENANT_KEYS if key in context] or ["default"]
    route = {k: v for k, v in context.items() if k.startswith(_CALLER_PREFIXES)}
    route |= {key: fields[key] for key in _CALLER_FIELDS if key in fields}
    if route := {key: value for key, value in route.items() if key not in _TENANT_KEYS}:
        parts.append(f"headers={digest(route)[:12]}")
    users = [f"{key}={fields[key]}" for key in _USER_FIELDS if key in fields]
    if context and _may_be_redacted(entry):
        users.append(f"partition={entry.partition}")  # Two callers may now have the same name.
    return "/".join(quote(part, safe=":=@") for part in parts + users)


def _may_be_redacted(entry: Entry) -> bool:
    """Returns whether redaction changed anything that went into the entry's partition."""
    if "schemas" not in entry.payload:  # Only a redacted entry has them.
        return False
    said, payload = trajectory_of(entry).conversations[0], entry.payload
    key = partition_key(
        payload["context"], PromptValues(said.messages), said.tools, payload["model"]
    )
    return key != entry.partition


def _json_text(value: str) -> str | None:
    """Returns the text that a JSON string stands for, or None for any other value."""
    try:
        return json.loads(value) if str(value).startswith('"') else None
    except ValueError:
        return None


def read_lessons(store: Store) -> list[Lesson]:
    """For each query its newest success without detours, whichever model it came from."""
    by_query: dict[tuple[str, str], dict[str, Lesson]] = defaultdict(dict)
    for record in store.records(kind=SUCCESS):
        entry = record.entry
        if episode := Stored(entry).literal:
            found = by_query[entry.partition, entry.query]
            found[entry.id] = Lesson(
                episode, trajectory_of(entry), entry.partition, tenant_of(entry)
            )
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
) -> list[tuple[str, float, float]]:
    """Returns each answered query with its two scores. The judge sees no stored answer."""
    asked = [
        (lesson.episode.query, (a.trajectory, b.trajectory))
        for lesson, a, b in zip(lessons, old, new, strict=True)
        if a.trajectory and b.trajectory
    ]
    judged = await asyncio.gather(
        *(score_together(judge, Task("held out", query), pair) for query, pair in asked)
    )
    scores = [
        (query, a, b)
        for (query, _), (a, b) in zip(asked, judged, strict=True)
        if a is not None and b is not None
    ]
    if 2 * len(scores) < len(asked):
        raise ModelError(f"The judge failed on {len(asked) - len(scores)} of {len(asked)} answers.")
    return scores
