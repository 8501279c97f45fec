"""AGILE without the choice: the start of each chain goes to the expert, and the rest never does."""

from ml_collections import ConfigDict

from grpo_jax.configs import agile


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = agile.on_products()
    config.agile.advice = "forced"
    return agile.in_variant(config, variant)
