"""`forget` reaches what the proxy holds beside the entries, and nothing of anybody else's."""

import asyncio
import contextlib
import json
import zlib

import pytest

from grpo_jax.memory.records import digest
from grpo_jax.memory.store import Store
from tests import postgres
from tests.serving import stack
from tests.serving.test_credentials import HELLO

place = postgres.place


def forget(folder, text):
    with contextlib.closing(Store(folder)) as store:
        store.forget(containing=text)


def next_request(question, reply):
    call = reply.json()["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": '{"desk": 1}'}
    return [{"role": "user", "content": question}, call, result]


def queries(caller):
    return {entry.query for entry in caller.service.reuse.store.entries()}


def test_an_open_episode_is_forgotten_with_its_later_turns(caller, tmp_path):
    questions = ("Is 1 with Ann\u00a0Lee?", "Is 2 with Bo?")
    ann, bo = map(caller.post, questions)
    forget(tmp_path, "Ann Lee")
    assert "Ann" not in str(caller.status())
    rows = caller.service.reuse.store.database.run("SELECT data FROM held")
    held = b"".join(zlib.decompress(data) for (data,) in rows)
    assert b"Ann" not in held and b"Bo" in held
    ann, bo = (caller.post(next_request(*pair)) for pair in zip(questions, (ann, bo), strict=True))
    assert [caller.rate(r.json()["id"]).status_code for r in (ann, bo)] == [404, 200]
    assert queries(caller) == {"Is 2 with Bo?"} and "Ann" not in str(caller.status())
    caller.learn("Is 3 with Ann Lee?")  # This one began after the forget.


def test_an_episode_is_forgotten_while_its_request_is_in_flight(caller, provider, tmp_path):
    async def slow(_):
        await asyncio.to_thread(forget, tmp_path, "Ann Lee")
        return provider._chat({"messages": [{"role": "user", "content": ""}]})

    provider.fault, provider.script = slow, lambda _: "It is Ann Lee."
    assert caller.rate(caller.post("Who is on call?").json()["id"]).status_code == 404
    assert not queries(caller)


def test_an_episode_that_spans_a_restart_stays_forgotten(tmp_path, provider):
    with stack.proxy(tmp_path, provider.url) as caller:
        begun = caller.post("Is 1 with Ann Lee?")
    forget(tmp_path, "Ann Lee")
    with stack.proxy(tmp_path, provider.url) as caller:
        ended = caller.post(next_request("Is 1 with Ann Lee?", begun))
        assert caller.rate(ended.json()["id"]).status_code == 404 and not queries(caller)


def test_only_the_stored_responses_that_hold_the_name_go(caller, provider, tmp_path):
    def served(text):
        asked = HELLO | {"input": text}
        caller.rate(caller.http.post("/v1/responses", json=asked).json()["id"])
        return caller.http.post("/v1/responses", json=asked).json()["id"]

    ann, bo = served("Greet Ann Lee"), served("Greet Bo")
    forget(tmp_path, "ann lee")
    caller.http.post("/v1/responses", json=HELLO | {"previous_response_id": ann})
    assert b"Ann" not in provider.requests[-1].raw
    provider.fault = lambda _: stack.JSONResponse({}, 404)
    assert [caller.http.get(f"/v1/responses/{id}").status_code for id in (ann, bo)] == [404, 200]


@pytest.mark.parametrize("reply", ["Hello there.", "OK"])
def test_the_ledger_loses_the_digests_of_what_a_forgotten_user_said(place, provider, reply):
    def say(history, text):
        history.append({"role": "user", "content": text})
        history.append((sent := caller.post(history)).json()["choices"][0]["message"])
        return sent.headers["x-trajectory-id"]

    def known(*texts):
        ledger = caller.service.ledger.database
        rows = json.dumps([ledger.run(f"SELECT * FROM {table}") for table in ledger.tables()])
        return [digest(text) in rows or digest([text]) in rows for text in texts]

    provider.script, ann, bo = lambda _: reply, [], []
    with stack.proxy(place, provider.url) as caller:
        ids = [say(ann, "AnnLee"), say(bo, "Bo")]
        say(ann, "Second")
        assert known("AnnLee", "Second", "Bo") == [True, True, True]
        stack.eventually(lambda: len(caller.service.reuse.store.entries()) == 3)
        forget(place, "AnnLee")
        stack.eventually(lambda: caller.http.get("/readyz").status_code == 200)
        assert [say(ann, "Third"), say(bo, "More")] == ids
        assert known("AnnLee", "Second", "Third", "Bo") == [False, False, False, True]
        assert [caller.rate(id).status_code for id in ids] == [404, 200]
        assert not any("Ann" in query for query in queries(caller))
    if not isinstance(place, str):
        data = b"".join(path.read_bytes() for path in place.parent.glob("*ledger*"))
        assert data and digest("AnnLee").encode() not in data


@pytest.mark.parametrize("kind", ["stream", "bypass"])
def test_a_turn_in_flight_leaves_no_digest_in_the_ledger(caller, provider, tmp_path, kind):
    provider.script, history = lambda _: "Hello there.", [{"role": "user", "content": "AnnLee"}]
    history.append(caller.post(history).json()["choices"][0]["message"])
    stack.eventually(lambda: queries(caller))
    provider.script = lambda _: forget(tmp_path, "AnnLee") or "Gone by now."
    fields = {"stream": True} if kind == "stream" else {"n": 2}
    assert caller.post([*history, {"role": "user", "content": "Second"}], **fields).is_success
    ledger = caller.service.ledger.database
    assert ledger.run("SELECT asked FROM receipts") == [("",), ("",)]
    assert digest("Second") not in str(ledger.run("SELECT * FROM links"))
    assert json.loads(ledger.run("SELECT state FROM episodes")[0][0])["is_forgotten"]


def test_a_first_stream_that_is_forgotten_leaves_no_digest(caller, provider, tmp_path):
    provider.script = lambda _: forget(tmp_path, "AnnLee") or "Gone by now."
    assert caller.post("AnnLee", stream=True).is_success
    assert caller.service.ledger.database.run("SELECT asked FROM receipts") == [("",)]
