"""Computes a layer's linear projections, each with its low-rank adapter if it has one.

    y = x W + b + scale (x A) B

The adapter is never merged into W, since a product in low precision would round it away.

Axes: B rows, T tokens, I inputs, O outputs.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float


def project(
    weights: dict[str, Any], names: Sequence[str], x: Float[Array, "B T I"], lora_scale: float
) -> list[Float[Array, "B T O"]]:
    """Returns the named projections of `x`, given one layer's weights."""
    outputs = []
    for name in names:
        own = weights["params"][name]
        kernel = own["kernel"] if "kernel" in own else own["kernel_t"].T
        y = _product(x, kernel.astype(x.dtype))
        if "bias" in own:
            y += own["bias"].astype(x.dtype)
        if "lora" in weights:
            a, b = (weights["lora"][name][side].astype(x.dtype) for side in "ab")
            y += _product(checkpoint_name(_matmul(x, a) * lora_scale, "projection"), b)
        outputs.append(checkpoint_name(y, "projection"))
    return outputs


def _matmul(x: Array, w: Array) -> Array:
    """Returns x @ w, summed in float32, which is the only fast bfloat16 product on a CPU."""
    return jnp.matmul(x, w, preferred_element_type=jnp.float32).astype(x.dtype)


@jax.custom_vjp
def _product(x: Float[Array, "B T I"], w: Float[Array, "I O"]) -> Float[Array, "B T O"]:
    """Returns x @ w, with a gradient that neither mixes types nor transposes the wide side."""
    return _matmul(x, w)


def _product_backward(saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    x, w = saved
    d_w = jnp.tensordot(x, d_out, ((0, 1), (0, 1)), preferred_element_type=jnp.float32)
    return _matmul(d_out, w.T), d_w.astype(w.dtype)


_product.defvjp(lambda x, w: (_matmul(x, w), (x, w)), _product_backward)
