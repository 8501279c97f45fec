"""The turn that memory offers for an episode under way, and whether it may be served."""

import json
from collections.abc import Sequence
from dataclasses import replace

import jsonschema
import referencing
import referencing.exceptions

from grpo_jax.reuse.adapter import Refusal
from grpo_jax.reuse.apprentice import Apprentice, query_hash
from grpo_jax.reuse.decisions import Decision
from grpo_jax.reuse.episodes import FAILURE, MOST_OF_ONE_QUERY, SUCCESS, Stored, without_detours
from grpo_jax.reuse.outcomes import Case
from grpo_jax.reuse.programs import is_dated
from grpo_jax.reuse.steps import Call, Episode, Turn, tool_names, turn_key
from grpo_jax.types import Message, Tool, ToolCall


def recall(apprentice: Apprentice, so_far: Episode, tools: Sequence[Tool]) -> Decision:
    """The decision's `message` is left for the caller, who may yet audit it."""
    replayable = {tool.name: tool for tool in tools if tool.replayable}
    if any(name not in replayable for turn in so_far.turns for name in tool_names(turn)):
        return Decision("regenerate", "the episode has called a tool that is not replayable")
    try:
        turn, decision = _repeat(apprentice, so_far) or _generalise(apprentice, so_far)
    except Refusal as refusal:
        return Decision("regenerate", str(refusal))
    decision = replace(decision, proposed=_message(turn))
    for call in () if isinstance(turn, str) else turn:
        if call.name not in replayable:
            return replace(decision, action="regenerate", reason=f"{call.name} is not replayable")
        if decision.action == "adapt" and not _fits(call, replayable[call.name]):
            return replace(
                decision, action="regenerate", reason="the call breaks its tool's schema"
            )
    return decision


def _stored_for(apprentice: Apprentice, kind: str, query: str) -> list[Stored]:
    """Newest first."""
    found = apprentice.store.last_of(apprentice.partition, kind, query, MOST_OF_ONE_QUERY)
    return list(map(Stored, found))


def _repeat(apprentice: Apprentice, so_far: Episode) -> tuple[Turn, Decision] | None:
    """This very query has succeeded on this very path, so there is nothing to predict."""
    episodes = {
        stored.id: episode
        for stored in _stored_for(apprentice, SUCCESS, so_far.query)
        if (episode := stored.episode_under(apprentice.schemas))
    }
    direct = without_detours(episodes)
    for id in sorted(episodes, key=lambda id: id not in direct):
        if (turn := episodes[id].next_turn(so_far)) is not None and not is_dated(episodes[id]):
            return turn, Decision("replay", "an exact repeat of a success", source=id)
    return None


def _generalise(apprentice: Apprentice, so_far: Episode) -> tuple[Turn, Decision]:
    learned = apprentice.learned
    if learned is None or learned.erasures != apprentice.store.erasures:
        raise Refusal("too little has been learned yet")
    is_familiar = False
    try:
        neighbours = apprentice.neighbours(so_far.query)
        proposal = learned.adapter.propose(so_far, neighbours, apprentice.is_live)
        case = Case(query_hash(so_far.query), proposal.action, proposal.features)
        chance, threshold = learned.policy.chance(case), learned.policy.threshold(case)
        apprentice.traffic.append(case)
        is_familiar = chance >= 0.5
    finally:
        if not so_far.steps:
            apprentice.drift.observe_query(is_familiar)

    doubts = {
        "its chance is below what the error budget needs": chance < threshold,
        "the traffic has drifted": apprentice.drift.alarm,
        "it has already failed for this query": _has_failed(apprentice, so_far, proposal.turn),
    }
    doubt = next((reason for reason, holds in doubts.items() if holds), None)
    return proposal.turn, Decision(
        "regenerate" if doubt else proposal.action,
        doubt or "its chance is within the error budget",
        audit=not doubt and proposal.branch in apprentice.doubted,
        source=proposal.source,
        values=proposal.values,
        chance=chance,
        threshold=threshold,
        evidence={name: float(value) for name, value in proposal.features._asdict().items()},
    )


def _has_failed(apprentice: Apprentice, so_far: Episode, turn: Turn) -> bool:
    """A failure condemns its last turn, and those before it if they came from memory."""
    depth = len(so_far.steps)
    for stored in _stored_for(apprentice, FAILURE, so_far.query):
        if stored.episode and (made := stored.episode.next_turn(so_far)) is not None:
            blamed = depth in stored.reused or depth == len(stored.episode.steps)
            if blamed and turn_key(made) == turn_key(turn):
                return True
    return False


def _fits(call: Call, tool: Tool) -> bool:
    # An empty registry, so that no `$ref` is ever fetched.
    validator = jsonschema.Draft202012Validator(tool.parameters, registry=referencing.Registry())
    try:
        return validator.is_valid(call.arguments)
    except (referencing.exceptions.Unresolvable, jsonschema.exceptions.UnknownType, TypeError):
        return False


def _message(turn: Turn) -> Message:
    if isinstance(turn, str):
        return Message("assistant", turn)
    calls = (ToolCall("", c.name, json.dumps(c.arguments, ensure_ascii=False)) for c in turn)
    return Message("assistant", tool_calls=tuple(calls))
