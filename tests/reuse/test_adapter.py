import itertools
import json
import random

import pytest

from grpo_jax.memory.embedders import load_embedder
from grpo_jax.reuse.adapter import Adapter, Novelty, Refusal
from grpo_jax.reuse.adapter.templates import learn_rewording
from grpo_jax.reuse.adapter.tracing import Program
from grpo_jax.reuse.steps import Call, CallResult, Episode, Step

CITIES = ["Rome", "Oslo", "Lima", "New York", "Cairo", "Bern", "San Jose"]
PEOPLE = ["Ann", "Bo", "Cy Young", "Di", "Ed", "Flo", "Gil", "Hal"]


def step(name, result, /, is_error=False, **arguments):
    return Step((Call(name, arguments),), (CallResult(result, is_error),))


def asked(query, /, **arguments):
    return Episode(query, (), (Call("tool", arguments),))


def learn(episodes):
    programs = {str(i): Program(episode) for i, episode in enumerate(episodes)}
    embedder = load_embedder("hashing")
    adapter = Adapter(programs, embedder.embed, embedder.embed_words)

    def propose(query, *steps, up_to=Novelty.SEEN):
        """By default, gives what a policy that has no labels for new wordings could serve."""
        try:
            proposal = adapter.propose(Episode(query, steps), lambda _: [], lambda _: True)
        except Refusal:
            return None
        return proposal.turn if proposal.features.novelty <= up_to else None

    return propose


def call(**arguments):
    return (Call("tool", arguments),)


@pytest.fixture(scope="module")
def flights():
    episodes = []
    for i, (a, b) in enumerate(itertools.permutations(CITIES, 2)):
        month, code = [("May", "05"), ("June", "06"), ("July", "07")][i % 3]
        episodes += [
            asked(f"Fly from {a} to {b}", origin=a.upper(), to=b),
            asked(f"Please fly to {b} from {a} in {month}", origin=a.upper(), to=b, month=code),
            asked(f"Fly from {a} to {b} with {i} bags", origin=a.upper(), to=b, bags=i),
        ]
    return learn(episodes)


@pytest.mark.parametrize(
    ("query", "arguments"),
    [
        ("Fly from Quito to Cape Town", {"origin": "QUITO", "to": "Cape Town"}),
        ("Fly to Rome from Oslo", {"origin": "OSLO", "to": "Rome"}),
        ("Fly from Oslo to Rome in July", {"origin": "OSLO", "to": "Rome", "month": "07"}),
        ("Fly from Oslo to Rome with 77 bags", {"origin": "OSLO", "to": "Rome", "bags": 77}),
    ],
)
def test_case_numbers_mappings_and_optional_arguments(flights, query, arguments):
    assert flights(query) == call(**arguments)


@pytest.mark.parametrize(
    "query",
    [
        "Fly from Oslo to Rome in first class",
        "Fly from Oslo to Rome in August",
        "Fly from Oslo not to Rome",
        "Don't fly from Oslo to Rome",
        "Fly from Oslo to Rome with many bags",
        "Fly from Oslo",
        "Fly from Oslo to Rome with -7 bags",
        "Fly from Oslo to Rome nonstop",
        "",
    ],
)
def test_a_constraint_with_no_place_is_not_adapted(flights, query):
    assert flights(query) is None


@pytest.mark.parametrize(
    ("query", "novelty"),
    [
        ("From Oslo to Rome", Novelty.REARRANGED),
        ("Just fly from Oslo to Rome", Novelty.NEW_WORDS),
    ],
)
def test_a_new_wording_is_proposed_and_marked_for_the_policy(flights, query, novelty):
    assert flights(query, up_to=novelty) == call(origin="OSLO", to="Rome")
    assert flights(query, up_to=novelty - 1) is None


@pytest.mark.parametrize(
    "query",
    [
        "Don't fly from Oslo to Rome",
        "Never fly from Oslo to Rome",
        "2 fly from Oslo to Rome",
        "Two fly from Oslo to Rome",
        "Tomorrow fly from Oslo to Rome",
    ],
)
def test_no_policy_is_offered_a_new_negation_number_or_day(flights, query):
    assert flights(query, up_to=Novelty.NEW_WORDS) is None


def test_nor_a_query_that_lacks_the_negation_of_every_stored_one():
    propose = learn(asked(f"List mail not from {p}", skip=p) for p in PEOPLE)
    assert propose("List mail not from Kim") == call(skip="Kim")
    assert propose("List mail from Kim", up_to=Novelty.NEW_WORDS) is None


def test_lower_case_queries_fill_any_of_many_optional_arguments():
    rng, names = random.Random(0), [name.lower() for name in CITIES + PEOPLE]
    cues = ["from", "to", "via", "for", "with", "near", "by", "under"]

    def request():
        values = dict(zip(rng.sample(cues, rng.randint(1, 4)), rng.sample(names, 4), strict=False))
        return " ".join(["search", *(f"{cue} {value}" for cue, value in values.items())]), values

    propose = learn(asked(query, **values) for query, values in (request() for _ in range(100)))
    for query, values in (request() for _ in range(20)):
        assert propose(query, up_to=Novelty.REARRANGED) == call(**values)


def test_words_that_were_traced_to_nothing_must_stay_and_keep_their_order():
    template = "Be brief. " * 50
    propose = learn([asked(f"{template}Enable the alarm", id=7), asked("From A to B", route=1)])
    assert propose(f"{template}enable the alarm!") == call(id=7)
    assert propose(f"{template}Disable the alarm") is None
    assert propose("From B to A") is None


def test_sums_keep_their_operands_apart():
    propose = learn(asked(f"What is {a}+{b}?", a=a, b=b) for a in range(1, 6) for b in range(1, 6))
    assert propose("What is 21+1?") == call(a=21, b=1)
    assert propose("What is 21-1?", up_to=Novelty.NEW_WORDS) is None


def test_a_minus_is_an_operator_even_where_a_plain_wording_is_stored():
    pairs = list(itertools.product(range(1, 6), repeat=2))
    wordings = ("What is {}+{}?", "What is {} plus {}?")
    propose = learn(asked(w.format(a, b), a=a, b=b) for a, b in pairs for w in wordings)
    assert propose("What is 21 plus 1?") == call(a=21, b=1)
    assert propose("What is 21-1?", up_to=Novelty.NEW_WORDS) is None


@pytest.mark.parametrize("opening", ["Nothing: fly", "I mustnt fly", "The second time, fly"])
def test_rarer_negations_and_ordinals_are_never_left_to_the_policy(flights, opening):
    assert flights(f"{opening} from Oslo to Rome", up_to=Novelty.NEW_WORDS) is None


def test_a_number_in_words_is_not_dropped():
    propose = learn(asked(f"Show the top five songs by {p}", by=p, limit=5) for p in PEOPLE[:2])
    assert propose("Show the top five songs by Ann") == call(by="Ann", limit=5)
    assert propose("Show the top songs by Ann", up_to=Novelty.NEW_WORDS) is None


def test_two_arguments_that_once_held_the_same_value_stay_apart():
    stored = [asked(f"Ship {n} to {c}", n=n, to=c) for n in range(1, 5) for c in CITIES]
    propose = learn([asked("Ship 7", n=7, to="7"), *stored])
    assert propose("Ship 9 to Oslo") == call(n=9, to="Oslo")


def test_a_truth_value_follows_its_cue():
    cases = itertools.product([("Enable", True), ("Disable", False)], CITIES + PEOPLE)
    propose = learn(asked(f"{verb} alerts for {x}", on=on, name=x) for (verb, on), x in cases)
    assert propose("Disable alerts for Kim") == call(on=False, name="Kim")
    assert propose("Mute alerts for Kim") is None


def test_a_value_goes_into_sql_only_if_it_stays_a_value():
    def sql(column, name, n):
        return f"select {column} from people where name = '{name}' limit {n}"

    cases = itertools.product(["age", "city"], [*PEOPLE, "Jo Ann-Lee"], [2, 5])
    propose = learn(asked(f"Show {n} rows of {c} for {p} now", q=sql(c, p, n)) for c, p, n in cases)
    assert propose("Show 9 rows of city for Kim now") == call(q=sql("city", "Kim", 9))
    assert propose("Show 9 rows of city for O'Neil now") is None
    assert propose("Show all rows of city for Kim now") is None


def test_parallel_calls_and_nested_arguments():
    def both(a, b):
        return tuple(Call("weather", {"where": {"cities": [x]}, "units": {}}) for x in (a, b))

    pairs = itertools.permutations(CITIES, 2)
    propose = learn(Episode(f"Compare {a} with {b}", (), both(a, b)) for a, b in pairs)
    assert propose("Compare Quito with Rome") == both("Quito", "Rome")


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
    def steps(subject, ticket, owner):
        mail = render(sender="Al", body=f"Please see ticket {ticket} soon.")
        found = render(owner=owner, status="open")
        return step("mail", mail, subject=subject), step("ticket", found, id=ticket)

    cases = enumerate(zip(CITIES, PEOPLE, strict=False))
    propose = learn(
        Episode(f"Who has the {c} issue?", steps(c, i, p), f"{p}.") for i, (c, p) in cases
    )
    query, fresh = "Who has the Quito issue?", steps("Quito", 77, "Kim")
    assert propose(query, fresh[0]) == (Call("ticket", {"id": 77}),)
    assert propose(query, *fresh) == "Kim."


@pytest.mark.parametrize(
    "fresh",
    [
        step("ticket", "Error: not found", is_error=True, id="77"),
        step("ticket", "", id="77"),
        step("ticket", "owner: Bo; merged into: 9", id="77"),
        step("ticket", "owner: Bo\nowner: Al", id="77"),
        step("ticket", "owner: Bo", id="88"),
        step("page", "owner: Bo", id="77"),
    ],
)
def test_the_model_takes_over_off_the_stored_path(fresh):
    stored = [
        (f"Who owns {i}?", (step("ticket", f"owner: {p}", id=str(i)),), p)
        for i, p in enumerate(PEOPLE)
    ]
    propose = learn(itertools.starmap(Episode, stored))
    assert propose("Who owns 77?", step("ticket", "owner: Kim", id="77")) == "Kim"
    assert propose("Who owns 77?", fresh) is None


def test_an_answers_own_words_follow_the_fields_that_they_rest_on():
    def order(id, state, left):
        return step("order", f"eta: D{id}; state: {state}; left: {left}", id=id)

    propose = learn(
        Episode(f"Order {i}?", (order(i, state, 100 + i),), f"{i} is {said}, due D{i}")
        for i, (state, said) in enumerate([("shipped", "on time"), ("delayed", "late")] * 10)
    )
    assert propose("Order 77?", order(77, "shipped", 105)) == "77 is on time, due D77"
    assert propose("Order 77?", order(77, "delayed", 106)) == "77 is late, due D77"
    assert propose("Order 77?", order(77, "lost", 105)) is None
    assert propose("Order 77?", order(77, "shipped", 0)) is None


def test_a_value_with_two_possible_sources_needs_them_to_agree_until_one_is_shown():
    def episode(i, by, owner):
        return Episode(f"Who owns {i}?", (step("t", f"by: {by}; owner: {owner}", id=i),), owner)

    same = [episode(i, person, person) for i, person in enumerate(PEOPLE)]
    fresh = episode(77, "Al", "Kim")
    assert learn(same)(fresh.query, *fresh.steps) is None
    assert learn([*same, episode(9, "Al", "Bo")])(fresh.query, *fresh.steps) == "Kim"


def test_rewording_is_learned_only_where_results_show_that_it_is_harmless():
    episodes = []
    for person in PEOPLE:
        episodes += [
            Episode("", (step("find", f"id of {person}", **arguments),))
            for arguments in (
                {"q": person},
                {"q": f"user {person.upper()}"},
                {"q": person, "n": 10},
            )
        ]
        episodes += [Episode("", (step("set", "ok", name=person, on=on),)) for on in (True, False)]
    same = learn_rewording(episodes).same
    assert same((Call("find", {"q": "kim"}),), (Call("find", {"q": "User Kim", "n": 10}),))
    assert not same((Call("find", {"q": "kim"}),), (Call("find", {"q": "kim", "n": 3}),))
    assert not same((Call("find", {"q": "kim"}),), (Call("find", {"q": "jim"}),))
    assert not same(*((Call("set", {"name": "Kim", "on": on}),) for on in (True, False)))
