import os
from importlib import metadata
from pathlib import Path

# One compilation cache for every worker and subprocess. JAX reads these when it is imported.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.02")
# Tiny models spend their time compiling, which these flags cut to a quarter. Only jaxlib 0.10 has
# the second. `scripts/check-wheel` trains with XLA's own settings.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if metadata.version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import jax
import pytest

from grpo_jax.models import sharding

jax.config.update("jax_num_cpu_devices", 8)

PUBLIC_DATA = Path(__file__).parents[2] / "shared" / "data"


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
