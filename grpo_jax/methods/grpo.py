"""GRPO, its variants and PPO, scored by a verifier or by RULER: config in, `Trainer` out."""

from ml_collections import ConfigDict

from grpo_jax.methods.rstar2 import resample_on_correct
from grpo_jax.tasks.suite import Suite, check_prompts
from grpo_jax.training import builders, policy
from grpo_jax.training.judges import Judges
from grpo_jax.training.trainer import Trainer


async def build(config: ConfigDict, suite: Suite, judges: Judges) -> Trainer:
    """Returns the trainer of the config's model on the suite."""
    plan = policy.plan(config)
    chat = policy.chat_format(config.model.name, config.model.call_syntax)
    await check_prompts(config, suite, chat)
    rule = config.grpo.selection
    return builders.build_trainer(
        config,
        suite,
        chat,
        plan,
        judges,
        chains=suite.chains(suite.train, True),
        memory_use=suite.memory_use,
        bonus=suite.bonus,
        selection=resample_on_correct(rule, config.grpo.success_threshold) if rule else None,
    )
