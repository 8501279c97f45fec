"""AGILE (Feng et al. 2024, arXiv 2405.14751): an agent that may pay an expert for advice.

The agent reads its memory, and then answers, searches, or asks. After advice it writes a lesson,
and keeps that and the answer for the later questions of its chain. A chain is questions of one
family, answered in turn. Its memory starts empty, in training and in tests.

The reward is 1 for a right answer, less `agile.cost` after advice, plus `session_bonus`. Each data
set here is a plain suite of short answers, with the advised agent as its default.
"""

import atexit
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from ml_collections import ConfigDict

from grpo_jax import methods
from grpo_jax.memory.embedders import load_embedder
from grpo_jax.memory.store import Store
from grpo_jax.methods.agile.advice import (
    AdviceVerifier,
    Demonstrator,
    chains_of,
    gold_expert,
    majority_answer,
)
from grpo_jax.methods.agile.agent import (
    Advised,
    Expert,
    ModelExpert,
    Notebook,
    PersonExpert,
    was_advised,
)
from grpo_jax.runs.memory import scratch_store
from grpo_jax.stages.base import with_rewards
from grpo_jax.tasks import hotpotqa, medmcqa, productqa
from grpo_jax.tasks.suite import Suite
from grpo_jax.tools.functions import FunctionEnvironment
from grpo_jax.training.remote import remote_model
from grpo_jax.training.trainer import Trainer
from grpo_jax.types import Chain, Group, LanguageModel, Stage, Trajectory

_WITHOUT_TOOLS = "Reply with the short answer alone."


async def build(config: ConfigDict, suite: Suite) -> Trainer:
    """Returns the trainer for one of AGILE's data sets."""
    return await methods.build_grpo(config, suite, **parts(config, suite))


def parts(config: ConfigDict, suite: Suite) -> methods.Parts:
    """Returns the chains, the memory and the bonus that this method adds to GRPO or PPO."""
    settings = config.agile
    found = methods.Parts(
        chains=_training_chains(settings, suite),
        evaluation_chains=functools.partial(chains_of, length=settings.chain_length),
    )
    if settings.memory:
        found["memory_use"] = "private"
        found["bonus"] = session_bonus(
            lambda texts: load_embedder(config.reuse.embedder).embed(texts),
            settings.min_similarity,
            settings.bonus,
        )
    return found


def session_bonus(
    embed: Callable[[Sequence[str]], np.ndarray], min_similarity: float, scale: float = 0.1
) -> Stage:
    """Returns a stage that sets "bonus" to `scale [N > 0] / (M + 1)` after advice, and else to 0.

    Advice is worth more when later questions can use it. N counts the chain's later questions that
    are like this one, and M the earlier ones that are like it and already in memory, because they
    were advised too. `embed` gives unit vectors.
    """

    async def stage(group: Group) -> Group:
        vectors = embed([task.prompt for task in group.tasks])
        alike = vectors @ vectors.T >= min_similarity
        needed_later = np.triu(alike, 1).any(axis=1)

        def rewarded(chain: Sequence[Trajectory]) -> tuple[Trajectory, ...]:
            advised = np.array([was_advised(episode) for episode in chain])
            stored = (np.tril(alike, -1) & advised).sum(axis=1)
            bonuses = (scale * (advised & needed_later) / (stored + 1)).tolist()
            return tuple(with_rewards(e, bonus=b) for e, b in zip(chain, bonuses, strict=True))

        return replace(group, chains=tuple(map(rewarded, group.chains)))

    return stage


def build_hotpotqa(config: ConfigDict) -> Suite:
    """Returns HotpotQA, with an expert. Its tasks have no family, so a chain mixes their types."""
    suite = hotpotqa.build(config)
    train, validation, test = (
        [replace(task, family="") for task in split]
        for split in (suite.train, suite.validation, suite.test)
    )
    return with_advice(config, replace(suite, train=train, validation=validation, test=test))


def build_medmcqa(config: ConfigDict) -> Suite:
    """Returns MedMCQA, with an expert."""
    return with_advice(config, medmcqa.build(config))


def build_productqa(config: ConfigDict) -> Suite:
    """Returns ProductQA, with an expert."""
    suite = productqa.build(config, config.agile.product_run, config.agile.product_chars)
    return with_advice(config, suite)


def with_advice(config: ConfigDict, suite: Suite) -> Suite:
    """Returns the suite with the advised agent, a price on advice, and demonstrations of asking.

    The references of `suite` must be `short_answers.Gold`.
    """
    settings = config.agile
    splits = suite.train, suite.validation, suite.test
    gold = gold_expert(task for split in splits for task in split)
    train, validation, test = (chains_of(split, settings.chain_length) for split in splits)
    played = [*_training_chains(settings, suite), *validation, *test]
    share = settings.forced_share if settings.advice == "forced" else 0
    forced = {task.id for chain in played for task in chain[: round(share * len(chain))]}

    def agent(model: LanguageModel, max_turns: int, expert: Expert) -> Advised:
        return Advised(
            model,
            max_turns,
            expert,
            Notebook(settings.min_similarity) if settings.memory else None,
            settings.reflection,
            settings.advice == "learned",
            forced,
            settings.advice_chars,
        )

    @functools.cache
    def scratch() -> Store:
        """Opens the store that demonstrations fork. An evaluation never needs it."""
        lasting = contextlib.ExitStack()
        atexit.register(lasting.close)
        return lasting.enter_context(scratch_store(config, None))

    environment = suite.environment if settings.tools else FunctionEnvironment([], _WITHOUT_TOOLS)
    return replace(
        suite,
        environment=environment,
        agent=functools.partial(agent, expert=_expert(config) or gold),
        verify=AdviceVerifier(settings.cost, majority_answer(suite.train)),
        demonstrate=Demonstrator(
            environment,
            functools.partial(agent, max_turns=config.agent.max_turns, expert=gold),
            {task.id: chain for chain in (*train, *validation, *test) for task in chain},
            lambda: scratch().fork(empty=True),
            settings.demonstrated_share,
            settings.lesson_chars,
        ),
    )


def _training_chains(settings: ConfigDict, suite: Suite) -> list[Chain]:
    return chains_of(suite.train, settings.training_chain_length or settings.chain_length)


def _expert(config: ConfigDict) -> Expert | None:
    if config.agile.expert == "remote":
        return ModelExpert(remote_model(config), config.remote.max_tokens)
    return PersonExpert() if config.agile.expert == "person" else None
