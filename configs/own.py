"""Your own task: `--config.data.path`, with `data.task_file`, `data.mcp` or both."""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = base.get_config()
    config.model.update(name="ibm-granite/granite-4.0-350m", context=1024)
    config.data.name = "own"
    config.agent.update(max_turns=6, max_tokens=96)
    config.grpo.steps, config.eval.every = 30, 10
    # Granite takes smaller steps than SmolLM2. At 2e-4, one update changed which tool it calls.
    config.optimizer.learning_rate, config.warm_start.learning_rate = 5e-5, 2e-4
    config.warm_start.demonstrations = 0  # No rule can write them. See `warm_start.kind`.
    return base.variant(config, variant)
