"""SmolLM2-135M learns when to ask an expert about products. Set `--config.data.path` to ProductQA.

The other AGILE configs start from `on_products`, or for other data from `at_full_size`.
"""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    return in_variant(on_products(), variant)


def on_products() -> ConfigDict:
    """Returns the settings for ProductQA, before any variant."""
    config = at_full_size()
    # On training products, an earlier answer from a cosine of 0.8 is right about three times in
    # four, which just repays not asking. At 0.6 it is right under 0.6 of the time. A question that
    # close needs a long chain about one product.
    config.agile.update(product_run=128, chain_length=128, min_similarity=0.8)
    config.agile.training_chain_length = 16  # Short chains are sampled side by side.
    config.data.update(num_train=2560, num_validation=512, num_test=1024)
    config.warm_start.demonstrations = 512
    config.grpo.steps = 8
    return config


def at_full_size() -> ConfigDict:
    """Returns the settings that all of AGILE's data sets share, before any variant."""
    config = base.get_config()
    config.model.context = 384
    config.data.name = "agile_productqa"
    config.data.update(num_train=2400, num_validation=96, max_rows=1)
    config.agent.update(max_turns=2, max_tokens=48)
    # Tokens are the budget: the product's title alone, and the start of each explanation.
    config.agile.update(product_chars=50, advice_chars=80, lesson_chars=50)
    # Confidence is learnt from many questions, so no demonstration is shown twice.
    config.warm_start.update(kind="correct", epochs=1, batch_size=8)
    # Sampled answers are wrong more often than greedy ones. The KL resists the pull to always ask.
    config.grpo.update(variant="ppo", groups_per_step=3, group_size=1, kl=0.3)
    config.ppo.gae_lambda = 1.0  # A young critic would hide the reward behind a long lesson.
    config.optimizer.update(learning_rate=1e-4, schedule="linear")
    config.eval.every = 0  # Keep the last checkpoint. Validation would favour always asking.
    config.system.cache_slots = 8192
    return config


def in_variant(config: ConfigDict, variant: str) -> ConfigDict:
    """Returns `base.variant`, with AGILE's own changes for `:smoke`."""
    config = base.variant(config, variant)
    if variant == "smoke":
        config.agile.update(chain_length=2, training_chain_length=0, product_run=2)
        config.agile.update(forced_share=0.5, min_similarity=0.6)
        config.grpo.update(steps=2, group_size=1, kl=0.0)
        config.ppo.minibatches = 2
        config.eval.every = 0
    return config
