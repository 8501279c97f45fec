"""Qwen3-4B on Enron mail, on one TPU v5e chip. Set `--config.data.path` to the CMU maildir."""

from ml_collections import ConfigDict

from grpo_jax.configs import base, qwen3_t4


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = qwen3_t4.get_config()  # The two have the same 16 GB, but a v5e has bfloat16.
    config.model.name = "Qwen/Qwen3-4B"
    config.system.draft_tokens = base.get_config().system.draft_tokens
    return base.variant(config, variant)
