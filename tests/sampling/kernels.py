"""Stands in for the accelerators' kernels, in plain XLA."""

import jax
import jax.numpy as jnp


def paged_in_xla(q, keys, values, bias, pages, lengths):
    """What cuDNN's paged attention computes."""
    k, v = (
        jnp.repeat(x[pages].swapaxes(1, 2), q.shape[1] // x.shape[1], axis=1).reshape(
            *q.shape[:2], -1, q.shape[-1]
        )
        for x in (keys, values)
    )
    inside = jnp.arange(k.shape[2]) < lengths[:, None, None, None]
    scores = jnp.where(inside, q @ k.mT * q.shape[-1] ** -0.5 + bias, -jnp.inf)
    return jax.nn.softmax(scores) @ v, jax.nn.logsumexp(scores, -1)


def ragged_in_xla(q, pool, lengths, tables, starts, rows_in_use, sm_scale, **blocks):
    """What the TPU's kernel computes, with NaN where it writes nothing."""
    t = jnp.arange(len(q))
    row = jnp.searchsorted(starts, t, side="right") - 1
    kv = pool[tables[row]].reshape(len(q), -1, *pool.shape[2:])
    seen = (lengths[row] - (starts[row + 1] - t) + 1).astype(jnp.int32)
    out = jax.nn.dot_product_attention(
        q[:, None], kv[:, :, 0::2], kv[:, :, 1::2], key_value_seq_lengths=seen, scale=sm_scale
    )
    return jnp.where((t < starts[rows_in_use[0]])[:, None, None], out[:, 0], jnp.nan)
