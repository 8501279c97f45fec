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
from grpo_jax.reuse.episodes import MAX_PER_QUERY
from grpo_jax.reuse.episodes import SUCCESS
from grpo_jax.reuse.episodes import Stored
from grpo_jax.reuse.episodes import partition_key
from grpo_jax.reuse.episodes import trajectory_of
from grpo_jax.reuse.episodes import without_detours
from grpo_jax.reuse.prompt_values import PromptValues
from grpo_jax.reuse.adapter.templates import Rewording
from grpo_jax.reuse.steps import Episode
from grpo_jax.reuse.steps import read_turn
from grpo_jax.stages.ruler import Judge
from grpo_jax.stages.ruler import score_together
from grpo_jax.types import ContextOverflow
from grpo_jax.types import Entry
from grpo_jax.types import LanguageModel
from grpo_jax.types import Message
from grpo_jax.types import ModelError
from grpo_jax.types import Options
from grpo_jax.types import Task
from grpo_jax.types import Trajectory
import collections
from collections.abc import Collection, Sequence
from grpo_jax.memory.records import digest
from grpo_jax.runs.workdir import Workdir
from grpo_jax.types import InputError


# MERGED: A memory's successes as demonstrations for a model, and as a test of it.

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
            if len(found) > MAX_PER_QUERY:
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


# MERGED: Whose episodes a round of `distill` may learn from.
#
# A model may repeat what it learned to anyone, so tenants are mixed only where the user says so.
# That holds across rounds too: each version records the tenants that its weights learned from.

_MAX_LISTED = 20


def tenant_key(name: str) -> str:
    """Returns a tenant's name with each part digested, since a part may be a user's address."""
    return "/".join(map(digest, name.split("/")))


def tenants_in_weights(source: Workdir, stored: Sequence[Lesson]) -> set[str]:
    """Returns the keys of the tenants that a version, or a run that branches from one, learned.

    Format 1 did not record them, so such a version may hold any tenant of the stored lessons.
    """
    seen = set()
    while (promotion := source.read("promotion")) is None:
        seen.add(source.path)
        parent = source.stored_config().warm_start.run if source.read("config") else ""
        if not parent or (source := Workdir(parent)).path in seen:
            return set()
    if "tenants" not in promotion and "trained_on" in promotion:
        return {tenant_key(lesson.tenant) for lesson in stored}
    return set(promotion.get("tenants", ()))


def choose_lessons(
    stored: Sequence[Lesson],
    earlier: Collection[str],
    partition: str | None,
    tenants: Collection[str],
    mix: bool,
) -> list[Lesson]:
    """Returns the lessons to learn from, and refuses to mix tenants unless it is told to.

    Args:
      earlier: the keys of the tenants that the starting weights have learned from.
      tenants: the names that may be mixed. With none, there must be only one tenant.
      mix: makes each name stand for those under it too, or with no name, allows every tenant.
    """
    lessons = [lesson for lesson in stored if partition in (None, lesson.partition)]
    if not lessons or (mix and not tenants):
        return lessons
    counts = collections.Counter(lesson.tenant for lesson in lessons)
    if not tenants and len(counts) > 1:
        raise InputError(
            f"The memory holds successes of {len(counts)} tenants, and a model may repeat one's"
            f" data to another:\n{_listing(counts)}\nChoose one with --tenant=NAME, or add"
            " --mix_tenants if each may see the others' data."
        )

    keys = {name: tenant_key(name) for name in {lesson.tenant for lesson in stored}}
    known, allowed = {*keys.values(), *earlier}, set()
    for name in tenants or counts:
        wanted = tenant_key(name)
        found = {key for key in known if key == wanted or (mix and key.startswith(f"{wanted}/"))}
        if not found:
            raise InputError(
                f"No stored success is of the tenant {name!r}. The tenants are:\n"
                f"{_listing(counts)}\nWith --mix_tenants, a name stands for all those under it."
            )
        allowed |= found
    if others := set(earlier) - allowed:
        names = {key: name for name, key in keys.items()}
        listed = sorted({names.get(key, "one that is not in this memory") for key in others})
        raise InputError(
            "The weights that this round goes on from may have learned from another tenant:"
            f" {', '.join(listed[:_MAX_LISTED])}. Begin in another --workdir from other weights."
            " If each may see the others' data, name them all with --tenant, or give"
            " --mix_tenants alone."
        )
    return [lesson for lesson in lessons if keys[lesson.tenant] in allowed]


def _listing(counts: collections.Counter[str]) -> str:
    lines = [f"  {name}  ({count} queries)" for name, count in counts.most_common(_MAX_LISTED)]
    if len(counts) > _MAX_LISTED:
        lines.append(f"  and {len(counts) - _MAX_LISTED} more: see grpo-jax memory stats")
    return "\n".join(lines)
