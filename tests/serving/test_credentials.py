"""Who shares a memory, and what a key reaches once the provider has refused it."""

import asyncio
import logging
import time

import pytest
from starlette.responses import HTMLResponse, JSONResponse, Response

from grpo_jax.memory.records import digest
from grpo_jax.reuse import credentials
from grpo_jax.serving.local import Local
from grpo_jax.serving.tenants import Tenants
from grpo_jax.types import InputError
from tests.serving import stack
from tests.serving.stack import MODEL, REPLAYED, Caller, sse
from tests.serving.test_tenants import named, sha

KEY = ("authorization", "Bearer k")
REFUSAL = {"error": {"code": 401, "message": "No such key."}}
HELLO = {"model": "m", "temperature": 0, "input": "Hi"}


def refuse(_):
    return JSONResponse(REFUSAL, 401)


def stored_response(caller):
    caller.rate(caller.http.post("/v1/responses", json=HELLO).json()["id"])
    reply = caller.http.post("/v1/responses", json=HELLO)
    assert reply.headers["x-reuse-action"] == "replay"
    return f"/v1/responses/{reply.json()['id']}"


def test_a_plain_key_keeps_the_tenant_and_partition_of_format_1():
    routine = "user-agent x-stainless-retry-count traceparent x-request-id x-forwarded-for x-title"
    routine += " sec-fetch-mode accept-language baggage cf-ray idempotency-key x-amzn-trace-id"
    headers = [(name, "1") for name in routine.split()] + [("cookie", "AWSALB=1; __cf_bm=2")]
    route = digest([("api-version", "1"), ("openai-project", "p")])
    for key in (KEY, ("api-key", "k")):
        sent = [key, *headers, ("openai-project", "p")]
        scope = Tenants().of(sent, "api-version=1").scope({}, sent, "api-version=1")
        assert scope == {"proxy.tenant": f"key:{digest([sha('k')])}", "proxy.route": route}


@pytest.mark.parametrize("key", [[], [KEY]], ids=["alone", "beside a shared key"])
def test_any_other_header_separates_tenants(key, tmp_path):
    names = ("x-auth-token", "cookie", "x-forwarded-user", "x-access-token", "x-made-up")
    sent = [[], *([(name, f"id={who}")] for name in names for who in ("ann", "bob"))]
    for tenants in (Tenants(), named(tmp_path, acme={"key_sha256": [sha("k")]})):
        found = [tenants.of([*key, *more]).name for more in sent]
        found += [tenants.of(key, f"access_token={who}").name for who in ("ann", "bob")]
        assert len(set(found)) == len(found)


def test_a_named_tenant_may_rotate_its_key_or_a_gateways_token(tmp_path):
    tenants = named(tmp_path, acme={"key_sha256": [sha("k"), sha("next")]})
    team = ("x-team", "a")
    assert tenants.of([KEY, team]).name == tenants.of([("api-key", "next"), team]).name
    assert tenants.of([("x-auth-token", "next")]).name == "name:acme"


def test_the_log_names_a_header_that_stops_matches_and_the_flag_mends_it(start, caplog):
    caplog.set_level(logging.WARNING)
    url = start(tenants=Tenants(harmless_headers=["X-Run-*"])).url
    Caller(url, **{"x-run-id": "1"}).learn("Who has 1?")
    assert Caller(url, **{"x-run-id": "2"}).ask("Who has 1?") == REPLAYED and not caplog.text
    assert Caller(url, **{"x-job": "hush"}).ask("Who has 1?") == MODEL
    (line,) = caplog.messages
    assert "x-job" in line and "--harmless_headers" in line and "hush" not in line
    with pytest.raises(InputError, match="carries a key"):
        Tenants(harmless_headers=["Authorization"])
    assert not Tenants(harmless_headers=["*"]).of([KEY]).is_anonymous


@pytest.mark.parametrize("where", ["completion", "other route", "inside a 200", "inside a stream"])
def test_a_refused_key_reaches_nothing_until_it_is_accepted_again(caller, provider, where):
    response = stored_response(caller)
    caller.learn("Who has 1?")
    provider.fault = {
        "inside a 200": lambda _: JSONResponse(REFUSAL),
        "inside a stream": lambda _: Response(sse(REFUSAL), media_type="text/event-stream"),
    }.get(where, refuse)
    caller.http.get("/v1/files") if where == "other route" else caller.post("Who has 2?")

    provider.fault = lambda _: JSONResponse({"object": "list", "data": []})
    assert caller.http.get("/v1/models").status_code == 200
    provider.fault = lambda _: HTMLResponse("Please log in.")
    assert caller.post("Who has 1?").text == "Please log in."
    provider.fault = refuse
    replies = [caller.http.get(path) for path in ("/status", "/status.json", response)]
    replies += [caller.rate(caller.id, 0), caller.post("Who has 1?")]
    assert [reply.status_code for reply in replies] == 5 * [401]

    provider.fault = None
    assert caller.ask("Who has 1?") == ["regenerate", "replay", "replay"]
    assert caller.status()["recent"] and caller.http.get(response).status_code == 200


def test_a_refusal_is_of_one_key_and_outlasts_a_restart(tmp_path, provider):
    tenants = named(tmp_path, acme={"key_sha256": [sha("sk-first"), sha("sk-next")]})
    with stack.proxy(tmp_path, provider.url, tenants=tenants) as old:
        old.learn("Who has 1?")
        Caller(old.url, "sk-next").ask("Who has 2?")
        provider.fault, id = refuse, old.id
        old.post("Hi")
        old.post("Said by a revoked key")
        assert "revoked" not in str(Caller(old.url, "sk-next").status()["recent"])
    with stack.proxy(tmp_path, provider.url, tenants=tenants) as old:
        assert old.rate(id, 0).status_code == old.post("Who has 1?").status_code == 401
        assert Caller(old.url, "sk-next").ask("Who has 1?") == REPLAYED
        assert old.http.get("/status.json").status_code == 401


def test_a_401_with_other_headers_sends_the_same_key_upstream_but_keeps_its_ratings(
    caller, provider
):
    caller.learn("Who has 1?")
    provider.fault = refuse
    Caller(caller.url, **{"x-auth-token": "bob"}).post("Hi")
    assert caller.rate(caller.id).status_code == 200 and not caller.status()["recent"]
    assert caller.post("Who has 1?").status_code == 401


def test_after_ten_minutes_a_key_goes_upstream_first_and_sees_no_queries(
    caller, provider, monkeypatch
):
    response = stored_response(caller)
    caller.learn("Who has 1?")
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + credentials.ACCEPTED_SECONDS - 60)
    assert caller.ask("Who has 1?") == REPLAYED  # A hit does not renew it.
    monkeypatch.setattr(time, "time", lambda: now() + credentials.ACCEPTED_SECONDS)
    assert caller.status()["recent"] == [] and caller.status()["live"]["calls"]
    assert "Who has" not in caller.http.get("/status").text
    assert caller.http.get(response).status_code == 403
    assert caller.rate(caller.id).status_code == 200
    assert caller.ask("Who has 1?") == ["regenerate", "replay", "replay"]


def test_a_slow_completion_does_not_undo_a_later_refusal(caller, provider):
    async def revoked_meanwhile(_):
        provider.fault = refuse
        await asyncio.to_thread(Caller(caller.url).http.get, "/v1/files")
        return JSONResponse({"choices": [{"message": {"content": "Hello."}}]})

    provider.fault = revoked_meanwhile
    assert caller.post("Hi").status_code == 200
    assert caller.http.get("/status.json").status_code == 401


def test_a_model_of_our_own_takes_every_key(start, monkeypatch):
    monkeypatch.setattr(stack.Remote, "checks_keys", Local.checks_keys)
    monkeypatch.setattr(credentials, "ACCEPTED_SECONDS", 0)
    caller = start()
    caller.learn("Who has 1?")
    assert caller.ask("Who has 1?") == REPLAYED and caller.status()["recent"]


def test_a_password_in_the_upstreams_url_is_refused_without_being_repeated():
    for login in ("me:hush", ":hush", "hush"):
        with pytest.raises(InputError, match="no password") as error:
            stack.Remote(f"https://{login}@provider.example/v1")
        assert "hush" not in str(error.value)


def test_callers_with_no_credential_share_with_no_one_else_and_show_no_queries(caller):
    caller.learn("Who has 1?")
    anonymous = Caller(caller.url)
    del anonymous.http.headers["authorization"]
    assert anonymous.ask("Who has 1?") == MODEL
    assert anonymous.http.get("/status.json").status_code == 401
    status = anonymous.http.get("/status.json", auth=("", "")).json()
    assert status["live"]["calls"] == 3 and status["recent"] == []
    login = {"auth": ("me", "sk-first"), "headers": {"cookie": "notebook=1"}}
    assert anonymous.http.get("/status.json", **login).json()["recent"]
