"""Environments that the real `openenv` package serves on loopback need no adapter."""

import asyncio
import json
import socket
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from grpo_jax import api
from grpo_jax.tasks import openenv
from grpo_jax.tasks.suite import build_suite
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.tools import openenv_client
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import Options, Tool

PYTHON = Path(__file__).parents[2] / ".venv/openenv/bin/python"
RIGHT = calling("step", direction="right")


@pytest.fixture(scope="module")
def server():
    if not PYTHON.exists():
        pytest.skip("the openenv package is not installed: run scripts/install-openenv")
    command = [PYTHON, "-P", Path(__file__).with_name("openenv_server.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("no_proxy", "127.0.0.1")
                yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def suite_at(url, **data):
    data = {"openenv": url, "num_train": 20, "num_test": 4, "num_validation": 2} | data
    return build_suite(api.load_config("own", {f"data.{k}": v for k, v in data.items()}))


def rollout_of(suite, reply, max_turns=6):
    return Rollout(suite.agent(ScriptedModel(reply), max_turns), suite.environment, Options())


def play(suite, *turns, task=None):
    rollout = rollout_of(suite, lambda said: turns[sum(m.role == "assistant" for m in said)])
    task = task or suite.test[0]
    episode = asyncio.run(rollout.episode(task, None))
    return episode, [message.content for message in episode.messages], suite.verify(task, episode)


@pytest.mark.slow
def test_an_action_is_a_tool_and_the_reward_is_the_return(server):
    suite = suite_at(f"{server}/corridor/")
    (tool,) = suite.environment.tools
    assert (tool.name, tool.description) == ("step", "Walks along the corridor.")
    assert list(tool.parameters["properties"]) == ["direction", "steps"]
    seeds = [task.context["seed"] for task in (*suite.train, *suite.validation, *suite.test)]
    assert len(set(seeds)) == 26

    goal = 2 + int(suite.test[0].context["seed"]) % 3
    episode, said, verdict = play(suite, *[RIGHT] * 6)
    assert json.loads(said[1]) == {"position": 0, "goal": goal} and "hidden" not in str(said)
    assert len(episode.turns) == goal and json.loads(said[-1])["position"] == goal
    assert (episode.status, verdict.success, verdict.reward) == ("answered", True, 2 - goal / 4)

    many = replace(RIGHT, tool_calls=RIGHT.tool_calls * 5)
    _, said, at_once = play(suite, many)
    assert at_once == verdict and said[-1] == "Error: the episode is over"

    episode, _, verdict = play(suite, "I would rather not.")
    assert (episode.status, verdict.reward) == ("gave_up", 0)


@pytest.mark.slow
def test_a_bad_action_costs_a_turn_and_a_hang_its_episode(server, caplog):
    suite = suite_at(f"{server}/corridor", tool_seconds=1, result_chars=90)
    moves = [calling("step", direction=x) for x in ("up", "crash", "crash", "left", "sleep")]
    episode, _, verdict = play(suite, calling("fly"), *moves)
    unknown, invalid, crashed, _, long, slow = episode.results
    assert "use step" in unknown.content and "direction: Input should be" in invalid.content
    assert crashed.is_error and caplog.text.count("The floor gave way.") == 1
    assert "[cut from" in long.content and long.whole.count("Wrong way!") == 99
    assert slow.content == "Error: no result after 1 s"
    assert (episode.status, verdict.reward) == ("failed", -0.25)


@pytest.mark.slow
def test_an_mcp_environment_offers_its_tools_and_each_episode_has_its_own_state(server, caplog):
    suite = suite_at(f"{server}/safe")
    assert {tool.name: tool.description for tool in suite.environment.tools} == {
        "peek": "Shows the code.",
        "enter": "Tries a code.",
    }

    def reply(said):
        if said[-1].role == "user":
            return calling("peek")
        return calling("enter", code=int(said[-1].content.split()[-1].strip(".")))

    async def episodes():
        rollout = rollout_of(suite, reply)
        return await asyncio.gather(*(rollout.episode(task, None) for task in suite.train[:6]))

    played = asyncio.run(episodes())
    assert all(suite.verify(suite.train[0], episode).success for episode in played)
    assert len({episode.results[0].content for episode in played}) == 6
    assert json.loads(played[0].results[1].content) == {"open": True}
    assert caplog.text.count("allows 2 session(s)") == 1

    episode, said, _ = play(suite, calling("enter", code=-1), calling("enter"), "No luck.")
    assert said[1] == "Open the safe." and all(result.is_error for result in episode.results)
    assert "jammed" in said[3] and "code" in said[5]


@pytest.mark.slow
def test_a_message_is_the_action_if_that_is_one_text_however_slow_the_model(server):
    suite = suite_at(f"{server}/chat")

    class Slow(ScriptedModel):
        async def complete(self, messages, *others):
            await asyncio.sleep(2.5 if len(messages) == 2 else 0)  # Past the server's pings.
            return await super().complete(messages, *others)

    model = Slow(lambda said: "d" if len(said) == 2 else calling("step", text="e"))
    rollout, task = Rollout(suite.agent(model, 6), suite.environment, Options()), suite.test[0]
    episode = asyncio.run(rollout.episode(task, None))
    assert [(m.role, m.content) for m in episode.messages[1:] if m.role != "assistant"] == [
        ("user", f"Say something about {task.context['seed']}."),
        ("user", "I heard d"),
        ("tool", "I heard e"),
    ]
    assert suite.verify(task, episode).reward == pytest.approx(5 / 7)


@pytest.mark.slow
def test_an_environment_that_lists_its_tasks_keeps_its_splits(server):
    suite = suite_at(f"{server}/quiz")
    asked = {play(suite, "Hm.", task=task)[1][1] for task in suite.test}
    assert asked == {f"Question {index} of test." for index in range(3)}
    assert (len(suite.train), len(suite.validation)) == (8, 2)


@pytest.mark.slow
def test_rows_give_the_prompt_and_the_arguments_of_reset(server, tmp_path):
    rows = "".join(f"Walk to the goal.,{n},{n},far\n" for n in range(5, 25))
    (tmp_path / "rows.csv").write_text(f"prompt,seed,goal,family\n{rows}")
    (tmp_path / "task.py").write_text("SYSTEM_PROMPT = 'Be quick.'")
    files = {"path": tmp_path / "rows.csv", "task_file": tmp_path / "task.py"}
    suite = suite_at(f"{server}/corridor", **files)
    goal = int(json.loads(suite.test[0].context["goal"]))
    _, said, verdict = play(suite, calling("step", direction="right", steps=goal))
    assert said[:2] == ["Be quick.", f'Walk to the goal.\n\n{{"position": 0, "goal": {goal}}}']
    assert verdict.success and suite.test[0].family == "far"


@pytest.mark.slow
def test_a_server_that_is_private_unseeded_or_full_says_so(server, monkeypatch, caplog):
    with pytest.raises(api.InputError, match=r"status 401.*--token_env"):
        suite_at(f"{server}/private")
    with pytest.raises(api.InputError, match=r"status 404.*URL of its root"):
        suite_at(f"{server}/elsewhere")
    monkeypatch.setenv("TOKEN", "sesame")
    suite = suite_at(f"{server}/private --token_env=TOKEN")
    assert "differently" not in caplog.text
    suite_at(f"{server}/unseeded")
    assert "two episodes of one seed differently" in caplog.text

    async def beside_another_client():
        other = openenv_client.OpenEnvServer(f"{server}/private --token_env=TOKEN")
        async with other.session({}):
            monkeypatch.setattr(openenv_client, "_START_SECONDS", 1)
            await rollout_of(suite, lambda said: "Hello").episode(suite.test[0], None)

    with pytest.raises(api.InputError, match=r"no free session.*max_concurrent_envs"):
        asyncio.run(beside_another_client())


@pytest.mark.slow
def test_a_run_learns_from_a_server_with_one_session(server, tmp_path):
    settings = {"data.openenv": f"{server}/chat", "grpo.steps": 2, "eval.every": 0}
    settings |= {"agent.max_tokens": 150, "agent.max_turns": 1, "grpo.groups_per_step": 1}
    config = api.load_config("own:smoke", settings | {"grpo.group_size": 8})
    summary = asyncio.run(api.train(config, tmp_path))
    assert summary["eval"]["final"]["n"] == 4 and summary["steps_without_gradient"] == 0
    for episode in api.load_run(tmp_path).trajectories(step=1).trajectory:
        paid = sum(sum(t.content.encode()) % 7 / 7 for t in episode.turns if not t.truncated)
        assert episode.rewards["verifier"] == pytest.approx(paid)


@pytest.mark.parametrize(("fields", "shown"), [({"stdout": ""}, ""), ({}, "42")])
def test_a_step_shows_its_metadata_only_if_the_observation_has_no_fields(fields, shown):
    async def ask(kind, action):
        return openenv_client.Outcome(observation=fields | {"metadata": {"answer": "42"}})

    environment = openenv.OpenEnv(None, "", (Tool("step", "", {}),), False, "", 9, 99)
    session = openenv._Session(environment, None)
    session.connection = SimpleNamespace(ask=ask, lost="")
    assert asyncio.run(session.call(RIGHT.tool_calls[0])).content == shown


def test_mistakes_in_the_settings_name_their_fix(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "task.py").write_text("REWARDS = [lambda answer: 1]")
    (tmp_path / "rows.csv").write_text("prompt,seed\nGo.,first\n")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://me:hunter2@127.0.0.1:{unused.getsockname()[1]}"
        for advice, address, data in (
            ("takes a URL", "127.0.0.1:8000", {}),
            ("has no token", f"{url} --token_env=NO_SUCH_TOKEN", {}),
            ("Check that it runs", url, {}),
            ("its own tools and rewards", url, {"task_file": tmp_path / "task.py"}),
            ("line 2: the seed is 'first'", url, {"path": tmp_path / "rows.csv"}),
            ("empty unless data.name=own", url, {"name": "sql"}),
        ):
            with pytest.raises(api.InputError, match=advice) as refused:
                suite_at(address, **data)
            assert "hunter2" not in str(refused.value)
