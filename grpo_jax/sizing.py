"""How many cache slots, and how long a microbatch, a device has memory for."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jax.sharding import Mesh

from grpo_jax.models import sharding
from grpo_jax.models.decoder import Decoder
from grpo_jax.sampling.cache import abstract_cache

_USABLE = 0.6  # Of what the weights leave free; the rest is for temporaries and fragmentation.


def device_memory() -> int:
    """Bytes in all, not bytes free, so that every host and every restart sizes things alike."""
    stats = jax.local_devices()[0].memory_stats()
    return (
        stats["bytes_limit"] if stats else psutil.virtual_memory().total // jax.local_device_count()
    )


def bytes_per_device(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def cache_slots(decoder: Decoder, mesh: Mesh, block: int, free_bytes: int) -> int:
    one_block = abstract_cache(decoder.architecture, mesh, decoder.dtype, block)
    return max(0, int(_USABLE * free_bytes / bytes_per_device(one_block))) * block


def microbatch_tokens(decoder: Decoder, mesh: Mesh, free_bytes: int) -> int:
    """For one row: each layer keeps its input, and what `decoder.remat` says of its outputs."""
    arch = decoder.architecture
    outputs = 2 * (arch.heads + arch.kv_heads) * arch.head_size + 2 * arch.mlp_width + arch.width
    outputs = outputs * jnp.dtype(decoder.dtype).itemsize // sharding.count(mesh, "tensor")
    kept = 4 * arch.width + (0 if decoder.remat == "full" else outputs)
    return max(0, int(_USABLE * free_bytes / (arch.layers * kept + 4 * outputs)))


def buckets(largest: int, count: int, granule: int = 128) -> list[int]:
    """Up to `count` evenly spaced sizes, each a whole number of granules."""
    return sorted({math.ceil(largest * (i + 1) / count / granule) * granule for i in range(count)})
