"""SAGE's scenarios. Scripted episodes test the verifier and the plumbing, not learning."""

import asyncio
import contextlib
import json
import subprocess
import sys
from dataclasses import replace

import pytest

from grpo_jax import api, methods
from grpo_jax.memory.store import Store
from grpo_jax.methods.sage.agent import MISFITS, trace_of
from grpo_jax.reporting.metrics import read_metrics
from grpo_jax.tasks.suite import build_suite
from grpo_jax.testing import ScriptedModel
from grpo_jax.training import evaluation
from grpo_jax.training.drawing import chains_of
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
    assert [len(tasks) for tasks in splits] == [300, 36, 72]
    assert len({task.prompt for task in every_task(suite)}) == 408
    for scenario in chains_of(suite.test):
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


def test_a_procedure_that_differs_in_one_field_fails(suite):
    for task in suite.test[:9:3]:
        procedure, values = (
            task.reference.procedure,
            (task.reference.target, task.reference.subject),
        )
        assert act(suite, task, procedure.script(*values), "done")[1].success
        for i, field in enumerate(fields := procedure.fields):
            other = "assignee" if field == "group" else "group"
            near = replace(procedure, fields=(*fields[:i], other, *fields[i + 1 :]))
            assert not act(suite, task, near.script(*values), "done")[1].success


def test_demonstrations_call_a_skill_only_if_it_fits(suite):
    def cases(kind):
        found = set()
        for task, shown in zip(suite.train, demonstrations(suite, kind, 40), strict=False):
            trace, opening = trace_of(shown), shown.messages[1].content
            fits = f"\n{task.reference.procedure.name}(" in opening
            found.add(
                (trace.shown, fits, bool(trace.used), "NameError" in shown.messages[3].content)
            )
        return found

    correct = {(0, False, False, False), (1, False, False, False), (1, True, True, False)}
    assert cases("correct") == correct
    assert cases("format") == correct | {(1, True, False, False), (1, False, False, True)}


def test_training_chains_start_with_skills_that_do_not_fit(suite):
    chains = parts(suite, **{"sage.misfits": 0.5, "sage.max_skills": 2})["chains"]
    brought = [chain for chain in chains if MISFITS in chain[0].context]
    assert 0.4 < len(brought) / len(chains) < 0.6
    trained = {task.reference.procedure.definition() for task in suite.train}
    for first, second in brought:
        sources = set(first.context[MISFITS].split("\n\n"))
        assert len(sources) == 2 and sources <= trained - {first.reference.procedure.definition()}
        assert second.context == first.context
    assert not any(MISFITS in c[0].context for c in parts(suite, **{"sage.misfits": 0.0})["chains"])


def test_without_skills_there_is_no_function_memory_or_bonus(build):
    plain = build(**{"sage.skills": False})
    assert not {"memory_use", "bonus"} & parts(plain, **{"sage.skills": False}).keys()
    assert not any(
        "def " in m.content for d in demonstrations(plain, "format", 20) for m in d.messages
    )


def test_an_unfinished_episode_is_not_paid(suite):
    assert_unfinished_is_unpaid(suite)


def test_only_the_final_state_counts(suite):
    task = next(task for task in suite.train if not task.reference.procedure.for_each)
    reference, wanted = task.reference, task.reference.effects.total()
    *lines, mail, change = reference.procedure.script(reference.target, reference.subject).split(
        "\n"
    )
    first = "\n".join(lines)

    def judged(*steps):
        verdict = act(suite, task, *steps)[1]
        return verdict.success, pytest.approx(verdict.reward)

    assert judged(first, "get('nothing', 'state')", mail, change, "done") == (True, 1)
    assert judged(first, mail, "done") == (False, (wanted - 1) / wanted / 2)
    for extra in (mail, "resolve(id)"):
        assert judged(first, mail, change, extra, "done") == (False, wanted / (wanted + 1) / 2)
    assert judged(first, mail, change) == (False, 0)  # It never said that it was done.
    assert judged(f"print({first + mail + change!r})", "done") == (False, 0)


@pytest.mark.slow
def test_evaluation_reports_tasks_and_whole_scenarios(suite, tmp_path):
    scenarios = chains_of(suite.test)[:2]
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
        assert summary["values"]["skill_shown"] == [0, 1, 1, 0, 1, 1]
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
        ("misfits", 1.5),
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
