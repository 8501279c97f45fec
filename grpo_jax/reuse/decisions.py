"""What reuse decided for one turn, and why."""

from dataclasses import dataclass, field

from grpo_jax.types import Message, ReuseAction


@dataclass(frozen=True)
class Neighbour:
    id: str
    query: str
    similarity: float


@dataclass(frozen=True)
class Decision:
    """Attributes:
    action: "regenerate" leaves the turn to the model.
    reason: in words.
    message: the turn, if memory serves it.
    proposed: the turn that memory had, whether or not it was served.
    audit: it would have been served, and goes to the model as a check.
    source: the id of the stored episode whose program was run.
    values: what the query gave for each argument.
    chance, threshold: the policy's estimate that the turn is right, and the least that it serves.
    evidence: the policy's inputs.
    neighbours: the nearest stored queries. `Reuse.explain` fills it.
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


STAYS_OUT = Decision("regenerate", "the provider refuses calls that it did not write")
NOT_ALLOWED = Decision("regenerate", "the turn breaks the request's constraints")
