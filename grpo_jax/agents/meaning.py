"""Compares messages by what they say, and derives a turn's seed from that.

Frameworks send a reply back in their own spelling: with the arguments serialised again, the call
ids renamed, or the text cut into parts. None of that changes its meaning.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from grpo_jax import seeds
from grpo_jax.types import Message, Tool


class Meaning(NamedTuple):
    """Holds what a message says, without its ids and the details of its spelling."""

    role: str
    text: str
    calls: tuple[tuple[str, str], ...]  # Each has a name, and arguments in canonical JSON.

    def repeats(self, said: "Meaning") -> bool:
        """Returns whether this is `said`, perhaps without the text that stood beside its calls."""
        return self == said or (bool(self.calls) and self == said._replace(text=""))


def meaning(message: Message) -> Meaning:
    """Returns what a message says. In the model's own text, all white space counts alike."""
    is_reply = message.role == "assistant"
    text = " ".join(message.content.split()) if is_reply else message.content.strip()
    calls = tuple((call.name, _canonical(call.arguments)) for call in message.tool_calls)
    return Meaning(message.role, text, calls)


def _canonical(arguments: str) -> str:
    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    try:
        return json.dumps(json.loads(arguments or "{}", parse_float=number), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments.strip()


def request_seed(seed: int, messages: Sequence[Message], tools: Sequence[Tool]) -> int:
    """Returns the seed of one turn, from its episode's seed and what the model is asked.

    The sampler's noise depends on the seed and the position alone, so two conversations must not
    share a seed. Numbering them would make it depend on which request arrived first.
    """
    asked = [list(map(meaning, messages)), [tool.name for tool in tools]]
    return seeds.derive(seed, json.dumps(asked))
