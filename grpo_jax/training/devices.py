"""Chooses the dtype and the attention kernels for a device, and says how much memory it has.

    device                  dtype     learner   sampler
    CPU                     float32   blocks    xla
    GPU before Ampere (T4)  float32   blocks    xla
    later GPU               bfloat16  cuDNN     cudnn
    TPU                     bfloat16  Splash    tpu

A T4 has no bfloat16 arithmetic: XLA widens each weight to float32 for each product, which saves
memory but moves 2.5 times the bytes. Its float16 is fast, but has too small a range for unscaled
gradients. So it computes in float32.

Every choice reads the device that it is given and never the default backend, so that it also holds
when compiling for a device that is not here.
"""

import functools
import logging
import os
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh

from grpo_jax.models import sharding
from grpo_jax.models.architecture import Architecture
from grpo_jax.sampling import layout
from grpo_jax.sampling.cache import PagedAttention, abstract_cache
from grpo_jax.sampling.reads import Inputs, Tiling
from grpo_jax.sampling.scheduler import Row
from grpo_jax.types import InputError

_AMPERE = 8.0
# JAX takes only 75% of a GPU unless told otherwise. The rest is for CUDA's own context and kernels.
_GPU_FRACTION = 0.9
_FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
# The sizes at which cuDNN is checked. With this many rows, decoding has tiles of every width.
_SIZES = layout.Sizes(2048, 256, max_batch=128, prefill_tokens=128, draft_tokens=0, kernel="cudnn")
_MAX_ERROR = 0.03  # Relative to the output's norm. bfloat16's rounding gives about 0.005.

_log = logging.getLogger(__name__)


def of(mesh: Mesh) -> Any:
    """Returns one of a mesh's devices, which are all of a kind."""
    return mesh.devices.flat[0]


def has_bfloat16(device: Any) -> bool:
    """Returns whether the device multiplies bfloat16 matrices without widening them."""
    if device.platform != "gpu":
        return device.platform == "tpu"
    capability = _cuda_capability(device)
    return capability is None or capability >= _AMPERE


def dtype(setting: str, device: Any) -> Any:
    """Returns the dtype that a setting such as `model.dtype` means on this device."""
    if setting == "auto":
        setting = "bfloat16" if has_bfloat16(device) else "float32"
    return jnp.dtype(setting)


def fuses_attention(setting: str, device: Any, dtype: Any, architecture: Architecture) -> bool:
    """Returns whether the learner uses a fused kernel, given `system.attention`."""
    if device.platform != "gpu":
        return setting == "fused" or (setting == "auto" and device.platform == "tpu")
    has_kernel = _has_cudnn_attention(device, dtype, architecture)
    if setting == "fused" and not has_kernel:
        raise InputError(
            f"system.attention=fused needs an Ampere or later GPU, bfloat16, and heads of at most "
            f"128 features. This is a {device.device_kind} in {dtype}, with heads of "
            f"{architecture.head_size}. Set system.attention=auto."
        )
    return has_kernel and setting != "blocks"


def sampler_kernel(setting: str, device: Any, dtype: Any, architecture: Architecture) -> str:
    """Returns the sampler's kernel, "cudnn", "tpu" or "xla", given `system.attention`."""
    if setting == "blocks":
        return "xla"
    fills_tiles = architecture.head_size % 128 == 0 and architecture.kv_heads.bit_count() == 1
    if device.platform == "tpu" and fills_tiles:  # Its kernel takes no other shapes.
        return "tpu"
    if not _has_cudnn_attention(device, dtype, architecture):
        return "xla"
    here = jax.local_devices()[0]  # A GPU that is only compiled for cannot be tried.
    return "cudnn" if here.platform != "gpu" or cudnn_is_right(architecture, here) else "xla"


@functools.cache
def cudnn_is_right(architecture: Architecture, device: Any) -> bool:
    """Returns whether cuDNN's paged attention runs, and agrees with XLA in decoding and prefill.

    JAX has no public form of that kernel, and what cuDNN supports differs by version and by GPU.
    """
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


def claim_gpu_memory() -> None:
    """Lets JAX take 90% of each GPU, unless the user chose a share or JAX has already started."""
    if not any(map(os.environ.get, _FRACTION_VARIABLES)):
        os.environ[_FRACTION_VARIABLES[0]] = str(_GPU_FRACTION)


def gpu_fraction() -> float:
    """Returns the share of a GPU's memory that a run started from this environment would have."""
    return float(next(filter(None, map(os.environ.get, _FRACTION_VARIABLES)), _GPU_FRACTION))


def memory() -> int:
    """Returns the bytes that JAX may use on a device here. Free bytes would vary between hosts."""
    stats = jax.local_devices()[0].memory_stats()
    if stats:
        return stats["bytes_limit"]
    return psutil.virtual_memory().total // jax.local_device_count()


def _cuda_capability(device: Any) -> float | None:
    """Returns an NVIDIA GPU's compute capability, or None for any other device."""
    text = str(getattr(device, "compute_capability", ""))  # AMD's read like "gfx942".
    return float(text) if text[:1].isdigit() else None


def _has_cudnn_attention(device: Any, dtype: Any, architecture: Architecture) -> bool:
    is_ampere = (_cuda_capability(device) or 0) >= _AMPERE
    head_fits = architecture.head_size <= 128 and architecture.head_size % 8 == 0
    return is_ampere and dtype == jnp.bfloat16 and head_fits
