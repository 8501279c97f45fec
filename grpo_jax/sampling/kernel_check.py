"""Checks cuDNN's paged attention against plain XLA on this machine's GPU, before a run uses it.

JAX has no public form of that kernel, and what cuDNN supports differs by version and by GPU.
"""

import functools
import logging
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from grpo_jax.models import sharding
from grpo_jax.models.architecture import Architecture
from grpo_jax.sampling import layout
from grpo_jax.sampling.cache import PagedAttention, abstract_cache
from grpo_jax.sampling.reads import Inputs, Tiling
from grpo_jax.sampling.scheduler import Row

# With this many rows, decoding has tiles of every width.
_SIZES = layout.Sizes(2048, 256, max_batch=128, prefill_tokens=128, draft_tokens=0, kernel="cudnn")
_MAX_ERROR = 0.03  # Relative to the output's norm. bfloat16's rounding gives about 0.005.

_log = logging.getLogger(__name__)


@functools.cache
def cudnn_is_right(architecture: Architecture, device: Any) -> bool:
    """Returns whether the kernel runs, and agrees with XLA in a pass of decoding and of prefill."""
    size = _SIZES.page_size
    # All rows share ten pages, each group of 12 one more, and each row has one of its own.
    tables = [[*range(1, 11), 11 + i // 12, 20 + i] for i in range(100)]
    rows = [Row([], "", table, 11 * size + i % size) for i, table in enumerate(tables)]
    passes = [
        (_SIZES.decode_tilings("gpu")[-1], [layout.Run(row, row.cached, [0]) for row in rows]),
        (_SIZES.prefill_tilings("gpu")[-1], [layout.Run(rows[0], 40, [0] * 100)]),
    ]
    try:
        for tiling, runs in passes:
            inputs = layout.inputs([layout.place(runs, tiling, _SIZES)], tiling, _SIZES)
            if not (error := float(_error(architecture, device, tiling, inputs))) < _MAX_ERROR:
                raise ValueError(f"its result is off by {error:.0%}")
    except Exception as reason:  # JAX, XLA and cuDNN each have errors of their own.
        _log.warning("Sampling without cuDNN's paged attention, which is slower: %s", reason)
        return False
    return True


def _error(arch: Architecture, device: Any, tiling: Tiling, inputs: Inputs) -> jax.Array:
    """Returns the relative difference between the two kernels' outputs, on random numbers."""
    mesh, dtype, size = sharding.make_mesh(devices=[device]), jnp.bfloat16, _SIZES.page_size
    pool = abstract_cache(arch, mesh, dtype, _SIZES.pages, size, "cudnn")[0][0].shape
    new = [(1, tiling.tokens, n, arch.head_size) for n in (arch.heads, *[arch.kv_heads] * 2)]
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in (*new, pool, pool)]

    def compare(inputs: Inputs, q: Any, k: Any, v: Any, *cache: Any) -> jax.Array:
        fused, plain = (
            PagedAttention.over(inputs, mesh, kernel, tiles, size, dtype)(q, k, v, cache)[0]
            for kernel, tiles in (("cudnn", tiling), ("xla", replace(tiling, wider=None)))
        )
        # Padding has no right answer, but a NaN there would spread through the cache.
        real = (inputs.rows >= 0)[..., None, None].astype(jnp.float32)
        return jnp.linalg.norm((fused - plain) * real) / jnp.linalg.norm(plain * real)

    return jax.jit(compare)(*jax.device_put((inputs, *arrays), sharding.place(mesh)))
