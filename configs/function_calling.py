"""SmolLM2-135M learns to call tools that it has never seen. Set `--config.data.path` to BFCL."""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = base.get_config()
    config.data.name = "function_calling"
    config.data.update(num_train=900, num_validation=96, num_test=300)
    config.agent.update(max_turns=1, max_tokens=128, temperature=0.8)
    config.warm_start.demonstrations = 64
    # Part credit should not weigh as much as success.
    config.grpo.update(steps=100, kl=0.03, min_std=0.2)
    config.optimizer.update(learning_rate=5e-4, schedule="linear")
    config.eval.update(every=50, baselines=True)
    config.system.cache_slots = 8192
    return base.variant(config, variant)
