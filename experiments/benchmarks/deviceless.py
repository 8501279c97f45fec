"""Compiles for a GPU that is not here, with XLA's own GPU compiler.

The result has the optimised program and its memory figures, but cannot run. Nothing is autotuned,
and cuDNN's kernels are not built, so their workspace is not counted.

The compiler is JAX's CUDA plugin, with NVIDIA's ptxas and libdevice. The extra `cuda` has them.
Elsewhere, running this module installs them in a folder of their own. They stay off `sys.path`,
where JAX would load the plugin in every process and log an error on a machine with no GPU.
"""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax._src import config as jax_config
from jax._src import xla_bridge
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.lib import xla_client
from jax.experimental import topologies

from grpo_jax.types import InputError

_FOLDER = Path(sys.prefix) / "gpu-compiler"
_CUDNN = (9, 12)


@dataclass(frozen=True)
class Gpu:
    """Holds what the compiler is told of a GPU."""

    name: str
    capability: tuple[int, int]
    memory: int  # The bytes that CUDA reports, of which JAX takes a fraction.
    cores: int
    gb_per_second: int
    l2_mb: int
    shared_kb: int  # The most shared memory that a block may ask for.


GPUS = {
    "t4": Gpu("Tesla T4", (7, 5), 15_600_000_000, 40, 320, 4, 64),
    "l4": Gpu("NVIDIA L4", (8, 9), 23_600_000_000, 58, 300, 48, 99),
    "a100": Gpu("NVIDIA A100 40GB", (8, 0), 42_000_000_000, 108, 1555, 40, 163),
    "h100": Gpu("NVIDIA H100 80GB", (9, 0), 84_900_000_000, 132, 3352, 50, 227),
}


@contextlib.contextmanager
def gpus(name: str, count: int = 1) -> Iterator[list[Any]]:
    """Gives `count` devices of the kind `GPUS[name]`. Lower and compile within this context."""
    if reason := why_unavailable():
        raise InputError(reason)
    jax.devices()  # The real backends start first, so that JAX never tries to start this one.
    if not xla_client.pjrt_plugin_loaded("cuda"):
        xla_bridge.register_plugin("cuda", library_path=str(_plugin()))
    target = _target(GPUS[name])
    topology = topologies.get_topology_desc(
        "", "cuda", target_config=target, topology=f"1x1x{count}"
    )
    version = _CUDNN[0] * 10_000 + _CUDNN[1] * 100
    with (
        # JAX asks the cuDNN library for its version before it traces that attention.
        mock.patch.object(cudnn, "check_cudnn_version", return_value=version),
        jax_config.enable_compilation_cache(False),  # These programs cannot be loaded back.
    ):
        yield topology.devices


def compiled(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Returns the optimised program. Its machine code never runs, so that is built hastily."""
    options: dict[str, Any] = {
        "xla_backend_optimization_level": 0,
        "xla_gpu_disable_gpuasm_optimizations": True,
    }
    if toolkit := _toolkit():
        options["xla_gpu_cuda_data_dir"] = str(toolkit)
    return lowered.compile(options)


def why_unavailable() -> str:
    """Returns what is missing and how to get it, or "" if the compiler is here."""
    if sys.platform != "linux":
        return "XLA's GPU compiler runs only on Linux."
    if _plugin():
        return ""
    return (
        f"XLA's GPU compiler for jax {jax.__version__} is not installed. Install it (165 MB) with: "
        f"{sys.executable} -m grpo_jax.experiments.benchmarks.deviceless"
    )


def install() -> None:
    """Installs the compiler that matches JAX's version, unless it is here already."""
    if not _plugin():
        wheels = [f"jax-cuda13-pjrt=={metadata.version('jaxlib')}", "nvidia-cuda-nvcc-cu12"]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "--no-deps", "--upgrade", f"--target={_FOLDER}", *wheels], check=True)


def _plugin() -> Path | None:
    """Returns the plugin's library. One from another version of JAX is passed over."""
    for folder in _folders():
        for wheel in folder.glob(f"jax_cuda*_pjrt-{metadata.version('jaxlib')}.dist-info"):
            cuda = wheel.name.split("_")[1]
            return folder / "jax_plugins" / f"xla_{cuda}" / "xla_cuda_plugin.so"
    return None


def _toolkit() -> Path | None:
    """Returns the folder with pip's ptxas. Without one, XLA looks for the system's."""
    found = (file for folder in _folders() for file in folder.glob("nvidia/*/bin/ptxas"))
    return next((file.parents[1] for file in found), None)


def _folders() -> list[Path]:
    return [*map(Path, sys.path), _FOLDER]


def _target(gpu: Gpu) -> str:
    """Returns XLA's `GpuTargetConfigProto` for a GPU, as text."""
    major, minor = gpu.capability
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    limits = {
        "core_count": gpu.cores,
        "fpus_per_core": 128 if gpu.capability > (8, 0) else 64,
        "clock_rate_ghz": 1.6,
        "device_memory_size": gpu.memory,
        "memory_bandwidth": gpu.gb_per_second * 10**9,
        "l2_cache_size": gpu.l2_mb * 2**20,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": gpu.shared_kb * 1024,
        "shared_memory_per_core": (gpu.shared_kb + 1) * 1024,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.name}"
        runtime_version {{ major: 13 }}
        dnn_version_info {{ major: {_CUDNN[0]} minor: {_CUDNN[1]} }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
            {" ".join(f"{name}: {value}" for name, value in limits.items())}
        }}"""


if __name__ == "__main__":
    install()
