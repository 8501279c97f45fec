"""SmolLM2-135M learns to search real mail. Set `--config.data.path` to the CMU maildir."""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = base.get_config()
    config.data.name = "enron"
    config.data.update(num_train=600, num_validation=64, num_test=208)
    config.agent.update(max_turns=3, max_tokens=40, temperature=0.9)
    config.grpo.update(steps=90, min_std=0.2)  # Part credit should not weigh as much as success.
    config.optimizer.learning_rate = 3e-4
    config.eval.every = 30
    config.reuse.queries = 200
    config.system.cache_slots = 8192
    return base.variant(config, variant)
