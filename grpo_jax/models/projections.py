"""Computes a layer's linear projections, each with its low-rank adapter if it has one.

    y = x W + b + (x scale A) B

The adapter is never merged into W, since a product in low precision would round it away.
Projections of the same input form a group, whose A's make one product.

Axes: B rows, T tokens, I inputs, O outputs.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

GROUPS = {"qkv": ("q", "k", "v"), "o": ("o",), "gate_up": ("gate", "up"), "down": ("down",)}

_FEW_TOKENS = 64  # Up to here, a CPU spends more on rearranging a weight than on its product.


def dot(subscripts: str, x: Array, y: Array, dtype: Any = jnp.float32) -> Array:
    """Returns an einsum in `dtype`, at the precision of its inputs.

    By default an accelerator would round float32 inputs, a GPU to TF32 and a TPU to bfloat16.
    """
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, x, y, precision=precision, preferred_element_type=dtype)


def project(
    weights: dict[str, Any], group: str, x: Float[Array, "B T I"], lora_scale: float, platform: str
) -> list[Float[Array, "B T O"]]:
    """Returns a group's projections of `x`, given one layer's weights."""
    product = functools.partial(_product, platform)
    outputs = []
    for own in (weights["params"][name] for name in GROUPS[group]):
        if "kernel" in own:
            y = product(x, own["kernel"])
        elif suits_few_tokens(x, platform):
            y = few_tokens_product(x, own["kernel_t"]).astype(x.dtype)
        else:
            y = product(x, own["kernel_t"].T)
        outputs.append(y + own["bias"].astype(x.dtype) if "bias" in own else y)

    if "joined" in weights:
        a, b = (weights["joined"][group][side] for side in "ab")
        cuts = np.cumsum([y.shape[-1] for y in outputs[:-1]], dtype=int)
        changes = jnp.split(product(product(x, a), b), cuts, axis=-1)
    elif "lora" in weights:
        adapters = [weights["lora"][name] for name in GROUPS[group]]
        a = jnp.concatenate([adapter["a"] for adapter in adapters], axis=1) * lora_scale
        low = jnp.split(checkpoint_name(product(x, a), "projection"), len(adapters), axis=-1)
        changes = [product(z, adapter["b"]) for z, adapter in zip(low, adapters, strict=True)]
    else:
        return [checkpoint_name(y, "projection") for y in outputs]
    return [checkpoint_name(y + d, "projection") for y, d in zip(outputs, changes, strict=True)]


def joined(lora: dict[str, Any], lora_scale: float) -> dict[str, Any]:
    """Returns one layer's adapter as one A and one block-diagonal B for each group.

    That is 8 products in place of 11. It suits decoding on an accelerator, where each small product
    costs a launch and the zeros cost nothing.
    """
    return {
        group: {
            "a": jnp.concatenate([lora[name]["a"] for name in names], axis=1) * lora_scale,
            "b": jax.scipy.linalg.block_diag(*(lora[name]["b"] for name in names)),
        }
        for group, names in GROUPS.items()
    }


def suits_few_tokens(x: Float[Array, "*T I"], platform: str) -> bool:
    """Returns whether `few_tokens_product` is the faster way to project `x`."""
    is_cpu_float32 = platform == "cpu" and x.dtype == jnp.float32
    return is_cpu_float32 and 1 < x.size // x.shape[-1] <= _FEW_TOKENS


def few_tokens_product(x: Float[Array, "*T I"], w: Float[Array, "O I"]) -> Float[Array, "*T O"]:
    """Returns x @ w^T in float32, computed as (w @ x^T)^T.

    A CPU's library repacks the right operand at every call, so that should be the small one. The
    barriers keep XLA from folding the transposes back.
    """
    barrier = jax.lax.optimization_barrier
    columns = barrier(x.reshape(-1, x.shape[-1]).T)
    return barrier(dot("oi,it->ot", w.astype(x.dtype), columns)).T.reshape(*x.shape[:-1], -1)


def _product(
    platform: str, x: Float[Array, "B T I"], w: Float[Array, "I O"]
) -> Float[Array, "B T O"]:
    """Returns x @ w in the type of `x`. Every platform sums in float32."""
    w = w.astype(x.dtype)
    return _cpu_product(x, w) if platform == "cpu" else dot("bti,io->bto", x, w, x.dtype)


def _through_float32(x: Array, w: Array) -> Array:
    """Returns x @ w by way of a float32 result, the only fast bfloat16 product on a CPU."""
    return dot("bti,io->bto", x, w).astype(x.dtype)


def _cpu_backward(saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    """Returns gradients that neither mix types nor transpose the wide side."""
    x, w = saved
    if w.shape[0] <= w.shape[1]:
        d_w = dot("bti,bto->io", x, d_out)
    else:
        d_w = jax.lax.optimization_barrier(dot("bto,bti->oi", d_out, x)).T
    return _through_float32(d_out, w.T), d_w.astype(w.dtype)


_cpu_product = jax.custom_vjp(_through_float32)
_cpu_product.defvjp(lambda x, w: (_through_float32(x, w), (x, w)), _cpu_backward)
