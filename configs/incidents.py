"""SmolLM2-135M learns to run an incident desk. Set `--config.data.path` to a ServiceNow log."""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = base.get_config()
    config.data.name = "incidents"
    config.data.update(num_train=630, num_validation=72, num_test=216, max_rows=2)
    config.agent.update(max_turns=3, max_tokens=32, temperature=0.9)
    config.warm_start.demonstrations = 54  # Six of each family.
    # The KL keeps rare choices alive, and part credit should not weigh as much as success.
    config.grpo.update(steps=70, kl=0.05, min_std=0.2)
    config.optimizer.learning_rate = 3e-4
    config.eval.baselines = True
    config.system.cache_slots = 8192
    return base.variant(config, variant)
