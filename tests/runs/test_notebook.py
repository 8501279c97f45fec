import asyncio
from dataclasses import replace

import jax
import numpy as np
import pytest
from bs4 import BeautifulSoup

from grpo_jax import api
from grpo_jax.types import Conversation, Group, Message, Task, ToolCall, Trajectory
from tests.browser import HOSTILE
from tests.release.conftest import released  # noqa: F401


def by_text(task, attempt):
    """A random model never succeeds, so only a reward that varies gives it a gradient."""
    return replace(attempt, reward=sum(attempt.turns[0].tokens.ids) % 97 / 97)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The config and the folder of a run of two steps, after a warm start."""
    folder = tmp_path_factory.mktemp("notebook") / "run"
    settings = {"grpo.steps": 2, "eval.every": 0, "eval.baselines": False, "reuse.queries": 0}
    config = api.load_config(
        "quickstart:smoke", settings | {"grpo.stages": [api.per_trajectory(by_text)]}
    )
    asyncio.run(api.train(config, folder))
    return config, folder


@pytest.fixture(scope="module")
def policy(trained):
    return asyncio.run(api.load_policy(trained[1], inference_only=True))


def flat(weights):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(weights)])


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_steps_by_hand_give_the_weights_and_metrics_of_train(trained, policy):
    config, folder = trained
    by_hand = asyncio.run(api.load_policy(config, warm_start=True))
    start, logged = by_hand.weights, api.load_run(folder).metrics()

    async def scored_groups():
        rollouts = (by_hand.rollout() for _ in range(config.grpo.groups_per_step))
        return [await by_hand.score(group) for group in await asyncio.gather(*rollouts)]

    for step in (1, 2):
        metrics = by_hand.update(asyncio.run(scored_groups()))
        for name in ("reward/mixed", "loss", "kl", "entropy", "generated_tokens", "tied_groups"):
            assert metrics[name] == pytest.approx(logged[name][step], abs=1e-6)
    np.testing.assert_allclose(flat(by_hand.weights), flat(policy.weights), atol=1e-7)
    assert by_hand.step == 2 and np.abs(flat(start) - flat(policy.weights)).max() > 1e-4


@pytest.mark.slow
def test_a_runs_policy_chats_and_acts_as_in_its_test(trained, policy):
    tested = api.load_run(trained[1]).trajectories(agent="final").trajectory[0]
    task = policy.suite.test[0]
    episodes = [asyncio.run(policy.ask(asked)) for asked in (task, task.prompt)]
    assert [episode.turns[0].content for episode in episodes] == [tested.turns[0].content] * 2
    as_text, as_dicts = (
        asyncio.run(policy.chat(said, max_tokens=5))
        for said in ("Hello", [{"role": "user", "content": "Hello"}])
    )
    assert as_text == as_dicts and 0 < len(as_text.tokens.ids) <= 5


@pytest.mark.slow
def test_mistakes_name_their_fix(trained, policy, tmp_path, caplog):
    config, folder = trained
    learner = asyncio.run(api.load_policy(folder, stages=[api.per_trajectory(by_text)]))
    group = asyncio.run(learner.rollout(learner.suite.test[0]))
    stored = tuple((x,) for x in api.load_run(folder).trajectories(step=1).trajectory)
    for advice, mistake in {
        "policy.score": lambda: learner.update(group),
        "at least one group": lambda: learner.update([]),
        "no token ids": lambda: learner.update(replace(group, chains=stored)),
        "use `ask`": lambda: asyncio.run(learner.rollout("Who?")),
        "a role and text": lambda: asyncio.run(learner.chat(["Hello"])),
        "no option max_token,": lambda: asyncio.run(learner.chat("Hello", max_token=3)),
        "without inference_only": lambda: asyncio.run(policy.score(group)),
        "Pass the object again": lambda: asyncio.run(api.load_policy(folder)),
        "holds no run": lambda: asyncio.run(api.load_policy(tmp_path)),
        "is for a run": lambda: asyncio.run(api.load_policy(config, checkpoint=2)),
    }.items():
        with pytest.raises(api.InputError, match=advice):
            mistake()
    scored = asyncio.run(learner.score(group))
    for is_stale in (False, True):
        learner.update(scored)
        assert ("off-policy" in caplog.text) == is_stale


@pytest.mark.slow
def test_an_evaluation_adds_its_trajectories_and_changes_nothing_else(trained, tmp_path):
    config, folder = trained
    before = files_of(folder)
    summary = asyncio.run(api.evaluate(config, folder, split="validation"))
    after = files_of(folder)
    assert {path: after[path] for path in before} == before
    kept = api.load_run(folder).trajectories(evaluation="last")
    assert set(zip(kept.split, kept.agent, strict=True)) == {("validation", "step_2")}
    assert list(kept.tokens) == summary["eval"]["step_2"]["values"]["tokens"]
    asyncio.run(api.evaluate(config, out=tmp_path))
    assert (tmp_path / "trajectories/evaluation_1/test_untrained.jsonl").read_text()


def test_a_released_run_reads_as_tables(released):  # noqa: F811
    run = api.load_run("run")
    metrics, attempts = run.metrics(), run.trajectories()
    assert (
        metrics.index.is_unique and metrics.loc[2, ["success", "validation/success"]].notna().all()
    )
    steps = attempts[attempts.split == "train"].groupby("step")
    assert list(steps.tokens.mean()) == pytest.approx(list(metrics.generated_tokens[[1, 2]]))
    final = run.trajectories(split="test", agent="final")
    assert list(final.success) == run.summary["eval"]["final"]["values"]["success"]
    assert final.trajectory[0].answer == final.answer[0] and run.config.grpo.steps == 2
    assert set(run.trajectories(step="last").step) == {2}

    (released / "crashed_run/metrics.jsonl").unlink()
    crashed = api.load_run("crashed_run")
    assert crashed.summary is None and crashed.metrics().empty
    with pytest.raises(api.InputError, match="holds no run"):
        api.load_run(released)


def test_a_trajectory_and_a_group_display_with_their_text_escaped():
    said = Message("assistant", HOSTILE, (ToolCall("", HOSTILE, "\ud800"),), reasoning=HOSTILE)
    conversation = Conversation((Message("system", "Be brief."), said, Message("tool", HOSTILE)))
    worse = Trajectory((conversation,), rewards={HOSTILE: 1}, notes={HOSTILE: HOSTILE}, reward=0.25)
    task = Task("t", HOSTILE, reference={HOSTILE: 1})
    group = Group((task,), ((worse,), (replace(worse, reward=0.75),)))
    one, both = (BeautifulSoup(x._repr_html_().encode(), "html.parser") for x in (worse, group))
    for page in (one, both):
        assert HOSTILE in page.text and not page.select("script, img")
    assert "Be brief." in one.text and "succeeded" not in both.text
    assert [b.text[-5:] for b in both.select("details[open] .attempt b")] == ["0.750", "0.250"]
