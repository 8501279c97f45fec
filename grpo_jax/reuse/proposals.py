"""A turn that memory offers, and the evidence that the policy weighs it by."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from grpo_jax.reuse.steps import Turn

Action = Literal["replay", "adapt"]
ACTIONS: tuple[Action, ...] = ("replay", "adapt")


class Features(NamedTuple):
    """All are about 0 to 1, and none names a tool, a word or a domain."""

    is_answer: float
    depth: float
    # The router and the tagger.
    route: float
    tagging: float
    least_marginal: float
    spans: float
    unseen_values: float
    unseen_words: float
    wording_in_values: float  # How much the most ordinary word inside a value is usually wording.
    values_in_wording: float  # The reverse.
    role_share: float  # Of the value that has least often had its role.
    combination: float  # How often the branch was taken with just these slots.
    # The branch.
    support: float
    score: float
    rival_score: float
    distance: float
    rival_distance: float
    similarity: float
    rival_similarity: float
    same_pattern: float
    new_words: float  # By rarity: the words that the branch was never asked with,
    missing_words: float  # and those that it usually is.
    nearest: float  # By embedding: the nearest query that took the branch,
    nearest_rival: float  # and the nearest that did not.
    # The results.
    surprises: float
    agreement: float
    constants: float  # Words of the turn that were traced to nothing.
    inside_field: float  # Whether a value is cut out of a longer field.
    other_rows: float  # How many other values a quoted list offers.


def scaled_count(count: float) -> float:
    return math.log1p(count) / 3


def scaled_odds(chance: float) -> float:
    return math.log((chance + 1e-4) / (1 - min(chance, 1) + 1e-4)) / 4


@dataclass(frozen=True)
class Proposal:
    action: Action
    turn: Turn
    features: Features
    branch: int
    source: str  # The id of an entry whose program this is.
    values: dict[str, str]  # What the query gave for each argument.
    alike: Sequence[str]  # The ids of the entries that made this move for a query so worded.
