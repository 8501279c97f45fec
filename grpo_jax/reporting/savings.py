"""Writes the result of `grpo-jax estimate` as text: the savings, the tools and the assumptions."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from grpo_jax.text import printable

_SAVINGS = {
    "calls": "Model calls saved",
    "input_tokens": "Input tokens saved",
    "output_tokens": "Output tokens saved",
    "money": "Money saved",
    "money_cached": "Money saved, if cached",
}
_MAX_REASONS = 3


def report(found: Mapping[str, Any], has_prices: bool) -> str:
    """Returns an estimate as text. `has_prices` says that the user gave every model's price."""
    sections = {
        "Tools": list(_tools(found["tools"])),
        "Commonest reasons for not serving a turn": [
            f"{reason['reason']} ({reason['share']:.0%}): {reason['meaning']} {reason['advice']}"
            for reason in found["not_served"][:_MAX_REASONS]
        ],
        "This assumes": list(_assumptions(found["assumed"], has_prices)),
    }
    lines = _table(found["all"], found["last"])
    for title, items in sections.items():
        lines += ["", title] if items else []
        lines += (_item(printable(item)) for item in items)
    return "\n".join(lines)


def _item(text: str) -> str:
    """Wraps an item of a list, but never inside a flag, so that the flag can be copied."""
    whole: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, 100, initial_indent="- ", subsequent_indent="  ", **whole)


def _table(whole: Mapping[str, Any], last: Mapping[str, Any]) -> list[str]:
    def share(part: float, total: float, form: str = ",") -> str:
        return f"{part:{form}} of {total:{form}}" + (f" ({part / total:.1%})" if total else "")

    def cells(figures: Mapping[str, Any]) -> Iterator[str]:
        money = ",.2f" if whole["money_cached"] >= 1 else ".4f"
        for name in _SAVINGS:
            form = money if name.startswith("money") else ","
            yield share(figures[f"{name}_saved"], figures[name], form)
        yield share(figures["reads_wasted"], figures["reads"])
        yield f"{figures['wrong_answers']:,}"

    columns = [
        ["Conversations", *_SAVINGS.values(), "Reads wasted", "Answers that differ"],
        [f"all {whole['conversations']:,}, from an empty memory", *cells(whole)],
        [f"the last {last['conversations']:,}", *cells(last)],
    ]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["   ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _tools(tools: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for looks, label in ((True, "Look read-only"), (False, "May write")):
        some = [
            f"{name} ({t['calls']:,})" for name, t in tools.items() if t["looks_read_only"] == looks
        ]
        if some:
            yield f"{label}, by name and description (calls in brackets): {', '.join(some)}."
    if taken := [name for name, tool in tools.items() if tool["replayable"]]:
        yield f"Taken as replayable: --replayable_tools={','.join(taken)}"
        yield "Before you deploy, check that each has no side effects and is open to any user."
    elif tools:
        yield "None was taken as replayable. Name those without side effects in --replayable_tools."


def _assumptions(assumed: Mapping[str, Any], has_prices: bool) -> Iterator[str]:
    yield (
        "The model would have gone on as it was recorded, and accepted the reads that memory made."
        " A read is wasted unless the recording makes it before its next write."
    )
    by_price: dict[str, list[str]] = {}
    for model, price in assumed["prices"].items():
        cost = f"{price['read']:g} for input and {price['written']:g} for output"
        by_price.setdefault(cost, []).append(model or "an unnamed model")
    costs = "; ".join(f"{cost} ({', '.join(models)})" for cost, models in by_price.items())
    hint = "" if has_prices else " Prices that you did not give are a guess: set --price."
    yield f"A million tokens cost {costs}.{hint}"
    yield (
        f"A token is {assumed['characters_per_token']} characters of the messages, calls and tools."
        " Thinking and images are not counted. If cached, the tools, the system prompt and all that"
        f" the call before read cost {assumed['cached_share']:.0%} of the price of input."
    )
    unrated = "count as good, as with --reuse_unrated" if assumed["reuse_unrated"] else "do not"
    yield (
        f"Conversations with a reward: {assumed['rated_conversations']:,}. Those with 1 count as"
        f" good, and unrated ones {unrated}. Look-ups learn from all."
    )
    users = f"has {assumed['users']:,} users" if assumed["users"] else "is all one user's"
    yield f"The log is one tenant's, and {users}. Each model and set of tools learns on its own."
    if inferred := assumed["conversations_with_inferred_tools"]:
        yield f"The tools of {inferred:,} conversations are inferred from the log's calls."
    settings = (
        f"--{name}={assumed[name]:g}" for name in ("waste_budget", "error_budget", "audit_rate")
    )
    yield f"The proxy runs with {' '.join(settings)} --embedder=hashing, and learns without delay."
