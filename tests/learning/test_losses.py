from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from grpo_jax.learning import losses
from grpo_jax.training.builders import VARIANTS

# Two sequences: three tokens with advantage 1, and one with advantage -2.
RATIOS = np.array([1.25, 0.5, 8.0, 0.5])
ADVANTAGES = jnp.array([1.0, 1.0, 1.0, -2.0])
SEQUENCE = jnp.array([0, 0, 0, 1])
LOGPROBS = jnp.array([-1.0, -2.0, -0.5, -3.0])


def loss_and_gradient(objective, ratios=RATIOS):
    weights = losses.token_weights(np.array([3, 1]), objective)[SEQUENCE]

    def loss(logprobs):
        old = LOGPROBS - np.log(ratios)
        return losses.policy_loss(logprobs, old, ADVANTAGES, SEQUENCE, objective)[0] @ weights

    return jax.jit(jax.value_and_grad(loss))(LOGPROBS)


@pytest.mark.parametrize(
    ("variant", "loss", "gradient"),
    [
        ("grpo", (-(1.2 + 0.5 + 1.2) / 3 + 2 * 0.8) / 2, [0, -0.5 / 6, 0, 0]),
        ("dr_grpo", (-(1.2 + 0.5 + 1.2) + 2 * 0.8) / 20, [0, -0.5 / 20, 0, 0]),
        ("dapo", (-(1.25 + 0.5 + 1.28) + 2 * 0.8) / 4, [-1.25 / 4, -0.5 / 4, 0, 0]),
        ("gspo", (-1.0004 + 2 * 0.9997) / 2, [0, 0, 0, 0]),
        ("cispo", (1.25 + 0.5 * 2 + 5 * 0.5 - 0.5 * 2 * 3) / 4, [-1.25 / 4, -0.125, -1.25, 0.25]),
    ],
)
def test_worked_examples(variant, loss, gradient):
    found = loss_and_gradient(replace(VARIANTS[variant].objective, constant_length=10))
    np.testing.assert_allclose(found[0], loss, rtol=1e-5)
    np.testing.assert_allclose(found[1], gradient, atol=1e-6)


def test_gspo_uses_the_geometric_mean_where_it_does_not_clip():
    loss, gradient = loss_and_gradient(VARIANTS["gspo"].objective, np.array([2, 0.25, 0.25, 1.5]))
    np.testing.assert_allclose(loss, (-0.5 + 2 * 1.5) / 2, rtol=1e-5)
    np.testing.assert_allclose(gradient, [-0.5 / 6] * 3 + [1.5], rtol=1e-5)


def test_sft_is_the_weighted_likelihood():
    np.testing.assert_allclose(loss_and_gradient(losses.SFT)[0], (1 + 2 + 0.5 - 2 * 3) / 4)


def test_k3_matches_its_formula_and_cannot_overflow():
    found = losses.k3(jnp.log(jnp.array([0.25, 0.5])), jnp.log(jnp.array([0.5, 0.5])))
    np.testing.assert_allclose(found, [2 - np.log(2) - 1, 0], atol=1e-6)
    assert np.isfinite(jax.value_and_grad(losses.k3)(-500.0, 0.0)).all()
