"""`estimate` counts what the real engine does with a recording."""

import contextlib
import json
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from grpo_jax.clients.costs import Price
from grpo_jax.data.conversations import LoggedConversation
from grpo_jax.experiments.benchmarks.proxy import processes, replicas
from grpo_jax.memory.store import Store
from grpo_jax.reporting.savings import report
from grpo_jax.reuse import AUDIT_RATE
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.handover import new_call_id
from grpo_jax.reuse.recall import Decision, declined
from grpo_jax.runs.estimate import Engine, Replay, estimate, figures_of
from grpo_jax.types import InputError, Message, ToolCall
from tests import postgres
from tests.serving import stack


def said(role, content):
    return {"role": role, "content": content}


def called(name, id, result):
    call = {"id": f"{name}-{id}", "type": "function"}
    call["function"] = {"name": name, "arguments": json.dumps({"id": id})}
    turn = said("assistant", "") | {"tool_calls": [call]}
    return [turn, said("tool", json.dumps(result)) | {"tool_call_id": call["id"]}]


def one_question(answer="It is in Oslo.", **fields):
    looked = called("get_order", "A7", {"at": "Oslo"})
    messages = [said("user", "Where is A7?"), *looked, said("assistant", answer)]
    return LoggedConversation("log", messages, **fields)


def support(number):
    """A customer names an account, and the model reads it and its order, and cancels that."""
    user, order = f"user_{1000 + 7 * number}", f"W{500000 + 13 * number}"
    messages = [
        said("user", "I want to cancel."),
        said("assistant", "What is your account?"),
        said("user", f"It is {user}."),
        *called("get_user", user, {"orders": [order]}),
        *called("get_order", order, {"status": "open"}),
        *called("cancel_order", order, {"status": "cancelled"}),
        *called("get_refund", order, {"days": 3}),
        said("assistant", f"Order {order} is cancelled."),
    ]
    return LoggedConversation("log", messages, user=user)


def test_a_repeat_saves_exactly_what_it_cost():
    found = estimate(3 * [one_question(model="m")], prices={"m": Price(2, 10)}, audit_rate=0)
    whole, last = found["all"], found["last"]
    assert (whole["calls"], whole["calls_saved"], whole["reads"]) == (6, 4, 2)
    assert last["conversations"] == 1 and last["reads_wasted"] == last["wrong_answers"] == 0
    assert last["output_tokens_saved"] == round(len('get_order{"id": "A7"}It is in Oslo.') / 4)
    cost = (2 * last["input_tokens"] + 10 * last["output_tokens"]) / 1e6
    assert last["money_saved"] == last["money"] == pytest.approx(cost, rel=0.03)
    assert 0 < last["money_cached_saved"] < last["money_saved"]
    text = " ".join(report(found, has_prices=True).split())
    for fact in (
        "4 of 6 (66.7%)",
        "=get_order",
        "2 for input and 10",
        "inferred",
        "as with --reuse",
    ):
        assert fact in text


@pytest.mark.parametrize(
    ("log", "options", "saved"),
    [
        (2 * [one_question(reward=1)], {}, 2),
        (2 * [one_question(reward=0)], {}, 0),
        (2 * [one_question()], {"reuse_unrated": False}, 0),
        (2 * [one_question()], {"replayable_tools": []}, 0),
        ([one_question(user="ann"), one_question(user="bob")], {}, 0),
        (2 * [one_question(settings={"thinking": {"type": "enabled"}})], {}, 1),
        ([one_question(), one_question("It has left.")], {}, 1),
    ],
    ids=["good", "bad", "unrated", "no tools", "two users", "thinking", "another answer"],
)
def test_the_proxys_rules_hold(log, options, saved):
    assert estimate(log, audit_rate=0, **options)["all"]["calls_saved"] == saved


class Scripted(Reuse):
    """Makes the reads in `script` at the second user message. It tests only the counting."""

    def resolve(self, exchange):
        exchange.decision = declined("no_useful_read")
        if len(exchange.request.messages) == 3:
            calls = [ToolCall(new_call_id(), n, json.dumps({"id": id})) for n, id in self.script]
            turn = Message("assistant", tool_calls=tuple(calls), action="adapt")
            exchange.decision = Decision("adapt", "", message=turn, code="look_up")
        return exchange.decision


@pytest.mark.parametrize(
    ("script", "saved", "wasted"),
    [
        ([("get_user", "user_1000"), ("get_order", "W500000")], 2, 0),
        ([("get_order", "W500000"), ("get_order", "W1")], 1, 1),
        ([("get_refund", "W500000")], 0, 1),  # The model made it only after a write.
    ],
)
def test_a_read_is_useful_only_before_the_next_write(tmp_path, script, saved, wasted):
    reuse = Scripted(Store(tmp_path, "hashing"), background=False)
    reuse.script = script
    reads = ["get_user", "get_order", "get_refund"]
    replay = Replay(Engine(reuse, reads), reads, [support(0)])
    found = figures_of([replay.run(support(0), Price(1, 1))])
    reuse.close()
    assert (found["calls"], found["calls_saved"], found["reads_wasted"]) == (6, saved, wasted)
    assert (found["input_tokens_saved"] > 0) == (not wasted)  # Its result is read at every turn.


def test_mistakes_are_named():
    with pytest.raises(InputError, match=r"no tool 'get_ordr'\. It has get_order"):
        estimate([one_question()], ["get_ordr"])
    with pytest.raises(InputError, match="no message from the assistant"):
        estimate([replace(one_question(), messages=[said("user", "Hi")])])


@pytest.fixture
def optimised(monkeypatch):
    """For new processes. A policy's training runs each program hundreds of times."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "False")


@pytest.mark.slow
def test_replicas_replay_a_log_as_one_proxy_does_and_take_every_rating(monkeypatch, optimised):
    @contextlib.contextmanager
    def forked(version, *flags):  # The proxy's benchmark tests `serve` itself.
        log = version.folder / "log"
        with stack.command(log, f"--audit_rate={AUDIT_RATE}", *flags) as (process, caller):
            yield processes.Running(caller.url, psutil.Process(process.pid))

    monkeypatch.setattr(processes.Version, "serve", forked)
    postgres.shared()  # It skips if there is no PostgreSQL.
    log = [replace(support(number), reward=1.0) for number in range(10)]
    found = replicas.measure(log, ["get_user", "get_order", "get_refund"], [0], "hashing")
    (order,) = found["replicas"]["orders"]
    assert (order["calls"], order["ratings"], order["ratings_refused"]) == (18, 10, 0)
    assert found["replicas"] == found["one"]


@pytest.mark.slow
def test_the_command_finds_look_ups_across_users(tmp_path, optimised):
    log, out = tmp_path / "log.jsonl", tmp_path / "out.json"
    records = ({"messages": c.messages, "user": c.user} for c in map(support, range(50)))
    log.write_text("\n".join(map(json.dumps, records)))
    command = [sys.executable, "-m", "grpo_jax.experiments.cli", "estimate", log, f"--json={out}"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    last = json.loads(out.read_text())["last"]
    assert last["calls_saved"] >= last["calls"] / 4 and last["reads_wasted"] == 0
    assert "--replayable_tools=get_order,get_refund,get_user" in printed and "a guess" in printed
