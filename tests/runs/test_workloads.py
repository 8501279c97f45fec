"""Each environment goes through the one training loop."""

import asyncio

import pytest

from grpo_jax import api
from grpo_jax.reporting.metrics import read_metrics
from tests import tiny


@pytest.mark.parametrize(
    "name",
    ["enron_web", "incidents", "sql", "function_calling", "hotpotqa"],
)
@pytest.mark.slow
def test_a_smoke_run_trains_and_is_tested(name, tmp_path):
    summary = asyncio.run(api.train(api.load_config(f"{name}:smoke", tiny.BRIEF_RUN), tmp_path))
    assert summary["eval"]["warm_start"]["n"] == summary["eval"]["final"]["n"] == 4
    (step,) = read_metrics(tmp_path)
    assert step["groups"] == 2 and "reward/verifier" in step
