"""SmolLM2-135M learns a generated helpdesk, then serves a stream of queries from memory."""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    config = base.get_config()
    config.model.context = 256
    config.agent.max_tokens = 16
    config.grpo.steps = 80
    config.eval.baselines = True
    config.reuse.queries = 300
    return base.variant(config, variant)
