"""Reads a memory's successes as distillation data, selects their tenants, and tests a model.

A model may repeat what it learned to anyone, so tenants are mixed only where the user says so. That
holds across rounds too: each version records the tenants that its weights learned from. Tenants are
compared by name, so `default` in two stores is one tenant.
"""

import asyncio
import collections
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from urllib.parse import quote

from grpo_jax import seeds
from grpo_jax.memory.records import digest
from grpo_jax.memory.store import Store
from grpo_jax.records import parse_json
from grpo_jax.reuse.episodes import (
    MAX_PER_QUERY,
    SUCCESS,
    Stored,
    partition_key,
    trajectory_of,
    without_detours,
)
from grpo_jax.reuse.prompt_values import PromptValues
from grpo_jax.reuse.steps import Episode, read_turn
from grpo_jax.runs.workdir import Workdir
from grpo_jax.stages.ruler import Judge, score_together
from grpo_jax.types import (
    ContextOverflow,
    Entry,
    InputError,
    LanguageModel,
    Message,
    Options,
    Task,
    Trajectory,
)

if TYPE_CHECKING:  # `memory stats` imports this module, and need not wait for JAX.
    from grpo_jax.reuse.adapter.templates import Rewording

_HELD_OUT_EVERY = 5  # One query in this many is held out.
_TENANT_KEYS = ("proxy.tenant", "client.tenant")
_CALLER_PREFIXES = ("proxy.", "client.")
_CALLER_FIELDS = ("extra_headers", "extra_query")
_USER_FIELDS = ("user", "safety_identifier", "speaker")

_MAX_LISTED = 20


@dataclass(frozen=True)
class DistillationExample:
    """Holds one stored success, to train on or to test with."""

    episode: Episode
    trajectory: Trajectory
    partition: str
    tenant: str

    @property
    def is_held_out(self) -> bool:
        """Returns whether it is for testing. Its query decides, so every round agrees."""
        return seeds.derive("held out", self.episode.query) % _HELD_OUT_EVERY == 0


def tenant_of(entry: Entry) -> str:
    """Returns the name of whoever an episode belongs to, such as `name:acme/user=ann`.

    It starts with the credential, or with `default` if the entry records none. The headers and the
    user that set the caller apart follow. Callers who differ only in their system prompts are one
    tenant.

    A request's fields are stored as JSON, so in an entry without a credential only JSON values
    count. Plain text there is the context of a run's own task.
    """
    context = entry.payload["context"]
    is_request = any(key.startswith(_CALLER_PREFIXES) for key in context)
    fields = {
        key: _as_name(value)
        for key, value in context.items()
        if is_request or parse_json(str(value)) is not None
    }
    parts = [context[key] for key in _TENANT_KEYS if key in context] or ["default"]
    route = {k: v for k, v in context.items() if k.startswith(_CALLER_PREFIXES)}
    route |= {key: fields[key] for key in _CALLER_FIELDS if key in fields}
    if route := {key: value for key, value in route.items() if key not in _TENANT_KEYS}:
        parts.append(f"headers={digest(route)[:12]}")
    users = [f"{key}={fields[key]}" for key in _USER_FIELDS if key in fields]
    # OpenAI's SDK sends the fields of `extra_body` as if they were arguments.
    if isinstance(body := parse_json(str(context.get("extra_body", ""))), dict):
        given = {key: json.dumps(body[key]) for key in _USER_FIELDS if body.get(key) is not None}
        users += [user for key in given if (user := f"{key}={_as_name(given[key])}") not in users]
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


def _as_name(value: str) -> str:
    """Returns a context's value, without the quotes and escapes if it is a JSON string."""
    data = parse_json(str(value))
    return data if data and isinstance(data, str) else value


def read_distillation_data(store: Store) -> list[DistillationExample]:
    """Returns, for each partition and query, the newest success that made no needless call."""
    by_query: dict[tuple[str, str], dict[str, DistillationExample]] = collections.defaultdict(dict)
    for record in store.records(kind=SUCCESS):
        entry = record.entry
        if episode := Stored(entry).literal:
            found = by_query[entry.partition, entry.query]
            found[entry.id] = DistillationExample(
                episode, trajectory_of(entry), entry.partition, tenant_of(entry)
            )
            if len(found) > MAX_PER_QUERY:
                del found[next(iter(found))]
    return [
        found[without_detours({id: example.episode for id, example in found.items()})[-1]]
        for found in by_query.values()
    ]


@dataclass(frozen=True)
class ExampleResult:
    """Holds how a model did on one example.

    Attributes:
      success: whether it made every stored call, harmless rewording aside, and then answered.
      trajectory: the stored steps with the model's own last turn, or None if the stored episode has
        no answer.
    """

    success: bool
    trajectory: Trajectory | None


async def attempt(
    model: LanguageModel, example: DistillationExample, options: Options, rewording: "Rewording"
) -> ExampleResult:
    """Has the model write each turn of an example after the stored earlier ones. No tool runs."""
    (conversation,) = example.trajectory.conversations
    messages, tools = conversation.messages, conversation.tools

    async def reply_at(position: int) -> Message:
        try:
            return await model.complete(messages[:position], tools, options)
        except ContextOverflow:
            return Message("assistant", truncated=True)

    positions = [i for i, message in enumerate(messages) if message.role == "assistant"]
    replies = await asyncio.gather(*map(reply_at, positions))
    success = True
    for reply, stored in zip(replies, example.episode.turns, strict=True):
        turn = None if reply.truncated else read_turn(reply)
        both_answer = isinstance(turn, str) and isinstance(stored, str)
        success &= turn is not None and (both_answer or rewording.same(turn, stored))
    if not isinstance(example.episode.reply, str):
        return ExampleResult(success, None)
    last, ended = replies[-1], replace(conversation, messages=(*messages[:-1], replies[-1]))
    if last.truncated or last.tool_calls:
        return ExampleResult(
            success, Trajectory((ended,), "", "truncated" if last.truncated else "out_of_turns")
        )
    return ExampleResult(success, Trajectory((ended,), last.content))


async def judge_answers(
    judge: Judge,
    examples: Sequence[DistillationExample],
    old: Sequence[ExampleResult],
    new: Sequence[ExampleResult],
) -> list[tuple[str, float, float]]:
    """Returns (query, old score, new score) for each answer. The judge sees no stored answer."""
    asked = [
        (example.episode.query, (a.trajectory, b.trajectory))
        for example, a, b in zip(examples, old, new, strict=True)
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
        failed = f"{len(asked) - len(scores)} of {len(asked)}"
        raise InputError(f"The judge failed on {failed} answers. Nothing was promoted.")
    return scores


def tenant_key(name: str) -> str:
    """Returns a tenant's name with each part digested, since a part may be a user's address."""
    return "/".join(map(digest, name.split("/")))


def tenants_in_weights(source: Workdir, stored: Sequence[DistillationExample]) -> set[str]:
    """Returns the keys of the tenants that a version, or a run that branches from one, learned.

    Format 1 did not record them, so such a version may hold any tenant of the stored examples.
    """
    seen = set()
    while (promotion := source.read("promotion")) is None:
        seen.add(source.path)
        parent = source.stored_config().warm_start.run if source.read("config") else ""
        if not parent or (source := Workdir(parent)).path in seen:
            return set()
    if "tenants" not in promotion and "trained_on" in promotion:
        return {tenant_key(example.tenant) for example in stored}
    return set(promotion.get("tenants", ()))


def select_tenants(
    stored: Sequence[DistillationExample],
    earlier: Collection[str],
    partition: str | None,
    tenants: Collection[str],
    mix: bool,
) -> list[DistillationExample]:
    """Returns the examples to learn from, and refuses to mix tenants unless it is told to.

    Args:
      earlier: the keys of the tenants that the starting weights have learned from.
      tenants: the names that may be mixed. With none, there must be only one tenant.
      mix: makes each name stand for those under it too, or with no name, allows every tenant.
    """
    examples = [example for example in stored if partition in (None, example.partition)]
    if not examples or (mix and not tenants):
        return examples
    counts = collections.Counter(example.tenant for example in examples)
    if not tenants and len(counts) > 1:
        raise InputError(
            f"The memory holds successes of {len(counts)} tenants, and a model may repeat one's"
            f" data to another:\n{_listing(counts)}\nChoose one with --tenant=NAME, or add"
            " --mix_tenants if each may see the others' data."
        )

    keys = {name: tenant_key(name) for name in {example.tenant for example in stored}}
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
    return [example for example in examples if keys[example.tenant] in allowed]


def _listing(counts: collections.Counter[str]) -> str:
    lines = [f"  {name}  ({count} queries)" for name, count in counts.most_common(_MAX_LISTED)]
    if len(counts) > _MAX_LISTED:
        lines.append(f"  and {len(counts) - _MAX_LISTED} more: see grpo-jax memory stats")
    return "\n".join(lines)
