"""AGILE on MedMCQA."""

from ml_collections import ConfigDict

from grpo_jax.recipes import agile
from grpo_jax.recipes.suites import cache_dir, data_path, split_sizes
from grpo_jax.tasks.medmcqa import medmcqa_suite, write_sample_exam
from grpo_jax.tasks.suite import Suite


def build(config: ConfigDict) -> Suite:
    agile.check(config)
    with data_path(config, "MedMCQA: a file or a folder", write_sample_exam) as path:
        suite = medmcqa_suite(
            path, cache_dir=cache_dir(config), seed=config.data.seed, sizes=split_sizes(config)
        )
    return agile.with_advice(config, suite)
