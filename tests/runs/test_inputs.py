"""What a run records of its inputs and secrets, and what later commands make of that."""

import asyncio
import json
import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest

from grpo_jax import api
from grpo_jax.models import hub
from grpo_jax.reporting.metrics import read_metrics
from grpo_jax.reporting.trajectories import save_groups
from grpo_jax.runs import inputs, warm_start
from grpo_jax.runs.evaluate import held_out_suite
from grpo_jax.runs.workdir import Workdir
from grpo_jax.training.checkpoint import Checkpoints, Progress
from grpo_jax.training.evaluation import tasks_digest
from grpo_jax.types import Conversation, Group, Trajectory

TASK = "from helper import score\nREWARDS = [score]\n"


def write_prompts(numbers, reference="a"):
    rows = (json.dumps({"prompt": f"Say {n}.", "reference": reference}) for n in numbers)
    Path("prompts.jsonl").write_text("\n".join(rows))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "helper", raising=False)
    write_prompts(range(40))
    Path("task.py").write_text(TASK)
    Path("helper.py").write_text("def score(answer, status):\n    return 0.5\n")
    Path("model").mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json", "README.md"):
        Path("model", name).write_text("{}")
    hub.model_folder.cache_clear()
    yield
    hub.model_folder.cache_clear()


def configure(**changes):
    own = {"data.path": "prompts.jsonl", "data.task_file": "task.py", "model.name": "model"}
    sizes = {f"data.num_{name}": 99 for name in ("train", "validation", "test")}
    return api.load_config("own:smoke", own | sizes | changes)


def begin(name, config, sweep=None):
    """Leaves what a run leaves before its first step, but no weights."""
    run, (suite, given) = Workdir(name), warm_start.begin(config, sweep)
    run.create()
    given.write(run)
    run.write("config", {"config": config.to_dict()})
    Checkpoints(run.checkpoints).save(Progress(0))
    return run, suite


def prompts(*splits):
    return {task.prompt for tasks in splits for task in tasks}


EDITS = {
    "task.py has changed": lambda: Path("task.py").write_text(TASK + "SYSTEM_PROMPT = 'Hi.'"),
    "helper.py has changed": lambda: Path("helper.py").write_text("score = lambda answer: 1"),
    "tasks have changed": lambda: write_prompts(range(40), reference="b"),
    "model.safetensors": lambda: Path("model/model.safetensors").write_text("[]"),
    "tokenizer.json": lambda: Path("model/tokenizer.json").write_text("[]"),
}


@pytest.mark.parametrize("message", EDITS)
def test_an_edit_stops_a_resume_a_finished_run_and_a_sweep(message):
    config, sweep = configure(), Workdir("sweep")
    run, _ = begin("sweep/a/seed_0", config, sweep)
    Path("model/README.md").write_text("This changes nothing.")
    assert warm_start.go_on(config, run, is_finished=False)[1] == inputs.recorded(run)
    EDITS[message]()
    with pytest.raises(api.InputError, match=message):
        asyncio.run(api.train(config, "sweep/a/seed_0"))
    run.write("summary", {"eval": {}})
    with pytest.raises(api.InputError, match=message):
        asyncio.run(api.train(config, "sweep/a/seed_0"))
    with pytest.raises(api.InputError, match=message):
        warm_start.begin(configure(**{"seed": 1, "grpo.kl": 0.1}), sweep)


def test_a_base_may_move_but_not_change():
    run, _ = begin("run", configure())
    shutil.copytree("model", "moved")
    inputs.config_for(run, configure(**{"model.name": "moved"}))
    EDITS["model.safetensors"]()
    for use in (
        lambda: api.export("run", "out"),
        lambda: asyncio.run(api.evaluate(configure(), "run")),
        lambda: asyncio.run(api.train(configure(**{"warm_start.run": "run"}), "branch")),
    ):
        with pytest.raises(api.InputError, match="The model model has changed"):
            use()


def test_a_run_its_branch_and_its_sweep_keep_to_a_revision(monkeypatch):
    main = ["first"]

    def download(name, revision, **patterns):
        return shutil.copytree("model", f"snapshots/{revision or main[0]}", dirs_exist_ok=True)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    config = configure(**{"model.name": "org/model"})
    run, _ = begin("sweep/a/seed_0", config)
    main[0] = "second"
    hub.model_folder.cache_clear()
    name = inputs.config_for(run, config).model.name
    assert hub.model_folder(name).name == hub.model_folder(name, weights=False).name == "first"
    branch = configure(**{"model.name": "org/model", "warm_start.run": run.path})
    for found in (warm_start.begin(branch, None), warm_start.begin(config, Workdir("sweep"))):
        assert found[1].models == {"org/model": "first"}
    assert warm_start.begin(config, None)[1].models == {"org/model": "second"}


def test_a_chain_of_branches_and_an_export_remember_every_trained_task():
    _, first = begin("a", configure())
    write_prompts(range(79, -1, -1))
    _, second = begin("b", configure(**{"warm_start.run": "a", "data.seed": 1}))
    shutil.rmtree("a")
    write_prompts(range(120))
    config = configure(**{"warm_start.run": "b", "data.seed": 2})
    run, third = begin("c", config)
    assert len(third.test) == 30 and held_out_suite(config, run).test == third.test
    trained = prompts(first.train, second.train)
    assert not prompts(second.validation, second.test) & prompts(first.train)
    assert not prompts(third.validation, third.test) & trained

    shutil.copytree("model", "merged")
    inputs.export_tasks(inputs.trained_tasks(run, config), Path("merged"))
    _, fourth = begin("d", configure(**{"model.name": "merged", "data.seed": 3}))
    assert not prompts(fourth.validation, fourth.test) & (trained | prompts(third.train))


def as_format_1(run, suite, drawn):
    """Replaces the record by the trajectories and the checkpoint that format 1 left."""
    (run.path / "inputs.json").unlink()
    tested = {"warm_start": {"tasks": tasks_digest(suite.test)}}
    Checkpoints(run.checkpoints).save(Progress(0, 1, drawn, evaluations=tested))
    episode = Trajectory((Conversation(()),), "a", rewards={"success": 0.0, "verifier": 0.5})
    (run.local / "trajectories").mkdir()
    for name, tasks in (("step_00001", suite.train[:drawn]), ("test_final", suite.test)):
        groups = [Group((task,), ((episode,),)) for task in tasks]
        save_groups(run.local / "trajectories" / f"{name}.jsonl", groups)


@pytest.mark.parametrize("demonstrations", [0, 20])
def test_a_format_1_run_is_tested_on_none_of_its_training_tasks(demonstrations):
    settings = {"warm_start.demonstrations": demonstrations}
    run, suite = begin("run", configure(**settings))
    as_format_1(run, suite, drawn=8)
    assert held_out_suite(configure(**settings), run).test == suite.test
    for numbers in (range(40), range(80)):
        write_prompts(numbers)
        later = held_out_suite(configure(**{"data.seed": 1}), run)
        assert not prompts(later.test) & prompts(suite.train[: max(8, demonstrations)])


@pytest.mark.parametrize(
    ("edit", "message"),
    [("helper.py has changed", "another score"), ("tasks have changed", "the reference of")],
)
def test_a_format_1_run_is_checked_against_its_trajectories(edit, message):
    config = configure(**{"warm_start.demonstrations": 4})
    run, suite = begin("run", config)
    as_format_1(run, suite, drawn=8)
    assert warm_start.go_on(config, run, is_finished=False)[1].trained.among(suite.train[-1:]) == [
        True
    ]
    EDITS[edit]()
    with pytest.raises(api.InputError, match=message):
        warm_start.go_on(config, run, is_finished=False)


def test_a_stored_config_has_no_secret_and_says_what_to_pass():
    urls = {"remote.base_url": "http://me:SECRET@127.0.0.1:9/v1", "remote.model": "m"}
    run, _ = begin("run", configure(**urls))
    assert "SECRET" not in (run.path / "config.json").read_text()
    run.require_same(configure(**urls))
    with pytest.raises(api.InputError, match=r"Pass --config.remote.base_url='http://\*\*\*@127"):
        asyncio.run(api.evaluate(run.config(), "run", remote=True))
    with pytest.raises(api.InputError, match=r"judge\.base_url was '', and is now 'http://\*\*\*@"):
        run.require_same(configure(**urls, **{"reward.judge.base_url": urls["remote.base_url"]}))


def test_format_1_is_shown_masked_and_names_no_key_for_the_user():
    url = "http://me:SECRET@127.0.0.1:9/v1"
    config = configure(**{"remote.base_url": url, "remote.api_key_env": "OPENAI_API_KEY"})
    run, _ = begin("run", config)
    assert run.config().remote.api_key_env == "OPENAI_API_KEY"
    stored = {"format_version": 1, "config": config.to_dict()}
    (run.path / "config.json").write_text(json.dumps(stored))
    assert (run.config().remote.base_url, run.config().remote.api_key_env) == (url, "")
    assert "SECRET" not in str(run.stored_config())


@pytest.mark.slow
def test_reward_picks_the_best_and_every_finished_result_stays_usable():
    """Each validation is scored lower than the one before, and none succeeds."""
    Path("helper.py").write_text(
        "from pathlib import Path\n"
        "def score(status):\n    return 1 / (2 + len(list(Path().glob('*/trajectories/step_*'))))"
    )
    small = {"model.name": "random:tiny", "data.num_test": 2, "data.num_validation": 2}
    small |= {"eval.every": 1, "agent.max_tokens": 2, "reuse.embedder": ""}
    run, results = Path("lr[1]"), {}
    for steps in (1, 2, 3):
        summary = asyncio.run(api.train(configure(**small, **{"grpo.steps": steps}), run))
        results[steps] = summary, (run / "trajectories/test_final.jsonl").read_text()
    assert summary["best_step"] == 0
    scores = [row["validation/score"] for row in read_metrics(run) if "validation/score" in row]
    assert scores == pytest.approx([1 / 2, 1 / 4, 1 / 6, 1 / 8])

    assert Checkpoints(run / "checkpoints").steps() == [0, 1, 2, 3]
    for steps in (1, 2):
        kept = run / f"trajectories/finished_step_{steps}/test_final.jsonl"
        assert (Workdir(run).read(f"summary_step_{steps}"), kept.read_text()) == results[steps]
    assert "step_1" in asyncio.run(api.evaluate(configure(**small), run, checkpoint=1))["eval"]
    with pytest.raises(api.InputError, match="no checkpoint of step 7, only of 0, 1, 2, 3"):
        asyncio.run(api.evaluate(configure(**small), run, checkpoint=7))


@pytest.mark.slow
def test_a_file_that_a_reward_reads_cannot_fake_a_gain():
    Path("helper.py").write_text(
        "from pathlib import Path\ndef score(status):\n    return float(Path('pay').read_text())"
    )
    small = {"model.name": "random:tiny", "data.num_test": 2, "data.num_validation": 2}
    small |= {"eval.every": 1, "agent.max_tokens": 2, "reuse.embedder": ""}
    for steps, pay, warnings in ((0, "0.25", 0), (1, "0.25", 0), (2, "0.75", 1)):
        Path("pay").write_text(pay)
        summary = asyncio.run(api.train(configure(**small, **{"grpo.steps": steps}), "run"))
        assert summary["eval"]["warm_start"]["score"] == float(pay)
        assert summary["reward_gain"]["mean"] == 0
        assert sum("score the stored test" in said for said in summary["warnings"]) == warnings
