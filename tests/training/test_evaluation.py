import asyncio
from string import ascii_letters

import pytest

from grpo_jax.memory.store import Store
from grpo_jax.reporting import intervals
from grpo_jax.reporting.summary import print_table
from grpo_jax.stages.ruler import Judgement
from grpo_jax.tools.functions import FunctionEnvironment
from grpo_jax.training import evaluation
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import Entry, ModelError, Options, Task, Trajectory, Verdict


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


async def echo(task, session, memory, options):
    if task.id == "!":
        raise ModelError("Refused.")
    return Trajectory((), task.prompt)


def attempted(chains, assess=None):
    rollout = Rollout(echo, FunctionEnvironment([]), Options())
    assess = assess or evaluation.by_verifier(verify)
    return asyncio.run(evaluation.attempt("", rollout, assess, chains, None))


def test_tasks_that_share_a_chain_or_a_tie_are_one_cluster():
    ties = {"b": ("lamp",), "d": ("lamp", "rug"), "f": ("rug",)}
    chains = [
        tuple(Task(x, x, ties=ties.get(x, ())) for x in c) for c in ["ab", "c", "de", "f", "g"]
    ]
    groups = attempted(chains)
    summary, clusters = evaluation.summarise(groups), [0, 0, 1, 0, 0, 0, 2]
    assert summary["clusters"] == clusters
    assert summary["success_interval"] == [*intervals.share([1, 1, 1, 0, 1, 1, 1], clusters)[1:]]

    async def indifferent(task, transcripts, seed):
        return [Judgement(0.5, "")] * len(transcripts)

    wins = asyncio.run(evaluation.win_rate(indifferent, groups, groups))
    assert (wins["n"], wins["interval"]) == (7, [*intervals.share([0.5] * 7, clusters)[1:]])


def test_refused_and_unjudged_tasks_are_counted_and_get_no_reward(capsys):
    async def judge(task, transcripts, seed):
        return [Judgement(None if task.id == "b" else 0.8, "")]

    chains = [tuple(Task(x, x) for x in names) for names in ("ab", "!", "c!", "de")]
    summary = evaluation.summarise(attempted(chains, evaluation.by_judge(judge)))
    assert [summary[name] for name in ("n", "refused", "unjudged", "success")] == [5, 2, 1, 0.8]
    assert summary["values"]["reward"] == [0.8] * 4 and "tool_accuracy" not in summary
    assert summary["positions"] == {"reward": [0, 2, 3, 4], "chain_success": [0, 3]}
    print_table({"eval": {"m": summary}})
    shown = capsys.readouterr().out
    assert "2 tasks were refused" in shown and "1 task was left without a verdict" in shown


def test_success_is_broken_down_by_family_and_by_calls(capsys):
    kinds = {"a": ("[red]", 10), "b": ("[red]", 2), "d": ("blue", 2), "e": ("", None)}
    tasks = [Task(x, x, {}, family, calls_needed=n) for x, (family, n) in kinds.items()]
    assert tasks[0].blind().calls_needed is None
    summary = evaluation.summarise(attempted([tasks[:3], tasks[3:]]))
    assert summary["by_family"] == {
        "[red]": {"success": 1.0, "n": 2},
        "blue": {"success": 0.0, "n": 1},
        "(none)": {"success": 1.0, "n": 1},
    }
    assert list(summary["by_calls"]) == ["2", "10", "(none)"]
    assert summary["by_calls"]["2"] == {"success": 0.5, "n": 2}
    print_table({"eval": {"final": summary}})
    shown = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["[red]", "1.00", "of", "2"] in shown and ["2", "0.50", "of", "2"] in shown


def test_tasks_that_do_not_say_what_they_need_are_divided_by_the_calls_made(capsys):
    summary = evaluation.summarise(attempted([(Task(x, x),) for x in "ad"]))
    assert summary["by_calls_made"] == {"0": {"success": 0.5, "n": 2}} and "by_calls" not in summary
    print_table({"eval": {"final": summary}})
    shown = capsys.readouterr().out
    assert "Calls made" in shown and "Family" not in shown


def test_the_terminal_keeps_the_worst_of_many_families(capsys):
    summary = evaluation.summarise(attempted([(Task(x, x, {}, f"f{x}"),) for x in ascii_letters]))
    print_table({"eval": {"final": summary}})
    shown = capsys.readouterr().out
    assert len(summary["by_family"]) == 52 and "20 worst of 52" in shown and " fd " in shown
