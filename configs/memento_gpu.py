"""Memento with a frozen Qwen3-14B, on one 80 GB GPU. Set `--config.data.path` to HotpotQA."""

from ml_collections import ConfigDict

from grpo_jax.configs import base, memento


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = memento.get_config()
    base.on_large_gpu(config, "Qwen/Qwen3-14B", context=8192)
    config.optimizer.learning_rate = 3e-3  # It is the Q-function's.
    config.data.update(name="hotpotqa", num_train=3200, num_test=500, max_hits=5, read_chars=600)
    config.agent.update(max_turns=12, max_tokens=512)
    config.grpo.update(steps=50, groups_per_step=64)
    config.memento.update(examples=0, executor_turns=4, max_subtasks=4, show_failures=True)
    config.memento.update(case_chars=300, replay=4096)
    return memento.in_variant(config, variant)
