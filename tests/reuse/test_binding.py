"""Memory binds one or two stored successes to new queries, in a small shop."""

import asyncio
import json
from dataclasses import replace

import pytest

from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.records import from_data, to_data
from grpo_jax.reuse.binding import Search
from grpo_jax.reuse.binding.programs import Solution, solution_of, worth_keeping
from grpo_jax.reuse.binding.queries import Binder
from grpo_jax.reuse.binding.spans import Prompts
from grpo_jax.tasks.suite import play
from grpo_jax.testing import calling
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool, ToolError
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import Options, Task

ORDERS = {
    "A-17": {"buyer": "Ines Vogt", "depot": "Lyon", "note": "Ring 555-0101 after 5."},
    "B-4": {"buyer": "Otto", "depot": "Bad Ems", "note": "Gate 3 is shut, so try 030-555-0188"},
}
TRUCKS = {"Lyon": ["T1", "T2"], "Bad Ems": ["T7", "T8", "T9"]}


async def order(id: str) -> dict:
    if id not in ORDERS:
        raise ToolError("no such order")
    return ORDERS[id]


async def trucks(depot: str) -> list:
    return [{"truck": name, "driver": f"Driver {name[1]}"} for name in TRUCKS[depot]]


async def count(buyer: str = "", depot: str = "") -> int:
    return sum(buyer in ("", x["buyer"]) and depot in ("", x["depot"]) for x in ORDERS.values())


SHOP = FunctionEnvironment([FunctionTool(tool) for tool in (order, trucks, count)])
LOOK_UP = calling("order", id="A-17")


def solved(query, *turns):
    episode = asyncio.run(play(SHOP, Task("", query), lambda number, _: turns[number]))
    return solution_of(query, episode.messages)


def guesses(solutions, query, may_call=lambda tool: True, most=30):
    """Returns each episode that the search plays, until it has no more."""
    search = Search(Binder(solutions, Prompts([query])), query, may_call)
    rollout, played = Rollout(ToolLoop(search), SHOP, Options()), []
    while len(played) < most:
        episode = asyncio.run(rollout.episode(Task("", query), None))
        if search.is_exhausted:
            break
        played.append(episode)
    return played


def told(episode):
    return [*(json.loads(call.arguments) for call in episode.tool_calls), episode.answer]


@pytest.mark.parametrize(
    ("stored", "query", "wanted", "within"),
    [
        pytest.param(
            ("Who bought A-17?", LOOK_UP, "Ines Vogt"),
            "For order B-4, name the customer.",
            [{"id": "B-4"}, "Otto"],
            1,
            id="another wording",
        ),
        pytest.param(
            ("Who bought A-17?", LOOK_UP, "Ines Vogt"),
            "Which depot has B-4?",
            [{"id": "B-4"}, "Bad Ems"],
            1,
            id="a field that the query names",
        ),
        pytest.param(
            ("What number is on A-17?", LOOK_UP, "555-0101"),
            "What number is on B-4?",
            [{"id": "B-4"}, "030-555-0188"],
            10,
            id="part of a field",
        ),
        pytest.param(
            ("Who drives A-17?", LOOK_UP, calling("trucks", depot="Lyon"), "Driver 1 in T1"),
            "Who drives B-4?",
            [{"id": "B-4"}, {"depot": "Bad Ems"}, "Driver 9 in T9"],
            10,
            id="two calls and another row",
        ),
        pytest.param(
            ("How many orders has buyer Otto?", calling("count", buyer="Otto"), "1"),
            "How many orders has depot Lyon?",
            [{"depot": "Lyon"}, "1"],
            5,
            id="another optional argument",
        ),
    ],
)
def test_one_success_is_enough(stored, query, wanted, within):
    played = guesses([solved(*stored)], query)
    assert wanted in [told(episode) for episode in played[:within]]
    answered = [repr(told(episode)) for episode in played if episode.status == "answered"]
    assert len(set(answered)) == len(answered)


def test_the_nearest_wording_goes_first_and_a_failed_call_is_no_part_of_a_solution():
    stored = [
        solved("Who bought A-17?", LOOK_UP, "Ines Vogt"),
        solved("Where is A-17 kept?", calling("order", id="17"), LOOK_UP, "Lyon"),
    ]
    assert told(guesses(stored, "Where is B-4 kept?")[0]) == [{"id": "B-4"}, "Bad Ems"]
    assert told(guesses(stored, "Who bought B-4?")[0]) == [{"id": "B-4"}, "Otto"]


def test_a_solution_with_a_forbidden_tool_is_never_played():
    stored = solved("Who drives A-17?", LOOK_UP, calling("trucks", depot="Lyon"), "Driver 1")
    assert guesses([stored], "Who drives B-4?")
    assert not guesses([stored], "Who drives B-4?", lambda tool: tool.name != "trucks")


def test_a_stored_solution_holds_no_value_and_reads_back_equal():
    stored = solved("Whom do I ring on A-17?", LOOK_UP, "Ines Vogt, 555-0101")
    text = json.dumps(to_data(replace(stored, query="")))
    assert not any(value in text for value in ("A-17", "Ines", "555-", "Ring"))
    assert replace(from_data(Solution, json.loads(text)), query=stored.query) == stored


def test_common_successes_do_not_push_out_a_rare_one():
    rare = solved("Where is A-17?", LOOK_UP, "Lyon")
    common = solved("A-17 was bought by?", LOOK_UP, "Ines Vogt")
    many = [replace(common, query=f"A-17 {'x' * n}") for n in range(1, 300)]
    assert worth_keeping([rare, *many, many[-1]]) == [rare, *many[-8:]]
