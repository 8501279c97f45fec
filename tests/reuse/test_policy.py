import numpy as np
import pytest

from grpo_jax.reuse.outcomes import Outcome
from grpo_jax.reuse.policy import fit_policy
from grpo_jax.reuse.proposals import Features, Proposal
from grpo_jax.types import InputError


def outcomes(n, chance, seed=0, action="adapt"):
    """Random features; `chance` turns them into the probability of being right."""
    rng = np.random.default_rng(seed)
    rows = [Features(*row) for row in rng.random((n, len(Features._fields)))]
    return [Outcome(f"{seed}/{i}", action, f, rng.random() < chance(f)) for i, f in enumerate(rows)]


def served(policy, fresh):
    return [o for o in fresh if policy.choose(o.query, [Proposal(o.action, "", o.features, None)])]


def test_it_learns_what_to_trust_and_keeps_the_budget_on_new_queries():
    def chance(features):
        return 0.995 if features.agreement > 0.4 else 0.3

    policy = fit_policy(outcomes(1000, chance), 0.05, seed=0)
    reused = served(policy, outcomes(2000, chance, seed=1))
    assert len(reused) > 800
    assert np.mean([not o.right for o in reused]) <= 0.05


@pytest.mark.parametrize(
    "known",
    [
        [],
        outcomes(30, lambda _: 1),
        outcomes(30, lambda _: 1) * 20,  # Many turns of few queries.
        outcomes(1000, lambda _: 0.8),  # A network could learn these by heart.
        outcomes(500, lambda _: 1, action="replay"),
    ],
)
def test_it_does_not_adapt_without_evidence(known):
    assert served(fit_policy(known, 0.02, seed=0), outcomes(100, lambda _: 1, seed=1)) == []


def test_the_seed_decides_the_fit():
    known = outcomes(300, lambda _: 1)
    first, again, other = (fit_policy(known, 0.02, seed).thresholds for seed in (1, 1, 2))
    assert first == again != other


def test_a_budget_is_a_share():
    with pytest.raises(InputError, match="from 0 to 1"):
        fit_policy([], 2, seed=0)
