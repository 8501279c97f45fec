"""The trainer that `config.method` names. Each method is a module here, with `build`."""

import importlib

from ml_collections import ConfigDict

from grpo_jax.loop import Trainer
from grpo_jax.recipes import reuse_stage
from grpo_jax.recipes.judges import Judges
from grpo_jax.tasks.suite import Suite


async def build_trainer(config: ConfigDict, suite: Suite, judges: Judges) -> Trainer:
    method = importlib.import_module(f"grpo_jax.recipes.{config.method}")
    trainer = await method.build(config, suite, judges)
    reuse_stage.check(config, trainer.rollout)
    return trainer
