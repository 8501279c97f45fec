"""AGILE from demonstrations that ask purely at random."""

from ml_collections import ConfigDict

from grpo_jax.configs import agile


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = agile.on_products()
    config.warm_start.kind = "format"
    return agile.in_variant(config, variant)
