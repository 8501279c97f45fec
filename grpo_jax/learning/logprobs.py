"""The log-probs of a batch's targets, without ever holding the logits of all of them."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from grpo_jax.learning.packing import Batch
from grpo_jax.models.decoder import Decoder, Weights, logits
from grpo_jax.models.tree_attention import TreeAttention

_CHUNK = 128


def target_logprobs(
    decoder: Decoder, temperature: float, weights: Weights, batch: Batch
) -> Float[Array, "B N"]:
    hidden, _ = decoder.apply(weights, batch.tokens, batch.positions, TreeAttention(batch.ends))
    rows, size = batch.sources.shape

    def project(sources: Array, labels: Array) -> Array:
        states = jnp.take_along_axis(hidden, sources[..., None], axis=1)
        scaled = logits(weights, states) / temperature
        chosen = jnp.take_along_axis(scaled, labels[..., None], axis=-1)[..., 0]
        return chosen - jax.nn.logsumexp(scaled, axis=-1)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(edges: tuple[Array, Array]) -> Array:
        sources, labels = edges
        used = (sources >= 0).any()
        return jax.lax.cond(used, project, lambda *_: jnp.zeros(labels.shape), sources, labels)

    def in_chunks(x: Array) -> Array:
        return x.reshape(rows, -1, math.gcd(size, _CHUNK)).swapaxes(0, 1)

    edges = jax.lax.map(chunk, (in_chunks(batch.sources), in_chunks(batch.labels)))
    return jnp.take_along_axis(edges.swapaxes(0, 1).reshape(rows, size), batch.edge, axis=1)
