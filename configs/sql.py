"""SmolLM2-135M learns to query a database. Set `--config.data.path` to GeoQuery, or your own."""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = base.get_config()
    config.data.name = "sql"
    config.data.update(num_train=600, num_validation=64, num_test=280, max_rows=2, tool_seconds=2.0)
    config.agent.update(max_turns=3, max_tokens=96, temperature=0.8)
    config.warm_start.demonstrations = 64
    # Part credit should not weigh as much as success.
    config.grpo.update(steps=40, kl=0.03, min_std=0.2)
    config.optimizer.learning_rate = 3e-4
    config.eval.update(every=20, baselines=True)
    config.system.cache_slots = 8192
    return base.variant(config, variant)
