import pytest
from etils import epath

from grpo_jax.memory.store import Store
from grpo_jax.reporting.trajectories import load_groups, save_groups, write_groups
from grpo_jax.reuse.episodes import remember
from grpo_jax.runs.forget import forget
from grpo_jax.types import Conversation, Group, Message, Task, Trajectory

SAID = {"Who is 1": "José\nNúñez", "Who is 10": "Bob", "Call JOSÉ\u200bNÚÑEZ": "No", "Hi": "Hello"}
FOLDERS = ("trajectories", "trajectories/finished_step_2")


def write_logs(folder, prompts):
    """The first two prompts that there are form one chain."""
    tasks = [Task(f"t{list(SAID).index(prompt)}", prompt) for prompt in prompts]
    chains = [[t for t in tasks if t.id < "t2"], *([t] for t in tasks if t.id >= "t2")]
    groups = [Group(tuple(chain), 2 * (tuple(map(attempt, chain)),)) for chain in chains]
    write_groups(folder / "test.txt", groups)
    save_groups(folder / "test.jsonl", groups)


def attempt(task):
    said = (Message("user", task.prompt), Message("assistant", SAID[task.prompt]))
    return Trajectory((Conversation(said),), SAID[task.prompt])


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "run", "hashing")
    (tmp_path / "run/config.json").write_text('{"format_version": 1}')
    for folder in FOLDERS:
        write_logs(tmp_path / "run" / folder, SAID)
    for task in (Task("t", prompt) for prompt in list(SAID)[:2]):
        remember(store, task, attempt(task), 1, "m")
    return store


def assert_logs_hold(store, prompts):
    run = store.file.parent
    write_logs(expected := run.parent / "expected", prompts)
    for folder in FOLDERS:
        for name in ("test.txt", "test.jsonl"):
            assert (run / folder / name).read_text() == (expected / name).read_text()
        assert load_groups(epath.Path(run / folder / "test.jsonl"), 9)


def test_a_name_leaves_every_log_and_the_other_tasks_stay(store):
    dry = forget(store, containing="José Núñez", dry_run=True)
    assert (dry.entries, len(dry.logs)) == (1, 4)
    assert forget(store, containing="Stan").logs == []
    assert_logs_hold(store, SAID)
    assert forget(store, containing="José Núñez") == dry
    assert_logs_hold(store, ["Who is 10", "Hi"])
    assert [entry.query for entry in store.entries()] == ["Who is 10"]


def test_an_entrys_id_reaches_its_query_in_the_logs(store):
    assert forget(store, [store.entries()[0].id]).entries == 1
    assert_logs_hold(store, list(SAID)[1:])


def test_a_draft_that_a_crash_cut_short_is_cleaned(store):
    logs = store.file.parent / "trajectories"
    (logs / "step.tmp").write_text((logs / "test.jsonl").read_text().split("\n")[0][:-9])
    forget(store, containing="José Núñez")
    assert (logs / "step.tmp").read_text() == ""


def test_a_folder_that_is_no_run_is_not_searched(store):
    (store.file.parent / "config.json").write_text('{"of": "another program"}')
    assert forget(store, containing="José Núñez").logs == []
    assert_logs_hold(store, SAID)
