"""A frozen SmolLM2-360M plans and executes helpdesk tasks, and learns only by keeping cases."""

from ml_collections import ConfigDict

from grpo_jax.configs import base


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config. The variant "smoke" is tiny, and needs no download."""
    config = base.get_config()
    config.method = "memento"
    config.model.update(name="HuggingFaceTB/SmolLM2-360M-Instruct", context=1536)
    config.data.update(num_train=400, num_validation=72, num_test=135)
    config.agent.update(max_tokens=20, temperature=0.7)
    config.warm_start.demonstrations = 0
    config.grpo.update(steps=24, groups_per_step=16, updates_per_batch=30)
    config.optimizer.update(learning_rate=3e-3, weight_decay=0.1)
    config.eval.every = 0
    # For a small model: an example of each route, one call for a subtask, and nothing bad to copy.
    config.memento.update(examples=5, executor_turns=1, max_subtasks=2, show_failures=False)
    config.memento.replay = 512
    config.system.update(max_batch=16, cache_slots=10240, checkpoint_every=4)
    return in_variant(config, variant)


def in_variant(config: ConfigDict, variant: str) -> ConfigDict:
    """Returns `base.variant`, with Memento's own changes for `:smoke`."""
    config = base.variant(config, variant)
    config.grpo.group_size = 1
    if variant:
        config.grpo.updates_per_batch = 2
        # A random model only fails, and reads a token for each byte.
        config.memento.update(examples=1, cases=1, candidates=8, replay=8, show_failures=True)
    return config
