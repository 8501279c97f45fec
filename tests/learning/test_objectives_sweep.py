"""The `objectives` sweep's settings, on one fixed batch and a linear policy."""

import itertools

import jax
import numpy as np
import optax

from grpo_jax.learning import losses
from grpo_jax.runs.sweep import load_sweep
from grpo_jax.stages.advantages import advantages
from grpo_jax.training.builders import variant_of
from tests.stages.groups import attempt, run

GROUPS = [(1.0, 0.0, 0.0), (0.5, 0.3, 0.2)]
LENGTHS = np.array([2, 5, 9, 4, 3, 7])
SEQUENCE = np.repeat(np.arange(6), LENGTHS)
FEATURES = np.random.default_rng(0).normal(size=(len(SEQUENCE), 16))


def update(config, passes):
    """Returns the change in the weights, and the share of tokens that the last pass clipped."""
    variant = variant_of(config)
    groups = (
        run(advantages(variant.divide_by_std), [attempt(reward=r) for r in g]) for g in GROUPS
    )
    advantage = np.array([t.advantage for group in groups for t in group.trajectories])[SEQUENCE]
    weight = losses.token_weights(LENGTHS, variant.objective)[SEQUENCE]

    def loss(weights):
        new, old = (jax.nn.log_sigmoid(FEATURES @ w) for w in (weights, 0 * weights))
        each, clipped = losses.policy_loss(new, old, advantage, SEQUENCE, variant.objective)
        return (each * weight).sum(), clipped.mean()

    gradient_of, optimizer = jax.jit(jax.grad(loss, has_aux=True)), optax.adam(0.05)
    state = optimizer.init(weights := jax.numpy.zeros(16))
    for _ in range(passes):
        gradient, clipped = gradient_of(weights)
        change, state = optimizer.update(gradient, state)
        weights += change
    return weights, clipped


def gap(one, other):
    return np.linalg.norm(one[0] - other[0]) / np.linalg.norm(one[0])


def test_the_clips_act_and_no_two_variants_make_the_same_update():
    configs = {cell.variant: cell.config for cell in load_sweep("objectives", {}, [0])}
    found = {name: update(x, x.grpo.updates_per_batch) for name, x in configs.items()}
    assert all(found[name][1] > 0 for name in ("grpo", "dr_grpo", "dapo", "gspo"))
    assert min(gap(*pair) for pair in itertools.combinations(found.values(), 2)) > 0.02
    # The control: with one update a batch, GSPO is GRPO and CISPO is DAPO.
    once = {name: update(config, 1) for name, config in configs.items()}
    assert not any(clipped for _, clipped in once.values())
    assert max(gap(once["grpo"], once["gspo"]), gap(once["dapo"], once["cispo"])) < 1e-4
