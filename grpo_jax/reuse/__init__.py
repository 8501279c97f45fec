"""Answers an agent's turns from memory: replay, adapt or regenerate.

`engine.Reuse` makes every decision. Its front ends are the proxy (`grpo_jax.serving`),
`client.MemoryClient` and a run's `trial`. This file holds their shared settings, and imports no
JAX so that flags and configs can read them.
"""

import contextlib
from typing import Literal

from grpo_jax.types import InputError

ERROR_BUDGET = 0.02
WASTE_BUDGET = 0.2
AUDIT_RATE = 0.03

# The percentage of episodes that memory may serve. The rest are in shadow: the model answers, and
# its turn is compared with memory's. "off" neither reads nor stores episodes.
Rollout = float | Literal["off"]
Mode = Literal["live", "shadow"]


def read_rollout(setting: str | float) -> Rollout:
    """Returns the rollout that "off", "shadow" (which is 0) or a percentage stands for."""
    if (text := str(setting)) == "off":
        return "off"
    with contextlib.suppress(ValueError):
        if 0 <= (percent := 0.0 if text == "shadow" else float(text.removesuffix("%"))) <= 100:
            return percent
    raise InputError(f"The rollout is off, shadow, or a percentage from 0 to 100, not {text!r}.")
