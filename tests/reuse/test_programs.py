import json

import pytest

from grpo_jax.reuse.programs import Program
from grpo_jax.reuse.steps import Call, Episode, Result, Step


def step(name, result, /, is_error=False, **arguments):
    return Step((Call(name, arguments),), (Result(result, is_error),))


def adapt(stored, query, *steps):
    program = Program(stored)
    slots = program.wording.match(query)
    return None if slots is None else program.adapt(slots, Episode(query, steps))


def asked(query, **arguments):
    return Episode(query, (step("tool", "x: y", **arguments),), "y")


@pytest.mark.parametrize(
    ("stored", "query", "arguments"),
    [
        (asked("Who owns T-12?", id="T-12"), "who  owns T-345?", {"id": "T-345"}),
        (asked("Fly from Rome to Oslo", a="Rome", b="Oslo"), "Fly from Oslo to Rome",
         {"a": "Oslo", "b": "Rome"}),
        (asked("What is 1+2?", a=1, b=2), "What is 21+2?", {"a": 21, "b": 2}),
        (asked("Mail on Gas", words=["gas"], n=5), "Mail on Oil", {"words": ["oil"], "n": 5}),
        (asked('Find "a b"', q="title:a b"), 'Find "c, d or e"', {"q": "title:c, d or e"}),
    ],
)  # fmt: skip
def test_arguments_come_from_the_new_query(stored, query, arguments):
    assert adapt(stored, query) == (Call("tool", arguments),)


@pytest.mark.parametrize(
    ("stored", "query"),
    [
        (asked("Enable the alarm", name="alarm"), "Disable the alarm"),
        (asked("What is 1+1?", a=1, b=1), "What is 21+1?"),
        (asked("What is 1+2?", a=1, b=2), "What is 1-2?"),
        (asked("What is 1+2?", a=1, b=2), "What is x+2?"),
        (asked("List mail from Ann", sender="Ann"), "List mail from Ann before May"),
        (asked("List mail from Ann", sender="Ann"), "List mail not from Ann"),
        (asked("List tickets that are open", s="open"), "List tickets that are not open"),
        (asked('Find "a"', q="a"), 'Find "a" but not "b"'),
        (asked("Sales in May", month="05"), "Sales in June"),
        (asked("Find Ann Lee gas", who="Ann Lee", q="gas"), "Find Bo oil"),
        (asked("Be brief. " * 200 + "Owner of 12?", id="12"), "Be brief. " * 200 + "Age of 12?"),
    ],
)
def test_a_difference_with_no_hole_is_not_adapted(stored, query):
    assert adapt(stored, query) is None


@pytest.mark.parametrize(
    "render",
    [
        lambda **fields: "; ".join(f"{k}: {v}" for k, v in fields.items()),
        lambda **fields: "\n".join(f"{k}: {v}" for k, v in fields.items()),
        lambda **fields: "[1] " + ", ".join(f"{k}: {v}" for k, v in fields.items()),
        lambda **fields: json.dumps({"hits": [fields]}),
    ],
)
def test_later_calls_and_the_answer_come_from_fresh_results(render):
    def steps(subject, ticket, owner, status):
        mail = render(sender="Al", body=f"Please see ticket {ticket} soon.")
        found = render(owner=owner, status=status)
        return step("mail", mail, subject=subject), step("ticket", found, id=ticket)

    stored = Episode("Who has the gas issue?", steps("gas", 12, "Ann Lee", "open"), "Ann Lee.")
    query, fresh = "Who has the oil issue?", steps("oil", 77, "Bo", "closed")
    assert adapt(stored, query, fresh[0]) == (Call("ticket", {"id": 77}),)
    assert adapt(stored, query, *fresh) == "Bo."


@pytest.mark.parametrize(
    "fresh",
    [
        step("ticket", "Error: not found", is_error=True, id="7"),
        step("ticket", "", id="7"),
        step("ticket", "owner: Bo; merged into: 9", id="7"),
        step("ticket", "owner: Bo", id="8"),
        step("page", "owner: Bo", id="7"),
    ],
)
def test_nothing_is_proposed_off_the_stored_path(fresh):
    stored = Episode("Who owns 5?", (step("ticket", "owner: Ann", id="5"),), "Ann")
    assert adapt(stored, "Who owns 7?", step("ticket", "owner: Bo", id="7")) == "Bo"
    assert adapt(stored, "Who owns 7?", fresh) is None


def test_an_answers_own_words_need_the_other_fields_unchanged():
    def order(id, eta, state):
        return step("order", f"eta: {eta}; state: {state}", id=id)

    stored = Episode("Order 5?", (order("5", "May", "shipped"),), "5 is on time, due May")
    assert adapt(stored, "Order 7?", order("7", "June", "shipped")) == "7 is on time, due June"
    assert adapt(stored, "Order 7?", order("7", "June", "delayed")) is None


def test_an_answer_with_two_possible_sources_needs_them_to_agree():
    stored = Episode("Who owns 5?", (step("t", "by: Ann; owner: Ann", id="5"),), "Ann")
    assert adapt(stored, "Who owns 7?", step("t", "by: Bo; owner: Bo", id="7")) == "Bo"
    assert adapt(stored, "Who owns 7?", step("t", "by: Al; owner: Bo", id="7")) is None
