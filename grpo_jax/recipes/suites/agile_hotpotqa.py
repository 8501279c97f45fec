"""AGILE on HotpotQA."""

from ml_collections import ConfigDict

from grpo_jax.recipes import agile
from grpo_jax.recipes.suites import hotpotqa
from grpo_jax.tasks.suite import Suite


def build(config: ConfigDict) -> Suite:
    agile.check(config)
    return agile.with_advice(config, hotpotqa.build(config))
