"""Measures what this machine can do, and how much memory this process has needed."""

import resource
import sys
import timeit

import jax
import jax.numpy as jnp


def describe() -> str:
    """Returns the number and kind of devices, and JAX's version."""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}, jax {jax.__version__}"


def flops(dtype: str) -> float:
    """Returns the best FLOP/s of a large matrix product, over all the devices."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    x = jnp.ones((size, size), dtype)
    seconds = min(timeit.repeat(lambda: (x @ x).block_until_ready(), number=1, repeat=30))
    return 2 * size**3 / seconds * (1 if jax.default_backend() == "cpu" else jax.device_count())


def peak_gb() -> float:
    """Returns the peak of device memory on an accelerator, or of the resident set on a CPU."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
