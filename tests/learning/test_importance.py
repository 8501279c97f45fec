"""The capped importance weights that correct for the gap between sampler and learner."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from grpo_jax.learning import losses
from grpo_jax.runs.config import from_fields
from grpo_jax.training import builders
from grpo_jax.training.trainer import learn
from grpo_jax.types import InputError, Tokens
from tests import tiny
from tests.learning.test_learner import OBJECTIVE, assert_close, gradient, make_learner

OLD = jnp.array([-1.0, -2.0, -0.5, -3.0])
RATIOS = np.array([1.0, 0.5, 1.5, 1e30])  # Of the learner's probabilities to the sampler's.
PLUG_IN = losses.checked(lambda tokens: tokens.advantages * tokens.logprobs**2, "mine", False)


@pytest.mark.parametrize("loss", [losses.ppo_loss, losses.gspo_loss, losses.cispo_loss, PLUG_IN])
def test_each_tokens_loss_is_scaled_by_a_capped_weight_that_has_no_gradient(loss):
    def each(logprobs, cap):
        objective = losses.Objective(loss, importance_cap=cap)
        inputs = logprobs, OLD + 0 * logprobs, jnp.array([1.0, 1, -2, -2]), jnp.array([0, 0, 1, 1])
        return losses.policy_loss(*inputs, objective, sampler_logprobs=OLD - np.log(RATIOS))[0]

    weights = np.array([1, 0.5, 1.5, 2])
    np.testing.assert_allclose(each(OLD, 2.0), weights * each(OLD, 0.0), rtol=1e-5)
    plain, weighted = (jax.jacobian(each)(OLD, cap) for cap in (0.0, 2.0))
    np.testing.assert_allclose(weighted, weights[:, None] * plain, rtol=1e-5)


def test_the_learner_reports_the_gap_and_the_share_of_capped_tokens():
    learner, state = make_learner(objective=replace(OBJECTIVE, importance_cap=2.0))
    prompt, ids = (30, 31, 32), (40, 41, 42, 43)
    true = tiny.plain_logprobs(learner.frozen | state.trainable, prompt, ids, 0.7)

    def sampled_with(ratios, advantage=1.0):
        logprobs = tuple(np.asarray(true - np.log(ratios)).tolist())
        return [replace(tiny.trajectory(Tokens(prompt, ids, logprobs)), advantage=advantage)]

    capped = gradient(learner, state, sampled_with([5.0] * 4))
    assert_close(capped, gradient(learner, state, sampled_with([1.0] * 4, advantage=2.0)))
    metrics = learn(learner, state, sampled_with([1, 1, 0.25, 4]))[1]
    assert metrics["importance_capped"] == 0.25
    assert metrics["logprob_gap"] == pytest.approx(np.log(4) / 2, abs=1e-4)


def test_without_a_cap_the_gradient_ignores_the_sampler_to_the_last_bit():
    learner, state = make_learner()
    found = [
        gradient(learner, state, [tiny.trajectory(Tokens((30, 31), (40, 41), (logprob, -1.0)))])
        for logprob in (-1.0, -9.0)
    ]
    assert jax.tree.all(jax.tree.map(np.array_equal, *found)) and not losses.SFT.importance_cap


@pytest.mark.parametrize(
    ("platform", "dtype", "settings", "cap"),
    [
        ("cpu", "float32", {}, 0),
        ("cpu", "float32", {"grpo.staleness": 1}, 2),
        ("cpu", "float32", {"grpo.importance_cap": 3}, 3),
        ("cpu", "bfloat16", {}, 2),
        ("gpu", "float32", {}, 2),
        ("tpu", "bfloat16", {"grpo.importance_cap": 0}, 0),
    ],
)
def test_the_correction_is_on_wherever_the_two_can_differ(platform, dtype, settings, cap):
    plan = SimpleNamespace(
        mesh=SimpleNamespace(devices=np.array([SimpleNamespace(platform=platform)])),
        decoder=SimpleNamespace(dtype=jnp.dtype(dtype)),
    )
    assert builders.build_objective(from_fields(settings), plan).importance_cap == cap


def test_a_cap_below_one_is_refused():
    with pytest.raises(InputError, match="0, or at least 1"):
        from_fields({"grpo.importance_cap": 0.5})
