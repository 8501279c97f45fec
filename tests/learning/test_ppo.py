from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from grpo_jax.learning import losses
from grpo_jax.learning.learner import Learner
from grpo_jax.learning.losses import Critic, Objective
from grpo_jax.models import sharding
from grpo_jax.training.trainer import learn
from grpo_jax.types import Tokens
from tests import tiny

CRITIC = Critic(discount=0.9, gae_lambda=0.5)
PPO = Objective(average="token", critic=CRITIC)
SGD = optax.sgd(0.01)
# Two turns with a forced token and a tool's result between them, and then a new conversation.
TURNS = (
    Tokens((1, 2, 3), (4, 5, 6), (0.0,) * 3, forced=(1,)),
    Tokens((1, 2, 3, 4, 5, 6, 7, 8), (9,), (0.0,)),
    Tokens((1, 10), (11, 12), (0.0,) * 2),
)
REWARDS = (1.0, 0.0, -0.3)  # The first two are twins, which share every node.
EPISODES = [
    replace(tiny.trajectory(*turns, advantage=None), reward=reward)
    for turns, reward in zip((TURNS, TURNS, TURNS[:1]), REWARDS, strict=True)
]


def make_learner(mesh=None, **settings):
    mesh = mesh or tiny.one_device()
    frozen = tiny.tiny_weights(mesh)
    weight = np.random.default_rng(0).normal(0, 0.01, 64).astype(np.float32)
    trainable = {"lora": frozen.pop("lora"), "value": {"weight": weight, "bias": np.float32(0.1)}}
    learner = Learner(replace(tiny.DECODER, mesh=mesh), mesh, frozen, SGD, PPO, [64], **settings)
    return learner, learner.init(trainable)


def test_gae_matches_a_worked_example():
    """Deltas: 0.9 * 0.4 - 0.5, 0.9 * 0.8 - 0.4 and 1 - 0.8; then 0.9 * 0.1 - 0.3 and -0.1."""
    values, rewards = jnp.array([0.5, 0.4, 0.8, 0.3, 0.1]), jnp.array([1, 1, 1, 0, 0.0])
    sequence = jnp.array([0, 0, 0, 1, 1])
    expected = [-0.14 + 0.45 * 0.41, 0.32 + 0.45 * 0.2, 0.2, -0.21 - 0.45 * 0.1, -0.1]
    np.testing.assert_allclose(losses.gae(values, rewards, sequence, CRITIC), expected, atol=1e-6)
    whole_return = losses.gae(values, rewards, sequence, Critic(gae_lambda=1.0))
    np.testing.assert_allclose(whole_return, rewards - values, atol=1e-6)


def test_a_value_that_moved_past_its_clip_is_pushed_no_further():
    def loss(values):
        return losses.value_loss(values, jnp.zeros(3), jnp.ones(3), clip=0.2).sum()

    total, slopes = jax.jit(jax.value_and_grad(loss))(jnp.array([0.1, 0.5, -0.5]))
    assert total == pytest.approx((0.9**2 + 0.8**2 + 1.5**2) / 2)
    np.testing.assert_allclose(slopes, [-0.9, 0, -1.5], atol=1e-6)


def test_advantages_are_whitened_over_all_batches_but_a_tiny_spread_stays_tiny():
    weights = [jnp.array([1.0, 0.0])] * 2  # The second of each is padding.
    for low, high, expected in [(1.0, 5.0, 1.0), (0.0, 0.02, 0.1)]:
        found = losses.whitened([jnp.array([low, 99.0]), jnp.array([high, 99.0])], weights, 0.1)
        assert [x[0] for x in found] == pytest.approx([-expected, expected], rel=1e-4)


@pytest.mark.slow
def test_the_packed_gradient_equals_ppo_written_out_for_each_trajectory():
    learner, state = make_learner()
    tokens = np.array([[1, 2, 3, 4, 5, 6, 7, 8, 9], [1, 10, 11, 12, 0, 0, 0, 0, 0]])
    rows, sampled = np.array([0, 0, 0, 1, 1]), np.array([3, 5, 8, 2, 3])

    @jax.jit
    def unpacked(trainable):
        """The log-prob and the value of each of the five sampled tokens."""
        weights, places = learner.frozen | trainable, np.tile(np.arange(9), (2, 1))
        before = tiny.DECODER.apply(weights, tokens, places, tiny.Causal())[rows, sampled - 1]
        table = jax.nn.log_softmax(before @ weights["params"]["embedding"].T)
        return table[np.arange(5), tokens[rows, sampled]], losses.values(trainable["value"], before)

    (_, old), pull_back = jax.vjp(unpacked, state.trainable)
    old, steps, advantages = np.array(old), [], []
    for length, reward in zip((5, 5, 2), REWARDS, strict=True):
        later, advantage = reward, 0.0
        for t in reversed(range(length)):
            advantage, later = later - old[t] + 0.45 * advantage, 0.9 * old[t]
            steps.append(t)
            advantages.append(advantage)
    advantages = np.array(advantages)
    white = (advantages - advantages.mean()) / advantages.std()
    # The loss's slope is -A in a log-prob, and value_weight (V - return) in a value.
    slopes = [np.bincount(steps, -x / 12).astype(np.float32) for x in (white, 0.5 * advantages)]
    (expected,) = pull_back(tuple(slopes))

    batches = learner.whiten([learner.prepare(state, b) for b in learner.pack(EPISODES)])
    assert (np.asarray(batches[0].ends) > 0).sum() == 10  # Shared nodes are held once.
    found, _ = learner.gradient(state.trainable, batches)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(expected))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
def test_later_passes_clip_and_an_episode_without_a_reward_is_left_out():
    learner, state = make_learner(updates_per_batch=4, minibatches=2)
    unscored = replace(EPISODES[0], reward=None, advantage=1.0)
    _, metrics = learn(learner, state, [*EPISODES, unscored])
    assert metrics["clipped"] > 0 and metrics["tokens/update"] == 10 + 5


@pytest.mark.slow
def test_one_device_equals_eight():
    def updated(mesh):
        return jax.tree.leaves(learn(*make_learner(mesh), EPISODES)[0].trainable)

    for a, b in zip(updated(sharding.make_mesh(2, 2, 2)), updated(None), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-6, rtol=1e-3)
