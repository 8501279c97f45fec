"""Divides a device's memory between the weights, the KV cache and the learner's microbatch.

The sampler and the learner take turns, so each may use all that the resident arrays leave:

    resident  frozen weights + trained weights + Adam's moments + the KL's reference + a local judge
    sampling  the sampler's copy of the trained weights + its cache + one pass's temporaries
    updating  the summed gradient + one microbatch's temporaries

With `grpo.staleness=1` they overlap. Two samplers must fit together, and so must one and an update.

The temporaries are formulas, since compiling to find a size would take minutes. They are upper
bounds on the figures of XLA's GPU compiler, which tests/compiled checks.
"""

import bisect
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import ConfigDict

from grpo_jax.models import sharding, weights
from grpo_jax.models.decoder import Architecture, Decoder, Weights
from grpo_jax.sampling.layout import Sizes
from grpo_jax.training import devices, hosts

GRANULE = 128  # Microbatches come in whole numbers of this many tokens.

# The share of free memory to plan for. An accelerator's allocator needs slack against
# fragmentation, and a CPU's memory also holds Python, the data and the tools.
_USABLE, _USABLE_ON_CPU = 0.9, 0.6
_JUDGE_BATCH = 16


@dataclass(frozen=True)
class Room:
    """Holds the sizes that memory allows, up to those that the config asks for."""

    sampler: Sizes
    microbatch_tokens: int

    @property
    def context(self) -> int:
        """Returns the length of the longest conversation that can be sampled and learnt from."""
        return min(self.sampler.cache_slots, self.microbatch_tokens)


def room(
    config: ConfigDict, decoder: Decoder, frozen: Weights, trainable: Weights, memory: int
) -> Room:
    """Returns the sizes that fit in `memory` bytes on each device of `decoder.mesh`."""
    assert decoder.mesh is not None
    system, context, local = config.system, config.model.context, hosts.local_mesh(decoder.mesh)
    usable = _USABLE_ON_CPU if _device(local).platform == "cpu" else _USABLE
    free = usable * (memory - resident_bytes(config, decoder.mesh, frozen, trainable))
    stale = config.grpo.staleness

    def sizes(slots: int) -> Sizes:
        return _sampler_sizes(system, decoder, local, slots, context, system.max_batch)

    copied = bytes_per_device(sharding.abstract(local, trainable), decoder.dtype)

    def sampling(slots: int) -> int:
        return copied + _sampler_bytes(decoder, local, sizes(slots))

    def updating(tokens: int) -> int:
        return bytes_per_device(trainable) + gradient_bytes(decoder, trainable, tokens)

    wanted = max(system.microbatch_tokens, context)
    tokens = _most(updating, free - stale * sampling(context), wanted, GRANULE)
    wanted = system.cache_slots or system.max_batch * context
    for_sampler = min(free / 2, free - updating(tokens)) if stale else free
    return Room(sizes(_most(sampling, for_sampler, wanted, GRANULE)), tokens)


def resident_bytes(config: ConfigDict, mesh: Mesh, frozen: Weights, trainable: Weights) -> int:
    """Returns the bytes on each device that are held throughout a run."""
    local = hosts.local_mesh(mesh)
    copies = 3 + bool(config.grpo.kl) + config.grpo.staleness  # The last is the older version.
    total = bytes_per_device(frozen) + copies * bytes_per_device(trainable)
    if local.size < mesh.size:  # Each host gathers the frozen weights, to sample by itself.
        total += bytes_per_device(sharding.abstract(local, frozen))
    return total + judge_bytes(config, local)


def judge_bytes(config: ConfigDict, mesh: Mesh) -> int:
    """Returns the bytes that a local judge takes on each device, or 0 if there is none."""
    if not config.reward.weights.ruler or config.reward.judge.base_url:
        return 0
    decoder, sizes = judge(config, mesh)
    params = weights.abstract_params(decoder.architecture, mesh, decoder.dtype, frozen=True)
    return bytes_per_device(params) + _sampler_bytes(decoder, mesh, sizes)


def judge(config: ConfigDict, mesh: Mesh) -> tuple[Decoder, Sizes]:
    """Returns the local judge's decoder, and its sampler's sizes."""
    settings = config.reward.judge
    dtype = devices.dtype(settings.dtype or config.model.dtype, _device(mesh))
    decoder = Decoder(weights.architecture_of(settings.model), dtype)
    context = min(settings.context, decoder.architecture.context)
    return decoder, _sampler_sizes(config.system, decoder, mesh, 2 * context, context, _JUDGE_BATCH)


def gradient_bytes(decoder: Decoder, trainable: Weights, tokens: int) -> int:
    """Returns a bound on the temporaries of the gradient, for `tokens` in each row."""
    arch, mesh, itemsize = decoder.architecture, decoder.mesh, jnp.dtype(decoder.dtype).itemsize
    assert mesh is not None
    outputs = _projected(arch) // sharding.count(mesh, "tensor")
    # Each layer keeps its input and, unless it is all recomputed, its projections' outputs.
    kept = 4 * arch.width + (0 if decoder.remat == "full" else outputs * itemsize)
    total = tokens * (arch.layers * kept + 4 * itemsize * outputs)
    total += 10 * min(tokens, 1024 if _device(mesh).platform != "cpu" else 128) * arch.vocab_size
    if decoder.fused_attention:  # The mask, and the bias that cuDNN makes of it.
        total += 3 * tokens**2
    return total + bytes_per_device(trainable) + _weight_copies(decoder, mesh)


def pass_bytes(decoder: Decoder, mesh: Mesh, sizes: Sizes) -> int:
    """Returns a bound on the temporaries of the sampler's largest pass."""
    arch = decoder.architecture
    activations = 16 * sizes.prefill_tokens * _projected(arch)
    return activations + 16 * sizes.max_batch * arch.vocab_size + _weight_copies(decoder, mesh)


def bytes_per_device(tree: Any, dtype: Any = None) -> int:
    """Returns the bytes that sharded arrays or shapes take on one device, in `dtype` if given."""
    return sum(
        math.prod(x.sharding.shard_shape(x.shape)) * jnp.dtype(dtype or x.dtype).itemsize
        for x in jax.tree.leaves(tree)
    )


def _sampler_bytes(decoder: Decoder, mesh: Mesh, sizes: Sizes) -> int:
    """Returns the bytes of a sampler's cache and temporaries."""
    arch, tensor = decoder.architecture, sharding.count(mesh, "tensor")
    heads = arch.kv_heads // tensor if arch.kv_heads % tensor == 0 else arch.kv_heads
    slot = 2 * arch.layers * heads * arch.head_size * jnp.dtype(decoder.dtype).itemsize
    return sizes.cache_slots * slot + pass_bytes(decoder, mesh, sizes)


def _sampler_sizes(
    system: ConfigDict, decoder: Decoder, mesh: Mesh, slots: int, context: int, max_batch: int
) -> Sizes:
    return Sizes(
        slots,
        context,
        max_batch,
        system.prefill_tokens,
        draft_tokens=system.draft_tokens,
        kernel=devices.sampler_kernel(_device(mesh), decoder.dtype, decoder.architecture),
        block=system.cache_block,
    )


def _weight_copies(decoder: Decoder, mesh: Mesh) -> int:
    """Returns the bytes of the weights that a program holds in another form while it uses them."""
    arch, itemsize = decoder.architecture, jnp.dtype(decoder.dtype).itemsize
    layer = arch.width * (_projected(arch) + arch.mlp_width)
    total = layer * itemsize
    if itemsize == 2 and not devices.has_bfloat16(_device(mesh)):
        total += 4 * (layer + arch.vocab_size * arch.width)
    return total


def _projected(arch: Architecture) -> int:
    """Returns the number of features that a layer's projections and attention give each token."""
    return 2 * (arch.heads + arch.kv_heads) * arch.head_size + 2 * arch.mlp_width + arch.width


def _most(cost: Any, budget: float, wanted: int, step: int) -> int:
    """Returns the largest multiple of `step` within `budget`, up to `wanted` rounded up, or 0."""
    return step * bisect.bisect_right(range(step, wanted + step, step), budget, key=cost)


def _device(mesh: Mesh) -> Any:
    return mesh.devices.flat[0]
