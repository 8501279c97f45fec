"""Chooses what memory offers for a request: a whole turn if it has one, or else a look-up.

A whole turn is an exact repeat or the adapter's, and answers to the error budget. A look-up is some
reads, and answers to the waste budget. The engine then serves or withholds the offer.
"""

from dataclasses import replace

from grpo_jax.reuse.episodes import SAMPLED, partition_key, schemas_of
from grpo_jax.reuse.lookups.conversation import Lookup
from grpo_jax.reuse.policy.pool import LearnerPool
from grpo_jax.reuse.reasons import LOOK_UP
from grpo_jax.reuse.recall import Decision, Offer, declined, recall
from grpo_jax.reuse.requests import ChatRequest
from grpo_jax.reuse.tracking import Exchange
from grpo_jax.types import Message

_NO_LOOK_UP = ("key_unconfirmed", "failed_before")  # Codes that rule out reads too.


def whole_turn(request: ChatRequest, learners: LearnerPool, trusts_unrated: bool) -> Offer:
    """Returns the whole turn that a repeat or the adapter has, in a first round only."""
    if not request.is_first_round:
        return Offer(declined("follow_up"))
    prompt, so_far = request.prompt, request.so_far
    if so_far is None or so_far.reply is not None:
        return Offer(declined("unfamiliar_query"))
    partition = partition_key(request.context, prompt, request.tools, request.model)
    learner = learners.get(partition, schemas_of(request.tools), trusts_unrated)
    return recall(learner, so_far, request.tools, prompt, SAMPLED not in request.context)


def leaves_room_for_lookup(offer: Offer) -> bool:
    """Returns whether memory has no whole turn, for a reason that does not rule out reads."""
    return offer.decision.action == "regenerate" and offer.decision.code not in _NO_LOOK_UP


def has_adapter(offer: Offer) -> bool:
    """Returns False for a first turn in a partition with no success for an adapter to learn."""
    learner, so_far = offer.learner, offer.so_far
    if learner is None or learner.learned or so_far is None or so_far.turns:
        return True
    return bool(learner.trusted.newest(1, 0))


def with_lookup(offer: Offer, lookup: Lookup | None, request: ChatRequest) -> Offer:
    """Returns the offer of a look-up's reads, or else the more telling reason for having none."""
    if lookup is None:
        has_no_tools = not any(tool.replayable for tool in request.tools)
        is_idle = offer.decision.code == "follow_up" and has_no_tools
        return Offer(declined("no_replayable_tools")) if is_idle else offer
    if lookup.calls:
        turn = Message("assistant", tool_calls=lookup.calls)
        decision = Decision("adapt", lookup.reason, None, turn, chance=lookup.chance, code=LOOK_UP)
        return Offer(decision)
    if request.is_first_round and lookup.code not in ("audit", "waste_budget"):
        return offer
    decision = replace(offer.decision, reason=lookup.reason, code=lookup.code)
    return replace(offer, decision=decision)


def obstacle_to(turn: Message, exchange: Exchange) -> str | None:
    """Returns the code of what in the request or its provider rules a turn out, or None."""
    if not exchange.request.allows(turn):
        return "constraints"
    if turn.tool_calls and exchange.request.must_think:
        return "thinking"
    if turn.tool_calls and exchange.provider and not exchange.provider.takes_calls:
        return "provider_refuses_calls"
    return None
