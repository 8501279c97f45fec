"""That the programs lower for a TPU v5e, kernels included. No TPU compiler checks them further."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from grpo_jax.learning import packing
from grpo_jax.learning.logprobs import target_logprobs
from grpo_jax.models import sharding, weights
from grpo_jax.models.architecture import SHAPES
from grpo_jax.models.decoder import Decoder
from grpo_jax.sampling import layout, steps
from grpo_jax.sampling.cache import abstract_cache, by_shard

pytestmark = pytest.mark.slow


@pytest.fixture
def decoder(monkeypatch):
    """Two layers of Qwen3-4B, on a v5e."""
    monkeypatch.setattr(sharding, "platform", lambda mesh: "tpu")
    chip = AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    names = ("data", "fsdp", "tensor")
    mesh = AbstractMesh((1, 1, 1), names, (AxisType.Auto,) * 3, abstract_device=chip)
    architecture = replace(SHAPES["qwen3-4b"], layers=2)
    with jax.sharding.use_abstract_mesh(mesh):
        yield Decoder(architecture, jnp.bfloat16, 2.0, "elementwise", mesh, fused_attention=True)


def weight_shapes(decoder):
    params = weights.abstract_params(decoder.architecture, decoder.mesh, jnp.bfloat16, frozen=True)
    lora = jax.eval_shape(lambda: weights.init_lora(decoder.architecture, 16, jax.random.key(0)))
    return {"params": params, "lora": sharding.abstract(decoder.mesh, lora)}


def kernels_in(function, *shapes):
    exported = jax.export.export(jax.jit(function), platforms=["tpu"])(*shapes)
    return exported.mlir_module().count("@tpu_custom_call")


@pytest.mark.parametrize("decodes", [False, True])
def test_the_sampler_lowers_with_ragged_paged_attention(decoder, decodes):
    mesh, sizes = decoder.mesh, layout.Sizes(32768, 4096, 32, 512, kernel="tpu")
    tiling = (sizes.decode_tilings if decodes else sizes.prefill_tilings)("tpu")[-1]
    load = functools.partial(weights.for_sampling, decoder, mesh)
    held = sharding.abstract(mesh, jax.eval_shape(load, weight_shapes(decoder)))
    pool = sizes.pages, sizes.page_size, "tpu"
    cache = abstract_cache(decoder.architecture, mesh, decoder.dtype, *pool)
    arrays = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_shard(mesh)),
        (
            layout.inputs([[]], tiling, sizes),
            layout.draws([[]], tiling, sizes) if decodes else None,
        ),
    )
    leaves, tree = jax.tree.flatten((held, cache, *arrays))
    settings = steps.Settings(decoder, mesh, "tpu", sizes.page_size)

    def one_pass(*leaves):
        return jax.tree.leaves(steps.forward(settings, tiling, *tree.unflatten(leaves)))

    assert kernels_in(one_pass, *leaves) >= 1


def test_the_gradient_lowers_with_one_forward_and_two_backward_splash_kernels(decoder):
    shapes = weight_shapes(decoder)

    def total(lora, params, batch):
        return target_logprobs(decoder, 1.0, {"params": params, "lora": lora}, batch).sum()

    batch = sharding.abstract(decoder.mesh, packing.empty_batch(4096, 1))
    assert kernels_in(jax.grad(total), shapes["lora"], shapes["params"], batch) == 3
