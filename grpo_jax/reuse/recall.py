"""Finds the turn that memory offers for an episode under way, and says whether it is safe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jsonschema
import referencing
import referencing.exceptions

from grpo_jax.reuse.adapter import Action, Refusal
from grpo_jax.reuse.adapter.templates import Rewording
from grpo_jax.reuse.adapter.tracing import is_dated
from grpo_jax.reuse.crossing import ONE_OFF, Crossing
from grpo_jax.reuse.episodes import SUCCESS, Source, Stored, without_detours
from grpo_jax.reuse.policy import PolicyInput
from grpo_jax.reuse.policy.learners import PartitionLearner, query_hash
from grpo_jax.reuse.prompt_values import PromptValues
from grpo_jax.reuse.reasons import ADAPTED, EXACT_REPEAT, meaning_of
from grpo_jax.reuse.steps import Episode, Turn, read_turn, tool_names, turn_key, write_turn
from grpo_jax.types import Entry, Message, ReuseAction, Tool

# Of the latest episodes behind a proposal, one must be allowed to cross to this prompt.
_MAX_SOURCES = 256


@dataclass(frozen=True)
class Neighbour:
    """Holds a stored query that is near the present one."""

    id: str
    query: str
    similarity: float


@dataclass(frozen=True)
class Decision:
    """Says who writes one turn, and why.

    Attributes:
      action: "regenerate" leaves the turn to the model.
      reason: why, in words.
      message: the turn, if memory serves it.
      proposed: the turn that memory had, whether or not it was served.
      audit: it would have been served, and goes to the model as a check.
      source: the id of the stored episode whose program was run.
      values: what the query gave for each argument.
      chance: the policy's estimate that the turn is right. An exact repeat has none.
      threshold: the lowest chance that the policy serves.
      evidence: the policy's inputs.
      neighbours: the nearest stored queries. `Reuse.explain` fills it.
      code: the reason as one of the codes in `reasons.py`.
    """

    action: ReuseAction
    reason: str
    message: Message | None = None
    proposed: Message | None = None
    audit: bool = False
    source: str = ""
    values: dict[str, str] = field(default_factory=dict)
    chance: float | None = None
    threshold: float | None = None
    evidence: dict[str, float] = field(default_factory=dict)
    neighbours: tuple[Neighbour, ...] = ()
    code: str = ""


def declined(code: str) -> Decision:
    """Returns the decision that leaves a turn to the model, for one of the codes in `reasons`."""
    meaning = meaning_of(code)
    return Decision("regenerate", meaning[0].lower() + meaning[1:-1], code=code)


@dataclass(frozen=True)
class Offer:
    """Holds a decision that the engine has not acted on, so its `message` is not set."""

    decision: Decision
    learner: PartitionLearner | None = None
    so_far: Episode | None = None
    branch: int = 0

    def check(self, reply: Message) -> bool:
        """Returns whether the model made the proposed turn. If so, its branch needs no audit."""
        if self.learner is None or self.decision.proposed is None:
            return False
        learned = self.learner.learned
        rewording = learned.adapter.value_rules.rewording if learned else Rewording()
        ours, theirs = read_turn(self.decision.proposed), read_turn(reply)
        if agrees := ours is not None and theirs is not None and rewording.same(ours, theirs):
            self.learner.branches_to_audit.discard(self.branch)
        return agrees


def recall(
    learner: PartitionLearner,
    so_far: Episode,
    tools: Sequence[Tool],
    prompt: PromptValues,
    is_greedy: bool,
) -> Offer:
    """Returns memory's offer for the next turn. `is_greedy` is for a stated temperature of 0."""
    replayable = {tool.name: tool for tool in tools if tool.replayable}
    crossing = Crossing(learner.precedents, so_far, prompt, is_greedy)
    if any(name not in replayable for turn in so_far.turns for name in tool_names(turn)):
        return Offer(declined("not_replayable"), learner, so_far)
    trusted, failures = learner.trusted.of_query(so_far.query)
    try:
        offer = _repeat(learner, crossing, trusted, failures)
        offer = offer or _generalise(learner, crossing, failures)
    except Refusal as refusal:
        code = "too_little_learned" if learner.learned is None else "unfamiliar_query"
        if crossing.reason:
            code = "one_off" if crossing.reason == ONE_OFF else "may_not_cross"
        decision = Decision("regenerate", crossing.reason or str(refusal), code=code)
        return Offer(decision, learner, so_far)
    if objection := _objection(offer.decision, replayable):
        code, reason = objection
        decision = replace(offer.decision, action="regenerate", reason=reason, code=code)
        return replace(offer, decision=replace(decision, audit=False))
    return offer


def fits(data: Any, schema: Mapping[str, Any]) -> bool:
    """Returns whether the data is valid under a JSON schema."""
    # An empty registry, so that no `$ref` is ever fetched.
    validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
    try:
        return validator.is_valid(data)
    except (referencing.exceptions.Unresolvable, jsonschema.exceptions.UnknownType, TypeError):
        return False


def _objection(decision: Decision, replayable: Mapping[str, Tool]) -> tuple[str, str] | None:
    """Returns the code and the reason for which a proposed turn may not be served, or None."""
    if decision.proposed is None:
        return "may_not_cross", "the turn needs a value that this system prompt does not have"
    turn = read_turn(decision.proposed)
    for call in turn if isinstance(turn, tuple) else ():
        if call.name not in replayable:
            return "not_replayable", f"{call.name} is not replayable"
        schema = replayable[call.name].parameters
        if decision.action == "adapt" and not fits(call.arguments, schema):
            return "unfamiliar_query", "the call breaks its tool's schema"
    return None


def _repeat(
    learner: PartitionLearner,
    crossing: Crossing,
    trusted: Sequence[Stored],
    failures: Sequence[Entry],
) -> Offer | None:
    """Offers a turn by which this very query has succeeded on this very path."""
    so_far = crossing.so_far
    found = {stored.id: stored for stored in trusted}
    episodes = {id: e for id in found if (e := found[id].episode_under(learner.schemas))}
    direct = without_detours(episodes)
    by_turn: dict[Any, tuple[Turn, list[Source]]] = {}
    for id in sorted(episodes, key=lambda id: id not in direct):
        if (turn := episodes[id].next_turn(so_far)) is None or is_dated(episodes[id]):
            continue
        if found[id].kind == SUCCESS or not _has_failed(failures, so_far, turn):
            by_turn.setdefault(turn_key(turn), (turn, []))[1].append(found[id].source)
    for turn, sources in by_turn.values():
        source = crossing.source_of_repeat(turn, sources)
        if source and (proposed := crossing.prompt.show(write_turn(turn))):
            is_rated, literal = found[source.id].kind == SUCCESS, found[source.id].literal
            is_same = literal and literal.turns[len(so_far.steps)] == read_turn(proposed)
            reason = f"an exact repeat of {'a success' if is_rated else 'an unrated episode'}"
            action: Action = "replay" if is_same else "adapt"
            decision = Decision(action, reason, None, proposed, source=source.id, code=EXACT_REPEAT)
            return Offer(decision, learner, so_far)
    return None


def _generalise(learner: PartitionLearner, crossing: Crossing, failures: Sequence[Entry]) -> Offer:
    so_far = crossing.so_far
    learned = learner.learned
    if learned is None or learned.erasures != learner.store.erasures:
        raise Refusal("too little has been learned yet")
    is_familiar = False
    try:
        proposal = learned.adapter.propose(so_far, learned.neighbours, learner.trusted.holds)
        case = PolicyInput(query_hash(so_far.query), proposal.action, proposal.features)
        chance, threshold = learned.policy.chance(case), learned.policy.threshold(case)
        learner.traffic.append(case)
        is_familiar = chance >= 0.5 and learned.policy.can_judge(case)
    finally:
        if not so_far.steps:
            learner.drift.observe_query(is_familiar)

    sources = learner.corpus.sources(proposal.alike[: -_MAX_SOURCES - 1 : -1])
    if not crossing.allows_proposal(proposal.turn, sources, proposal.features.agreement == 1):
        raise Refusal(crossing.reason)
    code, reason = ADAPTED, "its chance is within the error budget"
    if chance < threshold:
        code, reason = "error_budget", "its chance is below what the error budget needs"
    elif learner.drift.alarm:
        code, reason = "drift", "the traffic has drifted"
    elif _has_failed(failures, so_far, proposal.turn):
        code, reason = "failed_before", "it has already failed for this query"
    proposed = crossing.prompt.show(written := write_turn(proposal.turn))
    action = proposal.action if proposed == written else "adapt"
    decision = Decision(
        action if code == ADAPTED else "regenerate",
        reason,
        code=code,
        proposed=proposed,
        audit=code == ADAPTED and proposal.branch in learner.branches_to_audit,
        source=proposal.source,
        values=proposal.values,
        chance=chance,
        threshold=threshold,
        evidence={name: float(value) for name, value in proposal.features._asdict().items()},
    )
    return Offer(decision, learner, so_far, proposal.branch)


def _has_failed(failures: Sequence[Entry], so_far: Episode, turn: Turn) -> bool:
    """Returns whether a failure of this query had this turn last, or took it from memory."""
    depth = len(so_far.steps)
    for stored in map(Stored, failures):
        if stored.episode and (made := stored.episode.next_turn(so_far)) is not None:
            blamed = depth in stored.reused or depth == len(stored.episode.steps)
            if blamed and turn_key(made) == turn_key(turn):
                return True
    return False
