"""Granite 350M is trained to call tools that are new to it. Set `--config.data.path` to BFCL."""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = base.get_config()
    config.model.update(name="ibm-granite/granite-4.0-350m", context=1024)
    config.data.name = "function_calling"
    config.data.update(num_train=900, num_validation=48, num_test=300)
    config.agent.update(max_turns=1, max_tokens=128)
    config.warm_start.demonstrations = 0  # Granite already writes calls, in its own syntax.
    base.polish(config, guidance="demonstrations")
    config.grpo.update(steps=8, min_std=0.2)  # Part credit should not weigh as much as success.
    config.optimizer.learning_rate = 5e-5
    config.system.update(max_batch=64, cache_slots=16384, microbatch_tokens=1280)
    return base.variant(config, variant)
