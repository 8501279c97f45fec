"""Computes the log-probs of a batch's targets, in chunks, so that its logits are never all held.

Axes: B rows, T nodes and N targets, as in `packing`; C chunks, S predictions in a chunk, D the
model's width, V the vocabulary.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from grpo_jax.learning import losses
from grpo_jax.learning.packing import Batch
from grpo_jax.models.activations import Kept
from grpo_jax.models.attention import FusedAttention, TreeAttention
from grpo_jax.models.decoder import AttendOverTree, Decoder, Weights, logits, unembedding
from grpo_jax.models.projections import dot

# The tokens in a block of attention, and the predictions in a chunk. A CPU wants them in its cache.
# An accelerator wants large products and few turns of a loop, since each waits for the host.
_CPU_BLOCK, _CPU_CHUNK = 64, 128
_ACCELERATOR_BLOCK, _ACCELERATOR_CHUNK = 512, 512
MAX_FUSED = 16384  # A fused kernel needs the whole mask: 268 million flags at this length.

_States = Float[Array, "C B S D"]
_Table = Float[Array, "V D"]
_Labels = Int[Array, "C B S"]
_Count = Int[Array, ""]  # The chunks after these hold padding only, and are skipped.


def chunk_size(platform: str) -> int:
    """Returns the number of predictions whose logits are held at once."""
    return _CPU_CHUNK if platform == "cpu" else _ACCELERATOR_CHUNK


def dense_tokens(decoder: Decoder) -> int | None:
    """Returns about how long a row is when its attention costs as much as all the rest.

    That matters only for cuDNN, which computes the whole causal half however much of it the tree
    hides. For the other kinds of attention this returns None.
    """
    if not (decoder.fused_attention and decoder.platform == "gpu"):
        return None
    arch = decoder.architecture
    weights = sum(into * out for into, out in arch.projections().values())
    return weights // (2 * arch.heads * arch.head_size)


def target_logprobs(
    decoder: Decoder, temperature: float, weights: Weights, batch: Batch, kept: Kept | None = None
) -> Float[Array, "B N"]:
    """Returns each target's log softmax(logits / temperature), computed once for each edge."""
    return _project(decoder, temperature, weights, batch, _hidden(decoder, weights, batch, kept))


def logprobs_and_values(
    decoder: Decoder, temperature: float, weights: Weights, batch: Batch, kept: Kept | None = None
) -> tuple[Float[Array, "B N"], Float[Array, "B N"]]:
    """Returns each target's log-prob, and the value of the state that it was sampled in."""
    hidden = _hidden(decoder, weights, batch, kept)
    sources = jnp.take_along_axis(batch.sources, batch.edge, axis=1)
    values = jnp.take_along_axis(losses.values(weights["value"], hidden), sources, axis=1)
    return _project(decoder, temperature, weights, batch, hidden), values


def _hidden(
    decoder: Decoder, weights: Weights, batch: Batch, kept: Kept | None
) -> Float[Array, "B T D"]:
    block = _CPU_BLOCK if decoder.platform == "cpu" else _ACCELERATOR_BLOCK
    attend: AttendOverTree = TreeAttention(batch.ends, block)
    if decoder.fused_attention and decoder.mesh and batch.ends.shape[1] <= MAX_FUSED:
        attend = FusedAttention.over(batch.ends, decoder.mesh, decoder.platform)
    return decoder.apply(weights, batch.tokens, batch.positions, attend, kept)


def _project(
    decoder: Decoder,
    temperature: float,
    weights: Weights,
    batch: Batch,
    hidden: Float[Array, "B T D"],
) -> Float[Array, "B N"]:
    rows, size = batch.sources.shape
    chunk = min(size, chunk_size(decoder.platform))
    padding = (0, 0), (0, -size % chunk)
    sources = jnp.pad(batch.sources, padding, constant_values=-1)

    def in_chunks(x: Array) -> Array:
        return x.reshape(rows, -1, chunk, *x.shape[2:]).swapaxes(0, 1)

    # Padding reads past the end, or on a GPU all its gradients would queue up for one node.
    nodes = jnp.where(sources < 0, size, sources)[..., None]
    states = jnp.take_along_axis(hidden, nodes, axis=1, mode="fill", fill_value=0)
    count = (in_chunks(sources) >= 0).any((1, 2)).sum()
    table, labels = unembedding(weights).astype(hidden.dtype), jnp.pad(batch.labels, padding)
    edges = _chunked_logprobs(temperature, in_chunks(states), table, in_chunks(labels), count)
    return jnp.take_along_axis(edges.swapaxes(0, 1).reshape(rows, -1), batch.edge, axis=1)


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
        return found[0].at[i].set(logprobs), found[1].at[i].set(dot("bsv,vd->bsd", slope, table))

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
        scaled = (states[i] * d_out[i][..., None]).astype(slope.dtype)
        return d_table + dot("bsv,bsd->vd", slope, scaled)

    d_table = jax.lax.fori_loop(0, count, add_chunk, jnp.zeros(table.shape))
    return (slopes * d_out[..., None]).astype(states.dtype), d_table.astype(table.dtype), None, None


_chunked_logprobs.defvjp(_forward, _backward)
