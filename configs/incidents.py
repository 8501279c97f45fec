"""SmolLM2-135M learns to run an incident desk. Set `--config.data.path` to a ServiceNow log."""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = base.get_config()
    config.data.name = "incidents"
    config.data.update(num_train=630, num_validation=72, num_test=216, max_rows=2)
    config.agent.update(max_turns=3, max_tokens=32, temperature=0.9)
    base.learn_from_memory(config, trajectories=405)
    config.grpo.update(steps=10, min_std=0.2)  # Part credit should not weigh as much as success.
    config.system.update(cache_slots=8192, microbatch_tokens=768, buckets=3)
    return base.variant(config, variant)
