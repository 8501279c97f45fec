import json
import sqlite3

import httpx
import pytest
from starlette.responses import JSONResponse

from grpo_jax.clients.costs import Price
from grpo_jax.serving.ratings import BackgroundJudge
from grpo_jax.testing import ScriptedModel
from grpo_jax.types import Message, ModelError, Usage
from tests.serving import stack
from tests.serving.stack import MODEL, REPLAYED, eventually


def test_only_a_rated_episode_is_replayed_until_a_complaint(caller):
    assert caller.ask("Who has 1?") == caller.ask("Who has 1?") == MODEL
    assert caller.rate(caller.replies[0].json()["id"]).json()["trajectory_id"] == caller.id
    assert caller.ask("Who has 1?") == REPLAYED
    assert {reply.json()["usage"]["total_tokens"] for reply in caller.replies} == {0}
    caller.rate(caller.id, 0)
    assert caller.ask("Who has 1?") == MODEL


def test_no_tool_is_replayable_by_default(start):
    caller = start(service={"replayable_tools": ()})
    caller.learn("Who has 1?")
    assert caller.ask("Who has 1?") == MODEL


def test_unrated_episodes_are_reused_by_choice(start):
    caller = start(reuse={"reuse_unrated": True})
    caller.ask("Who has 1?")
    eventually(caller.service.reuse.store.counts)
    assert caller.ask("Who has 1?") == REPLAYED
    caller.rate(caller.id, 0.5)
    assert caller.ask("Who has 1?") == MODEL


def test_bad_feedback_is_refused(caller):
    caller.ask("Who has 1?")
    assert caller.rate("traj_unknown").status_code == 404
    assert stack.Caller(caller.url, "sk-other").rate(caller.id).status_code == 404
    for reward in ("1.5", "-1", '"1"', "true", "null", "NaN"):
        body = f'{{"trajectory_id": "{caller.id}", "reward": {reward}}}'
        assert caller.http.post("/v1/feedback", content=body).status_code == 422
    for body in ("", "[]", '{"reward": 1}'):
        assert caller.http.post("/v1/feedback", content=body).status_code == 422
    assert caller.ask("Who has 1?") == MODEL


def test_episodes_keep_their_ids_though_the_upstream_reuses_call_ids(caller, provider):
    provider.call_id = lambda: "call_0"
    abandoned = caller.post("Who has 1?").headers["x-trajectory-id"]
    caller.ask("Who has 1?")
    assert caller.id != abandoned


def test_ids_outlive_a_restart_even_in_mid_episode(tmp_path, provider):
    with stack.proxy(tmp_path, provider.url) as caller:
        caller.ask("Who has 1?")
        ended, begun = caller.id, caller.post("Who has 2?")
    call = begun.json()["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": '{"desk": 1}'}
    with stack.proxy(tmp_path, provider.url) as caller:
        assert caller.rate(ended).status_code == 200 and caller.ask("Who has 1?") == REPLAYED
        resumed = caller.post([{"role": "user", "content": "Who has 2?"}, call, result])
    assert resumed.headers["x-trajectory-id"] == begun.headers["x-trajectory-id"]


def test_an_episode_may_end_at_its_call(caller):
    caller.rate(caller.post("Who has 1?").json()["id"])
    assert caller.post("Who has 1?").headers["x-reuse-action"] == "replay"


def test_the_judge_rates_what_callers_do_not_and_its_cost_is_counted(start):
    def verdict(messages):
        if len(model.requests) == 1:
            raise ModelError("An outage.")
        passes = "Who has 2?" not in messages[-1].content
        return Message(
            "assistant", f"```json\n{json.dumps({'passes': passes})}```", usage=Usage(50, 5)
        )

    model = ScriptedModel(verdict)
    caller = start(
        judge=BackgroundJudge(model, "j", delay=1), service={"prices": {"j": Price(1e4, 0)}}
    )
    caller.ask("Who has 3?")
    caller.rate(caller.id, 0)
    for n in (1, 2):
        caller.ask(f"Who has {n}?")
    eventually(lambda: 'feedback_total{source="judge"} 2.0' in caller.http.get("/metrics").text)
    assert caller.status()["live"].items() >= {"calls_saved": -2, "money_saved": -1}.items()
    assert [caller.ask(f"Who has {n}?") for n in (1, 2, 3)] == [REPLAYED, MODEL, MODEL]
    assert len(model.requests) == 3


def test_a_ledger_from_a_newer_version_is_refused(tmp_path, provider):
    stack.Ledger(tmp_path).close()
    sqlite3.connect(tmp_path / "memory.ledger.sqlite").execute("PRAGMA user_version = 99")
    with pytest.raises(ValueError, match="Upgrade"):
        stack.Ledger(tmp_path)


def test_each_reply_to_a_repeated_turn_keeps_its_own_rating(caller, provider):
    caller.ask("Who has 1?")
    provider.script = lambda _: "Wrong."
    again = caller.post(caller.messages[:-1])
    provider.fault = lambda _: JSONResponse({}, 500)
    caller.post(caller.messages[:-1])
    assert (
        again.headers["x-trajectory-id"] == caller.id and caller.rate(caller.id, 0).json()["stored"]
    )
    caller.rate(again.json()["id"], 0)
    caller.rate(caller.replies[-1].json()["id"], 1)
    assert caller.ask("Who has 1?") == REPLAYED and caller.answer == "At D1x."


def test_a_complaint_counts_though_the_episode_then_failed(caller, provider):
    caller.learn("Who has 1?")
    provider.fault = lambda _: JSONResponse({}, 500)
    with pytest.raises(httpx.HTTPStatusError):
        caller.ask("Who has 1?", tool=lambda name, id: "Error")
    provider.fault = None
    assert caller.rate(caller.replies[0].headers["x-trajectory-id"], 0).json()["stored"]
    assert caller.ask("Who has 1?") == MODEL


def test_a_forced_first_call_stays_in_its_partition_across_a_restart(tmp_path, provider):
    with stack.proxy(tmp_path, provider.url) as caller:
        call = caller.post("Who has 1?", tool_choice="required").json()["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": '{"desk": 1}'}
    with stack.proxy(tmp_path, provider.url) as caller:
        caller.rate(
            caller.post([{"role": "user", "content": "Who has 1?"}, call, result]).json()["id"]
        )
        replies = [caller.post("Who has 1?", tool_choice=choice) for choice in ("auto", "required")]
    assert [reply.headers["x-reuse-action"] for reply in replies] == ["regenerate", "replay"]
