"""What a model's tokens cost."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from grpo_jax.types import InputError, Usage


class Price(NamedTuple):
    """Of a million tokens."""

    read: float
    written: float

    def of(self, usage: Usage) -> float:
        return (self.read * usage.prompt_tokens + self.written * usage.completion_tokens) / 1e6


Prices = Mapping[str, Price]  # By model.


def read_price(text: str) -> Price:
    with contextlib.suppress(ValueError):
        read, written = map(float, text.split(","))
        if 0 <= read < math.inf and 0 <= written < math.inf:
            return Price(read, written)
    raise InputError(f"A price is INPUT,OUTPUT for a million tokens, not {text!r}.")


def read_prices(given: Sequence[str]) -> Prices:
    parts = [text.rpartition("=") for text in given]
    if not all(model for model, _, _ in parts):
        raise InputError("Give each price as MODEL=INPUT,OUTPUT.")
    return {model: read_price(price) for model, _, price in parts}
