import pytest

from grpo_jax.experiments.benchmarks import deviceless


@pytest.fixture(scope="session")
def gpu_compiler():
    if reason := deviceless.why_unavailable():
        pytest.skip(reason)
