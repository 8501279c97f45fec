"""The skill agent and its reward, on a real sandbox. The scripted model tests plumbing only."""

import asyncio
import contextlib
import itertools

import pytest

from grpo_jax.memory.store import Store
from grpo_jax.methods.sage import skill_bonus
from grpo_jax.methods.sage.agent import (
    KIND,
    MISFITS,
    PARTITION,
    Library,
    Skill,
    SkillAgent,
    Trace,
    trace_of,
)
from grpo_jax.stages import rewards
from grpo_jax.stages.advantages import advantages
from grpo_jax.stages.base import chain
from grpo_jax.testing import ScriptedModel
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool
from grpo_jax.tools.sandbox import Sandbox
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import ContextOverflow, Entry, Group, InputError, Options, Task, Trajectory
from tests.isolation import needs_isolation
from tests.methods.checks import settings_of

pytestmark = needs_isolation


def library_with(**changes):
    return Library(settings_of("sage", **changes))


SANDBOX, LIBRARY = Sandbox(), library_with()
DEFINE = "def twice(x):\n  return add(x, x)"


def add(a: int, b: int) -> int:
    return a + b


def task(prompt, scenario="s"):
    return Task(prompt, prompt, {"scenario": scenario})


def rollout(reply, library=LIBRARY):
    agent = SkillAgent(ScriptedModel(reply), 4, SANDBOX, library)
    return Rollout(agent, FunctionEnvironment([FunctionTool(add)]), Options(), "private")


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Store(tmp_path, "hashing")) as store:
        yield store


def act(memory, prompt, *steps, library=LIBRARY):
    acting = rollout(lambda messages: [*steps, "Done."][len(messages) // 2 - 1], library)
    return asyncio.run(acting.episode(task(prompt), memory))


def results(episode):
    return [message.content for message in episode.messages[3::2]]


def sources(store):
    return [entry.payload["source"] for entry in store.entries(PARTITION, KIND)]


def test_a_function_that_ran_is_kept_shown_and_used(store, tmp_path):
    first = act(store, "one", f"Here:\n```python\n{DEFINE}\ndef idle(): pass\ntwice(2)\n```")
    assert results(first) == ["4"] and sources(store) == [DEFINE]
    with contextlib.closing(Store(tmp_path)) as reopened:
        second = act(reopened, "two", "twice(5)")
    assert second.messages[1].content == f"Defined:\n{DEFINE}\n\ntwo" and results(second) == ["10"]
    assert trace_of(second).used == trace_of(first).saved != []
    assert trace_of(second).calls == [["add", {"a": 5, "b": 5}]]


@pytest.mark.parametrize(
    ("code", "is_used"),
    [
        ("# twice(1)\n'twice(1)'", False),
        ("if False: twice(1)", False),
        (f"{DEFINE}\ntwice(1)", False),
        ("twice('x')", False),
        ("list(map(globals()['tw' + 'ice'], [1]))", True),
        ("def more(x): return twice(x) + 1\nmore(1)", True),
    ],
)
def test_use_is_what_ran_and_not_what_was_written(store, code, is_used):
    act(store, "one", f"{DEFINE}\ntwice(2)")
    assert bool(trace_of(act(store, "two", code)).used) == is_used


def test_a_function_that_failed_is_not_kept_and_a_repair_replaces_the_old_one(store):
    broken, narrow = "def half(x): return x / 0", "def half(x): return {4: 2}[x]"
    first = act(store, "one", f"{broken}\nhalf(4)", narrow, "half(4)")
    assert first.messages[3].is_error and sources(store) == [narrow]
    act(store, "two", "half(6)", "def half(x): return x // 2\nhalf(6)")
    third = act(store, "three", "half(10)")
    assert results(third) == ["5"] and narrow not in third.messages[1].content


def test_a_skill_brings_its_imports_and_helpers_and_outlives_a_crash(store):
    code = "import math, os\nimport re\ndef root(x): return math.isqrt(x)\ndef f(x): return root(x)"
    act(store, "one", code, "f(4)")
    later = act(store, "two", "os._exit(1)", "f(81)", library=library_with(max_skills=1))
    assert results(later)[1] == "9" and "import re" not in later.messages[1].content


def test_a_skill_can_be_shown_by_its_signature_alone(store):
    act(store, "one", f"{DEFINE}\ndef more(x,\n  by=1): return twice(x) + by\nmore(2)")
    later = act(store, "two", "more(5)", library=library_with(show_source=False))
    assert later.messages[1].content == "Defined:\nmore(x, by=1)\ntwice(x)\n\ntwo"
    assert results(later) == ["11"]


def test_without_a_library_nothing_is_kept_or_shown(store):
    act(store, "one", f"{DEFINE}\ntwice(2)")
    plain = act(store, "two", "twice(2)", "def f(): pass\nf()", library=None)
    assert "NameError" in results(plain)[0] and sources(store) == [DEFINE]


def test_skills_that_do_not_fit_the_context_are_left_out(store):
    def reply(messages):
        if "Defined" in messages[1].content or "long" in messages[1].content:
            raise ContextOverflow
        return "done"

    act(store, "one", f"{DEFINE}\ntwice(2)")
    assert asyncio.run(rollout(reply).episode(task("two"), store)).status == "answered"
    with pytest.raises(ContextOverflow, match="Task long"):
        asyncio.run(rollout(reply).episode(task("long"), store))


def test_a_chain_never_sees_another_chains_skills(store):
    numbers = itertools.count()

    def reply(messages):
        if len(messages) > 2:
            return "done"
        if messages[1].content == "one":
            return "def mine_{0}(): pass\nmine_{0}()".format(next(numbers))
        return "print(*(name for name in dir() if name.startswith('mine_')))"

    acting = rollout(reply)
    for _ in range(2):  # The second time, the store holds the skills of the first.
        forks = [acting.fork(store) for _ in range(4)]
        group = asyncio.run(acting.group([task("one"), task("two")], forks, 0))
        for first, second in group.chains:
            own = first.turns[0].content.split("\n")[1].removesuffix("()")
            assert results(second) == [own] and second.messages[1].content.count("mine_") == 1
        for fork in forks:
            fork.commit()
    assert len(sources(store)) == 8


@pytest.mark.parametrize(
    ("retrieval", "names"),
    [("scenario", ["tagged"]), ("ngram", ["worded"]), ("embedding", ["shuffled", "worded"])],
)
def test_each_retrieval_has_its_own_idea_of_near(store, retrieval, names):
    LIBRARY.save(store, Skill("tagged", "", "Water the plants", "s"))
    LIBRARY.save(store, Skill("worded", "", "close every ticket of Bo", "t"))
    LIBRARY.save(store, Skill("shuffled", "", "Ada of ticket every close", "u"))
    found = library_with(retrieval=retrieval).retrieve(store, task("close every ticket of Ada"))
    assert [skill.name for skill in found] == names


def test_skills_that_a_task_brings_come_after_those_that_were_retrieved(store):
    misfits = "def a():\n  pass\n\ndef b():\n  pass"
    bringing = Task("t", "t", {"scenario": "s", MISFITS: misfits})
    library = library_with(max_skills=2)
    assert [skill.name for skill in library.retrieve(store, bringing)] == ["a", "b"]
    library.save(store, Skill("own", "", "t", "s"))
    assert [skill.name for skill in library.retrieve(store, bringing)] == ["own", "a"]


def test_a_skill_of_an_unknown_format_is_refused(store):
    store.add(Entry(PARTITION, KIND, "q", {"format_version": 2}, 0.0))
    with pytest.raises(InputError, match="newer"):
        LIBRARY.retrieve(store, task("q"))


def episode(r, has_code=True, used=(), saved=()):
    notes = Trace(has_code, [], list(used), list(saved)).as_notes()
    return Trajectory((), rewards={"verifier": r, "success": float(r == 1)}, notes=notes)


def scored(*chains, bonus=1.0):
    stage = chain(skill_bonus, rewards.mix({"verifier": 1, "bonus": bonus}), advantages(False))
    return asyncio.run(stage(Group(tuple(task("t") for _ in chains[0]), chains))).chains


def test_rewards_and_advantages_match_the_formulas():
    cases = list(itertools.product((0, 0.5, 1), (0, 0.5, 1), (0, 1)))
    chains = [(episode(r1, saved="a"), episode(r2, used="a" if u else "z")) for r1, r2, u in cases]
    expected = [(r1 + (r1 == 1) * (r2 == 1) * u, r2 + (r2 == 1) * u) for r1, r2, u in cases]
    means = [sum(position) / len(cases) for position in zip(*expected, strict=True)]
    for found, wanted in zip(scored(*chains), expected, strict=True):
        assert tuple(e.reward for e in found) == wanted
        centred = [reward - mean for reward, mean in zip(wanted, means, strict=True)]
        assert [e.advantage for e in found] == pytest.approx(centred)
    assert [(a.reward, b.reward) for a, b in scored(*chains, bonus=0)] == [c[:2] for c in cases]


def test_a_longer_chain_pays_each_maker_and_user_once():
    (found,) = scored(
        (
            episode(1, saved="a"),
            episode(1, used="a", saved="b"),
            episode(1, used="ab", saved="c"),
            episode(0, used="c"),
        )
    )
    assert [e.reward for e in found] == [2, 3, 2, 0]


def test_ending_without_code_scores_minus_one(store):
    assert not trace_of(act(store, "t", "I have done it all.", "# really")).has_code
    assert not trace_of(act(store, "t", "Sure", "User: ok")).has_code
    assert trace_of(act(store, "t", "print(1 / 0)")).has_code
    assert [e.reward for e in scored((episode(0.5, has_code=False),))[0]] == [-1]
