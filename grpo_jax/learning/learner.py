"""Updates the weights from batches of trajectories, with pure functions.

SFT, GRPO and PPO share this learner, and differ only in their `Objective`.
"""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.stages import Lowered
from jaxtyping import Array

from grpo_jax.learning import losses, packing
from grpo_jax.learning.logprobs import dense_tokens, logprobs_and_values, target_logprobs
from grpo_jax.learning.packing import Batch
from grpo_jax.models import sharding
from grpo_jax.models.activations import ActivationStore, Kept
from grpo_jax.models.decoder import Decoder, Weights
from grpo_jax.types import Trajectory

# Metrics that are averaged over the sampled tokens.
_MEANS = ("kl", "clipped", "logprob_gap", "importance_capped")
_CRITIC_MEANS = ("value", "value_loss")
_GUIDANCE_LOSS = "guidance/loss"  # The guides' cross-entropy, which their weights average.
_COMPILERS = 8  # The most programs that compile at once.


class State(NamedTuple):
    """Holds all that an update changes or a checkpoint must keep."""

    trainable: Weights
    optimizer: optax.OptState
    reference: Weights | None  # The weights that this learner started from, if there is a KL.


@dataclass(frozen=True, eq=False)
class Learner:
    """Updates weights from trajectories: `pack`, then `prepare` and `whiten`, then `update`."""

    decoder: Decoder
    mesh: Mesh
    frozen: Weights  # The base model under LoRA; empty when everything is trained.
    optimizer: optax.GradientTransformation
    objective: losses.Objective
    sizes: Sequence[int]  # The tokens in a row of a microbatch: one compilation each.
    updates_per_batch: int = 1  # Passes over a batch.
    minibatches: int = 1  # Updates in a pass, each on a part of the trajectories.
    activations: ActivationStore | None = None  # What the sampler computed, to use again.

    def init(self, trainable: Weights) -> State:
        """Returns the first state. It holds copies of the weights, since `update` donates it."""

        def init(weights: Weights) -> State:
            reference = jax.tree.map(jnp.copy, weights) if self.objective.kl else None
            return State(jax.tree.map(jnp.copy, weights), self.optimizer.init(weights), reference)

        placed = sharding.shardings(self.mesh, jax.eval_shape(init, trainable))
        return jax.jit(init, out_shardings=placed)(trainable)

    @property
    def rows(self) -> int:
        """Returns the number of rows in a microbatch: one for each data-parallel shard."""
        return sharding.count(self.mesh, sharding.ROWS)

    def pack(
        self, trajectories: Sequence[Trajectory], guides: Sequence[Trajectory] = ()
    ) -> list[Batch]:
        """Returns the microbatches of one update, which also imitates `guides`."""
        dense = dense_tokens(self.decoder)
        return packing.pack(trajectories, self.objective, self.sizes, self.rows, dense, guides)

    def prepare(self, state: State, batch: Batch) -> Batch:
        """Puts a batch on the devices, with all that stays fixed over its updates."""
        batch, temperature = self.place(batch), self.objective.temperature

        def under(weights: Weights) -> Array:
            return _logprobs(self.decoder, temperature, self.frozen | weights, batch)

        reference = None if state.reference is None else under(state.reference)
        if self.objective.critic:
            batch = _with_gae(self.decoder, self.objective, self.frozen | state.trainable, batch)
        elif self._updates_again:
            batch = batch._replace(old_logprobs=under(state.trainable))
        return self.place(batch._replace(reference_logprobs=reference))

    def whiten(self, batches: Sequence[Batch]) -> list[Batch]:
        """Standardises a critic's advantages over all of a step's prepared batches."""
        if not (self.objective.critic and batches):
            return list(batches)
        found = losses.whitened(
            [batch.advantage for batch in batches],
            [batch.weight for batch in batches],
            self.objective.critic.min_std,
        )
        return [self.place(b._replace(advantage=a)) for b, a in zip(batches, found, strict=True)]

    def gradient(self, trainable: Weights, batches: Sequence[Batch]) -> tuple[Weights, Any]:
        """Sums the gradient, and the terms of the metrics, over the microbatches."""
        sums = _zero_sums(self.mesh, self._means, trainable)
        settings = self.decoder, self.mesh, self.objective
        for batch in batches:
            kept = self.kept(trainable, batch)
            sums = _accumulate(*settings, self.frozen, trainable, batch, sums, kept)
        return sums

    def kept(self, trainable: Weights, batch: Batch) -> Kept | None:
        """Returns the sampler's activations, if it computed all of `batch` with these weights."""
        if self.activations is None:
            return None
        return self.activations.find(trainable, batch.tokens, batch.positions, batch.ends)

    def update(self, state: State, batches: Sequence[Batch]) -> tuple[State, dict[str, Array]]:
        """Takes one optimiser step, or skips it if it is not finite. It donates `state`."""
        return _apply(self.mesh, self.optimizer, state, *self.gradient(state.trainable, batches))

    def warm_up(self, state: State) -> None:
        """Compiles every shape, several at a time, and leaves `state` as it was."""
        # Hosts share the tuning of a GPU's kernels, so they must compile in the same order.
        workers = min(os.cpu_count() or 1, _COMPILERS) if jax.process_count() == 1 else 1
        with ThreadPoolExecutor(workers) as pool:
            programs = (p for size in self.sizes for p in self._passes(state, size).values())
            jobs = [pool.submit(program.compile) for program in programs]
            jobs.append(pool.submit(self._optimizer_step(state).compile))
            self.gradient(state.trainable, [])
            for size in self.sizes:
                self.whiten(2 * [self.place(packing.empty_batch(size, self.rows))])
            for job in jobs:
                job.result()

    def lowered(self, trainable: Weights) -> dict[str, Lowered]:
        """Returns the programs of an update at the largest size. All weights may be shapes."""
        state = sharding.abstract(self.mesh, jax.eval_shape(self.init, trainable))
        return self._passes(state, max(self.sizes)) | {"apply": self._optimizer_step(state)}

    def _passes(self, state: State, size: int) -> dict[str, Lowered]:
        """Returns the programs that `prepare` and `gradient` run on a microbatch of this size."""

        def shape(array: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=self._by_rows(array))

        decoder, objective, weights = self.decoder, self.objective, self.frozen | state.trainable
        batch = jax.tree.map(shape, packing.empty_batch(size, self.rows, bool(objective.imitation)))
        programs, filled = {}, []
        if objective.kl or (self._updates_again and not objective.critic):
            programs["logprobs"] = _logprobs.lower(decoder, objective.temperature, weights, batch)
        if objective.critic:
            programs["gae"] = _with_gae.lower(decoder, objective, weights, batch)
            filled += ["old_values", "returns"]
        filled += ["old_logprobs"] if objective.critic or self._updates_again else []
        filled += ["reference_logprobs"] if objective.kl else []
        batch = batch._replace(**dict.fromkeys(filled, batch.weight))
        inputs = decoder, self.mesh, objective, self.frozen, state.trainable, batch
        programs["gradient"] = _accumulate.lower(*inputs, self._sums(state), None)
        if self.activations is not None:
            kept = self.activations.at(np.zeros((self.rows, size), np.int32))
            programs["gradient_from_kept"] = _accumulate.lower(*inputs, self._sums(state), kept)
        return programs

    def _optimizer_step(self, state: State) -> Lowered:
        return _apply.lower(self.mesh, self.optimizer, state, *self._sums(state))

    def _sums(self, state: State) -> tuple[Weights, Any]:
        """Returns the shapes of what `gradient` returns."""
        zeros = _zero_sums.eval_shape(self.mesh, self._means, state.trainable)
        return sharding.abstract(self.mesh, zeros)

    def place(self, batch: Batch) -> Batch:
        """Returns the batch on the devices, with its rows sharded."""

        def place(array: Any) -> Array:
            rows = self._by_rows(array)
            if isinstance(array, np.ndarray):  # Every host packs the same arrays.
                return jax.make_array_from_callback(array.shape, rows, array.__getitem__)
            return jax.device_put(array, rows)

        return jax.tree.map(place, batch)

    def _by_rows(self, array: Any) -> NamedSharding:
        return sharding.place(self.mesh, array.shape, (sharding.ROWS, None))

    @property
    def _updates_again(self) -> bool:
        """Returns whether a batch meets weights that have moved since it was prepared."""
        return self.updates_per_batch * self.minibatches > 1

    @property
    def _means(self) -> tuple[str, ...]:
        """Returns the names of the objective's metrics, apart from its loss."""
        means = _MEANS + _CRITIC_MEANS if self.objective.critic else _MEANS
        return (*means, _GUIDANCE_LOSS) if self.objective.imitation else means


_logprobs = jax.jit(target_logprobs, static_argnums=(0, 1))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _with_gae(
    decoder: Decoder, objective: losses.Objective, weights: Weights, batch: Batch
) -> Batch:
    """Turns the rewards that `pack` left in `advantage` into each token's advantage and return."""
    assert objective.critic
    logprobs, values = logprobs_and_values(decoder, objective.temperature, weights, batch)
    gae = jax.vmap(functools.partial(losses.gae, critic=objective.critic))
    advantages = gae(values, batch.advantage, batch.sequence)
    return batch._replace(
        advantage=advantages, old_logprobs=logprobs, old_values=values, returns=values + advantages
    )


@functools.partial(jax.jit, static_argnums=(0, 1), keep_unused=True)
def _zero_sums(
    mesh: Mesh, means: tuple[str, ...], trainable: Weights
) -> tuple[Weights, dict[str, Array]]:
    terms = {name: jnp.zeros(()) for name in ("loss", "tokens", *means)}
    return sharding.constrain(mesh, (jax.tree.map(jnp.zeros_like, trainable), terms))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnames="sums")
def _accumulate(
    decoder: Decoder,
    mesh: Mesh,
    objective: losses.Objective,
    frozen: Weights,
    trainable: Weights,
    batch: Batch,
    sums: tuple[Weights, dict[str, Array]],
    kept: Kept | None,
) -> tuple[Weights, dict[str, Array]]:
    """Adds one microbatch's gradient and metric terms to `sums`."""

    def loss(trainable: Weights) -> tuple[Array, dict[str, Array]]:
        inputs = decoder, objective.temperature, frozen | trainable, batch, kept
        if objective.critic:
            logprobs, values = logprobs_and_values(*inputs)
        else:
            logprobs = target_logprobs(*inputs)
        old = jax.lax.stop_gradient(logprobs) if batch.old_logprobs is None else batch.old_logprobs
        real = batch.weight > 0
        token_losses, clipped = jax.vmap(
            functools.partial(losses.policy_loss, objective=objective)
        )(
            logprobs,
            old,
            batch.advantage,
            batch.sequence,
            mask=real,
            sampler_logprobs=batch.sampler_logprobs,
            reference_logprobs=batch.reference_logprobs,
        )
        kl = jnp.zeros_like(logprobs)
        if batch.reference_logprobs is not None:
            kl = losses.k3(logprobs, batch.reference_logprobs)
        terms = {"kl": kl, "clipped": clipped}
        if objective.critic:
            assert batch.old_values is not None and batch.returns is not None
            clip = objective.critic.value_clip
            errors = losses.value_loss(values, batch.old_values, batch.returns, clip)
            token_losses += objective.critic.value_weight * errors
            terms |= {"value": values, "value_loss": errors}
        total = ((token_losses + objective.kl * kl) * batch.weight).sum()
        gap = jnp.abs(old - batch.sampler_logprobs)
        _, capped = losses.importance_weights(old, batch.sampler_logprobs, objective)
        terms |= {"logprob_gap": gap, "importance_capped": capped, "tokens": real}
        summed = {name: (x * real).sum() for name, x in terms.items()}
        if batch.imitation is not None:
            summed[_GUIDANCE_LOSS] = -(logprobs * batch.imitation).sum()
            total += objective.imitation * summed[_GUIDANCE_LOSS]
        return total, {"loss": total, **summed}

    found = jax.grad(loss, has_aux=True)(trainable)
    return sharding.constrain(mesh, jax.tree.map(jnp.add, sums, found))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="state")
def _apply(
    mesh: Mesh, optimizer: Any, state: State, gradient: Weights, sums: dict[str, Array]
) -> tuple[State, dict[str, Array]]:
    norm = optax.tree.norm(gradient)
    updates, moments = optimizer.update(gradient, state.optimizer, state.trainable)
    finite = jnp.isfinite(sums["loss"] + norm + optax.tree.norm(updates))
    stepped = State(optax.apply_updates(state.trainable, updates), moments, state.reference)
    state = jax.tree.map(functools.partial(jnp.where, finite), stepped, state)
    metrics = {"loss": sums["loss"], "gradient_norm": norm, "skipped_updates": 1 - finite}
    for name in sorted(sums.keys() - {"loss", "tokens"}):
        metrics[name] = sums[name] / (
            1 if name == _GUIDANCE_LOSS else jnp.maximum(sums["tokens"], 1)
        )
    return sharding.constrain(mesh, (state, metrics))
