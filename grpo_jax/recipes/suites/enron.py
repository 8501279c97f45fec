"""Questions about real mail."""

from ml_collections import ConfigDict

from grpo_jax.recipes.suites import cache_dir, data_path, split_sizes
from grpo_jax.tasks.enron import enron_suite
from grpo_jax.tasks.mail_sample import write_sample_maildir
from grpo_jax.tasks.suite import Suite


def build(config: ConfigDict) -> Suite:
    limits = {"max_hits": config.data.max_hits, "read_chars": config.data.read_chars}
    what = "the Enron maildir: a folder or an archive"
    with data_path(config, what, write_sample_maildir) as path:
        return enron_suite(
            path,
            cache_dir=cache_dir(config),
            seed=config.data.seed,
            sizes=split_sizes(config),
            **limits,
        )
