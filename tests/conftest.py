from pathlib import Path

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


@pytest.fixture
def one_device(monkeypatch):
    """For whole runs, which are slow on all eight."""
    mesh = sharding.make_mesh(devices=jax.devices()[:1])
    monkeypatch.setattr(sharding, "make_mesh", lambda *_, **__: mesh)


@pytest.fixture
def quick_compiles():
    """For programs that run briefly, and that no other test shares."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
