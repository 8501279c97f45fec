"""SmolLM2-135M learns to write functions, and to use them again. Without paths, data is made up."""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = base.get_config()
    config.data.name = "sage"
    config.data.update(num_train=480, num_validation=36, num_test=150)
    config.agent.update(max_turns=3, max_tokens=96, temperature=0.9)
    config.sage.max_skills = 1  # More would double a prompt, and this model cannot choose.
    config.sandbox.update(seconds=2.0, output_chars=100, tool_calls=50)
    config.warm_start.epochs = 3
    config.grpo.update(steps=50, divide_by_std=False)
    config.eval.every = 25
    config.system.cache_slots = 8192
    return in_variant(config, variant)


def in_variant(config: ConfigDict, variant: str) -> ConfigDict:
    """Returns `base.variant`, with SAGE's own changes for `:smoke`."""
    config = base.variant(config, variant)
    if variant:
        config.data.update(num_train=6, num_validation=3, num_test=6)
    return config
