"""AGILE: any suite of short answers, with an expert to ask and a memory of what was said."""

import atexit
import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace

from ml_collections import ConfigDict

from grpo_jax.agents.advised import Advised
from grpo_jax.agents.experts import Expert, ModelExpert, PersonExpert
from grpo_jax.agents.notebook import Notebook
from grpo_jax.memory.store import Store
from grpo_jax.recipes.remote import remote_model
from grpo_jax.recipes.reuse_stage import scratch_store
from grpo_jax.stages.session_bonus import session_bonus
from grpo_jax.tasks.advice import AdviceVerifier, chains_of, gold_expert, majority_answer
from grpo_jax.tasks.advice_demonstrations import Demonstrator
from grpo_jax.tasks.suite import Suite
from grpo_jax.tools.functions import FunctionEnvironment
from grpo_jax.types import Chain, InputError, LanguageModel, Task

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
