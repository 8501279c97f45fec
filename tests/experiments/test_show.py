import re
import subprocess
import sys
import tarfile

import pytest
from absl import flags
from absl.testing import flagsaver
from etils import epath

from grpo_jax.memory.store import Store
from grpo_jax.reporting.trajectories import keep_evaluation, save_groups
from grpo_jax.runs.forget import forget
from grpo_jax.types import Conversation, Group, InputError, Message, Task, ToolCall, Trajectory
from tests.release.conftest import ARCHIVES

ESCAPES = "\x1b]0;title\x07\x9b2J\r\u202e\ud800"


@pytest.fixture(scope="module")
def command():
    """The command's module, with flags apart from those of the other commands in this process."""
    others = {
        name: flags.FLAGS[name]
        for name in ("step", "split", "agent", "evaluation", "family", "task", "failed", "limit")
        if name in flags.FLAGS
    }
    flags.FLAGS.remove_flag_values(others)
    from grpo_jax.experiments import show

    yield show
    flags.FLAGS.remove_flag_values([flag.name for flag in flags.FLAGS.get_flags_for_module(show)])
    for name, flag in others.items():
        flags.FLAGS[name] = flag


def group(id, family="owner", outcomes=(1, 0)):
    def attempt(success):
        said = [("system", "Be brief."), ("user", f"{id}?"), ("assistant", f"{id} said {success}")]
        messages = tuple(Message(*message) for message in said)
        return (Trajectory((Conversation(messages),), rewards={"success": success}),)

    return Group((Task(id, f"{id}?", family=family),), tuple(map(attempt, outcomes)))


@pytest.fixture
def run(tmp_path):
    (folder := tmp_path / "run[1]/trajectories").mkdir(parents=True)
    for step in (1, 2, 3):
        groups = [group(f"s{step}"), group(f"easy{step}", "count", (1, 1))]
        save_groups(folder / f"step_{step:05d}.jsonl", groups)
    for name in ("validation", "test_warm_start", "test_final"):
        save_groups(folder / f"{name}.jsonl", [group(name)])
    for name in ("first", "second"):
        keep_evaluation(epath.Path(folder.parent), "test", "org/../model", [group(name)])
    for name in ("config", "summary"):
        (folder.parent / f"{name}.json").write_text('{"format_version": 2}')
    return folder.parent


@pytest.fixture
def shown(command, run, capsys):
    def shown(*arguments, path=run):
        with flagsaver.flagsaver():
            flags.FLAGS(["show", *arguments])
            command.main([str(path)], {})
        return capsys.readouterr().out

    return shown


def ids(text):
    return " ".join(re.findall(r"^=== (\S+)", text, re.MULTILINE))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "test_final"),
        ("--split=test", "test_final"),
        ("--agent=warm_start", "test_warm_start"),
        ("--split=validation", "validation"),
        ("--step=2", "s2 easy2"),
        ("--step=last", "s3 easy3"),
        ("--split=train", "s3 easy3 s2 easy2 s1"),
        ("--split=train --limit=0", "s3 easy3 s2 easy2 s1 easy1"),
        ("--split=train --family=count", "easy3 easy2 easy1"),
        ("--split=train --failed", "s3 s2 s1"),
        ("--task=s1", "s1"),
        ("--evaluation=1", "first"),
        ("--evaluation=last", "second"),
    ],
)
def test_flags_choose_the_trajectories(shown, arguments, expected):
    assert ids(shown(*arguments.split())) == expected


def test_a_run_that_has_not_ended_shows_its_latest_steps(shown, run):
    (run / "summary.json").unlink()
    text = shown("--limit=2")
    assert ids(text) == "s3 easy3" and "More tasks match" in text
    assert text.count("Be brief.") == 1 and "system     (as above)" in text


def test_only_the_failed_attempts_of_a_group_are_shown(shown):
    text = shown("--step=1", "--failed")
    assert "--- 1 attempt of 2" in text and "s1 said 0" in text and "said 1" not in text
    assert shown("--step=1", "--failed", "--family=count") == "No trajectory matches.\n"


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("--step=9", "Choose from 1, 2, 3"),
        ("--step=1 --split=test", "None of them has one"),
        ("--step=1 --family=ownr", "Choose from count, owner"),
        ("--evaluation=3", "Choose from 1, 2"),
    ],
)
def test_a_choice_that_the_run_lacks_is_refused(shown, arguments, advice):
    with pytest.raises(InputError, match=advice):
        shown(*arguments.split())


def test_a_folder_without_trajectories_is_refused(shown, tmp_path):
    with pytest.raises(InputError, match="holds no trajectories"):
        shown(path=tmp_path)


def test_no_text_controls_the_terminal(shown, tmp_path):
    said = Message("assistant", ESCAPES, (ToolCall("", ESCAPES, ESCAPES),), reasoning=ESCAPES)
    conversation = Conversation((said, Message("tool", f"\n=== {ESCAPES}")))
    episode = Trajectory((conversation,), ESCAPES, rewards={"\x1b": 1}, notes={"\x1b": ESCAPES})
    task = Task("t", ESCAPES, {"\x1b": ESCAPES}, ESCAPES, ESCAPES)
    save_groups(tmp_path / "\x1b.jsonl", [Group((task,), ((episode,),))])
    text = shown(path=tmp_path / "\x1b.jsonl")
    assert text.replace("\n", "").isprintable() and r"\x1b]0;title" in text and ids(text) == "t"


def test_forgetting_reaches_what_an_evaluation_kept(shown, run):
    assert len(forget(Store(run, "hashing"), containing="second said").logs) == 2
    assert ids(shown("--evaluation=2")) == "" and ids(shown("--evaluation=1")) == "first"


def test_an_evaluation_that_cannot_be_kept_only_warns(tmp_path, caplog):
    (tmp_path / "trajectories").write_text("A file.")
    keep_evaluation(epath.Path(tmp_path), "test", "m", [group("t")])
    assert "are not kept" in caplog.text


@pytest.mark.slow
def test_the_command_shows_a_released_run_without_jax(tmp_path):
    with tarfile.open(ARCHIVES / "run.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    program = (
        "import sys; sys.modules['jax'] = None; import grpo_jax.experiments.cli as c; c.main()"
    )
    for arguments, log in (["run"], "run/trajectories/test_final"), (["crashed_run"], "step_00001"):
        command = [sys.executable, "-c", program, "show", *arguments]
        text = subprocess.check_output(command, cwd=tmp_path, text=True)
        assert log in text.splitlines()[0] and ids(text) and "\nassistant  " in text
