"""What really happened when an episode's code ran. Verifiers and rewards read this, not text."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from grpo_jax.types import Trajectory

_NOTE = "trace"


@dataclass
class Trace:
    has_code: bool = False
    calls: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # Those that succeeded.
    used: list[str] = field(default_factory=list)  # The ids of skills from the library.
    saved: list[str] = field(default_factory=list)

    def as_notes(self) -> dict[str, str]:
        return {_NOTE: json.dumps(asdict(self))}


def trace_of(trajectory: Trajectory) -> Trace:
    return Trace(**json.loads(trajectory.notes.get(_NOTE, "{}")))
