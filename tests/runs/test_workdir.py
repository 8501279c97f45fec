import asyncio
import json
import os
import signal
import socket
import sqlite3
import time

import fsspec
import pytest
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem

from grpo_jax import api
from grpo_jax.memory.store import Store
from grpo_jax.reporting.metrics import read_metrics
from grpo_jax.runs import workdir
from grpo_jax.runs.train import deferred_signals
from grpo_jax.runs.workdir import Workdir
from grpo_jax.training import evaluation
from grpo_jax.training.checkpoint import Checkpoints, Progress
from grpo_jax.types import Entry
from tests import tiny


@pytest.fixture(autouse=True)
def prompt_leases(monkeypatch):
    monkeypatch.setattr(workdir, "_SETTLING_SECONDS", 0)


def train(folder, on_metrics=None, **changes):
    config = api.load_config("quickstart:smoke", tiny.BRIEF_RUN | changes)
    return asyncio.run(api.train(config, folder, on_metrics))


@pytest.mark.slow
def test_a_run_that_keeps_its_warm_start_is_tested_once(tmp_path, monkeypatch):
    attempt, names = evaluation.attempt, []
    monkeypatch.setattr(evaluation, "attempt", lambda *a: names.append(a[0]) or attempt(*a))
    summary = train(tmp_path, **{"grpo.steps": 0})
    assert names == ["test_warm_start"]
    assert summary["eval"]["final"]["values"] == summary["eval"]["warm_start"]["values"]
    logs = tmp_path / "trajectories"
    assert (logs / "test_final.jsonl").read_text() == (logs / "test_warm_start.jsonl").read_text()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"model_type": "llama"}', "not written by grpo-jax"),
        ("config.json", '{"format_version": 99}', "newer grpo-jax"),
        ("summary.json", '{"format_version": 1, "eval": {}}', "checkpoints are gone"),
    ],
)
def test_a_new_run_overwrites_nothing(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(api.InputError, match=message):
        train(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == [content]


def test_a_workdir_in_use_or_at_another_kind_of_address_is_refused(tmp_path):
    with (
        Workdir(tmp_path).locked(),
        pytest.raises(workdir.Busy, match="Another process"),
    ):
        train(tmp_path)
    with pytest.raises(api.InputError, match="starts with gs://"):
        train("ftp://127.0.0.1/run")


def test_a_second_sigterm_still_lets_the_step_be_saved(request):
    # A job in the background starts with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with deferred_signals() as received:
        signal.raise_signal(signal.SIGTERM)
        assert callable(signal.getsignal(signal.SIGTERM))  # Or the next would end the tests.
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert received == [signal.SIGTERM]


def test_a_resume_on_other_test_tasks_is_refused(tmp_path):
    run, config = Workdir(tmp_path), api.load_config("quickstart:smoke", tiny.BRIEF_RUN)
    run.write("config", {"config": config.to_dict()})
    Checkpoints(run.checkpoints).save(Progress(0, evaluations={"warm_start": {"tasks": "others"}}))
    with pytest.raises(api.InputError, match="tasks have changed"):
        train(tmp_path)


@pytest.mark.slow
def test_a_run_on_a_drive_is_stopped_resumed_extended_and_branched(tmp_path, monkeypatch):
    monkeypatch.setattr(workdir, "_MOUNTED", ("",))
    opened, connect = [], sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda f, *a, **k: opened.append(f) or connect(f, *a, **k)
    )
    run, steps, usual = tmp_path / "run", {"grpo.steps": 3}, signal.getsignal(signal.SIGTERM)
    with pytest.raises(api.Stopped, match=r"saved at step 1\. The same command resumes"):
        train(run, lambda step, row: os.kill(os.getpid(), signal.SIGTERM), **steps)
    assert signal.getsignal(signal.SIGTERM) is usual and not (run / ".lease").exists()

    def crash(step, row):
        assert step == 2, "crashed"

    with pytest.raises(AssertionError, match="crashed"):
        train(run, crash, **steps, **{"system.checkpoint_minutes": 1e-9})
    assert Checkpoints(run / "checkpoints").latest().step == 2

    first = train(run, **steps)
    with pytest.raises(api.InputError, match=r"grpo\.steps was 3, and is now 2"):
        train(run, **{"grpo.steps": 2})
    tested = (run / "trajectories/test_final.jsonl").read_text()
    longer = train(run, **{"grpo.steps": 4})
    assert (run / "trajectories/finished_step_3/test_final.jsonl").read_text() == tested
    assert Checkpoints(run / "checkpoints").steps() == [3, 4]
    assert (first["best_step"], longer["best_step"]) == (3, 4)
    assert Workdir(run).read("summary_step_3") == first
    assert [row["step"] for row in read_metrics(run)] == [1, 2, 3, 4]
    assert opened and not any(str(file).startswith(str(run)) for file in opened)
    assert Store(run).position == Checkpoints(run / "checkpoints").latest().memory_position > 0

    train(tmp_path / "branch", **{"warm_start.run": run, "grpo.steps": 0})
    tests = (
        run / "trajectories/test_final.txt",
        tmp_path / "branch/trajectories/test_warm_start.txt",
    )
    assert tests[0].read_text() == tests[1].read_text()


@pytest.fixture
def bucket(monkeypatch):
    """A file system in memory stands in for the service."""

    class Buckets(MemoryFileSystem):
        protocol, store, pseudo_dirs = ("gs", "gcs"), {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("gs://"))

    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda name: Buckets())
    monkeypatch.delattr(fsspec, "filesystem")
    folder = Workdir("gs://bucket/run")
    folder.create()
    return folder


def test_a_bucket_gets_the_memory_and_gives_it_back(bucket):
    store = Store(bucket.memory, "hashing")
    store.add(Entry("", "note", "kept", {}, 1.0))
    bucket.write("summary", {"best_step": 1})
    bucket.publish()
    again = Workdir("gs://bucket/run")
    assert again.local != bucket.local and again.read("summary") == {"best_step": 1}
    assert [entry.query for entry in Store(again.memory).entries()] == ["kept"]


def test_a_half_written_checkpoint_in_a_bucket_is_no_run(bucket):
    step = bucket.checkpoints / "0"
    step.mkdir(parents=True)
    (step / "_CHECKPOINT_METADATA").write_text("{}")
    assert not bucket.holds_run()
    (step / "commit_success.txt").write_text("")
    assert bucket.holds_run()


def test_of_two_that_found_no_lease_the_later_one_gets_it(bucket, monkeypatch):
    rival = json.dumps({"host": "elsewhere", "pid": 1, "time": time.time()})
    monkeypatch.setattr(time, "sleep", lambda _: (bucket.path / ".lease").write_text(rival))
    with pytest.raises(workdir.Busy, match="elsewhere"), bucket.locked():
        pass


@pytest.mark.parametrize(
    ("host", "pid", "age", "is_free"),
    [
        ("elsewhere", 1, 0, False),
        ("elsewhere", 1, 999, True),
        (socket.gethostname(), 1, 0, False),
        (socket.gethostname(), 2**22 + 1, 0, True),
    ],
)
def test_a_lease_lasts_while_its_holder_lives(bucket, host, pid, age, is_free):
    lease = bucket.path / ".lease"
    lease.write_text(json.dumps({"host": host, "pid": pid, "time": time.time() - age}))
    try:
        with bucket.locked():
            assert json.loads(lease.read_text())["pid"] == os.getpid()
    except workdir.Busy:
        pass
    assert lease.exists() != is_free
