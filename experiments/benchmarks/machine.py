"""Measures what this machine can do, and how much memory this process has needed."""

import resource
import sys
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp

from grpo_jax.training import devices

_QUEUED = 8


def describe() -> str:
    """Returns the number and kind of devices, and JAX's version."""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}, jax {jax.__version__}"


def flops(dtype: str) -> float:
    """Returns the best FLOP/s of a large matrix product, over all the devices."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    # On a GPU, constants would run faster than real weights do.
    x = jax.random.normal(jax.random.key(0), (size, size), devices.dtype(dtype, jax.devices()[0]))
    seconds = _best_seconds(lambda: x @ x)
    return 2 * size**3 / seconds * (1 if jax.default_backend() == "cpu" else jax.device_count())


def bandwidth() -> float:
    """Returns the best bytes a second, read plus written, of a pass over one large array."""
    size = 2**24 if jax.default_backend() == "cpu" else 2**28
    arrays = [jax.random.bits(jax.random.key(0), (size,), jnp.uint32)]

    def copy() -> jax.Array:
        arrays[0] = _inverted(arrays[0])
        return arrays[0]

    return 2 * 4 * size / _best_seconds(copy)


_inverted = jax.jit(jnp.invert, donate_argnums=0)


def _best_seconds(work: Callable[[], jax.Array]) -> float:
    """Returns the least time of a call. Several are queued at once, to hide the host's delay."""

    def several() -> None:
        for _ in range(_QUEUED - 1):
            work()
        work().block_until_ready()

    return min(timeit.repeat(several, number=1, repeat=5)) / _QUEUED


def peak_gb() -> float:
    """Returns the peak of device memory on an accelerator, or of the resident set on a CPU."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
