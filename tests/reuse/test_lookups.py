"""A scripted support agent finds a customer and reads each order. It tests the plumbing only."""

import json
import random
import uuid
from dataclasses import replace

import numpy as np
import pytest

from grpo_jax.memory.sqlite import copy_store
from grpo_jax.memory.store import Store
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.episodes import to_entry
from grpo_jax.reuse.lookups import policy, pool, values
from grpo_jax.reuse.lookups.calibration import Audit, Scored, Thresholds, calibrate
from grpo_jax.reuse.lookups.candidates import MAX_TRAITS, NUM_NUMBERS, Candidate, Family
from grpo_jax.reuse.lookups.conversation import MAX_READS_IN_A_ROW
from grpo_jax.reuse.lookups.pool import Lookups
from grpo_jax.reuse.lookups.sketch import Read, Signature, Sketch, SketchStep, sketch_of
from grpo_jax.reuse.requests import ChatRequest
from grpo_jax.reuse.tracking import EpisodeState
from grpo_jax.types import InputError, Message, Tool, ToolCall


def tool(name, argument, kind="string", replayable=True):
    return Tool(name, "", {"type": "object", "properties": {argument: {"type": kind}}}, replayable)


TOOLS = (
    tool("find_customer", "email"),
    tool("get_order", "number", "integer"),
    tool("refund", "number", "integer", replayable=False),
)
OUTAGE = "Error: the service is unavailable"


def call(name, **arguments):
    return ToolCall(uuid.uuid4().hex, name, json.dumps(arguments))


def said(call):
    return call.name, *json.loads(call.arguments).values()


class Customer:
    def __init__(self, n, orders=3, outages=0, error=OUTAGE):
        self.n, self.id, self.email = n, uuid.uuid4().hex, f"quill{n}@example.org"
        self.orders = [880_000 + 100 * n + i for i in range(orders)]
        self.outages, self.error = outages, error  # How often the first order's read fails.
        self.messages = [
            Message("system", f"You help. Session id: s_{7000 + n}"),
            Message("user", "I want a refund."),
            Message("assistant", "What is your address?"),
            Message("user", f"It is {self.email}."),
        ]

    def request(self, tools=TOOLS, **context):
        return ChatRequest(tuple(self.messages), tools, "m", {"user": str(self.n), **context})

    def model(self):
        done = [m.content for m in self.messages if m.role == "tool" and not m.is_error]
        if not done:
            return Message("assistant", tool_calls=(call("find_customer", email=self.email),))
        for number in self.orders:
            if f"Order {number} is here." not in done:
                return Message("assistant", tool_calls=(call("get_order", number=number),))
        return Message("assistant", tool_calls=(call("refund", number=self.orders[0]),))

    def run(self, turn):
        self.messages.append(turn)
        for made in turn.tool_calls:
            name, value = said(made)
            fails = value == self.orders[0] and self.outages > 0
            self.outages -= fails
            text = self.error if fails else f"Order {value} is here."
            if name == "find_customer":
                text = json.dumps({"by_site": {f"Zanzibar {self.n}": {"orders": self.orders}}})
            self.messages.append(Message("tool", text, tool_call_id=made.id, is_error=fails))

    def serve(self, lookups, **context):
        lookup = lookups.propose(request := self.request(**context), self.id)
        if lookup.calls:
            lookups.note_served(request, self.id, lookup)
            calls = tuple(replace(c, id=uuid.uuid4().hex) for c in lookup.calls)
            self.run(Message("assistant", tool_calls=calls, action="adapt"))
        return [said(made) for made in lookup.calls]

    def served_in_a_row(self, lookups, **context):
        return list(iter(lambda: self.serve(lookups, **context), []))

    def teach(self, lookups):
        while (turn := self.model()).tool_calls[0].name != "refund":
            self.run(turn)
        where = {"partition": f"partition {self.n}", "entries": [f"entry {self.n}"]}
        lookups.observe(self.request(), turn, self.id, **where)


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("lookups"))
    lookups = Lookups(store, background=False)
    for n in range(17):
        Customer(n, 2 + n % 3, outages=n % 2).teach(lookups)
    lookups.close()
    store.close()
    return store.file


@pytest.fixture
def store(taught, tmp_path):
    copy_store(taught, tmp_path / "memory.sqlite")
    yield (store := Store(tmp_path))
    store.close()


@pytest.fixture
def lookups(store):
    return Lookups(store, audit_rate=0, background=False)


def test_a_restart_serves_a_new_user_their_own_reads_and_never_the_write(lookups):
    ann = Customer(50)
    assert ann.served_in_a_row(lookups) == [
        [("find_customer", ann.email)],
        [("get_order", number) for number in ann.orders],
    ]
    assert lookups.trainings == 0


@pytest.mark.parametrize(
    ("background", "rest", "trainings"), [(True, 3600, 0), (True, 0, 1), (False, 3600, 1)]
)
def test_a_settled_policy_rests_between_trainings(store, monkeypatch, background, rest, trainings):
    for name, value in {"_KEPT": 15, "_SETTLED_AFTER": 1, "_REST_SECONDS": rest}.items():
        monkeypatch.setattr(pool, name, value)
    monkeypatch.setattr(pool, "fit_lookups", lambda *_: None)
    lookups = Lookups(store, background=background)
    for n in range(20, 27):
        Customer(n).teach(lookups)
        lookups.wait()
    lookups.close()
    assert lookups.trainings == trainings


@pytest.mark.parametrize(("rest", "sketched"), [(3600, 30), (0, 34)])
def test_a_resting_policy_gets_no_more_sketches_than_are_kept(store, monkeypatch, rest, sketched):
    for name, value in {"_KEPT": 15, "_SETTLED_AFTER": 1, "_REST_SECONDS": rest}.items():
        monkeypatch.setattr(pool, name, value)
    monkeypatch.setattr(pool, "fit_lookups", lambda *_: None)
    written = []
    monkeypatch.setattr(store.sketches, "put", lambda _, id, *__, **___: written.append(id))
    lookups = Lookups(store, background=True)
    for n in range(20, 54):
        Customer(n).teach(lookups)
        lookups.wait()
    lookups.close()
    assert len(set(written)) == sketched


def test_another_tenant_prompt_or_set_of_replayable_tools_has_learned_nothing(lookups):
    staff = Customer(50)
    staff.messages[0] = Message("system", "Only staff may read orders.")
    guarded = (TOOLS[0], replace(TOOLS[1], replayable=False), TOOLS[2])
    tenant = Customer(50).request(**{"proxy.tenant": "other"})
    for i, request in enumerate([staff.request(), Customer(50).request(guarded), tenant]):
        assert lookups.propose(request, str(i)).code == "too_little_learned"


def test_what_is_stored_holds_no_value(store):
    (scope,) = store._run("SELECT DISTINCT scope FROM sketches")[0]
    (name,) = store._run("SELECT name FROM learned")[0]
    learned = store.learned.load(scope, name)
    del learned["policy"]["params"]
    text = json.dumps([learned, store.sketches.read(scope)])
    assert "get_order" in text
    for value in ("quill", "example", "Zanzibar", "s_7001", " 880100", "unavailable"):
        assert value.casefold() not in text.casefold()


def test_reads_come_one_at_a_time_where_parallel_calls_are_forbidden(lookups):
    ann = Customer(50)
    lookups.propose(ann.request(), ann.id)  # The first request fixes the partition.
    turns = ann.served_in_a_row(lookups, parallel_tool_calls="false")
    assert turns[1:] == [[("get_order", number)] for number in ann.orders]


def test_the_model_gets_a_turn_in_a_long_list(lookups):
    turns = Customer(50, orders=20).served_in_a_row(lookups)
    assert 1 < sum(map(len, turns)) <= MAX_READS_IN_A_ROW


@pytest.mark.parametrize(("error", "tries"), [(OUTAGE, 2), ("Error: no such order", 1)])
def test_a_failed_read_is_tried_again_once_and_only_as_the_model_does(lookups, error, tries):
    ann = Customer(50, outages=99, error=error)
    reads = [read for turn in ann.served_in_a_row(lookups) for read in turn]
    assert reads.count(("get_order", ann.orders[0])) == tries


def test_an_agent_that_drops_the_results_is_not_kept_in_a_loop(lookups):
    ann, served = Customer(50), []
    for _ in range(6):
        served.append(bool(ann.serve(lookups)))
        del ann.messages[4:]
    assert served == [True] * 3 + [False] * 3  # A request and two retries.


def test_a_read_that_a_trim_has_hidden_is_not_made_again(lookups):
    ann = Customer(50)
    ann.served_in_a_row(lookups)
    ann.messages[1:3] = []
    del ann.messages[2:]
    ann.messages.insert(1, Message("assistant", "So far: she wants a refund."))
    assert ann.serve(lookups) == []


def test_a_sketch_keeps_the_turns_that_a_trim_has_removed(lookups, store):
    ann = Customer(50)
    for _ in range(4):
        lookups.observe(ann.request(), turn := ann.model(), ann.id)
        ann.run(turn)
        del ann.messages[1:-2]
    (scope,) = store._run("SELECT DISTINCT scope FROM sketches")[0]
    sketch = Sketch.from_json(store.sketches.read(scope)[-1][1])
    assert sum(len(step.reads) for step in sketch.steps) == 4


def test_many_conversations_are_audited_at_first_and_each_one_whole(store):
    lookups, customers = Lookups(store, background=False), [Customer(n) for n in range(50, 250)]
    codes = [lookups.propose(c.request(), c.id).code for c in customers]
    assert codes[:20].count("audit") >= 6
    assert 1 <= codes[100:].count("audit") <= 5
    audited = customers[codes.index("audit")]
    audited.run(audited.model())
    assert lookups.propose(audited.request(), audited.id).code == "audit"


def test_memory_backs_off_soon_after_the_model_stops_making_its_reads(store):
    lookups, codes = Lookups(store, background=False), []
    for customer in map(Customer, range(50, 200)):  # These use up the early audits.
        lookups.propose(customer.request(), customer.id)
    for customer in map(Customer, range(200, 260)):
        codes.append(lookups.propose(customer.request(), customer.id).code)
        if codes[-1] != "look_up":
            lookups.observe(customer.request(), Message("assistant", "I cannot."), customer.id)
        if codes[-1] not in ("look_up", "audit"):
            break
    assert codes.count("audit") == 4
    assert codes[-1] in ("waste_budget", "no_useful_read")
    assert len(codes) - codes.index("audit") <= 12


def test_forgetting_reaches_the_sketches_and_the_policy(lookups, store):
    assert Customer(50).serve(lookups)
    for n in range(6):
        store.forget(partition=f"partition {n}")
    assert store._run("SELECT count(*) FROM sketches") == [(11,)]
    assert lookups.propose(Customer(51).request(), "later").code == "too_little_learned"


def test_memory_stays_out_where_the_model_reads_at_random(tmp_path):
    lookups, rng = Lookups(Store(tmp_path), audit_rate=0, background=False), random.Random(0)
    for n in range(25):
        customer = Customer(n)
        if rng.random() < 0.55:
            customer.teach(lookups)
        else:
            lookups.observe(customer.request(), Message("assistant", "I cannot."), customer.id)
    assert lookups.propose(Customer(50).request(), "new").code == "waste_budget"


@pytest.mark.parametrize("wordings, serves", [(3, False), (100, True)])
def test_repeats_of_a_few_tasks_are_no_evidence_for_new_ones(wordings, serves):
    sketches = []
    for n in range(100):
        customer = Customer(n % 5)
        customer.messages[1] = Message("user", f"I want a refund{'!' * (n % wordings)}")
        while len(customer.messages) < 13:
            customer.run(customer.model())
        sketches.append(sketch_of(customer.messages, TOOLS)[0])
    assert (policy.fit_lookups(sketches, 0.2, 0).thresholds != Thresholds()) == serves


def test_a_bad_budget_is_refused(store):
    with pytest.raises(InputError, match="waste budget"):
        Reuse(store, waste_budget=20)


def audits(useful, reads=1, score=0.9):
    """One audit for each item of `useful`, whose reads all share that fate."""
    signature = Signature("get", (("id", "str"),))
    sketch = Sketch((SketchStep("user"), SketchStep("model")), {}, 0)
    found = [
        Candidate(Read(signature, (i,)), Family(signature, 0, i), (), True, (), ())
        for i in range(reads)
    ]
    return [Audit(sketch, i, [Scored(1, c, score, u) for c in found]) for i, u in enumerate(useful)]


def test_the_budget_needs_a_bound_and_counts_reads_that_fail_together_as_one():
    assert calibrate(audits([False, *[True] * 9] * 6), 0.2)[0].usual <= 0.9
    assert calibrate(audits([False, *[True] * 9] * 6, score=0.81), 0.2)[0].usual <= 0.81
    assert calibrate(audits([False, *[True] * 9], score=0.81), 0.2)[0] == Thresholds()
    assert calibrate(audits([False, *[True] * 9], reads=6, score=0.81), 0.2)[0] == Thresholds()


def test_a_confident_network_needs_fewer_audits_but_cannot_overrule_them():
    assert calibrate(audits([False, *[True] * 9]), 0.2)[0].usual <= 0.9
    assert calibrate(audits([True] * 9, score=0.99), 0.2)[0] == Thresholds()
    assert calibrate(audits([False, True, True] * 4, score=0.99), 0.2)[0] == Thresholds()
    assert calibrate(audits([False, True, True, True] * 25, score=0.99), 0.2)[0] == Thresholds()


def test_serving_stops_when_the_latest_audits_are_wasted():
    assert calibrate(audits([False] * 6 + [True] * 100), 0.2)[0].usual <= 0.9
    assert calibrate(audits([True] * 100 + [False] * 6), 0.2)[0] == Thresholds()


def test_requests_compute_what_the_flax_network_does(store):
    ((scope, name),) = store._run("SELECT partition, name FROM learned")
    params, rng = store.learned.load(scope, name)["policy"]["params"], np.random.default_rng(0)
    numbers = rng.normal(size=(5, NUM_NUMBERS)).astype(np.float32)
    trained = np.flatnonzero(params["params"]["traits"]["embedding"][1].any(-1))
    traits = rng.choice([0, *trained], (5, MAX_TRAITS))
    one = {"params": {n: {k: v[1] for k, v in p.items()} for n, p in params["params"].items()}}
    expected = policy.softmax(np.asarray(policy.Network().apply(one, numbers, traits)), -1)
    np.testing.assert_allclose(policy._chances(params, numbers, traits)[1], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("layout", "first", "second"),
    [
        ('{{"cards": {{"card_{0}": {{"id": "{0}"}}}}}}', "9513", "77"),
        ("{{'orders': [{{'id': '{0}'}}]}}", "A1", "B2"),
        ("- id: '{0}'\n  size: large", "13", "14"),
        ("Your ticket {0} is open.", "INC-0041", "INC-7730"),
    ],
)
def test_a_value_has_the_same_source_whatever_it_is(layout, first, second):
    def sources(value):
        return [f.sources for f in values.in_result("get", layout.format(value)) if f.text == value]

    assert sources(first) == sources(second) != []


@pytest.mark.parametrize("text", ["", "null", "[" * 5000, "{1: {2}}", "\ud800 x", "9" * 5000])
def test_odd_results_and_broken_calls_can_be_sketched(text):
    calls = (ToolCall("a", "get_order", text), ToolCall("b", "unknown", "{}"))
    messages = [Message("user", text), Message("assistant", tool_calls=calls)]
    sketch, _ = sketch_of([*messages, Message("tool", text, tool_call_id="a")], TOOLS)
    assert sketch.steps[1].writes and not sketch.steps[1].reads
    assert Sketch.from_json(json.loads(json.dumps(sketch.to_json()))) == sketch


def test_a_value_that_the_model_made_up_does_not_group_conversations():
    def group(question, number):
        messages = [
            Message("user", question),
            Message("assistant", tool_calls=(call("get_order", number=number),)),
        ]
        return sketch_of(messages, TOOLS)[0].group

    assert len({group(f"Where is the order of buyer {name}?", 123) for name in "abcdef"}) > 1
    assert group("Where is order 123?", 123) == group("Is 123 late?", 123)


@pytest.mark.parametrize("has_success", [False, True])
def test_a_single_requests_first_turn_is_looked_up_only_without_an_adapter(tmp_path, has_success):
    reuse = Reuse(Store(tmp_path, "hashing"), audit_rate=0, background=False)

    def request(n):
        return ChatRequest((Message("user", f"Where is order {880_000 + n}?"),), TOOLS, "m", {})

    def turn(n):
        return Message("assistant", tool_calls=(call("get_order", number=880_000 + n),))

    for n in range(24):
        reuse.lookups.observe(request(n), turn(n), str(n))
    if has_success:
        reuse.store.add(to_entry(request(0).ended_by(turn(0)), {}, "m", 1.0))
    decision = reuse.resolve(reuse.begin(request(99), EpisodeState("new")), True)
    assert (decision.code == "look_up") != has_success
