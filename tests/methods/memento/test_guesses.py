"""A scripted planner that copies its best case. It tests the bank's rule, not what cases teach."""

import asyncio
import contextlib
import random

import pytest

from grpo_jax.memory.store import Store
from grpo_jax.methods.memento import bank
from grpo_jax.methods.memento.agent import CaseTrajectory, PlannerExecutor, Role, remember
from grpo_jax.methods.memento.prompts import Examples
from grpo_jax.stages.base import with_rewards
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool
from grpo_jax.types import Options, Task
from tests.methods.checks import settings_of

DEFAULT = settings_of("memento").keep_guesses
# The first needs a search, and a guess at it is right half the time. The second needs none.
COMPARE, ECHO = "Was the town of {} founded before the harbour?", "Please repeat this word: {}"


async def search(words: str) -> str:
    return "found"


def search_rates(folder, keep_guesses, wordings, seed, search_success=1.0, tools=(search,)):
    """Trains on 160 questions, and returns the share of the last 80 that searched, by wording."""
    rng, searched = random.Random(seed), {wording: [] for wording in wordings}
    environment = FunctionEnvironment(list(map(FunctionTool, tools)))

    def plan(said):
        if said[-1].content.startswith("Result"):
            return "Answer: done"
        has_case = len(said) > 2
        copies_a_step = said[-3].content.startswith("Result") if has_case else rng.random() < 0.5
        return "Step: search" if copies_a_step else "Answer: done"

    executor = Role(ScriptedModel(lambda _: calling("search", words="it")), 9)
    settings = settings_of("memento", executor_turns=1, keep_guesses=keep_guesses)
    team = PlannerExecutor(Role(ScriptedModel(plan), 9), executor, settings, Examples())

    async def attempt(store, wording):
        task = Task("", wording.format("".join(rng.choices("abcdefghiklmnoprstu", k=6))))
        cases = [found.case for found in bank.nearest(store, task.prompt, 1, False)]
        async with environment.open(task) as session:
            episode, case, _ = await team.solve(task, session, cases, Options())
        searched[wording].append(bool(case.steps))
        chances = {COMPARE: (0.5, search_success), ECHO: (1.0, 0.2)}[wording]
        success = rng.random() < chances[bool(case.steps)]
        return task, with_rewards(
            CaseTrajectory(**vars(episode), case=case, choice=None), success=success
        )

    async def train(store):
        for _ in range(10):
            for done in [await attempt(store, wordings[i % len(wordings)]) for i in range(16)]:
                remember(settings, store, *done)

    with contextlib.closing(Store(folder / f"{keep_guesses}", "hashing")) as store:
        asyncio.run(train(store))
        kinds = {kind for _, kind in store.counts()}
    late = (found[len(found) // 2 :] for found in searched.values())
    return [sum(found) / len(found) for found in late], kinds


@pytest.mark.parametrize("seed", range(3))
def test_lucky_guesses_do_not_stop_the_planner_searching(tmp_path, seed):
    (by_default,), _ = search_rates(tmp_path, DEFAULT, [COMPARE], seed, search_success=0.4)
    (keeping_all,), _ = search_rates(tmp_path, True, [COMPARE], seed, search_success=0.4)
    assert by_default > 0.9 and keeping_all < 0.7


@pytest.mark.parametrize("seed", range(3))
def test_it_searches_only_where_a_question_needs_it(tmp_path, seed):
    (compare, echo), _ = search_rates(tmp_path, DEFAULT, [COMPARE, ECHO], seed)
    (_, echo_keeping_none), _ = search_rates(tmp_path, False, [COMPARE, ECHO], seed)
    assert compare > 0.9 and echo < 0.2 and echo_keeping_none > 0.9


def test_without_tools_an_answer_is_no_guess(tmp_path):
    _, kinds = search_rates(tmp_path, DEFAULT, [COMPARE], 0, search_success=0, tools=())
    assert kinds == {"case", "failed_case"}
