"""SAGE's scenarios. Scripted episodes test the verifier and the plumbing, not learning."""

import asyncio
import contextlib
import json
import subprocess
import sys

import pytest

from grpo_jax import api, methods
from grpo_jax.memory.store import Store
from grpo_jax.methods.sage.agent import trace_of
from grpo_jax.methods.sage.scenarios import whole_scenarios
from grpo_jax.reporting.metrics import read_metrics
from grpo_jax.tasks.suite import build_suite
from grpo_jax.testing import ScriptedModel
from grpo_jax.training import evaluation
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import InputError, Options
from tests import tiny
from tests.isolation import needs_isolation
from tests.methods.checks import assert_unfinished_is_unpaid
from tests.tasks.episodes import act, every_task

pytestmark = needs_isolation


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    cache = {"system.cache_dir": str(tmp_path_factory.mktemp("cache"))}
    return lambda **given: build_suite(api.load_config("sage", cache | given))


@pytest.fixture(scope="module")
def suite(build):
    return build()


def parts(suite, **given):
    return methods.configured_parts(api.load_config("sage", given), suite)


def demonstrations(suite, kind, count):
    async def run():
        return [await suite.demonstrate(task, kind, i) for i, task in enumerate(tasks)]

    tasks = suite.train[:count]
    shown = asyncio.run(run())
    assert all(suite.verify(t, d).success for t, d in zip(tasks, shown, strict=True))
    return shown


def test_held_out_scenarios_have_procedures_of_their_own(suite):
    splits = (suite.train, suite.validation, suite.test)
    procedures = [{task.reference.procedure for task in tasks} for tasks in splits]
    assert sum(map(len, procedures)) == len(set().union(*procedures))
    assert [len(tasks) for tasks in splits] == [480, 36, 150]
    assert len({task.prompt for task in every_task(suite)}) == 666
    for scenario in whole_scenarios(suite.test):
        assert len(scenario) == 3 and len({task.reference.procedure for task in scenario}) == 1


def test_training_chains_have_any_length_and_move_no_test(build, suite):
    longer = build(**{"sage.chain_length": 5, "data.num_train": 20})
    assert longer.test == suite.test
    for own, length in ((suite, 2), (longer, 5)):
        chains = parts(own, **{"sage.chain_length": length})["chains"]
        assert {chain[0].id for chain in chains} == {task.id for task in own.train}
        assert {(len({t.id for t in c}), len({t.family for t in c})) for c in chains} == {
            (length, 1)
        }


def test_demonstrations_define_reuse_and_repair(suite):
    def reuses(kind):
        return sum(bool(trace_of(d).used) for d in shown[kind])

    shown = {kind: demonstrations(suite, kind, 60) for kind in ("format", "correct")}
    assert 0 < reuses("format") < reuses("correct") < 60
    assert any(d.messages[3].is_error and len(d.turns) == 3 for d in shown["correct"])


def test_without_skills_there_is_no_function_memory_or_bonus(build):
    plain = build(**{"sage.skills": False})
    assert not {"memory_use", "bonus"} & parts(plain, **{"sage.skills": False}).keys()
    assert not any(
        "def " in m.content for d in demonstrations(plain, "format", 20) for m in d.messages
    )


def test_an_unfinished_episode_is_not_paid(suite):
    assert_unfinished_is_unpaid(suite)


def test_only_the_final_state_counts(suite):
    def is_simple(procedure):
        return not procedure.for_each and procedure.changed == "group" and procedure.mailed

    task = next(task for task in suite.train if is_simple(task.reference.procedure))
    id, procedure = task.reference.target, task.reference.procedure
    change, mail = procedure.script(id, task.reference.subject).split("\n")

    def judged(*steps):
        verdict = act(suite, task, *steps)[1]
        return verdict.success, round(verdict.reward, 2)

    assert judged(change, "get('nothing', 'state')", change, mail, "done") == (True, 1)
    assert judged(change, "done") == (False, 0.25)
    assert judged(change, mail, mail, "done") == (False, 0.33)
    assert judged(change, mail, f"resolve({id!r})", "done") == (False, 0.33)
    assert judged(change, mail) == (False, 0)  # It never said that it was done.
    assert judged(f"print({change + mail!r})", "done") == (False, 0)


@pytest.mark.slow
def test_evaluation_reports_tasks_and_whole_scenarios(suite, tmp_path):
    scenarios = whole_scenarios(suite.test)[:2]
    by_prompt = {task.prompt: task for scenario in scenarios for task in scenario}

    def reply(messages):
        task = by_prompt[messages[1].content.split("\n")[-1]]
        if len(messages) > 2 or task == scenarios[1][2]:
            return "done"
        call = task.reference.procedure.call(task.reference.target, task.reference.subject)
        is_defined = "Defined:" in messages[1].content
        return call if is_defined else f"{task.reference.procedure.definition()}\n{call}"

    rollout = Rollout(suite.agent(ScriptedModel(reply), 3), suite.environment, Options(), "private")
    with contextlib.closing(Store(tmp_path, "hashing")) as store:
        assess = evaluation.by_verifier(suite.verify)
        groups = asyncio.run(evaluation.attempt("test", rollout, assess, scenarios, store))
        summary = evaluation.summarise(groups)
        assert summary["values"]["success"] == [1, 1, 1, 1, 1, 0] and not store.counts()
        assert summary["values"]["chain_success"] == [1, 0]
        assert summary["values"]["skill_used"] == [0, 1, 1, 0, 1, 0]
        asyncio.run(rollout.episode(scenarios[0][0], store))
        (skill,) = store.entries()

    command = [sys.executable, "-m", "grpo_jax.experiments.memory", f"--store={tmp_path}"]
    shown = json.loads(subprocess.check_output([*command, "show", skill.id]))
    assert shown["payload"]["source"] == scenarios[0][0].reference.procedure.definition()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("retrieval", "luck"),
        ("library", "all"),
        ("chain_length", 0),
        ("max_skills", 0),
        ("chain_length", 999),
    ],
)
def test_a_bad_setting_is_refused(build, field, value):
    with pytest.raises(InputError, match=f"sage.{field}"):
        build(**{f"sage.{field}": value})


@pytest.mark.slow
def test_a_smoke_run_trains_on_chains_and_is_tested_under_another_retrieval(tmp_path):
    summary = asyncio.run(api.train(api.load_config("sage:smoke", tiny.BRIEF_RUN), tmp_path))
    assert len(summary["eval"]["final"]["values"]["chain_success"]) == 2
    (step,) = read_metrics(tmp_path)
    assert step["groups"] == 4 and "reward/bonus" in step
    other = api.load_config(
        "sage_no_sft:smoke", {"sage.retrieval": "ngram", "sage.library": "shared"}
    )
    assert asyncio.run(api.evaluate(other, tmp_path))["eval"]["step_1"]["n"] == 6
