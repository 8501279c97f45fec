"""Qwen3-4B on Enron mail, on a GPU of 24 GB or more. Set `--config.data.path` to the maildir."""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = base.get_config()
    config.model.update(name="Qwen/Qwen3-4B", context=8192)
    config.data.update(name="enron", num_train=4000, num_validation=64, num_test=208)
    config.data.update(max_hits=10, read_chars=2000)
    config.agent.update(max_turns=8, max_tokens=512, temperature=1.0)
    config.warm_start.demonstrations = 0  # It knows its own tool format.
    config.grpo.update(steps=200, groups_per_step=8, group_size=8)
    config.grpo.min_std = 0.2  # Part credit should not weigh as much as success.
    config.optimizer.learning_rate = 2e-5
    config.eval.every = 30
    config.reuse.queries = 200
    config.system.update(microbatch_tokens=8192, buckets=4, cache_slots=0)
    config.system.update(max_batch=64, prefill_tokens=1024, cache_block=2048)
    return base.variant(config, variant)
