"""AGILE on ProductQA."""

from ml_collections import ConfigDict

from grpo_jax.recipes import agile
from grpo_jax.recipes.suites import cache_dir, data_path, split_sizes
from grpo_jax.tasks.productqa import productqa_suite
from grpo_jax.tasks.productqa_sample import write_sample_shop
from grpo_jax.tasks.suite import Suite


def build(config: ConfigDict) -> Suite:
    agile.check(config)
    with data_path(config, "ProductQA: the folder with train and test", write_sample_shop) as path:
        suite = productqa_suite(
            path,
            cache_dir=cache_dir(config),
            seed=config.data.seed,
            sizes=split_sizes(config),
            product_run=config.agile.product_run,
            product_chars=config.agile.product_chars,
            max_rows=config.data.max_rows,
            seconds=config.data.tool_seconds,
        )
    return agile.with_advice(config, suite)
