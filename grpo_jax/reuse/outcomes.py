"""The policy's training data: would memory have made the turns that the model made?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from grpo_jax.reuse.adapter import Adapter, Neighbours, Refusal
from grpo_jax.reuse.proposals import Action, Features
from grpo_jax.reuse.steps import Episode


@dataclass(frozen=True)
class Case:
    """A proposal, as the policy sees it."""

    query: int  # A hash, so that no text is kept.
    action: Action
    features: Features


@dataclass(frozen=True)
class Outcome(Case):
    right: bool


def rehearse(
    adapter: Adapter,
    query: int,
    episode: Episode,
    turns: Sequence[int],
    successes: Sequence[Episode],
    neighbours: Neighbours,
    is_live: Callable[[str], bool],
) -> list[Outcome]:
    """Proposes each of `turns` after the episode's own earlier ones.

    A proposal is right if any of the query's `successes` made it there, rewording aside.
    """
    outcomes = []
    for depth in turns:
        so_far = episode.before(depth)
        try:
            proposal = adapter.propose(so_far, lambda _: neighbours, is_live)
        except Refusal:
            continue
        made = (success.next_turn(so_far) for success in successes)
        same = adapter.habits.rewording.same
        right = any(turn is not None and same(proposal.turn, turn) for turn in made)
        outcomes.append(Outcome(query, proposal.action, proposal.features, right))
    return outcomes
