"""No kernel runs on a CPU: Splash is interpreted, and cuDNN's call goes to XLA's plain version."""

import functools
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from grpo_jax.learning import packing
from grpo_jax.learning.losses import Objective
from grpo_jax.models import sharding, weights
from grpo_jax.models.attention import FusedAttention, TreeAttention
from tests import tiny

PLATFORM = {"gpu": "gpu", "tpu": "tpu"}.get(jax.default_backend())
# What each platform lowers for, how its kernels are called, and how many its backward pass has.
KERNELS = {"gpu": ("cuda", "__cudnn$fmha", 1), "tpu": ("tpu", "tpu_custom_call", 2)}


def inputs(dtype):
    rng = np.random.default_rng(0)
    group = [tiny.trajectory((range(70), rng.integers(300, size=40))) for _ in range(6)]
    (batch,) = packing.pack(group, Objective(), [256], rows=2)
    q, k, v = (jnp.array(rng.normal(size=(2, 256, heads, 128)), dtype) for heads in (4, 2, 2))
    return batch.ends, (q, k, v)


def value_and_gradients(attention, ends, qkv):
    def total(qkv):
        out, _ = attention(ends)(*qkv, None)
        return (jnp.sin(out.astype(jnp.float32)) * (ends > 0)[..., None, None]).sum()

    return jax.value_and_grad(total)(qkv)


def mesh():
    return sharding.make_mesh(2, 1, 2, jax.devices()[:4]) if not PLATFORM else tiny.one_device()


@pytest.mark.parametrize("platform", [PLATFORM] if PLATFORM else ["cpu", "gpu"])
def test_fused_attention_equals_attention_by_blocks(platform, monkeypatch):
    if not PLATFORM:
        plain = jax.nn.dot_product_attention
        monkeypatch.setattr(
            jax.nn, "dot_product_attention", lambda *a, implementation, **k: plain(*a, **k)
        )
    fused = functools.partial(FusedAttention.over, mesh=mesh(), platform=platform)
    run = jax.jit(value_and_gradients, static_argnums=0)
    arguments = inputs(jnp.bfloat16 if PLATFORM else jnp.float32)
    found, expected = (jax.tree.leaves(run(kind, *arguments)) for kind in (fused, TreeAttention))
    for a, b in zip(found, expected, strict=True):
        tolerance = 0.1 if PLATFORM else 1e-4
        np.testing.assert_allclose(np.float32(a), np.float32(b), atol=tolerance, rtol=tolerance)


def test_a_window_hides_the_same_tokens_from_both():
    rng = np.random.default_rng(0)
    group = [tiny.trajectory((range(30), rng.integers(300, size=20))) for _ in range(4)]
    (batch,) = packing.pack(group, Objective(), [128])
    qkv = tuple(jnp.array(rng.normal(size=(1, 128, heads, 16)), float) for heads in (4, 2, 2))

    def masked(ends):
        mask = FusedAttention.over(ends, tiny.one_device(), "gpu").within(batch.positions, 9).mask
        return lambda q, k, v, cache: (jax.nn.dot_product_attention(q, k, v, mask=mask), cache)

    def by_blocks(ends):
        return TreeAttention(ends, block=16).within(batch.positions, 9)

    run = jax.jit(value_and_gradients, static_argnums=0)
    found, expected = (jax.tree.leaves(run(f, batch.ends, qkv)) for f in (by_blocks, masked))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4, rtol=1e-4)


def test_splash_lowers_for_a_tpu():
    fused = functools.partial(FusedAttention.over, mesh=mesh(), platform="tpu")
    traced = jax.jit(value_and_gradients, static_argnums=0).trace(fused, *inputs(jnp.bfloat16))
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("platform", KERNELS)
@pytest.mark.parametrize(("remat", "passes"), [("elementwise", 1), ("full", 2)])
def test_only_full_remat_runs_a_kernel_forward_again(platform, remat, passes, monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    decoder = replace(tiny.DECODER, dtype=jnp.bfloat16, remat=remat)
    params = weights.abstract_params(decoder.architecture, tiny.one_device(), jnp.float32)

    def total(params, ends):
        attend = FusedAttention.over(ends, tiny.one_device(), platform)
        return decoder.apply({"params": params}, ends, ends, attend).sum()

    traced = jax.jit(jax.grad(total)).trace(params, np.ones((1, 128), np.int32))
    target, call, backward = KERNELS[platform]
    functions = traced.lower(lowering_platforms=(target,)).as_text().split("func.func")
    # JAX leaves in a Pallas call whose results nothing reads, and XLA then drops it.
    pattern = rf"(%\w+):\d+ = stablehlo.custom_call @\W?{re.escape(call)}"
    read = [name for text in functions for name in re.findall(pattern, text) if f"{name}#" in text]
    assert len(read) == passes + backward


def test_blocks_need_not_divide_the_length():
    run = jax.jit(value_and_gradients, static_argnums=0)
    kinds = functools.partial(TreeAttention, block=96), TreeAttention
    found, expected = (jax.tree.leaves(run(kind, *inputs(jnp.float32))) for kind in kinds)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4, rtol=1e-4)
