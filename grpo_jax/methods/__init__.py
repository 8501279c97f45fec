"""The trainer that `config.method` names. Each method is a module here, with `build`."""

import importlib

from ml_collections import ConfigDict

from grpo_jax.runs import memory
from grpo_jax.tasks.suite import Suite
from grpo_jax.training.judges import Judges
from grpo_jax.training.trainer import Trainer


async def build_trainer(config: ConfigDict, suite: Suite, judges: Judges) -> Trainer:
    method = importlib.import_module(f"grpo_jax.methods.{config.method}")
    trainer = await method.build(config, suite, judges)
    memory.check(config, trainer.rollout)
    return trainer
