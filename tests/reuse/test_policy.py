import jax
import numpy as np
import pytest

from grpo_jax.reuse import policy as module
from grpo_jax.reuse.adapter import Features, Novelty
from grpo_jax.reuse.policy import Outcome, fit_policy
from grpo_jax.reuse.policy.calibration import Drift


def outcomes(n, chance, seed=0, is_answer=0, novelty=Novelty.SEEN):
    """Random features; `chance` turns them into the probability of being right."""
    rng = np.random.default_rng(seed)
    rows = [Features(is_answer, *row) for row in rng.random((n, len(Features._fields) - 1))]
    rows = [row._replace(novelty=novelty) for row in rows]
    return [
        Outcome(seed * 10**6 + i, "adapt", f, rng.random() < chance(f)) for i, f in enumerate(rows)
    ]


def served(policy, fresh):
    return [o for o in fresh if policy.chance(o) >= policy.threshold(o)]


def by_score(features):
    return 1 / (1 + np.exp(4 - 14 * features.score))


@pytest.mark.parametrize(("budget", "least"), [(0.02, 0.35), (0.05, 0.5)])
def test_it_learns_what_to_trust_and_keeps_the_budget_on_new_queries(budget, least):
    reused = served(fit_policy(outcomes(2000, by_score), budget, 0), outcomes(3000, by_score, 1))
    assert len(reused) > least * 3000
    assert np.mean([not o.right for o in reused]) <= budget


def test_the_budget_is_kept_for_the_traffic_not_for_the_labels():
    traffic = [o for o in outcomes(4000, by_score, 1) if o.features.score < 0.65]
    policy = fit_policy(outcomes(2000, by_score), 0.05, 0, traffic=traffic[:1000])
    assert np.mean([not o.right for o in served(policy, traffic[1000:])]) <= 0.05


def test_easy_answers_do_not_pay_for_wrong_calls():
    known = outcomes(200, lambda _: 0.8) + outcomes(1800, lambda _: 1, 1, is_answer=1)
    policy = fit_policy(known, 0.05, 0)
    assert served(policy, outcomes(100, lambda _: 1, 2)) == []
    assert len(served(policy, outcomes(100, lambda _: 1, 2, is_answer=1))) > 90


def test_a_new_wording_is_served_only_on_labels_for_wordings_that_new():
    def sure(n, seed, novelty):
        return outcomes(n, lambda _: 1, seed, novelty=novelty)

    known = sure(250, 0, Novelty.SEEN) + sure(200, 1, Novelty.KNOWN_WORDS)
    policy = fit_policy(known + sure(20, 2, Novelty.NEW_WORDS), 0.05, 0)
    counts = [len(served(policy, sure(100, 3, novelty))) for novelty in Novelty]
    assert min(counts[:3]) > 90 and counts[3] == 0


@pytest.mark.parametrize(
    "known",
    [
        [],
        outcomes(30, lambda _: 1),
        outcomes(30, lambda _: 1) * 15,  # Many turns of few queries.
        outcomes(500, lambda _: 0.8),  # A network could learn these by heart.
    ],
)
def test_it_does_not_adapt_without_evidence(known):
    assert served(fit_policy(known, 0.02, 0), outcomes(100, lambda _: 1, 1)) == []


def test_drift_is_noticed_by_errors_or_by_strangers_and_not_in_steady_traffic():
    rng, by_errors, by_strangers = np.random.default_rng(0), Drift(), Drift()
    for _ in range(3000):
        by_errors.observe_outcome(0.95, rng.random() < 0.95)
        by_strangers.observe_query(rng.random() < 0.8)
    assert not by_errors.alarm and not by_strangers.alarm
    for _ in range(40):
        by_errors.observe_outcome(0.95, rng.random() < 0.5)
        by_strangers.observe_query(rng.random() < 0.1)
    assert by_errors.alarm and by_strangers.alarm


def test_each_case_gets_the_chance_of_its_own_folds_network():
    cases = outcomes(100, lambda f: f.route)
    policy = fit_policy(cases, 0.1, 0)
    inputs, folds = module._arrays(cases, len(cases))
    logits = jax.vmap(module._Network().apply, (0, None))(policy.params, inputs)
    expected = jax.nn.sigmoid(logits[folds, np.arange(len(cases))])
    np.testing.assert_allclose(list(map(policy.chance, cases)), expected, atol=1e-6)
