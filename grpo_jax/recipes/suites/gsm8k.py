"""Word problems, with the Python sandbox."""

from ml_collections import ConfigDict

from grpo_jax.recipes.sandbox import build_sandbox
from grpo_jax.recipes.suites import cache_dir, data_path, split_sizes
from grpo_jax.tasks.gsm8k import INSTRUCTIONS, gsm8k_suite
from grpo_jax.tasks.gsm8k_sample import write_sample_problems
from grpo_jax.tasks.suite import Suite
from grpo_jax.tools.python import PythonEnvironment


def build(config: ConfigDict) -> Suite:
    with data_path(config, "GSM8K: a folder or a file", write_sample_problems) as path:
        return gsm8k_suite(
            path,
            PythonEnvironment(build_sandbox(config), INSTRUCTIONS),
            cache_dir=cache_dir(config),
            max_steps=config.data.max_steps,
            sizes=split_sizes(config),
            seed=config.data.seed,
        )
