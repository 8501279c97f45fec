import gc
import os
import sys
from importlib import metadata
from pathlib import Path

# Every worker and subprocess shares one compilation of each Python file and each JAX program.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.02")
# These halve the time to compile, and a tiny model runs no slower. Only jaxlib 0.10 has the last.
# `scripts/check-wheel` trains with XLA's own settings.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
)
if metadata.version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
# The workers already fill the cores, so a pool of threads would only spin.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import jax
import pytest

from grpo_jax.models import sharding

jax.config.update("jax_num_cpu_devices", 8)
sys.dont_write_bytecode = False
gc.set_threshold(100_000)  # Tracing makes millions of objects, and little garbage.

PUBLIC_DATA = Path(__file__).parents[2] / "shared" / "data"

# Without any optimisation, a program compiles three times as fast and runs eight times as slowly.
# That pays in these tests, which run each program a few times.
UNOPTIMISED = (
    "tests/experiments/test_check_gpu.py",
    "tests/learning/",
    "tests/methods/memento/",
    "tests/methods/rstar2/",
    "tests/methods/sage/",
    "tests/models/test_decoder.py",
    "tests/models/test_fused_attention.py",
    "tests/release/test_runs.py",
    "tests/runs/",
    "tests/sampling/test_engine.py",
)


def pytest_collection_finish():
    gc.freeze()  # The libraries stay, so no collection need visit them again.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_off = item.nodeid.startswith(UNOPTIMISED)
    if jax.config.values["jax_disable_most_optimizations"] and not is_off:
        jax.clear_caches()  # Their keys leave this setting out.
    jax.config.update("jax_disable_most_optimizations", is_off)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_off)


@pytest.fixture(scope="session")
def public_data():
    if not PUBLIC_DATA.is_dir():
        pytest.skip("the public data sets are not beside this checkout")
    return PUBLIC_DATA


@pytest.fixture(scope="session", autouse=True)
def _one_device_by_default():
    """Gives a mesh all eight devices only if a test sizes its data axis or names the devices."""
    make_mesh = sharding.make_mesh

    def smallest(data=-1, fsdp=1, tensor=1, devices=None):
        if data == -1 and devices is None:
            devices = jax.devices()[: fsdp * tensor]
        return make_mesh(data, fsdp, tensor, devices)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharding, "make_mesh", smallest)
        yield
