"""Function calling, on BFCL or cases in its format."""

from ml_collections import ConfigDict

from grpo_jax.recipes.suites import cache_dir, data_path, split_sizes
from grpo_jax.tasks.bfcl_sample import write_sample_cases
from grpo_jax.tasks.function_calling import function_calling_suite
from grpo_jax.tasks.suite import Suite


def build(config: ConfigDict) -> Suite:
    with data_path(config, "a folder of BFCL's files", write_sample_cases) as path:
        return function_calling_suite(
            path, cache_dir=cache_dir(config), seed=config.data.seed, sizes=split_sizes(config)
        )
