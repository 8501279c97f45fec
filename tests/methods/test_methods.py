"""How methods and data sets plug in. No test here may need any one paper."""

import asyncio
import inspect
import pkgutil
from dataclasses import replace

import pytest

from grpo_jax import api, methods, registry
from grpo_jax.reporting.metrics import read_metrics
from grpo_jax.runs.config import with_plugins
from grpo_jax.runs.workdir import Workdir
from grpo_jax.tasks.suite import Suite, build_suite
from grpo_jax.tools.functions import FunctionEnvironment
from grpo_jax.types import InputError, Task, Verdict
from tests import tiny

MINE = """
from grpo_jax import methods
from grpo_jax.stages.base import per_trajectory, with_rewards

async def build(config, suite):
    bonus = per_trajectory(lambda task, episode: with_rewards(episode, bonus=0.25))
    return await methods.build_grpo(config, suite, bonus=bonus)
"""


def sums(config):
    tasks = [Task(str(n), f"{n} + 1?", reference=str(n + 1)) for n in range(8)]

    def verify(task, episode):
        return Verdict(
            episode.answer == task.reference, float(task.reference in episode.answer), None
        )

    return Suite(FunctionEnvironment([]), tasks[:4], tasks[4:6], tasks[6:], verify)


def configure(overrides=(), **plugins):
    plain = {"warm_start.demonstrations": 0, "reuse.queries": 0}
    return with_plugins(api.load_config("quickstart:smoke", plain | dict(overrides)), **plugins)


def build(config):
    return asyncio.run(methods.build_trainer(config, build_suite(config)))


def test_every_installed_method_is_declared_and_has_the_one_signature():
    assert set(registry.declared()) == {m.name for m in pkgutil.iter_modules(methods.__path__)}
    for name in registry.declared():
        method = pkgutil.resolve_name(f"grpo_jax.methods.{name}:build")
        assert list(inspect.signature(method).parameters) == ["config", "suite"]


def test_a_users_method_may_be_plain_or_async():
    async def halved(config, suite):
        return replace(await methods.build_grpo(config, suite), group_size=2)

    trainer = build(configure(method=halved, data=sums))
    assert trainer.group_size == 2 and [chain[0].id for chain in trainer.chains] == list("0123")
    assert build(configure(method=lambda config, suite: trainer, data=sums)) is trainer


def test_a_method_must_return_a_trainer():
    with pytest.raises(InputError, match="must return a Trainer, not NoneType"):
        build(configure(method=lambda config, suite: None, data=sums))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda suite: suite.train, "must return a Suite, not list"),
        (lambda suite: replace(suite, train=["1 + 1?"]), "a list of Task"),
        (lambda suite: replace(suite, test=suite.train), "several tasks with the id '0'"),
        (lambda suite: replace(suite, test=()), "at least 2 test tasks"),
        (lambda suite: replace(suite, validation=()), "unless eval.every=0"),
    ],
)
def test_a_bad_data_set_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        build_suite(configure(data=lambda config: change(sums(config))))


def test_a_suite_without_a_stream_refuses_a_reuse_trial():
    with pytest.raises(InputError, match=r"reuse\.queries=0"):
        build(configure({"reuse.queries": 4}, data=sums))


def test_a_stored_config_opens_without_a_method_that_was_removed(tmp_path):
    config, run = configure(), Workdir(tmp_path)
    run.write("config", {"config": config.to_dict() | {"removed": {"cost": 0.3}}})
    assert run.stored_config().to_dict() == config.to_dict()


@pytest.mark.slow
def test_a_method_named_by_reference_trains_and_is_evaluated(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    config = configure(tiny.BRIEF_RUN | {"method": f"{tmp_path}/mine.py:build"}, data=sums)
    summary = asyncio.run(api.train(config, tmp_path / "run"))
    (step,) = read_metrics(tmp_path / "run")
    assert step["reward/bonus"] == 0.25
    again = asyncio.run(api.evaluate(config, tmp_path / "run"))
    assert again["eval"] == {"step_1": summary["eval"]["final"]}
