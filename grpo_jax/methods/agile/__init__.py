"""AGILE: any suite of short answers, with an expert to ask and a memory of what was said."""

import atexit
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from ml_collections import ConfigDict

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
from grpo_jax.tasks import hotpotqa
from grpo_jax.tasks.medmcqa import medmcqa_suite, write_sample_exam
from grpo_jax.tasks.productqa import productqa_suite, write_sample_shop
from grpo_jax.tasks.suite import Suite, cache_dir, data_path, split_sizes
from grpo_jax.tools.functions import FunctionEnvironment
from grpo_jax.training.remote import remote_model
from grpo_jax.types import Chain, Group, InputError, LanguageModel, Stage, Task, Trajectory

# MERGED: AGILE's session-level reward: advice is worth more when later questions can use it.


def session_bonus(
    embed: Callable[[Sequence[str]], np.ndarray], min_similarity: float, scale: float = 0.1
) -> Stage:
    """Sets the reward "bonus": `scale [N > 0] / (M + 1)` after advice, and otherwise 0.

    N counts the chain's later questions that are like this one, and M the earlier ones that are
    like it and already in memory, because they were advised too. `embed` gives unit vectors.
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


# MERGED: AGILE: any suite of short answers, with an expert to ask and a memory of what was said.

_WITHOUT_TOOLS = "Reply with the short answer alone."


def with_advice(config: ConfigDict, suite: Suite) -> Suite:
    """The references of `suite` must be `short_answers.Gold`."""
    settings = config.agile
    splits = suite.train, suite.validation, suite.test
    gold = gold_expert(task for split in splits for task in split)

    def chains(tasks: Sequence[Task], training: bool = False) -> list[Chain]:
        shorter = settings.training_chain_length if training else 0
        return chains_of(tasks, shorter or settings.chain_length)

    played = [*chains(suite.train, True), *chains(suite.validation), *chains(suite.test)]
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
        """For the demonstrations' memories and the bonus's vectors. An evaluation needs neither."""
        lasting = contextlib.ExitStack()
        atexit.register(lasting.close)
        return lasting.enter_context(scratch_store(config, None))

    environment = suite.environment
    if not settings.tools:
        environment = FunctionEnvironment([], _WITHOUT_TOOLS)
    bonus = session_bonus(
        lambda texts: scratch().embedder.embed(texts), settings.min_similarity, settings.bonus
    )
    return replace(
        suite,
        environment=environment,
        agent=functools.partial(agent, expert=_expert(config) or gold),
        verify=AdviceVerifier(settings.cost, majority_answer(suite.train)),
        demonstrate=Demonstrator(
            environment,
            functools.partial(agent, max_turns=config.agent.max_turns, expert=gold),
            {task.id: chain for split in splits for chain in chains(split) for task in chain},
            lambda: scratch().fork(empty=True),
            settings.demonstrated_share,
            settings.lesson_chars,
        ),
        chains=chains,
        memory_use="private" if settings.memory else "unused",
        bonus=bonus if settings.memory else None,
    )


def check(config: ConfigDict) -> None:
    """Before any data is read."""
    if config.reuse.queries:
        raise InputError("Reuse serves no advised agent. Set reuse.queries=0.")
    if config.agile.expert == "person" and config.system.distributed:
        raise InputError("A person can advise one host only. Set system.distributed=false.")


def _expert(config: ConfigDict) -> Expert | None:
    if config.agile.expert == "remote":
        return ModelExpert(remote_model(config), config.remote.max_tokens)
    return PersonExpert() if config.agile.expert == "person" else None


# MERGED: AGILE on HotpotQA.


def build(config: ConfigDict) -> Suite:
    check(config)
    return with_advice(config, hotpotqa.build(config))


# MERGED: AGILE on MedMCQA.


def build_agile_medmcqa(config: ConfigDict) -> Suite:
    check(config)
    with data_path(config, "MedMCQA: a file or a folder", write_sample_exam) as path:
        suite = medmcqa_suite(
            path, cache_dir=cache_dir(config), seed=config.data.seed, sizes=split_sizes(config)
        )
    return with_advice(config, suite)


# MERGED: AGILE on ProductQA.


def build_agile_productqa(config: ConfigDict) -> Suite:
    check(config)
    with data_path(config, "ProductQA: the folder with train and test", write_sample_shop) as path:
        suite = productqa_suite(
            path,
            cache_dir=cache_dir(config),
            seed=config.data.seed,
            sizes=split_sizes(config),
            product_run=config.agile.product_run,
            product_chars=config.agile.product_chars,
            max_rows=config.data.max_rows,
            seconds=config.data.tool_seconds,
        )
    return with_advice(config, suite)
