"""Qwen3-0.6B on Enron mail, on Colab's T4. Set `--config.data.path` to the CMU maildir.

`--config.model.name=Qwen/Qwen3-1.7B` fits too.
"""

from ml_collections import ConfigDict

from grpo_jax.configs import base, qwen3_gpu


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = qwen3_gpu.get_config()
    config.model.update(name="Qwen/Qwen3-0.6B", context=4096)
    config.data.update(max_hits=5, read_chars=1500)
    config.agent.update(max_turns=6, max_tokens=256)
    config.grpo.groups_per_step = 4
    config.system.update(microbatch_tokens=4096, max_batch=32, prefill_tokens=512)
    config.system.draft_tokens = 0  # In float32, a T4 has no arithmetic to spare for them.
    return base.variant(config, variant)
