"""SmolLM2-135M learns a generated helpdesk by GRPO alone, from a start that shows the form."""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = base.get_config()
    config.model.context = 256
    config.data.update(num_validation=72, num_test=216)
    config.agent.max_tokens = 16
    # Large groups cost little, since equal samples are merged. The KL keeps rare choices alive.
    config.grpo.update(steps=60, group_size=16, kl=0.1)
    config.optimizer.learning_rate = 3e-4
    config.system.update(max_batch=64, cache_slots=4096, microbatch_tokens=640)
    config.eval.baselines = True
    config.reuse.queries = 300
    return base.variant(config, variant)
