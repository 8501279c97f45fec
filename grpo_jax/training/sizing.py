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
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import ConfigDict

from grpo_jax.learning.logprobs import MAX_FUSED, chunk_size
from grpo_jax.models import sharding, weights
from grpo_jax.models.architecture import Architecture
from grpo_jax.models.decoder import Decoder, Weights
from grpo_jax.sampling.cache import MAX_GATHERED, abstract_cache
from grpo_jax.sampling.layout import Sizes
from grpo_jax.sampling.reads import Tiling
from grpo_jax.training import devices, hosts

GRANULE = 128  # Microbatches come in whole numbers of this many tokens.

# The share of free memory to plan for. An accelerator's allocator needs slack against
# fragmentation, and a CPU's memory also holds Python, the data and the tools.
_USABLE, _USABLE_ON_CPU = 0.9, 0.6
_XLA_SHARE = 0.8  # Past this share of a whole GPU, XLA warns and recomputes to shrink a program.
_JUDGE_BATCH = 16


def room(
    config: ConfigDict, decoder: Decoder, frozen: Weights, trainable: Weights, memory: int
) -> tuple[Sizes, int]:
    """Returns the sampler's sizes and a microbatch's tokens, up to those that the config asks for.

    They fit in `memory` bytes on each device of `decoder.mesh`.
    """
    assert decoder.mesh is not None
    system, context, local = config.system, config.model.context, hosts.local_mesh(decoder.mesh)
    usable = _USABLE_ON_CPU if sharding.platform(local) == "cpu" else _USABLE
    resident = resident_bytes(config, decoder.mesh, frozen, trainable)
    free, stale = usable * (memory - resident), config.grpo.staleness

    def sizes(slots: int) -> Sizes:
        return _sampler_sizes(system, decoder, local, slots, context, system.max_batch)

    copied = bytes_per_device(sharding.abstract(local, trainable), decoder.dtype)
    copied *= 3 if frozen else 1  # An adapter's B's are joined with zeros between them.

    def sampling(slots: int) -> int:
        return copied + _sampler_bytes(decoder, local, sizes(slots))

    def updating(tokens: int) -> int:
        return bytes_per_device(trainable) + gradient_bytes(decoder, trainable, tokens)

    wanted = max(system.microbatch_tokens, context)
    tokens = _most(updating, free - stale * sampling(context), wanted, GRANULE)
    wanted = system.cache_slots or system.max_batch * context
    for_sampler = min(free / 2, free - updating(tokens)) if stale else free
    if sharding.platform(local) == "gpu":
        for_sampler = min(for_sampler, _XLA_SHARE * memory / devices.gpu_fraction() - resident)
    return sizes(_most(sampling, for_sampler, wanted, GRANULE)), tokens


def resident_bytes(config: ConfigDict, mesh: Mesh, frozen: Weights, trainable: Weights) -> int:
    """Returns the bytes on each device that are held throughout a run."""
    local = hosts.local_mesh(mesh)
    copies = 3 + bool(config.grpo.kl) + config.grpo.staleness  # The last is the older version.
    total = bytes_per_device(frozen) + copies * bytes_per_device(trainable)
    if any(local.shape[axis] < mesh.shape[axis] for axis in ("fsdp", "tensor")):
        # Each host gathers the frozen weights, to sample by itself.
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
    dtype = devices.dtype(settings.dtype or config.model.dtype, devices.of(mesh))
    decoder = Decoder(weights.architecture_of(settings.model), dtype)
    context = min(settings.context, decoder.architecture.context)
    return decoder, _sampler_sizes(config.system, decoder, mesh, 2 * context, context, _JUDGE_BATCH)


def gradient_bytes(decoder: Decoder, trainable: Weights, tokens: int) -> int:
    """Returns a bound on the temporaries of the gradient, for `tokens` in each row."""
    arch, mesh, itemsize = decoder.architecture, decoder.mesh, jnp.dtype(decoder.dtype).itemsize
    assert mesh is not None
    tensor, is_gathered = sharding.count(mesh, "tensor"), sharding.count(mesh, "fsdp") > 1
    # Each layer keeps its input and, unless it is all recomputed, its projections' outputs.
    kept = 4 * arch.width + (0 if decoder.remat == "full" else itemsize * _projected(arch, mesh))
    total = tokens * (arch.layers * kept + _layer_bytes(decoder, mesh))
    total += 8 * min(tokens, chunk_size(decoder.platform)) * arch.vocab_size  # Logits and softmax.
    if decoder.fused_attention:  # The mask, and the bias that cuDNN makes of it.
        total += 3 * min(tokens, MAX_FUSED) ** 2
    table = arch.vocab_size * arch.width // tensor
    if "params" in trainable:  # The table in the decoder's dtype, and its gradient before a split.
        total += table * (itemsize + 4 * is_gathered)
    elif is_gathered:
        total += table * itemsize
    return total + bytes_per_device(trainable) + _weight_copies(decoder, mesh)


def pass_bytes(decoder: Decoder, mesh: Mesh, sizes: Sizes) -> int:
    """Returns a bound on the temporaries of the sampler's largest pass."""
    arch, platform = decoder.architecture, sharding.platform(mesh)
    shards = sharding.count(mesh, "fsdp")  # A device projects the tokens of all of these.

    def layer(tiling: Tiling) -> int:
        slots = tiling.reads * sizes.page_size
        total = shards * tiling.tokens * _layer_bytes(decoder, mesh)
        if sizes.kernel == "cudnn":  # The bias, once for each head of a group.
            listed = sum(each.reads for each in tiling.nested) * sizes.page_size
            total += 2 * tiling.tokens * listed * (1 + arch.heads // arch.kv_heads)
        elif sizes.kernel == "xla":  # The mask, and a piece's keys, values, scores and softmax.
            each_tile = 8 * (arch.kv_heads * arch.head_size + tiling.tile * arch.heads)
            gathered = tiling.tokens // tiling.tile * slots // tiling.pieces
            if tiling.pieces == 1:
                gathered = min(gathered, max(slots, MAX_GATHERED))
            total += tiling.tokens * slots + gathered * each_tile
        return total

    decode = sizes.decode_tilings(platform)[-1]
    logits = 8 * shards * decode.tokens * arch.vocab_size
    largest = max(layer(sizes.prefill_tilings(platform)[-1]), layer(decode) + logits)
    return largest + _weight_copies(decoder, mesh)


def bytes_per_device(tree: Any, dtype: Any = None) -> int:
    """Returns the bytes that sharded arrays or shapes take on one device, in `dtype` if given."""
    return sum(
        math.prod(x.sharding.shard_shape(x.shape)) * jnp.dtype(dtype or x.dtype).itemsize
        for x in jax.tree.leaves(tree)
    )


def _sampler_bytes(decoder: Decoder, mesh: Mesh, sizes: Sizes) -> int:
    """Returns the bytes of a sampler's cache and temporaries."""
    pool = sizes.pages, sizes.page_size, sizes.kernel
    layer, *_ = abstract_cache(decoder.architecture, mesh, decoder.dtype, *pool)
    return decoder.architecture.layers * bytes_per_device(layer) + pass_bytes(decoder, mesh, sizes)


def _sampler_sizes(
    system: ConfigDict, decoder: Decoder, mesh: Mesh, slots: int, context: int, max_batch: int
) -> Sizes:
    device, dtype = devices.of(mesh), decoder.dtype
    return Sizes(
        slots,
        context,
        max_batch,
        system.prefill_tokens,
        draft_tokens=system.draft_tokens,
        kernel=devices.sampler_kernel(system.attention, device, dtype, decoder.architecture),
        block=system.cache_block,
    )


def _layer_bytes(decoder: Decoder, mesh: Mesh) -> int:
    """Returns the temporaries of the layer that is being computed, for each token."""
    arch = decoder.architecture
    return 3 * jnp.dtype(decoder.dtype).itemsize * _projected(arch, mesh) + 16 * arch.width


def _weight_copies(decoder: Decoder, mesh: Mesh) -> int:
    """Returns the bytes of the weights that a program fetches or widens while it uses them."""
    arch, itemsize = decoder.architecture, jnp.dtype(decoder.dtype).itemsize
    layer = arch.width * (_projected(arch, mesh) + arch.mlp_width)
    is_widened = itemsize < 4 and not devices.has_bfloat16(devices.of(mesh))
    return layer * itemsize + is_widened * 4 * (layer + arch.vocab_size * arch.width)


def _projected(arch: Architecture, mesh: Mesh) -> int:
    """Returns one device's features for each token in a layer's projections and attention."""
    split = 2 * (arch.heads + arch.kv_heads) * arch.head_size + 2 * arch.mlp_width
    return split // sharding.count(mesh, "tensor") + arch.width


def _most(cost: Callable[[int], int], budget: float, wanted: int, step: int) -> int:
    """Returns the largest multiple of `step` within `budget`, up to `wanted` rounded up, or 0."""
    return step * bisect.bisect_right(range(step, wanted + step, step), budget, key=cost)
