"""Several proxies on one store, with no request going to the same one as the last."""

import asyncio
import concurrent.futures
import contextlib
import gc
import itertools
import json
import re
import threading
import time
import unittest.mock
import weakref
import zlib

import pytest
from starlette.responses import JSONResponse

from grpo_jax.memory.store import Store
from grpo_jax.reuse.credentials import Credential
from grpo_jax.reuse.engine import Reuse
from grpo_jax.serving import drafts
from grpo_jax.serving.accounts import report
from grpo_jax.serving.app import build_app
from grpo_jax.serving.ledger import Ledger
from grpo_jax.serving.ratings import BackgroundJudge
from grpo_jax.serving.remote import Remote
from grpo_jax.serving.service import Service
from grpo_jax.serving.tenants import Tenants
from grpo_jax.serving.workers import Breaker, Workers
from grpo_jax.testing import ScriptedModel
from grpo_jax.types import Message, StoreUnavailable
from tests import postgres
from tests.reuse.test_conversations import Chat, Front, named, under
from tests.serving import stack
from tests.serving.stack import MODEL, REPLAYED, Caller, eventually
from tests.serving.test_credentials import HELLO, refuse, stored_response

place = postgres.place


class Balancer(Caller):
    """A caller whose requests go to each replica in turn."""

    def __init__(self, replicas):
        self.replicas, self._turns = replicas, itertools.cycle(replicas)
        self.store = replicas[0].service.reuse.store

    @property
    def http(self):
        return next(self._turns).http

    def front(self, stream=False):
        fronts = itertools.cycle(Front(r.sdk, None, None, stream) for r in self.replicas)
        front = Front(None, self.replicas[0].service.reuse, None, stream)
        front.send = lambda *given, **fields: next(fronts).send(*given, **fields)
        return front

    def sweep(self):
        drafts.sweep(self.store, self.replicas[0].service.ledger, 0)

    def held(self):
        rows = self.store.database.run("SELECT data FROM held")
        return b"".join(zlib.decompress(data) for (data,) in rows).decode()


@contextlib.contextmanager
def replicas(place, provider, count=2, **options):
    with contextlib.ExitStack() as started:
        each = [stack.proxy(place, provider.url, **options) for _ in range(count)]
        yield Balancer(list(map(started.enter_context, each)))


@pytest.fixture
def fleet(place, provider):
    with replicas(place, provider) as fleet:
        yield fleet


def test_any_replica_takes_any_turn_or_rating(fleet):
    fleet.learn("Who has 1?")
    assert fleet.ask("Who has 1?") == REPLAYED
    assert fleet.rate(fleet.post("Who has 2?").json()["id"]).json()["stored"]  # It ends at a call.
    assert fleet.post("Who has 2?").headers["x-reuse-action"] == "replay"
    assert Caller(fleet.replicas[1].url, "sk-other").rate(fleet.id).status_code == 404
    for stream, fields in ((False, {}), (True, {}), (False, named("c"))):
        n = 10 * stream + 100 * len(fields)
        chat = Chat(front := fleet.front(stream), **fields).say(f"Who has {n}3?")
        fleet.rate(chat.last, 0)
        assert len(chat.say(f"And {n}4?", f"And {n}5?").trajectories) == 1
        fleet.rate("c" if fields else chat.id, 1)
        kinds = [front.kinds()[f"At D{n}{i}x."] for i in "345"]
        assert kinds == ["failure", "success", "success"]
    eventually(lambda: [fleet.status()["live"]["calls"] for _ in "ab"] == [35, 35])
    eventually(lambda: [len(fleet.status()["recent"]) for _ in "ab"] == [35, 35])


def test_requests_that_are_alike_stay_apart_when_they_come_at_once(fleet, provider):
    twins, both = [Chat(fleet.front()).say("Hi") for _ in "ab"], threading.Barrier(2)
    call = fleet.post("Who has 1?").json()["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "{}"}
    answers = iter(["Bye.", "Bye.", "One.", "Two."])

    async def together(request):
        await asyncio.to_thread(both.wait, 30)
        return provider._chat(json.loads(request.raw))

    provider.fault, provider.script = together, lambda _: next(answers)
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        list(threads.map(Chat.say, twins, ["Thanks", "No more"]))
        history = [{"role": "user", "content": "Who has 1?"}, call, result]
        replies = list(threads.map(lambda r: r.post(history).json(), fleet.replicas))
    assert len(twins[0].trajectories | twins[1].trajectories) == 2 and twins[0].id != twins[1].id
    for reply in replies:
        fleet.rate(reply["id"], int(reply["choices"][0]["message"]["content"] == "One."))
    assert fleet.front().kinds().items() >= {"One.": "success", "Two.": "failure"}.items()


def test_a_response_a_refused_key_and_a_forget_reach_every_replica(fleet, provider, place):
    path = stored_response(fleet)
    assert [fleet.http.get(path).status_code for _ in "ab"] == [200, 200]
    for _ in "ab":
        going_on = {"input": "More", "previous_response_id": path.rpartition("/")[2]}
        assert fleet.http.post("/v1/responses", json=HELLO | going_on).status_code == 200
        assert b"Hello." in provider.requests[-1].raw
    provider.fault = refuse
    fleet.post("Hi")
    assert [fleet.http.get(path).status_code for _ in "ab"] == [401, 401]
    provider.fault = None
    begun = fleet.post("Is 1 with Ann Lee?")
    assert "Ann Lee" in str(eventually(lambda: fleet.status()["recent"])) + fleet.held()
    with contextlib.closing(Store(place)) as store:
        store.forget(containing="ann lee")
        eventually(lambda: {fleet.http.get("/readyz").status_code for _ in "ab"} == {200})
        assert [fleet.rate(begun.json()["id"]).status_code for _ in "ab"] == [404, 404]
        assert "Ann" not in fleet.held() + str([fleet.status() for _ in "ab"])
        fleet.sweep()
        assert fleet.http.get(path).status_code == 200
        store.forget([entry.id for entry in store.entries(query="Hi")])
    provider.fault = lambda _: JSONResponse({}, 404)
    assert fleet.http.get(path).status_code == 404


def test_a_write_that_is_repeated_is_no_second_answer(tmp_path, provider, monkeypatch):
    with stack.proxy(tmp_path, provider.url) as caller:
        id = caller.post("Hi", stream=True).headers["x-trajectory-id"]
        backlog = caller.service.episodes.backlog
        eventually(caller.service.reuse.store.entries)
        monkeypatch.setattr(type(caller.service.ledger.database), "interrupted_at", time.time())
        eventually(lambda: not backlog._written)
        eventually(lambda: not backlog.is_behind)
        caller.rate(id)
        assert caller.post("Hi").headers["x-reuse-reason"] == "one_off"


def test_a_workers_result_is_freed_without_the_garbage_collector():
    async def run():
        return weakref.ref(await workers.run(lambda: time.sleep(0.1) or threading.Event()))

    gc.disable()
    try:
        with contextlib.closing(Workers(1, 60)) as workers:
            result = asyncio.run(run())
        assert eventually(lambda: result() is None, 5)
    finally:
        gc.enable()


def test_only_a_rounds_last_draft_becomes_an_entry(fleet):
    fleet.ask("Who has 1?")
    fleet.post("Who has 2?")
    fleet.sweep()
    assert sorted(entry.query for entry in fleet.store.entries()) == ["Who has 1?", "Who has 2?"]
    assert not fleet.store.held.oldest("draft", time.time(), 1)


def test_what_is_held_is_redacted_and_expires(tmp_path, provider, monkeypatch):
    redact = {"redact": lambda text: re.sub(r"\w+@\S+\w", "[mail]", text)}
    with replicas(tmp_path, provider, reuse=redact) as fleet:
        fleet.post("Is 1 with ann@example.com?")
        asked = HELLO | {"instructions": "You help bo@example.com."}
        fleet.rate(fleet.http.post("/v1/responses", json=asked).json()["id"])
        id = fleet.http.post("/v1/responses", json=asked).json()["id"]
        assert fleet.http.get(f"/v1/responses/{id}").json()["instructions"] == "You help [mail]."
        thought = {"type": "reasoning", "summary": [{"text": "For cy@example.com"}]}
        asked["input"] = [thought, {"role": "user", "content": "Hi"}]
        replies = [
            fleet.http.post("/v1/responses", json=asked | {"store": s}) for s in (True, False)
        ]
        assert [r.headers["x-reuse-reason"] for r in replies] == [
            "redacted_response",
            "exact_repeat",
        ]
        fleet.status(), fleet.status()
        assert "[mail]" in fleet.held() and not re.search("example.com|sk-first", fleet.held())
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 2 * 86_400)
    with contextlib.closing(Store(tmp_path, max_age_days=1)) as store:
        assert not store.database.run("SELECT 1 FROM held")


def test_the_ledger_and_the_responses_keep_only_the_latest(fleet, monkeypatch):
    monkeypatch.setattr("grpo_jax.serving.ledger._MAX_ROWS", 1)
    monkeypatch.setattr("grpo_jax.serving.stored_responses.MAX_KEPT", 1)
    paths = [stored_response(fleet) for _ in "ab"]
    fleet.ask("Hi")
    old, service = fleet.id, fleet.replicas[0].service
    fleet.ask("Bye")
    service._trim()
    tables = ("receipts", "episodes", "links", "aliases")
    assert {len(service.ledger.database.run(f"SELECT 1 FROM {t}")) for t in tables} == {1}
    assert [fleet.rate(id).status_code for id in (old, fleet.id)] == [404, 200]
    assert [path.rpartition("/")[2] in fleet.held() for path in paths] == [False, True]


def test_the_ledger_keeps_the_tallies_of_the_tenants_with_the_most_requests(place, monkeypatch):
    monkeypatch.setattr("grpo_jax.serving.ledger._MAX_TALLIES", 10)
    with contextlib.closing(Ledger(place)) as ledger:
        ledger.count({(f"t{n}", "live", name): n for n in range(6) for name in ("calls", "audits")})
        ledger.trim()
        assert sorted(ledger.tenants()) == ["t2", "t3", "t4", "t5"]
        ledger.count({("t0", "live", "wrong"): 1})  # Its episode was counted as checked before.
        assert report(ledger, "t0")["live"]["error"] == 1


def test_an_audit_counts_once_and_the_judge_is_paid_once(place, provider):
    model = ScriptedModel(lambda _: Message("assistant", '```json\n{"passes": true}```'))
    options = {"judge": BackgroundJudge(model, "j", delay=0.5), "reuse": {"audit_rate": 1}}
    with replicas(place, provider, **options) as fleet:
        fleet.ask("Who has 1?")
        eventually(lambda: fleet.store.entries(kind="success"))
        assert fleet.ask("Who has 1?") == MODEL
        eventually(lambda: fleet.status()["live"]["audits"] == 3)
        assert fleet.status()["live"]["checked"] == len(model.requests) == 1


@pytest.mark.slow
def test_look_ups_and_their_audits_follow_a_conversation(tmp_path, provider):
    def converse(number):
        chat = Chat(fleet.front(), under(f"Customer id: {9000 + number}"), user=f"user-{number}")
        return chat.say("Hi", f"Who has {7001 + 13 * number}?").codes[:2]

    def settle():
        for replica in 2 * fleet.replicas:
            replica.service.reuse.wait()

    with replicas(tmp_path, provider, reuse={"audit_rate": 0.5}) as fleet:
        for number in range(24):
            converse(number)
        settle()
        numbers = itertools.count(50)
        eventually(lambda: converse(next(numbers)) == 2 * ["look_up"])
        found = {tuple(converse(number)) for number in range(100, 108)}
    assert found == {("look_up", "look_up"), ("audit", "audit")}


def test_the_breaker_ends_every_wait_and_closes_after_three_good_probes():
    async def run():
        workers, stuck = Workers(1, 60), threading.Event()
        breaker = Breaker(60, workers)
        waiting = [asyncio.create_task(workers.run(stuck.wait)) for _ in "ab"]
        assert await breaker.probe(lambda: 1 / 0) is None
        stuck.set()
        for work in (*waiting, workers.run(int)):
            with pytest.raises(TimeoutError, match="down or slow"):
                await work
        while workers._late:  # On a busy machine, the stuck thread takes a while to end.
            await asyncio.sleep(0.01)
        states = [await breaker.probe(lambda: breaker.is_open) for _ in range(4)]
        assert states == [True, True, True, False] and await workers.run(int) == 0

    asyncio.run(run())


def test_after_an_outage_a_rating_waits_for_the_answer_that_may_be_on_its_way(tmp_path, provider):
    with replicas(tmp_path, provider, count=1) as fleet:
        fleet.ask("Who has 1?")
        before = fleet.post("Who has 2?").headers["x-trajectory-id"]
        (breaker := fleet.replicas[0].service.breaker).closed_at = time.time()
        after = fleet.post("Who has 3?").headers["x-trajectory-id"]
        with unittest.mock.patch("grpo_jax.serving.ratings._CATCH_UP_SECONDS", 600):
            assert [fleet.rate(id).status_code for id in (fleet.id, before, after)] == [
                200,
                503,
                200,
            ]
        breaker.closed_at = 0
        assert fleet.rate(before).json()["stored"]


@pytest.mark.slow
def test_a_crash_that_fails_no_probe_loses_no_turn(provider, monkeypatch):
    monkeypatch.setattr("grpo_jax.serving.backlog._REPEATED_SECONDS", 600)
    server = postgres.shared()
    with replicas(url := server.new_database(), provider, count=1) as fleet:
        fleet.ask("Who has 1?")
        name, service = url.rpartition("/")[2], fleet.replicas[0].service
        # What a quick crash leaves: the last commits undone, and every connection dropped.
        server.run("TRUNCATE grpo_jax_ledger.receipts, grpo_jax_ledger.aliases", name)
        server.run(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            f" WHERE datname = '{name}' AND application_name = 'grpo-jax'"
        )
        eventually(lambda: service.recovered_at)
        assert eventually(lambda: fleet.rate(fleet.id).json().get("stored"))
        assert fleet.front().kinds()["At D1x."] == "success"


def test_a_key_that_a_host_with_a_fast_clock_saw_accepted_is_served():
    key = Credential.of("tenant", ["key"], ())
    marks = key.marks_of("accepted", time.time() + 10)
    assert key.standing(lambda mark: marks.get(mark, 0)) == "accepted"


def test_a_replica_is_not_ready_while_either_database_fails(tmp_path, provider):
    with stack.proxy(tmp_path, provider.url) as caller:
        for database in (caller.service.reuse.store.database, caller.service.ledger.database):
            eventually(lambda: caller.http.get("/readyz").status_code == 200)
            with unittest.mock.patch.object(database, "batch", side_effect=StoreUnavailable):
                assert caller.http.get("/readyz").status_code == 503


@pytest.mark.parametrize("rollout", [100, "off"])
def test_a_replica_that_starts_in_an_outage_relays_and_then_recovers(tmp_path, provider, rollout):
    def opening():
        if not is_up.is_set():
            raise StoreUnavailable("It is down.")
        (ledger := Ledger(tmp_path)).set_rollout(rollout)
        return Reuse(Store(tmp_path, "hashing"), audit_rate=0), ledger

    is_up = threading.Event()
    service = Service.once_open(opening, replayable_tools=["ticket", "person"], timeout=60)
    with stack.serving(build_app(service, Remote(f"{provider.url}/v1"), Tenants())) as url:
        caller = Caller(url)
        assert caller.ask("Who has 1?") == 3 * ["bypass"] and caller.answer == "At D1x."
        assert caller.replies[0].headers["x-reuse-reason"] == "memory_failed"
        replies = [caller.http.get("/healthz"), caller.http.get("/readyz"), caller.rate(caller.id)]
        assert [reply.status_code for reply in replies] == [200, 503, 503]
        is_up.set()
        eventually(lambda: caller.http.get("/readyz").status_code == 200)
        assert caller.rate(caller.id).json()["stored"] == (rollout == 100)
        assert caller.ask("Who has 1?") == (REPLAYED if rollout == 100 else 3 * ["bypass"])


@pytest.mark.slow
def test_the_command_starts_while_its_database_is_down(tmp_path, provider):
    with postgres.new_server() as server:
        flags = [f"--upstream={provider.url}/v1", f"--store={server.new_database()}"]
        server.stop()
        with stack.command(tmp_path / "log", *flags) as (_, caller):
            assert caller.ask("Hi") == ["bypass"]
            server.start()
            eventually(lambda: caller.rate(caller.id).json().get("stored"), 120)
    assert server.password not in (tmp_path / "log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_an_outage_sends_requests_to_the_model_and_loses_no_turn(provider, fault, caplog):
    @contextlib.contextmanager
    def crashed():
        server.stop(crash=True)
        yield
        server.start()

    def ready():
        return {fleet.http.get("/readyz").status_code for _ in "ab"}

    with postgres.new_server() as server, replicas(server.new_database(), provider) as fleet:
        one, other = fleet.replicas
        revoked = Caller(one.url, "sk-revoked")
        revoked.learn("Who has 1?")
        path = stored_response(fleet)
        fleet.learn("Who has 1?")
        fleet.ask("Who has 2?")
        with crashed() if fault == "crash" else server.frozen():
            eventually(lambda: all(r.service.breaker.is_open for r in fleet.replicas))
            assert ready() == {503} and fleet.http.get("/healthz").status_code == 200
            assert one.ask("Who has 1?") == one.ask("Who has 3?") == 3 * ["bypass"]
            going_on = HELLO | {"previous_response_id": path.rpartition("/")[2]}
            replies = [other.rate(one.id), other.rate(fleet.id), other.http.get("/status.json")]
            replies += [one.http.get(path), one.http.post("/v1/responses", json=going_on)]
            assert [reply.status_code for reply in replies] == 5 * [503]
            assert "grpo_jax_ready 0.0" in one.http.get("/metrics").text
            provider.fault = refuse
            assert revoked.post("Who has 1?").status_code == 401
        eventually(lambda: ready() == {200})
        assert Caller(other.url, "sk-revoked").post("Who has 1?").status_code == 401
        provider.fault = None
        for id in (one.id, fleet.id):
            assert eventually(lambda id=id: other.rate(id).json().get("stored"))
        assert [fleet.ask(f"Who has {n}?") for n in "123"] == 3 * [REPLAYED]
    assert server.password not in caplog.text
