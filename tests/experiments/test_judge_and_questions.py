"""Both commands as the docs write them, in this process and against scripted models."""

import json
import sys

import pytest
from absl import app, flags

from grpo_jax.experiments import cli, launch
from grpo_jax.tasks.mail_sample import write_sample_maildir
from grpo_jax.training import policy
from tests.remote import remote_model


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # These would set up logging and JAX's cache for every later test.
    monkeypatch.setattr(app, "run", lambda main, flags_parser: main(flags_parser(sys.argv)))
    monkeypatch.setattr(launch, "_quieten_libraries", lambda: None)
    monkeypatch.setattr(policy, "start_jax", lambda _: None)

    def run(*arguments):
        cache = f"--config.system.cache_dir={tmp_path / 'cache'}"
        monkeypatch.setattr(sys, "argv", ["grpo-jax", *arguments, cache])
        cli.main()
        return capsys.readouterr().out

    yield run
    flags.FLAGS.unparse_flags()


def test_judge_reports_the_cost_of_a_run_and_pays_once(command, tmp_path):
    def by_length(messages):
        attempts = json.loads(messages[-1]["content"])["attempts"]
        return json.dumps([{"id": a["id"], "score": 1 / len(str(a["steps"]))} for a in attempts])

    with remote_model(by_length) as server:
        check = ["judge", "--config=quickstart:smoke", "--groups=4", "--price=2.5,10"]
        check += ["--config.reward.judge.model=j", f"--config.reward.judge.base_url={server.url}"]
        found = json.loads(command(*check))
        again = json.loads(command(*check, "--json=check.json"))
        with pytest.raises(SystemExit, match="A price is INPUT,OUTPUT"):
            command(*check, "--price=2.5")
    assert found["groups"] == 4 and found["failure_rate"] == found["changed_by_order"]["mean"] == 0
    # 3 steps of 2 groups, each with 100 tokens in and 10 out.
    assert found["cost_of_the_run"]["money"] == pytest.approx(6 * (100 * 2.5 + 10 * 10) / 1e6)
    assert found["calls_paid_now"] == len(server.requests) > again["calls_paid_now"] == 0
    assert json.loads((tmp_path / "check.json").read_text()) == again


def test_questions_writes_a_new_file_and_pays_once(command, tmp_path):
    def writer(messages):
        mail = json.loads(messages[-1]["content"])
        return json.dumps({"question": f"Who wrote {mail['subject']}?", "answer": mail["from"]})

    write_sample_maildir(tmp_path, 0)
    with remote_model(writer) as server:
        ask = ["questions", "--mail=maildir", "--mails=5"]
        ask += ["--config.remote.model=w", f"--config.remote.base_url={server.url}"]
        assert "Wrote 5 questions" in command(*ask, "--out=questions.jsonl")
        with pytest.raises(SystemExit, match="must be a new file"):
            command(*ask, "--out=questions.jsonl")
        command(*ask, "--out=again.jsonl")
    written = (tmp_path / "questions.jsonl").read_text()
    rows = [json.loads(line) for line in written.splitlines()]
    assert all(row["question"] and row["answer"] and row["message_ids"] for row in rows)
    assert len(rows) == len(server.requests) == 5
    assert (tmp_path / "again.jsonl").read_text() == written
