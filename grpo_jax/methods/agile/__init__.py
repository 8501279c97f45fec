"""AGILE (Feng et al. 2024, arXiv 2405.14751): an agent that may pay an expert for advice.

The agent reads its memory, and then answers, searches, or asks. After advice it writes a lesson,
and keeps that and the answer for the later questions of its chain. A chain is questions of one
family, answered in turn. Its memory starts empty, in training and in tests.

The reward is 1 for a right answer, less `agile.cost` after advice, plus `session_bonus`. Each data
set here is a plain suite of short answers, with the advised agent as its default.
"""

import atexit
import collections
import contextlib
import functools
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from ml_collections import ConfigDict

from grpo_jax import methods, seeds
from grpo_jax.memory.embedders import load_embedder
from grpo_jax.memory.store import Store
from grpo_jax.methods.agile.agent import (
    ASK,
    REFLECT,
    Advice,
    Advised,
    Expert,
    GoldExpert,
    ModelExpert,
    PersonExpert,
    was_advised,
)
from grpo_jax.runs.memory import scratch_store
from grpo_jax.stages.base import with_rewards
from grpo_jax.tasks import hotpotqa, medmcqa, productqa, short_answers
from grpo_jax.tasks.short_answers import SEARCH, Gold, exact_match, mentions, words
from grpo_jax.tasks.suite import DemonstrationKind, Suite
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.tools.functions import FunctionEnvironment
from grpo_jax.training.drawing import chains_of
from grpo_jax.training.remote import remote_model
from grpo_jax.training.trainer import Trainer
from grpo_jax.types import (
    Chain,
    Environment,
    Group,
    LanguageModel,
    Memory,
    Message,
    Options,
    Stage,
    Task,
    Trajectory,
    Verdict,
)

_WITHOUT_TOOLS = "Answer briefly."
_SENTENCE_END = re.compile(r"(?<=[a-z)]{2}[.!?])\s+(?=[A-Z])")


async def build(config: ConfigDict, suite: Suite) -> Trainer:
    """Returns the trainer for one of AGILE's data sets."""
    return await methods.build_grpo(config, suite)  # It adds `parts`.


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
    gold = gold_expert((task for split in splits for task in split), settings.explains_facts)
    train = _training_chains(settings, suite)  # Demonstrations recall the unused questions too.
    validation, test = (chains_of(split, settings.chain_length) for split in splits[1:])
    suite = replace(suite, train=_thinned(suite.train, settings.rule_share, settings.fact_share))
    played = [*_training_chains(settings, suite), *validation, *test]
    share = settings.forced_share if settings.advice == "forced" else 0
    forced = {task.id for chain in played for task in chain[: round(share * len(chain))]}
    agent = functools.partial(Advised, settings=settings, forced=forced)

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
            settings,
        ),
    )


def _thinned(tasks: Sequence[Task], rule_share: float, fact_share: float) -> list[Task]:
    """Returns every task that needs a search, and about these shares of the two other kinds."""

    def share(gold: Gold) -> float:
        return 1.0 if gold.searches else rule_share if gold.lesson else fact_share

    return [x for x in tasks if random.Random(seeds.derive(x.id)).random() < share(x.reference)]


def _training_chains(settings: ConfigDict, suite: Suite) -> list[Chain]:
    return chains_of(suite.train, settings.training_chain_length or settings.chain_length)


def _expert(config: ConfigDict) -> Expert | None:
    if config.agile.expert == "remote":
        return ModelExpert(remote_model(config), config.remote.max_tokens)
    return PersonExpert() if config.agile.expert == "person" else None


def gold_expert(tasks: Iterable[Task], explains_facts: bool = True) -> GoldExpert:
    """Returns an expert who knows the reference of each of the tasks.

    Without `explains_facts`, it explains only the answers that follow from a general rule.
    """
    return GoldExpert({task.id: _advice(task.reference, explains_facts) for task in tasks})


def _advice(gold: Gold, explains_facts: bool) -> Advice:
    return Advice(gold.answers[0], gold.explanation if explains_facts or gold.lesson else "")


def whole_sentences(text: str, chars: int) -> str:
    """Returns as many of the first sentences as fit in `chars`, and always the first."""
    kept, *others = _SENTENCE_END.split(text.strip())
    for sentence in others:
        if len(kept) + 1 + len(sentence) > chars:
            break
        kept += f" {sentence}"
    return kept


def majority_answer(tasks: Iterable[Task]) -> str:
    """Returns the commonest answer, which is the baseline that accuracy is compared with."""
    counts = collections.Counter(" ".join(words(task.reference.answers[0])) for task in tasks)
    return counts.most_common(1)[0][0]


@dataclass(frozen=True)
class AdviceVerifier:
    """A verifier whose reward is the total score: 1 for a right answer, less `cost` for advice."""

    cost: float
    majority: str  # The answer that the baseline always gives.

    def __call__(self, task: Task, episode: Trajectory) -> Verdict:
        """Returns the verdict, with the paper's measures."""
        plain, advised = short_answers.verify(task, episode), was_advised(episode)
        total = plain.success - self.cost * advised
        baseline = any(exact_match(self.majority, answer) for answer in task.reference.answers)
        measures = {
            "accuracy": float(plain.success),
            "advice_rate": float(advised),
            "total_score": total,
            "majority_baseline": float(baseline),
            "f1": plain.reward or 0.0,
        }
        if not advised:
            measures["unaided_accuracy"] = float(plain.success)
        return Verdict(plain.success, total, plain.right_tools, measures)


@dataclass(frozen=True)
class Demonstrator:
    """Writes episodes of the advised agent by rule.

    A demonstration asks at random with the chance p (`agile.demonstrated_share`), and otherwise
    answers rightly. A model that imitates this, and gives its best answer the chance q, asks under
    greedy decoding when p > (1 - p) q. So it starts out asking where it is unsure, though no rule
    knew where that is. That is all that a "format" one does.

    A "correct" one always tries a query of a table, and asks if that finds nothing. It also asks
    when it could not know the answer, or the name to search for. Where memory shows an earlier
    answer, it repeats that if it is right, or else asks.
    """

    environment: Environment
    agent: Callable[[LanguageModel], Advised]
    chain_of: Mapping[str, Chain]  # By a task's id.
    empty_memory: Callable[[], Memory]
    settings: ConfigDict  # `config.agile`.

    async def __call__(self, task: Task, kind: DemonstrationKind, seed: int) -> Trajectory:
        """Returns one demonstration."""
        gold: Gold = task.reference
        may_ask = self.settings.advice == "learned"
        coin = random.Random(seeds.derive(seed, task.id)).random()

        def reply(messages: Sequence[Message]) -> Message | str:
            if messages[-1].content.endswith(f"\n{REFLECT}"):
                return self._lesson(gold)
            searches = gold.searches if session.tools else ()
            is_informed = may_ask and kind == "correct"
            tries_a_query = is_informed and searches and not gold.searches_names
            if not tries_a_query:
                if is_informed and recalled:
                    holds = any(exact_match(recalled, answer) for answer in gold.answers)
                    return recalled if holds else calling(ASK.name)
                if may_ask and coin < self.settings.demonstrated_share:
                    return calling(ASK.name)
            return _next_step(gold, searches[: agent.max_turns - 1], messages, is_informed)

        agent, blind = self.agent(ScriptedModel(reply)), task.blind()
        async with self.environment.open(blind) as session:
            memory, recalled = self._memory(agent, task, can_search=bool(session.tools)), ""
            if agent.notebook and memory is not None:
                recalled = agent.notebook.recall(memory, blind)
            return await agent(blind, session, memory, Options())

    def _memory(self, agent: Advised, task: Task, can_search: bool) -> Memory | None:
        """Returns the memory as it would be after advice on the chain's other questions."""
        if agent.notebook is None:
            return None
        memory, settings = self.empty_memory(), self.settings
        for other in self.chain_of[task.id]:
            gold: Gold = other.reference
            is_searched = can_search and bool(gold.searches)
            is_advised = settings.advice == "learned" or other.id in agent.forced
            if other != task and is_advised and not is_searched:
                advice = _advice(gold, settings.explains_facts)
                lesson = self._lesson(gold) if settings.reflection and advice.explanation else ""
                agent.notebook.write(memory, other.blind(), advice.answer, lesson)
        return memory

    def _lesson(self, gold: Gold) -> str:
        """Returns the opening sentences of the data's own rule, or else of its explanation."""
        return whole_sentences(gold.lesson or gold.explanation, self.settings.lesson_chars)


def _next_step(
    gold: Gold, searches: Sequence[Mapping[str, str]], messages: Sequence[Message], asks: bool
) -> Message | str:
    """Returns the next search, or else the answer. With `asks`, it asks for what it cannot know."""
    results = [message.content for message in messages if message.role == "tool"]
    if len(results) < len(searches):
        search, read = searches[len(results)], " ".join(message.content for message in messages)
        is_unread = gold.searches_names and not all(mentions(read, x) for x in search.values())
        return calling(ASK.name) if asks and is_unread else calling(SEARCH, **search)
    found = [a for a in gold.answers if any(mentions(result, a) for result in results)]
    if asks and (messages[-1].is_error or not (found or gold.is_choice)):
        return calling(ASK.name)
    return (found or gold.answers)[0]
