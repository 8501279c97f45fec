"""The log-probs of a batch's targets, without ever holding the logits of all of them.

Axes beside the batch's: C chunks, S predictions in a chunk, D width, V vocabulary.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from grpo_jax.learning import critic
from grpo_jax.learning.packing import Batch
from grpo_jax.models.decoder import Attend, Decoder, Weights, logits, unembedding
from grpo_jax.models.fused_attention import FusedAttention
from grpo_jax.models.tree_attention import TreeAttention

_CHUNK = 128
_LONGEST_FUSED = 16384  # A fused kernel needs the whole mask: 268 million flags at this length.

States = Float[Array, "C B S D"]
Table = Float[Array, "V D"]
Labels = Int[Array, "C B S"]
Count = Int[Array, ""]  # The chunks after these hold padding only, and are skipped.

_dot = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def target_logprobs(
    decoder: Decoder, temperature: float, weights: Weights, batch: Batch
) -> Float[Array, "B N"]:
    return _project(temperature, weights, batch, _hidden(decoder, weights, batch))


def target_logprobs_and_values(
    decoder: Decoder, temperature: float, weights: Weights, batch: Batch
) -> tuple[Float[Array, "B N"], Float[Array, "B N"]]:
    """A target's value is that of the state that it was sampled in."""
    hidden = _hidden(decoder, weights, batch)
    sources = jnp.take_along_axis(batch.sources, batch.edge, axis=1)
    values = jnp.take_along_axis(critic.values(weights["value"], hidden), sources, axis=1)
    return _project(temperature, weights, batch, hidden), values


def _hidden(decoder: Decoder, weights: Weights, batch: Batch) -> Float[Array, "B T D"]:
    attend: Attend = TreeAttention(batch.ends)
    if decoder.fused_attention and decoder.mesh and batch.ends.shape[1] <= _LONGEST_FUSED:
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
    edges = _logprobs(temperature, in_chunks(states), table, in_chunks(batch.labels), count)
    return jnp.take_along_axis(edges.swapaxes(0, 1).reshape(rows, size), batch.edge, axis=1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _logprobs(
    temperature: float, states: States, table: Table, labels: Labels, count: Count
) -> Float[Array, "C B S"]:
    return _forward(temperature, states, table, labels, count)[0]


def _chunk(temperature: float, states: Array, table: Table, labels: Array) -> tuple[Array, Array]:
    """The labels' log-probs, and their slope in the logits: (one-hot - softmax) / temperature."""
    scaled = logits(table, states) / temperature
    log_total = jax.nn.logsumexp(scaled, axis=-1, keepdims=True)
    chosen = jnp.take_along_axis(scaled, labels[..., None], axis=-1) - log_total
    slope = (jax.nn.one_hot(labels, len(table)) - jnp.exp(scaled - log_total)) / temperature
    return chosen[..., 0], slope.astype(table.dtype)


def _forward(
    temperature: float, states: States, table: Table, labels: Labels, count: Count
) -> tuple[Array, tuple[Array, ...]]:
    """Keeps each log-prob's slope in its own state, so that the logits are not needed again."""

    def add_chunk(i: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        logprobs, slope = _chunk(temperature, states[i], table, labels[i])
        return found[0].at[i].set(logprobs), found[1].at[i].set(_dot("bsv,vd->bsd", slope, table))

    blank = jnp.zeros(labels.shape), jnp.zeros(states.shape)
    logprobs, slopes = jax.lax.fori_loop(0, count, add_chunk, blank)
    return logprobs, (slopes, states, table, labels, count)


def _backward(
    temperature: float, saved: tuple[Array, ...], d_out: Array
) -> tuple[States, Table, None, None]:
    """Only a table that is trained needs a second pass; under LoRA the compiler drops it."""
    slopes, states, table, labels, count = saved

    def add_chunk(i: Array, d_table: Array) -> Array:
        _, slope = _chunk(temperature, states[i], table, labels[i])
        return d_table + _dot("bsv,bsd->vd", slope, states[i] * d_out[i][..., None])

    d_table = jax.lax.fori_loop(0, count, add_chunk, jnp.zeros(table.shape))
    return (slopes * d_out[..., None]).astype(states.dtype), d_table.astype(table.dtype), None, None


_logprobs.defvjp(_forward, _backward)
