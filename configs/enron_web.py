"""SmolLM2-135M, as a coordinator and two specialists, learns to turn from the mail to the web.

Set `--config.data.path` to the CMU maildir, and `--config.data.web_path` to HotpotQA.
"""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = base.get_config()
    config.model.context = 384
    config.data.name = "enron_web"
    config.data.update(num_train=400, num_validation=60, num_test=200, max_hits=2, read_chars=140)
    config.agent.update(max_turns=3, max_tokens=24, temperature=0.9)
    # Copying a name is learnt from many names, so no demonstration is shown twice.
    # Memory cannot bind a team's conversations, so the demonstrations are the suite's own.
    config.warm_start.update(kind="correct", demonstrations=340, epochs=1, batch_size=2)
    base.polish(config, guidance="demonstrations")
    config.grpo.update(steps=6, min_std=0.2)  # Part credit should not weigh as much as success.
    config.system.update(max_batch=48, cache_slots=8192, microbatch_tokens=768, buckets=6)
    config = base.variant(config, variant)
    if variant == "smoke":  # A token is a byte there, and an episode has three conversations.
        config.warm_start.update(demonstrations=2, batch_size=2)
    return config
