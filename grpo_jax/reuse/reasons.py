"""Lists the codes of `x-reuse-reason`, and what would change each reason for not serving.

A code names no tool and quotes no text, so it is safe in a header, a metric and a ledger.
"""

from collections.abc import Mapping
from typing import Any

EXACT_REPEAT, ADAPTED, LOOK_UP = SERVED = ("exact_repeat", "adapted", "look_up")

# For each other code: what it means, and what would change it.
_NOT_SERVED = {
    "too_little_learned": (
        "Memory has seen too few conversations like this one.",
        "Let more traffic through, and rate it or pass --reuse_unrated. Keep the system prompt and"
        " the tools the same, but for ids and times. Each `user` learns whole turns apart, unless"
        " you pass --share_users.",
    ),
    "no_useful_read": (
        "The next turn is probably prose or a write, which only the model can do.",
        "Nothing, unless a tool without side effects is missing from --replayable_tools.",
    ),
    "waste_budget": (
        "A read is likely, but too many like it would be wasted.",
        "Raise --waste_budget if your reads are cheap.",
    ),
    "error_budget": (
        "Memory had a turn, but is not sure enough of it.",
        "Rate more episodes, or raise --error_budget.",
    ),
    "unfamiliar_query": (
        "No stored success accounts for this query, or for what the tools returned.",
        "Rate episodes of this kind.",
    ),
    "may_not_cross": (
        "The stored turn was written under a system prompt with other ids or times.",
        "Keep out of the system prompt what the answer does not depend on. Some turns cross once"
        " the model has made them for three askers.",
    ),
    "one_off": (
        "The stored answer used no tool or holds a code, so the model may have made it up.",
        "Send temperature 0. The answer is also served once the model has given it twice.",
    ),
    "failed_before": (
        "The turn that memory had was rated badly for this query.",
        "Rate a good episode of this query.",
    ),
    "drift": (
        "The traffic has changed, so only exact repeats are served.",
        "Rate the new traffic. Memory learns again after 100 successes.",
    ),
    "not_replayable": (
        "The turn needs, or follows, a tool that memory may not call.",
        "Add the tools that have no side effects to --replayable_tools.",
    ),
    "follow_up": (
        "After the first user message memory makes only look-ups, and they are off.",
        "Set --waste_budget above 0.",
    ),
    "no_replayable_tools": (
        "After the first user message memory makes only look-ups, and it may call no tool.",
        "Name the tools that have no side effects in --replayable_tools.",
    ),
    "constraints": (
        "The turn breaks the request's constraints: its tool_choice or response_format.",
        "Leave those out where the agent does not need them.",
    ),
    "thinking": (
        "With a thinking budget, only the model can write the first calls after a user's message.",
        "Use adaptive thinking, which has no such limit.",
    ),
    "provider_refuses_calls": (
        "The provider has refused a history with calls that it did not write.",
        "Nothing. Memory tries again after an hour.",
    ),
    "redacted_response": (
        "Memory would have to store this Response in the provider's place, and the redaction"
        " changes its history.",
        "Send store=false with the whole history.",
    ),
    "key_unconfirmed": (
        "The provider has not accepted this key in the last 10 minutes.",
        "Nothing. One completion from the provider confirms it.",
    ),
    "audit": (
        "The model wrote the turn as a check on memory.",
        "Wait, since look-ups are audited more often while they are new. Or lower --audit_rate,"
        " and memory notices changes later.",
    ),
    "shadow": (
        "Memory had a turn, but the rollout keeps this episode in shadow.",
        "Run `grpo-jax rollout 100`.",
    ),
    # The reasons for a bypass.
    "off": ("The rollout is off.", "Run `grpo-jax rollout shadow`, or give it a percentage."),
    "other_conversation": (
        "Since the last user message, a call has broken arguments or no result. Or the request has"
        " no user message, ends in the assistant's own turn, or only warms a cache.",
        "Send a result for every call, and keep the last user message when you trim the history.",
    ),
    "not_text": (
        "The request has images, audio or files.",
        "Take them out of the history once the model no longer needs them.",
    ),
    "other_tools": (
        "The request has tools that are not functions.",
        "Offer the provider's own tools only in the requests that need them.",
    ),
    "several_choices": ("The request asks for several choices.", "Leave out `n`."),
    "logprobs": ("The request asks for log-probs.", "Leave out `logprobs`."),
    "provider_state": (
        "The request refers to state that the provider holds.",
        "Send the whole history in place of `previous_response_id` or `conversation`. Give"
        " Anthropic's tool runner thread=False.",
    ),
    "too_long": ("The request is over 1 MB or 512 messages.", "Trim or summarise the history."),
    "unreadable": ("The request is not valid for its API.", "See the provider's error."),
    "memory_failed": (
        "The memory met an error, or its database was down or slow.",
        "See the proxy's log and /readyz, and check the store's disk or server.",
    ),
    "other_route": ("The request is not for a completion.", "Nothing."),
}
ADVICE = {code: advice for code, (_, advice) in _NOT_SERVED.items()}


def meaning_of(code: str) -> str:
    """Returns a sentence that says what a reason for not serving means."""
    return _NOT_SERVED[code][0]


def commonest(counts: Mapping[str, float]) -> list[dict[str, Any]]:
    """Returns the reasons for not serving, the commonest first, from turns counted by code.

    Each has its `turns`, their `share` of all turns, its `meaning` and its `advice`.
    """
    total, found = sum(counts.values()), sorted(counts.items(), key=lambda pair: -pair[1])
    return [
        {"reason": code, "turns": int(turns), "share": turns / total}
        | {"meaning": meaning_of(code), "advice": ADVICE[code]}
        for code, turns in found
        if code in ADVICE and turns
    ]
