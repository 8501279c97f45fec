"""SmolLM2-135M learns to search real mail. Set `--config.data.path` to the CMU maildir."""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    config = base.get_config()
    config.data.name = "sample_mail" if variant == "smoke" else "enron"
    config.agent.max_tokens = 40
    config.grpo.steps = 120
    config.eval.baselines = True
    config.reuse.queries = 300
    return base.variant(config, variant)
