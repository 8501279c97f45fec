import asyncio

import pytest

from grpo_jax import evaluation
from grpo_jax.memory.store import Store
from grpo_jax.rollout import Rollout
from grpo_jax.tools.functions import FunctionEnvironment
from grpo_jax.types import Entry, Options, Task, Trajectory, Verdict


async def recite(task, session, memory, options):
    known = sorted(hit.entry.query for hit in memory.search("", "note", "any", 9))
    memory.add(Entry("", "note", task.prompt, {}, 1.0))
    return Trajectory((), " ".join(known))


def verify(task, episode):
    return Verdict(task.id != "d", 0, True, {"words": len(episode.answer.split())})


@pytest.mark.parametrize(
    ("use", "answers"),
    [("shared", ["old", "a old", "old", "c old"]), ("private", ["", "a", "", "c"])],
)
def test_a_chain_sees_its_own_additions_and_no_other_chains(tmp_path, use, answers):
    store = Store(tmp_path, "hashing")
    store.add(Entry("", "note", "old", {}, 1.0))
    rollout = Rollout(recite, FunctionEnvironment([]), Options(), use)
    chains = [tuple(Task(name, name) for name in names) for names in ("ab", "cd")]
    assess = evaluation.by_verifier(verify)
    groups = asyncio.run(evaluation.attempt("", rollout, assess, chains, store))
    assert [episode.answer for group in groups for episode in group.trajectories] == answers
    assert store.position == 1

    summary = evaluation.summarise(groups)
    assert (summary["n"], summary["success"]) == (4, 0.75)
    assert summary["values"]["chain_success"] == [1, 0]
    assert summary["values"]["words"] == [len(text.split()) for text in answers]


def test_a_sampled_test_gives_each_task_its_own_fixed_seed():
    async def tell(task, session, memory, options):
        return Trajectory((), f"{options.temperature} {options.seed}")

    def told(*temperature):
        rollout = Rollout(tell, FunctionEnvironment([]), Options(temperature=0.5))
        chains, assess = [(Task(name, name),) for name in "ab"], evaluation.by_verifier(verify)
        groups = asyncio.run(evaluation.attempt("", rollout, assess, chains, None, *temperature))
        return [group.trajectories[0].answer.split() for group in groups]

    first, second = told(1.0)
    assert first[0] == second[0] == "1.0" and first[1] != second[1]
    assert told(1.0) == [first, second] and told()[0][0] == "0.0"
