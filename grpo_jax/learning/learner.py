"""Computes the log-probs of a batch, and updates the weights from them with pure functions.

SFT, GRPO and PPO share this learner, and differ only in their `Objective`. The log-probs are
computed in chunks, so the logits of a whole batch are never held at once.

Axes: B rows, T nodes and N targets, as in `packing`; C chunks, S predictions in a chunk, D the
model's width, V the vocabulary.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from grpo_jax.learning import losses, packing
from grpo_jax.learning.packing import Batch
from grpo_jax.models import sharding
from grpo_jax.models.attention import FusedAttention, TreeAttention
from grpo_jax.models.decoder import Attend, Decoder, Weights, logits, unembedding
from grpo_jax.types import Trajectory

_CHUNK = 128
_MAX_FUSED = 16384  # A fused kernel needs the whole mask: 268 million flags at this length.
# Metrics that are averaged over the sampled tokens.
_MEANS = ("kl", "clipped", "logprob_gap", "importance_capped")
_CRITIC_MEANS = ("value", "value_loss")

_States = Float[Array, "C B S D"]
_Table = Float[Array, "V D"]
_Labels = Int[Array, "C B S"]
_Count = Int[Array, ""]  # The chunks after these hold padding only, and are skipped.

_dot = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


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

    def pack(self, trajectories: Sequence[Trajectory]) -> list[Batch]:
        """Returns the microbatches of one update."""
        return packing.pack(trajectories, self.objective, self.sizes, self.rows)

    def prepare(self, state: State, batch: Batch) -> Batch:
        """Puts a batch on the devices, with all that stays fixed over its updates."""
        batch = self.place(batch)

        def under(weights: Weights) -> Array:
            return _logprobs(self.decoder, self.objective.temperature, self.frozen | weights, batch)

        if state.reference is not None:
            batch = batch._replace(reference_logprobs=under(state.reference))
        if self.objective.critic:
            batch = _with_gae(self.decoder, self.objective, self.frozen | state.trainable, batch)
        elif self.updates_per_batch * self.minibatches > 1:
            batch = batch._replace(old_logprobs=under(state.trainable))
        return self.place(batch)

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
        for batch in batches:
            sums = _accumulate(
                self.decoder, self.mesh, self.objective, self.frozen, trainable, batch, sums
            )
        return sums

    def update(self, state: State, batches: Sequence[Batch]) -> tuple[State, dict[str, Array]]:
        """Takes one optimiser step, or skips it if it is not finite. It donates `state`."""
        return _apply(self.mesh, self.optimizer, state, *self.gradient(state.trainable, batches))

    def warm_up(self, state: State) -> None:
        """Compiles every shape, and leaves `state` as it was."""
        for size in self.sizes:
            (batch,) = self.whiten([self.prepare(state, packing.empty_batch(size, self.rows))])
            self.compile_gradient(state.trainable, batch)
        _apply.lower(
            self.mesh, self.optimizer, state, *self.gradient(state.trainable, [])
        ).compile()

    def compile_gradient(self, trainable: Weights, batch: Batch) -> Any:
        """Returns the compiled gradient for batches of this shape. The weights may be shapes."""
        zeros = _zero_sums.eval_shape(self.mesh, self._means, trainable)
        sums = sharding.abstract(self.mesh, zeros)
        settings = self.decoder, self.mesh, self.objective
        if self.objective.critic and batch.returns is None:  # Only the shapes matter.
            batch = batch._replace(old_values=batch.weight, returns=batch.weight)
        return _accumulate.lower(*settings, self.frozen, trainable, batch, sums).compile()

    def place(self, batch: Batch) -> Batch:
        """Returns the batch on the devices, with its rows sharded."""

        def place(array: Any) -> Array:
            rows = sharding.place(self.mesh, array.shape, (sharding.ROWS, None))
            if isinstance(array, np.ndarray):  # Every host packs the same arrays.
                return jax.make_array_from_callback(array.shape, rows, array.__getitem__)
            return jax.device_put(array, rows)

        return jax.tree.map(place, batch)

    @property
    def _means(self) -> tuple[str, ...]:
        return _MEANS + _CRITIC_MEANS if self.objective.critic else _MEANS


def target_logprobs(
    decoder: Decoder, temperature: float, weights: Weights, batch: Batch
) -> Float[Array, "B N"]:
    """Returns each target's log softmax(logits / temperature), computed once for each edge."""
    return _project(temperature, weights, batch, _hidden(decoder, weights, batch))


def _logprobs_and_values(
    decoder: Decoder, temperature: float, weights: Weights, batch: Batch
) -> tuple[Float[Array, "B N"], Float[Array, "B N"]]:
    """Returns each target's log-prob, and the value of the state that it was sampled in."""
    hidden = _hidden(decoder, weights, batch)
    sources = jnp.take_along_axis(batch.sources, batch.edge, axis=1)
    values = jnp.take_along_axis(losses.values(weights["value"], hidden), sources, axis=1)
    return _project(temperature, weights, batch, hidden), values


def _hidden(decoder: Decoder, weights: Weights, batch: Batch) -> Float[Array, "B T D"]:
    attend: Attend = TreeAttention(batch.ends)
    if decoder.fused_attention and decoder.mesh and batch.ends.shape[1] <= _MAX_FUSED:
        attend = FusedAttention.over(batch.ends, decoder.mesh, jax.default_backend())
    hidden, _ = decoder.apply(weights, batch.tokens, batch.positions, attend)
    return hidden


def _project(
    temperature: float, weights: Weights, batch: Batch, hidden: Float[Array, "B T D"]
) -> Float[Array, "B N"]:
    rows, size = batch.sources.shape

    def in_chunks(x: Array) -> Array:
        return x.reshape(rows, -1, math.gcd(size, _CHUNK), *x.shape[2:]).swapaxes(0, 1)

    states = jnp.take_along_axis(hidden, batch.sources[..., None], axis=1)
    count = (in_chunks(batch.sources) >= 0).any((1, 2)).sum()
    table = unembedding(weights).astype(hidden.dtype)
    edges = _chunked_logprobs(temperature, in_chunks(states), table, in_chunks(batch.labels), count)
    return jnp.take_along_axis(edges.swapaxes(0, 1).reshape(rows, size), batch.edge, axis=1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked_logprobs(
    temperature: float, states: _States, table: _Table, labels: _Labels, count: _Count
) -> Float[Array, "C B S"]:
    return _forward(temperature, states, table, labels, count)[0]


def _chunk(temperature: float, states: Array, table: _Table, labels: Array) -> tuple[Array, Array]:
    """Returns the labels' log-probs, and their gradient in the logits: (one-hot - softmax) / T."""
    scaled = logits(table, states) / temperature
    log_total = jax.nn.logsumexp(scaled, axis=-1, keepdims=True)
    chosen = jnp.take_along_axis(scaled, labels[..., None], axis=-1) - log_total
    slope = (jax.nn.one_hot(labels, len(table)) - jnp.exp(scaled - log_total)) / temperature
    return chosen[..., 0], slope.astype(table.dtype)


def _forward(
    temperature: float, states: _States, table: _Table, labels: _Labels, count: _Count
) -> tuple[Array, tuple[Array, ...]]:
    """Returns the log-probs, and saves their gradients in the hidden states in place of logits."""

    def add_chunk(i: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        logprobs, slope = _chunk(temperature, states[i], table, labels[i])
        return found[0].at[i].set(logprobs), found[1].at[i].set(_dot("bsv,vd->bsd", slope, table))

    blank = jnp.zeros(labels.shape), jnp.zeros(states.shape)
    logprobs, slopes = jax.lax.fori_loop(0, count, add_chunk, blank)
    return logprobs, (slopes, states, table, labels, count)


def _backward(
    temperature: float, saved: tuple[Array, ...], d_out: Array
) -> tuple[_States, _Table, None, None]:
    """Computes the logits again only for the table's gradient, which XLA drops under LoRA."""
    slopes, states, table, labels, count = saved

    def add_chunk(i: Array, d_table: Array) -> Array:
        _, slope = _chunk(temperature, states[i], table, labels[i])
        return d_table + _dot("bsv,bsd->vd", slope, states[i] * d_out[i][..., None])

    d_table = jax.lax.fori_loop(0, count, add_chunk, jnp.zeros(table.shape))
    return (slopes * d_out[..., None]).astype(states.dtype), d_table.astype(table.dtype), None, None


_chunked_logprobs.defvjp(_forward, _backward)


_logprobs = jax.jit(target_logprobs, static_argnums=(0, 1))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _with_gae(
    decoder: Decoder, objective: losses.Objective, weights: Weights, batch: Batch
) -> Batch:
    """Turns the rewards that `pack` left in `advantage` into each token's advantage and return."""
    assert objective.critic
    logprobs, values = _logprobs_and_values(decoder, objective.temperature, weights, batch)
    gae = jax.vmap(functools.partial(losses.gae, critic=objective.critic))
    advantages = gae(values, batch.advantage, batch.sequence)
    return batch._replace(
        advantage=advantages, old_logprobs=logprobs, old_values=values, returns=values + advantages
    )


def _placed(mesh: Mesh, tree: Any) -> Any:
    return jax.lax.with_sharding_constraint(tree, sharding.shardings(mesh, tree))


@functools.partial(jax.jit, static_argnums=(0, 1), keep_unused=True)
def _zero_sums(
    mesh: Mesh, means: tuple[str, ...], trainable: Weights
) -> tuple[Weights, dict[str, Array]]:
    terms = {name: jnp.zeros(()) for name in ("loss", "tokens", *means)}
    return _placed(mesh, (jax.tree.map(jnp.zeros_like, trainable), terms))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnames="sums")
def _accumulate(
    decoder: Decoder,
    mesh: Mesh,
    objective: losses.Objective,
    frozen: Weights,
    trainable: Weights,
    batch: Batch,
    sums: tuple[Weights, dict[str, Array]],
) -> tuple[Weights, dict[str, Array]]:
    """Adds one microbatch's gradient and metric terms to `sums`."""

    def loss(trainable: Weights) -> tuple[Array, dict[str, Array]]:
        inputs = decoder, objective.temperature, frozen | trainable, batch
        if objective.critic:
            logprobs, values = _logprobs_and_values(*inputs)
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
        return total, {"loss": total, **{name: (x * real).sum() for name, x in terms.items()}}

    return _placed(mesh, jax.tree.map(jnp.add, sums, jax.grad(loss, has_aux=True)(trainable)))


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
        metrics[name] = sums[name] / jnp.maximum(sums["tokens"], 1)
    return _placed(mesh, (state, metrics))
