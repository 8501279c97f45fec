"""SmolLM2-135M learns to search Wikipedia in two hops. Set `--config.data.path` to HotpotQA."""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = base.get_config()
    config.data.name = "hotpotqa"
    # Each search shows the opening of one paragraph, which names the next or holds the answer.
    config.data.update(num_validation=48, max_hits=1, read_chars=500)
    config.model.context = 640
    config.agent.update(max_turns=3, max_tokens=24)  # Two searches, and the answer.
    # A first search seldom finds the second page by chance, so correct episodes lead the way.
    config.warm_start.update(kind="correct", demonstrations=64)
    config.grpo.update(steps=60, guidance="demonstrations")
    config.optimizer.learning_rate = 3e-4
    config.system.cache_slots = 8192
    return base.variant(config, variant)
