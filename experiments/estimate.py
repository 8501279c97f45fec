"""Estimates what memory would have saved on a log of conversations. It needs no model.

grpo-jax estimate log.jsonl
grpo-jax estimate log.jsonl.gz --replayable_tools=get_order,find_user --price=2.5,10

The log holds OpenAI's or Anthropic's messages. See docs/estimate.md.
"""

import sys
from pathlib import Path

from absl import flags

from grpo_jax.experiments.launch import define_budgets, launch, write_json
from grpo_jax.reporting.savings import report
from grpo_jax.types import InputError

MAX_WORDS = None  # Any number of files.

_REPLAYABLE = flags.DEFINE_list(
    "replayable_tools", None, "Tools with no side effects. The default is those that look it."
)
_PRICES = flags.DEFINE_multi_string(
    "price", [], "MODEL=INPUT,OUTPUT for a million tokens, or INPUT,OUTPUT for any other model."
)
_BUDGET, _WASTE, _AUDIT = define_budgets()
_UNRATED = flags.DEFINE_bool(
    "reuse_unrated",
    None,
    "Count unrated conversations as good. The default is on if none is rated.",
)
_JSON = flags.DEFINE_string("json", None, "Also write the results to this file.")


def main(words: list[str], overrides: dict[str, str]) -> None:
    """Replays the logs as one, and prints the report."""
    if not words or overrides:
        raise InputError("Give a log of conversations, and no config: grpo-jax estimate FILE.")
    # Imported late, so that neither --help nor a bad file waits for JAX.
    from rich.console import Console
    from rich.progress import Progress

    from grpo_jax.clients.costs import read_price, read_prices
    from grpo_jax.data.conversations import read_conversations

    prices = read_prices([text for text in _PRICES.value if "=" in text])
    others = [read_price(text) for text in _PRICES.value if "=" not in text]
    conversations = read_conversations(*map(Path, words))
    if unknown := sorted(prices.keys() - (models := {c.model for c in conversations})):
        named = ", ".join(map(repr, sorted(models - {""}))) or "none"
        raise InputError(
            f"--price is for {unknown[0]!r}, but the log names {named}. Give --price=INPUT,OUTPUT"
            " for any model."
        )
    from grpo_jax.runs.estimate import ASSUMED_PRICE, estimate

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Replaying", total=len(conversations))
        found = estimate(
            conversations,
            _REPLAYABLE.value,
            prices,
            (others or [ASSUMED_PRICE])[-1],
            _UNRATED.value,
            lambda: bar.advance(task),
            waste_budget=_WASTE.value,
            error_budget=_BUDGET.value,
            audit_rate=_AUDIT.value,
        )
    print(report(found, has_prices=bool(others) or prices.keys() == models))
    write_json(_JSON.value, found)


if __name__ == "__main__":
    launch(main)
