"""Remote models as judges, teachers, agents and writers. They are scripted: this is plumbing."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from grpo_jax import api
from grpo_jax.clients.costs import Price
from grpo_jax.clients.openai_wire import write_message
from grpo_jax.runs.judge_check import check
from grpo_jax.tasks.art_e import write_questions
from grpo_jax.tasks.mail_sample import write_sample_maildir
from grpo_jax.tasks.suite import build_suite
from grpo_jax.testing import calling
from grpo_jax.training import evaluation
from grpo_jax.training.remote import remote_demonstrations
from grpo_jax.training.remote import remote_model as configured
from grpo_jax.types import Message, ModelError, Options
from tests.remote import remote_model

TUTORIAL = Path(__file__).parents[2] / "docs" / "train.md"


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def storekeeper(messages):
    if messages[-1]["role"] == "tool":
        return messages[-1]["content"]
    _, _, count, item = messages[-1]["content"].rstrip(".").split()
    return write_message(calling("take", item=item, count=int(count)))


def judge(score):
    def reply(messages):
        shown = json.loads(messages[-1]["content"])
        if "attempts" not in shown:
            return json.dumps({"passes": "left" in str(shown["steps"][-1])})
        return json.dumps([{"id": a["id"], "score": score(a)} for a in shown["attempts"]])

    return reply


@pytest.mark.slow
def test_the_tutorial_runs(tmp_path):
    commands, *_ = re.findall(r"```sh\n(.*?)```", TUTORIAL.read_text(), re.DOTALL)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        ["sh", "-ec", commands], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True
    )
    assert json.loads((tmp_path / "runs/try/summary.json").read_text())["eval"]["final"]["n"] == 4


def test_a_remote_model_is_evaluated_on_any_environment():
    with remote_model(storekeeper) as server:
        config = api.load_config("own:smoke", {"remote.model": "m", "remote.base_url": server.url})
        assert asyncio.run(api.evaluate(config, remote=True))["eval"]["m"]["success"] == 1
        server.reply = lambda _: "I cannot say."
        config.data.name = "helpdesk"
        assert asyncio.run(api.evaluate(config, remote=True))["eval"]["m"]["success"] == 0


FILTERED = 400, {"error": {"code": "content_filter", "message": "Filtered."}}


def many_tasks(server, folder):
    rows = [{"prompt": f"Say yes {n}.", "reference": "yes"} for n in range(300)]
    (folder / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"data.path": folder / "p.jsonl", "data.num_test": 60, "data.num_train": 60}
    return api.load_config("own", settings | {"remote.model": "m", "remote.base_url": server.url})


def refusing_the_first_task(refusal):
    first = {}

    def reply(messages):
        asked = messages[-1]["content"]
        return refusal if first.setdefault("asked", asked) == asked else "yes"

    return reply


@pytest.mark.parametrize(
    "refusal", [FILTERED, (403, {"error": "Flagged."}), (400, {"error": "Prompt is too long."})]
)
def test_one_refused_task_is_counted_and_the_others_are_scored(tmp_path, refusal):
    with remote_model(refusing_the_first_task(refusal)) as server:
        found = asyncio.run(api.evaluate(many_tasks(server, tmp_path), remote=True))["eval"]["m"]
    assert (found["n"], found["refused"], found["success"]) == (59, 1, 1)


@pytest.mark.parametrize(
    ("refusal", "problem"),
    [(FILTERED, r"tasks failed.*Filtered"), ((401, {}), "api_key_env"), ((404, {}), "no model")],
)
def test_a_server_that_refuses_everything_stops_an_evaluation_early(tmp_path, refusal, problem):
    with remote_model(lambda _: refusal) as server, pytest.raises(api.InputError, match=problem):
        asyncio.run(api.evaluate(many_tasks(server, tmp_path), remote=True))
    assert len(server.requests) < 40


def test_a_refused_demonstration_is_replaced_by_another(tmp_path, caplog):
    with remote_model(refusing_the_first_task(FILTERED)) as server:
        config = many_tasks(server, tmp_path)
        config.warm_start.demonstrations = 5
        suite = build_suite(config)
        assess = evaluation.by_verifier(suite.verify)
        assert len(asyncio.run(remote_demonstrations(config, suite, assess))) == 5
    assert "1 of 6 tasks failed" in caplog.text


def test_inside_a_run_a_refusal_cuts_one_turn_and_many_stop_it(tmp_path):
    with remote_model(lambda _: FILTERED) as server:
        model = configured(many_tasks(server, tmp_path))

        def ask():
            return asyncio.run(model.complete([Message("user", "Hello")], (), Options()))

        assert all(ask().truncated for _ in range(15))
        with pytest.raises(api.InputError, match="refuses every request"):
            ask()


@pytest.mark.slow
def test_without_references_a_teacher_and_a_judge_train_and_evaluate(tmp_path):
    (tmp_path / "p.csv").write_text("prompt\n" + "".join(f"I need {n} nuts.\n" for n in range(20)))
    (tmp_path / "task.py").write_text(
        "from grpo_jax.examples.stockroom import TOOLS, episode\nRUBRIC = 'Be exact.'"
    )
    with remote_model(storekeeper) as teacher, remote_model(judge(lambda a: 1 / a["id"])) as grader:
        settings = {"data.path": tmp_path / "p.csv", "data.task_file": tmp_path / "task.py"}
        settings |= {"remote.model": "t", "remote.base_url": teacher.url, "grpo.steps": 1}
        settings |= {"warm_start.kind": "remote", "warm_start.demonstrations": 2}
        settings |= {"reward.judge.base_url": grader.url, "system.cache_dir": tmp_path}
        settings |= {"model.context": 256, "system.microbatch_tokens": 256}
        summary = asyncio.run(api.train(api.load_config("own:smoke", settings), tmp_path / "run"))
    assert (
        len(teacher.requests) == 4
        and summary["win_rate"]["n"] == summary["eval"]["final"]["n"] == 4
    )
    assert all("Be exact." in request["messages"][0]["content"] for request in grader.requests)
    assert "reward/ruler" in (tmp_path / "run" / "metrics.jsonl").read_text()


def test_the_judge_check_finds_a_judge_that_follows_the_order_and_pays_once(tmp_path):
    def run(server, name):
        settings = {"reward.judge.base_url": server.url, "reward.judge.model": name}
        settings |= {"system.cache_dir": tmp_path, "grpo.group_size": 8, "grpo.steps": 50}
        return asyncio.run(
            check(api.load_config("quickstart:smoke", settings), None, 12, Price(1e3, 0))
        )

    with remote_model(judge(lambda attempt: 1 / attempt["id"])) as server:
        swayed = run(server, "first is best")
        assert swayed["changed_by_order"]["mean"] > 0.25 and swayed["failure_rate"] == 0
        assert swayed["agreement"]["interval"][0] < 0.5 < swayed["agreement"]["interval"][1]
        assert swayed["cost_of_the_run"].items() >= {"calls": 100, "money": 10}.items()
        paid = len(server.requests)
        again = run(server, "first is best")
        assert len(server.requests) == paid and again["agreement"] == swayed["agreement"]

        server.reply = judge(lambda attempt: 1 / len(str(attempt["steps"])))
        assert run(server, "steady")["changed_by_order"]["mean"] == 0
        server.reply = lambda _: "They are all fine."
        broken = run(server, "broken")
        assert broken["failure_rate"] == 1 and "each id" in broken["first_failure"]
        server.reply = lambda _: ""
        assert run(server, "mended")["failure_rate"] == 1
        server.reply = judge(lambda attempt: 1 / attempt["id"])
        assert run(server, "mended")["failure_rate"] == 0


def test_a_few_refused_mails_are_skipped_and_many_stop_the_writer(tmp_path):
    class Writer:
        def __init__(self, refusals):
            self.refusals = iter(range(refusals))

        async def complete(self, messages, *_):
            if next(self.refusals, None) is not None:
                raise ModelError("filtered")
            sender = json.loads(messages[-1].content)["from"]
            return Message("assistant", json.dumps({"question": "Who?", "answer": sender}))

    write_sample_maildir(tmp_path / "maildir", 0)
    rows, _ = asyncio.run(write_questions(Writer(1), Options(), str(tmp_path), 8))
    assert len(rows) == 7
    with pytest.raises(api.InputError, match=r"5 of 8 requests failed\. The first: filtered"):
        asyncio.run(write_questions(Writer(5), Options(), str(tmp_path), 8))


def test_written_questions_are_checked_against_their_mail_and_can_be_trained_on(tmp_path):
    def writer(messages):
        mail = json.loads(messages[-1]["content"])
        answer = mail["date"] if mail["date"][-1] in "1234567" else mail["date"][:-2] + "99"
        return json.dumps(
            {"question": f"When did {mail['from']} write {mail['subject']}?", "answer": answer}
        )

    write_sample_maildir(tmp_path / "maildir", 0)
    with remote_model(writer) as server:
        model = configured(
            api.load_config("enron", {"remote.model": "w", "remote.base_url": server.url})
        )
        rows, asked = asyncio.run(write_questions(model, Options(), str(tmp_path), 40))
    assert 15 < len(rows) < asked == 40 and not any(row["answer"].endswith("99") for row in rows)
    (file := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "data.name": "mail_questions",
        "data.path": file,
        "system.cache_dir": tmp_path / "c",
    }
    suite = build_suite(api.load_config("enron", settings))
    assert suite.train and all(task.reference["sources"] for task in suite.test)
    outcomes = set()
    for task in suite.train:
        shown = asyncio.run(suite.demonstrate(task, "correct", 0))
        verdict = suite.verify(task, shown)
        assert verdict.success == bool(verdict.measures["source_found"])
        assert not any(result.is_error for result in shown.results)
        outcomes.add((verdict.success, *(call.name for call in shown.tool_calls)))
    assert outcomes - {(False, "search")} == {(True, "search", "read")}
