"""OpenPipe's ART-E questions, for evaluating an `enron` run."""

from ml_collections import ConfigDict

from grpo_jax.recipes.suites import cache_dir
from grpo_jax.tasks.art_e import art_e_suite
from grpo_jax.tasks.suite import Suite


def build(config: ConfigDict) -> Suite:
    limits = {"max_hits": config.data.max_hits, "read_chars": config.data.read_chars}
    return art_e_suite(config.data.path, cache_dir=cache_dir(config), **limits)
