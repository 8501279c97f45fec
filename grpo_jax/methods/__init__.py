"""A method is a function `(config, suite) -> Trainer`, plain or async, named by `config.method`.

Each paper has a module or folder here whose `build` is such a function, and declares its fields in
`configs/methods`. None is imported until a config asks for it, and none imports another.

Most methods change only some parts of GRPO, and are a few lines over `build_grpo`:

    async def build(config, suite):
        return await methods.build_grpo(config, suite, bonus=my_stage)

rStar2-Agent, SAGE and AGILE also offer their parts as `parts(config, suite)`. `build_grpo` takes
those of each one that the config's fields turn on, so they combine with each other and with yours.
"""

import importlib
import inspect
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import TypedDict, Unpack

from ml_collections import ConfigDict

from grpo_jax import references, registry
from grpo_jax.tasks.suite import Suite, check_prompts, one_by_one
from grpo_jax.training import builders, policy
from grpo_jax.training.trainer import Schedule, Trainer
from grpo_jax.types import Agent, Chain, InputError, LanguageModel, MemoryUse, Stage, Task

Method = Callable[[ConfigDict, Suite], Trainer | Awaitable[Trainer]]

_log = logging.getLogger(__name__)


class Parts(TypedDict, total=False):
    """The parts of GRPO that a method may set. `builders.build_trainer` describes each."""

    agent: Callable[[LanguageModel, int], Agent]
    chains: Sequence[Chain]
    evaluation_chains: Callable[[Sequence[Task]], Sequence[Chain]]
    memory_use: MemoryUse
    bonus: Stage
    selection: Stage
    schedule: Schedule


async def build_trainer(config: ConfigDict, suite: Suite) -> Trainer:
    """Returns the trainer that `config.method` builds for the suite."""
    with references.require_used(config):
        trainer = _method(config)(config, suite)
        if inspect.isawaitable(trainer):
            trainer = await trainer
    if not isinstance(trainer, Trainer):
        raise InputError(
            f"The method {config.method} must return a Trainer, not {type(trainer).__name__}."
        )
    for name in registry.switched_on(config):
        if name not in trainer.includes:
            _log.warning(
                "The method %s does not use build_grpo, so it trains without the parts of %s.",
                config.method,
                name,
            )
    if config.grpo.guidance:
        from grpo_jax.runs.guidance import with_guidance  # Late, since it loads the reuse code.

        trainer = await with_guidance(config, suite, trainer)
    if config.grpo.draw_by_family:
        trainer = replace(trainer, draws_by_family=True)
    return trainer


async def build_grpo(config: ConfigDict, suite: Suite, **parts: Unpack[Parts]) -> Trainer:
    """Returns the trainer of the config's model under GRPO, one of its variants, or PPO.

    It has the parts of every method that the config turns on, except where `parts` replaces one.
    """
    suite = replace(suite, agent=parts.get("agent", suite.agent))
    parts = configured_parts(config, suite) | parts
    plan = policy.plan(config)
    chat = policy.chat_format(config.model.name, config.model.call_syntax)
    await check_prompts(config, suite, chat)
    trainer = builders.build_trainer(config, suite, chat, plan, **parts)
    return replace(trainer, includes=registry.switched_on(config))


def configured_parts(config: ConfigDict, suite: Suite) -> Parts:
    """Returns the parts of every method that the config's fields turn on."""
    parts = Parts()
    for name in registry.switched_on(config):
        parts |= _module(name).parts(config, suite)
    return parts


def configured_chains(
    config: ConfigDict, suite: Suite
) -> Callable[[Sequence[Task]], Sequence[Chain]]:
    """Returns the function that puts held-out tasks in chains, whichever agent attempts them."""
    return configured_parts(config, suite).get("evaluation_chains", one_by_one)


def _method(config: ConfigDict) -> Method:
    if references.is_plugin(config.method):
        return references.plugin(config, "method")
    return build_grpo if config.method == registry.GRPO else _module(config.method).build


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
