"""Attention one block of keys at a time, so that no whole score matrix is ever held."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# Keys, values, and which of them each query sees.
KeyBlock = tuple[Float[Array, "*B S E"], Float[Array, "*B S E"], Bool[Array, "*#B Q S"]]

_HIDDEN = -1e30  # Finite, so that a padding row that sees nothing gives no NaN.


def scores(
    q: Float[Array, "*B Q E"], k: Float[Array, "*B S E"], visible: Bool[Array, "*#B Q S"]
) -> Float[Array, "*B Q S"]:
    products = jnp.einsum("...qe,...se->...qs", q, k, preferred_element_type=jnp.float32)
    return jnp.where(visible, products * q.shape[-1] ** -0.5, _HIDDEN)


def wanted_first(wanted: Bool[Array, "*B N"]) -> tuple[Int[Array, "*B N"], Int[Array, "*B"]]:
    """All the indices, with the wanted ones in front, and how many those are."""
    count, before = wanted.sum(-1), jnp.cumsum(wanted, -1) - wanted
    index = jnp.broadcast_to(jnp.arange(wanted.shape[-1]), wanted.shape)
    place = jnp.where(wanted, before, count[..., None] + index - before)  # Faster than a sort.
    return jnp.put_along_axis(index, place, index, axis=-1, inplace=False), count


def attend_by_blocks(
    q: Float[Array, "*B Q E"], count: Int[Array, ""], block: Callable[[Array], KeyBlock]
) -> tuple[Float[Array, "*B Q E"], Float[Array, "*B Q 1"]]:
    """Attends to `block(0)` ... `block(count - 1)`. Also returns the log of the normaliser.

    `count` is a value, not a shape: the work follows the used length without recompiling.
    """

    def add_block(i: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old_peak, total, weighted = running
        k, v, visible = block(i)
        s = scores(q, k, visible)
        peak = jnp.maximum(old_peak, s.max(-1, keepdims=True))
        p, decay = jnp.exp(s - peak), jnp.exp(old_peak - peak)
        added = jnp.matmul(p.astype(v.dtype), v, preferred_element_type=jnp.float32)
        return peak, total * decay + p.sum(-1, keepdims=True), weighted * decay + added

    column = jnp.ones((*q.shape[:-1], 1))
    peak, total, weighted = jax.lax.fori_loop(
        0, count, add_block, (_HIDDEN * column, column, jnp.zeros(q.shape))
    )
    return (weighted / total).astype(q.dtype), peak + jnp.log(total)
