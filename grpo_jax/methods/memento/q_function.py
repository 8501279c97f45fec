"""Q(task, case): the value of showing a case to the planner, and two ways to learn it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float

from grpo_jax.models.decoder import Weights

_WIDTH = 32


class CandidateFeatures(NamedTuple):
    """A task and its candidate cases, padded to m. Those that were shown come first."""

    task: Float[ArrayLike, "... d"]  # The embedding of its question.
    cases: Float[ArrayLike, "... m d"]  # Of each one's question and plan.
    similarity: Float[ArrayLike, "... m"]
    succeeded: Bool[ArrayLike, "... m"]
    present: Bool[ArrayLike, "... m"]
    shown: Bool[ArrayLike, "... m"]


class Replay(NamedTuple):
    """The latest n episodes, oldest first."""

    choices: CandidateFeatures
    rewards: Float[ArrayLike, " n"]
    held_out: Bool[ArrayLike, " n"]


class QNetwork(nn.Module):
    """An MLP that adds a correction to the cosine. It starts at 0, and so ranks by cosine."""

    @nn.compact
    def __call__(self, choice: CandidateFeatures) -> Float[Array, "... m"]:
        """Returns each candidate's logit or value."""
        task, cases = jnp.asarray(choice.task)[..., None, :], jnp.asarray(choice.cases)
        agreement = task * cases * cases.shape[-1] ** 0.5  # About as long as a unit vector.
        facts = jnp.stack([choice.similarity, choice.succeeded], -1)
        pair = nn.Dense(_WIDTH)(jnp.concatenate([cases, agreement, facts], -1))
        hidden = nn.gelu(pair + nn.Dense(_WIDTH, use_bias=False)(task))
        correct = nn.Dense(1, kernel_init=nn.initializers.zeros)
        return jnp.add(choice.similarity, correct(jnp.concatenate([hidden, facts], -1))[..., 0])


def soft_q_target(
    reward: Float[ArrayLike, "..."],
    next_q: Float[ArrayLike, "... m"],
    present: Bool[ArrayLike, "... m"],
    gamma: float,
    alpha: float,
) -> Float[Array, "..."]:
    """Returns r + gamma alpha log sum exp(Q' / alpha) over the cases present, or r with none."""
    value = alpha * jax.nn.logsumexp(jnp.where(present, next_q, -jnp.inf) / alpha, -1)
    return jnp.add(reward, gamma * jnp.where(jnp.any(present, -1), value, 0.0))


@dataclass(frozen=True)
class QFunction:
    """Q and its objective.

    Under "cross_entropy" Q is P(success). Under "soft_q" the next state is the next task.
    """

    objective: Literal["cross_entropy", "soft_q"] = "cross_entropy"
    alpha: float = 0.05
    gamma: float = 0.5

    def values(self, weights: Weights, choice: CandidateFeatures) -> Float[Array, "... m"]:
        """Returns Q for each candidate."""
        outputs = jnp.asarray(QNetwork().apply(weights, choice))
        return jax.nn.sigmoid(outputs) if self.objective == "cross_entropy" else outputs

    def targets(self, weights: Weights, replay: Replay) -> tuple[Float[Array, " n"], Array]:
        """Returns each episode's target, and whether it has one. The latest may not yet."""
        rewards = jnp.asarray(replay.rewards)
        known = jnp.ones(len(rewards), bool)
        if self.objective == "cross_entropy":
            return rewards, known
        next_q = jnp.roll(self.values(weights, replay.choices), -1, 0)
        present = jnp.roll(replay.choices.present, -1, 0)
        targets = soft_q_target(rewards, next_q, present, self.gamma, self.alpha)
        return targets, known.at[-1].set(False)

    def fit(
        self,
        optimizer: optax.GradientTransformation,
        updates: int,
        max_shown: int,
        weights: Weights,
        state: optax.OptState,
        replay: Replay,
    ) -> tuple[Weights, optax.OptState, dict[str, Array]]:
        """Takes full-batch updates toward fixed targets. Returns weights, state and metrics.

        The weights are those with the lowest loss on held-out questions, which may be the ones
        given.
        """
        targets, known = self.targets(weights, replay)
        task, *per_case = map(jnp.asarray, replay.choices)
        choices = CandidateFeatures(task, *(array[:, :max_shown] for array in per_case))
        held_out = jnp.asarray(replay.held_out)

        def losses(weights: Weights) -> tuple[Array, Array]:
            outputs = jnp.asarray(QNetwork().apply(weights, choices))
            if self.objective == "cross_entropy":
                each = optax.sigmoid_binary_cross_entropy(outputs, targets[:, None])
            else:
                each = (outputs - targets[:, None]) ** 2

            def mean(rows: Array) -> Array:
                counted = (rows & known)[:, None] & choices.shown
                return (each * counted).sum() / jnp.maximum(counted.sum(), 1)

            return mean(~held_out), mean(held_out)

        def update(_: int, carry: Any) -> Any:
            weights, state, best = carry
            found, gradient = jax.value_and_grad(losses, has_aux=True)(weights)
            best = better(best, (weights, found))
            change, state = optimizer.update(gradient, state, weights)
            return optax.apply_updates(weights, change), state, best

        def better(best: Any, tried: Any) -> Any:
            return optax.tree.where(tried[1][1] < best[1][1], tried, best)

        start = weights, losses(weights)
        last, state, best = jax.lax.fori_loop(0, updates, update, (weights, state, start))
        weights, (loss, held_out_loss) = better(best, (last, losses(last)))
        metrics = {"loss": loss, "q/held_out_loss": held_out_loss}
        return weights, state, metrics | {"q/improved": held_out_loss < start[1][1]}
