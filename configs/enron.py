"""SmolLM2-135M learns to search real mail. Set `--config.data.path` to the CMU maildir."""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    config = base.get_config()
    config.data.name = "sample_mail" if variant == "smoke" else "enron"
    config.data.update(num_train=600, num_validation=64, num_test=208)
    config.agent.update(max_turns=3, max_tokens=40, temperature=0.8)
    # The KL keeps `read` in use; the floor on the std keeps part credit from outweighing success.
    config.grpo.update(steps=70, group_size=12, kl=0.05, min_std=0.3)
    config.optimizer.learning_rate = 3e-4
    config.eval.every = 35
    config.reuse.queries = 200
    config.system.update(max_batch=64, cache_slots=12288)
    return base.variant(config, variant)
