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
    config.warm_start.update(demonstrations=200, epochs=1, batch_size=2)
    # Without the KL, every answer soon is a date. Part credit should not weigh as much as success.
    config.grpo.update(steps=100, group_size=12, kl=0.1, min_std=0.2)
    config.optimizer.learning_rate = 3e-4
    config.eval.update(every=20, baselines=True)
    config.system.update(max_batch=48, cache_slots=8192)
    config = base.variant(config, variant)
    if variant == "smoke":  # A token is a byte there, and an episode has three conversations.
        config.eval.baselines = False
        config.warm_start.update(demonstrations=2, batch_size=2)
    return config
