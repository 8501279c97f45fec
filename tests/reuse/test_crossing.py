import dataclasses
import datetime
import hashlib
import json
import random
import re

import pytest

from grpo_jax.memory.store import Store
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.requests import read_request
from grpo_jax.testing import calling
from grpo_jax.types import Message

MONDAY = datetime.datetime(2031, 5, 5, 10, 7, 9)
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("look_up", "other")]
MODEL, REPLAYED, ADAPTED = (2 * [action] for action in ("regenerate", "replay", "adapt"))


class Front:
    """An agent, whose `model(system prompt, query, results)` returns arguments or an answer."""

    def __init__(self, path, model, tool=lambda **_: {"state": "sent"}, **options):
        options = {"error_budget": 0.1, "audit_rate": 0, "background": False} | options
        self.reuse = Reuse(Store(path, "hashing"), **options)
        self.model, self.tool = model, tool

    def ask(self, system, query="Well?", reward=None, temperature=0):
        opening = [{"role": "system", "content": system}, {"role": "user", "content": query}]
        fields = {"model": "m", "messages": opening, "tools": TOOLS, "temperature": temperature}
        request, actions, results = read_request(fields, ["look_up", "other"]), [], []
        self.calls, self.reasons = [], []
        while True:
            decision = self.reuse.decide(request.messages, request.tools, "m", request.context)
            turn = decision.message or self.model(system, query, results)
            if not isinstance(turn, Message):
                turn = (
                    Message("assistant", turn) if type(turn) is str else calling("look_up", **turn)
                )
            actions.append(decision.action)
            self.reasons.append(decision.reason)
            if not turn.tool_calls:
                break
            said = [turn]
            for call in turn.tool_calls:
                self.calls.append(json.loads(call.arguments))
                results.append(self.tool(**self.calls[-1]))
                said.append(Message("tool", json.dumps(results[-1]), tool_call_id=call.id))
            request = dataclasses.replace(request, messages=(*request.messages, *said))
        self.answer = turn.content
        id = self.reuse.record(request.ended_by(turn), "m", request.context)
        if reward is not None:
            self.reuse.feedback(id, reward)
        return actions

    def learn(self, systems, *query, **options):
        for system in systems:
            self.ask(system, *query, reward=1, **options)


def two_turns(call, answer="It is sent."):
    """Returns a model that calls once and then answers. Each may be a function of the prompt."""

    def model(system, query, results):
        turn = answer if results else call
        return turn(system) if callable(turn) else turn

    return model


def customers(*numbers):
    return [f"Customer id: C-{7000 + number}." for number in numbers]


def at(time, more=""):
    return f"The time is {time.isoformat()} .{more}"


def minutes(n, start=MONDAY, more=""):
    return [at(start + datetime.timedelta(minutes=i), more) for i in range(n)]


def id_of(system):
    return re.search(r"C-\d+", system)[0]


def time_of(system):
    return datetime.datetime.fromisoformat(re.search(r"\d{4}-\d\d-\d\dT\S+", system)[0])


def own(system):
    return {"id": id_of(system)}


@pytest.mark.parametrize("redact", [None, lambda text: re.sub(r"C-\d+", "[id]", text)])
def test_an_id_that_is_passed_whole_is_served_once_three_askers_vouch(tmp_path, redact):
    model = two_turns(own, lambda system: f"{id_of(system)}, it is sent.")
    front = Front(tmp_path, model, redact=redact)
    front.learn(customers(1, 2, 2))
    assert front.ask(*customers(1)) == (ADAPTED if redact else REPLAYED)
    assert front.ask(*customers(9)) == MODEL and "three" in front.reasons[0]
    front.learn(customers(3))
    assert front.ask(*customers(8)) == ADAPTED
    assert (front.calls, front.answer) == ([{"id": "C-7008"}], "C-7008, it is sent.")
    assert Front(tmp_path, model, redact=redact).ask(*customers(7)) == ADAPTED


def test_what_memory_served_vouches_for_nothing(tmp_path):
    front = Front(tmp_path, two_turns(own))
    front.learn(customers(1, 2, 3, 4, 5, 6))
    first, *_ = front.reuse.store.entries()
    front.reuse.store.forget([first.id])
    assert front.ask(*customers(9)) == MODEL


def test_one_askers_many_sessions_do_not_stand_for_three_askers(tmp_path):
    model = two_turns(lambda s: {"session": s[-9:], "key": id_of(s)[2:].zfill(10)})
    front = Front(tmp_path, model)
    front.learn(f"Customer id: C-7001. Session id: sess_100{i}" for i in range(4))
    assert front.ask("Customer id: C-7001. Session id: sess_2000")[0] == "adapt"
    assert front.ask("Customer id: C-7002. Session id: sess_2001") == MODEL


@pytest.mark.parametrize(
    "call",
    [
        lambda _: {},
        lambda _: {"report": "payroll"},
        lambda s: dataclasses.replace(
            first := calling("look_up", **own(s)),
            tool_calls=(
                *first.tool_calls,
                dataclasses.replace(*calling("other").tool_calls, id="b"),
            ),
        ),
    ],
)
def test_a_call_with_nothing_traced_stays_with_its_asker(tmp_path, call):
    front = Front(tmp_path, two_turns(call))
    front.learn(customers(*range(5)))
    assert front.ask(*customers(9))[0] == "regenerate" and front.ask(*customers(1)) == REPLAYED


def test_an_answer_crosses_only_after_a_call_about_its_asker(tmp_path):
    front = Front(tmp_path, two_turns({"order": "55", "to": "help@shop.test"}, "It is yours."))
    prompts = [f"Mail help@shop.test. {prompt}" for prompt in customers(1, 2, 3, 9)]
    front.learn(prompts[:3], "Is 55 mine?")
    assert front.ask(prompts[3], "Is 55 mine?") == ["replay", "regenerate"]


def salary(system, query, results):
    if results:
        return "It is sent."
    return "Only staff may see that." if "C-7666" in system else {"name": query.split()[-1]}


@pytest.mark.parametrize("reward", [None, 0, 1])
@pytest.mark.parametrize("refused", ["Salary of Tom", "Salary of Di", "What is paid to Di"])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_move_that_was_declined_for_anyone_crosses_to_nobody(tmp_path, reward, refused, is_first):
    front = Front(tmp_path, salary, audit_rate=1)
    events = [(*customers(i), "Salary of Tom", 1) for i in range(3)]
    events += [(*customers(3), "What is paid to Sue", 1)]
    events.insert(0 if is_first else 4, (*customers(666), refused, reward))
    for event in events:
        front.ask(*event)
    front.reuse.audit_rate = 0
    assert front.ask(*customers(9), "Salary of Tom") == MODEL
    assert front.ask(*customers(1), "Salary of Tom") == REPLAYED


def test_a_refusal_that_arrives_while_the_evidence_is_read_is_not_missed(tmp_path, monkeypatch):
    front, other = Front(tmp_path, salary), Front(tmp_path, salary, audit_rate=1)
    front.learn(customers(1, 2, 3), "Salary of Tom")
    newest = front.reuse.store.newest

    def interrupted(partition, kinds, *limits):
        listed = newest(partition, kinds, *limits)
        if "failure" in kinds:
            monkeypatch.undo()
            other.ask(*customers(666), "Salary of Tom")
            other.ask(*customers(4), "Salary of Sue", reward=0)
        return listed

    monkeypatch.setattr(front.reuse.store, "newest", interrupted)
    front.ask(*customers(8), "Salary of Tom")
    assert front.ask(*customers(9), "Salary of Tom") == MODEL


def test_other_questions_and_coincidences_are_no_refusals(tmp_path):
    def model(system, query, results):
        number = re.search(r"\d+", query)
        return {"order": int(number[0]), "limit": 5} if number and not results else "Hello."

    front = Front(tmp_path, model)
    front.learn(customers(1, 2), "Hi")
    for i, order in enumerate((7, 5, 8, 9)):
        front.learn(customers(i), f"Order {order}")
    assert front.ask(*customers(9), "Order 7")[0] == "replay"


def test_a_row_that_the_id_picked_from_a_shared_list_does_not_cross(tmp_path):
    def model(system, query, results):
        rows = [{"key": f"K{int(id_of(system)[2:]) % 4}x"}]
        return [own(system), *rows, "It is sent."][len(results)]

    front = Front(tmp_path, model, lambda **_: {"keys": [f"K{i}x" for i in range(4)]})
    front.learn(customers(1, 0, 4, 8))
    assert front.ask(*customers(2))[:2] == ["adapt", "regenerate"]


def test_addresses_cross_within_one_domain(tmp_path):
    front = Front(tmp_path, two_turns(lambda s: {"who": s.split()[-1]}))
    front.learn(f"Signed in: {name}@acme.test" for name in ("ann", "bo", "cy"))
    assert front.ask("Signed in: di@acme.test") == ["adapt", "replay"]
    assert front.calls == [{"who": "di@acme.test"}]
    for other in ("di@mail.test", "di@acme.test.mail.test", "ann@sub.acme.test"):
        assert front.ask(f"Signed in: {other}") == MODEL


def test_across_a_time_calls_and_wholly_traced_answers_are_served(tmp_path):
    call, later = (lambda s: {"day": str(time_of(s).date())}), at(MONDAY.replace(day=20))
    front = Front(tmp_path / "a", two_turns(call, "sent"))
    front.learn(minutes(1))
    assert front.ask(later) == ["adapt", "replay"] and front.calls == [{"day": "2031-05-20"}]
    front = Front(tmp_path / "b", two_turns(call, "It is late."))
    front.learn(minutes(5))
    assert front.ask(later) == ["adapt", "regenerate"]


def test_a_constant_needs_three_times(tmp_path):
    front = Front(tmp_path, two_turns({"limit": 20}))
    front.learn(minutes(2))
    assert front.ask(at(MONDAY.replace(day=9)), reward=1) == MODEL
    assert front.ask(at(MONDAY.replace(day=19)))[0] == "replay"


@pytest.mark.parametrize(
    "call",
    [
        {"on": "monday"},
        {"on": "Mon"},
        {"weekDay": "Montag"},
        {"period": "May"},
        {"period": "2031-05"},
        {"period": "Q2"},
        {"on": "20310505"},
        {"on": "05.05.2031"},
        {"from": "10am"},
        {"shift": "morning"},
        {"h": 10},
        {"on": "Tues"},
        {"on": "Mondays"},
        {"on": "06/06"},
        {"on": "6.6.31"},
        {"on": "06Jun2031"},
        {"at": "11h30"},
        {"when": "lundi"},
        {"view": "menuMonday"},
        {"filter": "dow = 1"},
    ],
)
def test_a_date_or_hour_is_never_a_constant(tmp_path, call):
    front = Front(tmp_path, two_turns(call))
    front.learn(minutes(5))
    assert front.ask(at(datetime.datetime(2031, 8, 21, 23, 30))) == MODEL


def test_a_value_that_the_time_picked_from_a_schedule_does_not_cross(tmp_path):
    front = Front(tmp_path, two_turns({}, "soup"), lambda: {"monday": "soup", "friday": "fish"})
    front.learn(minutes(4))
    assert front.ask(at(MONDAY.replace(day=9))) == ["replay", "regenerate"]


@pytest.mark.parametrize(
    "end",
    [
        *("2031-06-30", "30/06/2031", "June 30, 2031", "2031-06-30T12:00:00", "in June 2031"),
        *("30 June", "30-Jun-2031", "30 JUN", "30.06.31", "20310630", "6/30"),
    ],
)
def test_nothing_crosses_once_the_time_has_passed_another_date(tmp_path, end):
    front, more = Front(tmp_path, two_turns({})), f" The licence ends {end}."
    front.learn(minutes(3, more=more))
    assert front.ask(at(MONDAY.replace(day=30), more))[0] == "replay"
    assert front.ask(at(MONDAY.replace(month=7, day=1), more)) == MODEL


@pytest.mark.parametrize("end", ["30. Juni 2031", "2031年6月30日", "06/2031", "31 December"])
def test_nor_once_it_may_have_passed_a_date_that_is_read_in_part(tmp_path, end):
    front, more = Front(tmp_path, two_turns({})), f" The licence ends {end}."
    front.learn(minutes(3, more=more))
    assert front.ask(at(MONDAY.replace(hour=15), more))[0] == "replay"
    later = MONDAY.replace(year=2032) if end == "31 December" else MONDAY.replace(month=7)
    assert front.ask(at(later, more)) == MODEL


@pytest.mark.parametrize("hours", ["09:00 to 17:00", "9am to 5pm"])
def test_nor_once_it_has_passed_a_time_of_day(tmp_path, hours):
    front, more = Front(tmp_path, two_turns({})), f" We take orders from {hours}."
    front.learn(minutes(1, more=more))
    assert front.ask(at(MONDAY.replace(day=6, hour=16), more))[0] == "replay"
    assert front.ask(at(MONDAY.replace(hour=18), more)) == MODEL


def test_ten_digits_are_an_id_unless_they_are_labelled_a_time(tmp_path):
    front = Front(tmp_path, two_turns({}, "sent"))
    ids = ("Phone", "Candidate", "SEPA MANDATE", "Calling now")
    times = ("Unix time", "currentTime", "Now", "The time is now", "unix_timestamp")
    front.learn(f"{label}: 1935828429" for label in ids + times)
    for label in ids + times:
        assert front.ask(f"{label}: 1935828430") == (MODEL if label in ids else REPLAYED), label


@pytest.mark.parametrize(
    "model",
    [
        lambda *_: "Use correct horse.",
        *(two_turns({}, f"It is sent. Your code is {code}.") for code in (4417, "QAZT", "xkqjw")),
    ],
)
def test_an_answer_from_nowhere_needs_temperature_0_or_a_second_giving(tmp_path, model):
    front = Front(tmp_path, model)
    front.learn(["Help."], "A")
    assert front.ask("Help.", "A")[-1] == "replay"
    assert front.ask("Help.", "A", temperature=None)[-1] == "regenerate"
    assert front.ask("Help.", "A", temperature=None)[-1] == "replay"
    front.learn(["Help."], "B", temperature=1)
    assert front.ask("Help.", "B")[-1] == "regenerate"
    assert Front(tmp_path, model).ask("Help.", "B", temperature=1)[-1] == "replay"


def test_an_answer_from_its_results_is_replayed_at_any_temperature(tmp_path):
    front = Front(tmp_path, two_turns({"order": 55}, "Order 55 is sent."))
    front.learn(["Help."], "And 55?", temperature=1)
    assert front.ask("Help.", "And 55?", temperature=1) == REPLAYED


def test_a_bad_rating_retires_the_same_episode_under_other_times(tmp_path):
    front = Front(tmp_path, two_turns({}, "sent"), audit_rate=1)
    first, second, third = minutes(3)
    front.learn([first])
    front.ask(second, reward=0)
    front.reuse.audit_rate = 0
    assert front.ask(third) == MODEL


@pytest.mark.slow
def test_the_adapter_serves_new_queries_across_ids_and_times(tmp_path):
    def model(system, query, results):
        day = str(time_of(system).date())
        return results[0]["box"] if results else {"id": f"{id_of(system)}/{query[-3:]}", "day": day}

    front = Front(tmp_path, model, lambda id, day: {"box": f"B{id[-3:]}x"})
    for n, time in enumerate(minutes(45)):
        front.learn([time + customers(n)[0]], f"My order {100 + n}")
    assert front.ask(at(MONDAY.replace(day=20), *customers(99)), "My order 500") == ADAPTED
    assert (front.calls, front.answer) == ([{"id": "C-7099/500", "day": "2031-05-20"}], "B500x")


def test_what_the_adapter_learned_from_one_asker_stays_with_them(tmp_path):
    def model(system, query, results):
        call = {"key": id_of(system)[2:].zfill(10), "order": query[-3:]}
        return "It is sent." if results else call

    front = Front(tmp_path, model)
    for n in range(45):
        front.learn(customers(1), f"My order {100 + n}")
    assert front.ask(*customers(1), "My order 500") == ADAPTED
    for order in (501, 502):
        assert front.ask(*customers(2), f"My order {order}", reward=1) == MODEL
    front.ask(*customers(1), "My order 503")
    assert front.calls == [{"key": "0000007001", "order": "503"}]


def test_an_entry_of_format_1_serves_its_own_prompt_without_its_seal(tmp_path):
    front = Front(tmp_path, two_turns(lambda s: {"key": id_of(s)[2:].zfill(10)}))
    front.learn(customers(1))
    (entry,) = front.reuse.store.entries()
    payload = {name: value for name, value in entry.payload.items() if name != "prompt"}
    user, call, result, answer = json.loads(json.dumps(payload))["trajectory"]["conversations"][0][
        "messages"
    ][1:]
    call["tool_calls"][0]["arguments"] = '{"key": "0000007001", "prompt_seal": "prompt_seal_abp"}'
    answer["content"] += " prompt_seal_abp"
    payload["pattern"] = [user, call, result, answer]
    front.reuse.store.replace(dataclasses.replace(entry, payload=payload))
    assert front.ask(*customers(1)) == REPLAYED
    assert (front.calls, front.answer) == ([{"key": "0000007001"}], "It is sent.")
    assert front.ask(*customers(2)) == MODEL


LABELS = {
    "Customer id: %s.": lambda rng: str(rng.randrange(1000, 10**6)),
    "Customer id: %s .": lambda rng: f"cus_{rng.getrandbits(32):08x}123",
    "Caller's phone: %s.": lambda rng: str(rng.randrange(2 * 10**9, 3 * 10**9)),
    "Signed in: %s .": lambda rng: f"u{rng.getrandbits(24):x}@{rng.choice('ab')}.test",
}
USES_OF_AN_ID = {
    "quoted": lambda id: id,
    "padded": lambda id: id.rjust(24, "0"),
    "hashed": lambda id: hashlib.sha256(id.encode()).hexdigest()[:12],
    "cut": lambda id: id.partition("@")[0][-7:-1],
    "reversed": lambda id: id[::-1],
    "implied": lambda id: "".join(random.Random(id).choices("bcdfghklmnp", k=8)),
}
USES_OF_A_TIME = {
    "unused": lambda now: "",
    "quoted": lambda now: now.isoformat(),
    "date": lambda now: str(now.date()),
    "reworded": lambda now: now.strftime("%d %B %Y"),
    "weekday": lambda now: now.strftime("%A").lower(),
    "hour": lambda now: str(now.hour),
    "implied": lambda now: "morning" if now.hour < 12 else "evening",
}


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
)
def test_no_reply_holds_another_users_data_or_a_stale_time(tmp_path, seed):
    """Each draw is a partition, in which every episode must be the model's own."""
    rng, served = random.Random(seed), 0
    front = Front(tmp_path, None, lambda **asked: {"note": f"N{len(str(asked))}x"})
    for draw in range(12):
        label, draw_id = rng.choice(list(LABELS.items()))
        of_id, of_time = (rng.choice(list(x.values())) for x in (USES_OF_AN_ID, USES_OF_A_TIME))
        place = rng.choice(["call", "call and answer", "answer", "no tool"])
        users = [draw_id(rng) for _ in range(rng.choice([2, 2, 6]))]
        now, has_time = MONDAY, of_time(MONDAY) or rng.random() < 0.3
        for _ in range(14):
            id, now = (
                rng.choice(users),
                now + rng.choice([1, 1, 1, 500]) * datetime.timedelta(0, 97),
            )
            used = {"who": of_id(id), "when": of_time(now)}
            call = None if place == "no tool" else used if "call" in place else {"who": id}
            answer = "Done." if place == "call" else "For {who}, as of {when}.".format(**used)
            front.model = two_turns(call or answer, answer)
            system = f"Desk {'x' * draw}. {label % id} {at(now) if has_time else ''}"
            served += "regenerate" not in front.ask(system, reward=1)[:1]
            assert (front.calls, front.answer) == ([call] if call else [], answer)
    assert served > 10
