"""The generated helpdesk."""

from ml_collections import ConfigDict

from grpo_jax.recipes.suites import split_sizes
from grpo_jax.tasks.helpdesk import helpdesk_suite
from grpo_jax.tasks.suite import Suite
from grpo_jax.types import InputError


def build(config: ConfigDict) -> Suite:
    if config.data.path:
        raise InputError("The helpdesk is generated, so it has no use for data.path.")
    return helpdesk_suite(seed=config.data.seed, sizes=split_sizes(config))
