"""AGILE on two-hop questions, with a search over pages. Set `--config.data.path` to HotpotQA."""

from ml_collections import ConfigDict

from grpo_jax.configs import agile


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = agile.at_full_size()
    config.model.context = 512
    config.data.update(name="agile_hotpotqa", num_test=150, max_hits=1, read_chars=200)
    config.agent.update(max_turns=3, max_tokens=24)
    config.agile.update(chain_length=8, memory=False)  # The questions have nothing in common.
    config.warm_start.demonstrations = 128
    config.grpo.update(steps=6, groups_per_step=4)
    return agile.in_variant(config, variant)
