"""HotpotQA's questions, with a search over its pages."""

from ml_collections import ConfigDict

from grpo_jax.recipes.suites import cache_dir, data_path, split_sizes
from grpo_jax.tasks.hotpotqa import hotpotqa_suite
from grpo_jax.tasks.hotpotqa_sample import write_sample_questions
from grpo_jax.tasks.suite import Suite


def build(config: ConfigDict) -> Suite:
    with data_path(config, "HotpotQA: a file or a folder", write_sample_questions) as path:
        return hotpotqa_suite(
            path,
            cache_dir=cache_dir(config),
            seed=config.data.seed,
            sizes=split_sizes(config),
            max_hits=config.data.max_hits,
            read_chars=config.data.read_chars,
        )
