"""The learner: pure `init`, `prepare` and `update`. SFT and GRPO differ only in the objective."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from grpo_jax.learning import losses, packing
from grpo_jax.learning.logprobs import target_logprobs
from grpo_jax.learning.packing import Batch
from grpo_jax.models import sharding
from grpo_jax.models.decoder import Decoder, Weights
from grpo_jax.types import Trajectory

_SUMS = ("loss", "kl", "clipped", "logprob_gap", "tokens")


class State(NamedTuple):
    trainable: Weights
    optimizer: optax.OptState
    reference: Weights | None  # The weights that this learner started from, if there is a KL.


@dataclass(frozen=True, eq=False)
class Learner:
    decoder: Decoder
    mesh: Mesh
    frozen: Weights  # The base model under LoRA; empty when everything is trained.
    optimizer: optax.GradientTransformation
    objective: losses.Objective
    sizes: Sequence[int]  # The tokens in a row of a microbatch: one compilation each.
    updates_per_batch: int = 1

    def init(self, trainable: Weights) -> State:
        """The state holds copies, since `update` donates it."""

        def init(weights: Weights) -> State:
            reference = jax.tree.map(jnp.copy, weights) if self.objective.kl else None
            return State(jax.tree.map(jnp.copy, weights), self.optimizer.init(weights), reference)

        placed = sharding.shardings(self.mesh, jax.eval_shape(init, trainable))
        return jax.jit(init, out_shardings=placed)(trainable)

    @property
    def rows(self) -> int:
        return sharding.count(self.mesh, sharding.ROWS)

    def pack(self, trajectories: Sequence[Trajectory]) -> list[Batch]:
        return packing.pack(trajectories, self.objective, self.sizes, self.rows)

    def prepare(self, state: State, batch: Batch) -> Batch:
        """Puts a batch on the devices, with the log-probs that stay fixed over its updates."""
        batch = self.place(batch)

        def under(weights: Weights) -> Array:
            return _logprobs(self.decoder, self.objective.temperature, self.frozen | weights, batch)

        if state.reference is not None:
            batch = batch._replace(reference_logprobs=under(state.reference))
        if self.updates_per_batch > 1:
            batch = batch._replace(old_logprobs=under(state.trainable))
        return self.place(batch)

    def gradient(self, trainable: Weights, batches: Sequence[Batch]) -> tuple[Weights, Any]:
        """Sums the gradient, and the terms of the metrics, over the microbatches."""
        sums = _zero_sums(self.mesh, trainable)
        for batch in batches:
            sums = accumulate(
                self.decoder, self.mesh, self.objective, self.frozen, trainable, batch, sums
            )
        return sums

    def update(self, state: State, batches: Sequence[Batch]) -> tuple[State, dict[str, Array]]:
        """One step of the optimiser. It donates `state`, and skips a step that is not finite."""
        return apply(self.mesh, self.optimizer, state, *self.gradient(state.trainable, batches))

    def warm_up(self, state: State) -> None:
        """Compiles every shape, and leaves `state` as it was."""
        for size in self.sizes:
            batch = self.prepare(state, packing.empty_batch(size, self.rows))
            self.compile_gradient(state.trainable, batch)
        apply.lower(self.mesh, self.optimizer, state, *self.gradient(state.trainable, [])).compile()

    def compile_gradient(self, trainable: Weights, batch: Batch) -> Any:
        """For batches of this shape. The weights may be shapes too."""
        sums = sharding.abstract(self.mesh, _zero_sums.eval_shape(self.mesh, trainable))
        settings = self.decoder, self.mesh, self.objective
        return accumulate.lower(*settings, self.frozen, trainable, batch, sums).compile()

    def place(self, batch: Batch) -> Batch:
        def place(array: Any) -> Array:
            rows = sharding.place(self.mesh, array.shape, (sharding.ROWS, None))
            if isinstance(array, np.ndarray):  # Every host packs the same arrays.
                return jax.make_array_from_callback(array.shape, rows, array.__getitem__)
            return jax.device_put(array, rows)

        return jax.tree.map(place, batch)


_logprobs = jax.jit(target_logprobs, static_argnums=(0, 1))


def _placed(mesh: Mesh, tree: Any) -> Any:
    return jax.lax.with_sharding_constraint(tree, sharding.shardings(mesh, tree))


@functools.partial(jax.jit, static_argnums=0, keep_unused=True)
def _zero_sums(mesh: Mesh, trainable: Weights) -> tuple[Weights, dict[str, Array]]:
    zeros = jax.tree.map(jnp.zeros_like, trainable), {name: jnp.zeros(()) for name in _SUMS}
    return _placed(mesh, zeros)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnames="sums")
def accumulate(
    decoder: Decoder,
    mesh: Mesh,
    objective: losses.Objective,
    frozen: Weights,
    trainable: Weights,
    batch: Batch,
    sums: tuple[Weights, dict[str, Array]],
) -> tuple[Weights, dict[str, Array]]:
    def loss(trainable: Weights) -> tuple[Array, dict[str, Array]]:
        logprobs = target_logprobs(decoder, objective.temperature, frozen | trainable, batch)
        old = jax.lax.stop_gradient(logprobs) if batch.old_logprobs is None else batch.old_logprobs
        token_losses, clipped = jax.vmap(
            functools.partial(losses.policy_loss, objective=objective)
        )(logprobs, old, batch.advantage, batch.sequence)
        kl = jnp.zeros_like(logprobs)
        if batch.reference_logprobs is not None:
            kl = losses.k3(logprobs, batch.reference_logprobs)
        total = ((token_losses + objective.kl * kl) * batch.weight).sum()
        gap = jnp.abs(old - batch.sampler_logprobs)
        real = batch.weight > 0
        terms = {"kl": kl, "clipped": clipped, "logprob_gap": gap, "tokens": real}
        return total, {"loss": total, **{name: (x * real).sum() for name, x in terms.items()}}

    return _placed(mesh, jax.tree.map(jnp.add, sums, jax.grad(loss, has_aux=True)(trainable)))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="state")
def apply(
    mesh: Mesh, optimizer: Any, state: State, gradient: Weights, sums: dict[str, Array]
) -> tuple[State, dict[str, Array]]:
    norm = optax.tree.norm(gradient)
    updates, moments = optimizer.update(gradient, state.optimizer, state.trainable)
    finite = jnp.isfinite(sums["loss"] + norm + optax.tree.norm(updates))
    stepped = State(optax.apply_updates(state.trainable, updates), moments, state.reference)
    state = jax.tree.map(functools.partial(jnp.where, finite), stepped, state)
    metrics = {"loss": sums["loss"], "gradient_norm": norm, "skipped_updates": 1 - finite}
    for name in ("kl", "clipped", "logprob_gap"):
        metrics[name] = sums[name] / jnp.maximum(sums["tokens"], 1)
    return _placed(mesh, (state, metrics))
