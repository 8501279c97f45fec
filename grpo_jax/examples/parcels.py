"""A task file with an `openai` SDK agent, whose questions take one, two or three dependent calls.

A customer's name leads to an order, the order to a parcel, and the parcel to a city. The only
reward is for the answer. Run this module to print the prompts.
"""

import itertools
import json
import random
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import openai

_FIRST_NAMES = """Ada Bruno Chloe Dmitri Elena Farid Greta Hugo Ines Jonas Kira Liam Mona Nils Olga
    Pavel Rosa Sven Tara Umar Vera Wanda Yusuf Zoe"""
_LAST_NAMES = """Abbott Berg Costa Duval Engel Fischer Garcia Holm Ivanov Jensen Klein Lopez Meyer
    Novak Okafor Petit Quinn Rossi Silva Tanaka Ueda Vogel Weber Young Zhang"""
_ITEMS = "kettle lamp blanket camera guitar helmet mirror printer scarf teapot wallet watch"
_CITIES = "Berlin Dublin Geneva Lisbon Lyon Madrid Milan Oslo Porto Prague Vienna Warsaw"
_CARRIERS = "Bluebird Comet Falcon Nimbus Orbit Pioneer Summit Zephyr"
# By the number of calls that they take: a question, and the field that answers it.
_QUESTIONS = {
    "one_call": [
        ("Which city is parcel {parcel} in?", "city"),
        ("Which carrier has parcel {parcel}?", "carrier"),
        ("What item is in order {order}?", "item"),
    ],
    "two_calls": [
        ("Which city is order {order} in now?", "city"),
        ("Which carrier is delivering order {order}?", "carrier"),
        ("What item did {name} order?", "item"),
    ],
    "three_calls": [
        ("Which city is {name}'s order in now?", "city"),
        ("Which carrier is delivering {name}'s order?", "carrier"),
    ],
}
_MAX_TURNS = 6

SYSTEM_PROMPT = "You answer questions for a shop's support desk. Use the tools, and answer briefly."


class _Shipment(NamedTuple):
    name: str
    order: str
    item: str
    parcel: str
    carrier: str
    city: str


def _shipments() -> Iterator[_Shipment]:
    rng = random.Random(0)
    names = list(map(" ".join, itertools.product(_FIRST_NAMES.split(), _LAST_NAMES.split())))
    orders, parcels = (rng.sample(range(1000, 10000), len(names)) for _ in range(2))
    for name, order, parcel in zip(rng.sample(names, len(names)), orders, parcels, strict=True):
        item, carrier, city = (rng.choice(each.split()) for each in (_ITEMS, _CARRIERS, _CITIES))
        yield _Shipment(name, f"A{order}", item, f"P{parcel}", carrier, city)


_SHIPMENTS = list(_shipments())


def _look_up(field: str, value: str, **shown: str) -> str:
    for shipment in _SHIPMENTS:
        if getattr(shipment, field) == value:
            return json.dumps({key: getattr(shipment, source) for key, source in shown.items()})
    return json.dumps({"error": f"No such {field}."})


def find_customer(name: str) -> str:
    """Finds a customer by full name, and returns the id of their order."""
    return _look_up("name", name, order_id="order")


def get_order(order_id: str) -> str:
    """Returns an order's item and the id of its parcel."""
    return _look_up("order", order_id, item="item", parcel_id="parcel")


def track_parcel(parcel_id: str) -> str:
    """Returns a parcel's carrier and the city that it is in."""
    return _look_up("parcel", parcel_id, carrier="carrier", city="city")


FUNCTIONS: dict[str, tuple[Callable[..., str], str]] = {
    "find_customer": (find_customer, "name"),
    "get_order": (get_order, "order_id"),
    "track_parcel": (track_parcel, "parcel_id"),
}
SCHEMAS: list[Any] = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": function.__doc__,
            "parameters": {
                "type": "object",
                "properties": {parameter: {"type": "string"}},
                "required": [parameter],
            },
        },
    }
    for name, (function, parameter) in FUNCTIONS.items()
]


def run_tool(name: str, arguments: str) -> str:
    """Returns a call's result, or an error for the model to read."""
    try:
        return FUNCTIONS[name][0](**json.loads(arguments))
    except (KeyError, TypeError, ValueError):
        return json.dumps({"error": "No such tool, or wrong arguments."})


def answer_with(client: openai.OpenAI, model: str, question: str) -> str:
    """Runs the usual loop of a tool-calling agent, and returns its answer."""
    messages: list[Any] = [
        {"role": "system", "content": SYSTEM_PROMPT},
        {"role": "user", "content": question},
    ]
    for _ in range(_MAX_TURNS):
        reply = client.chat.completions.create(model=model, messages=messages, tools=SCHEMAS)
        message: Any = reply.choices[0].message
        if not message.tool_calls:
            return message.content or ""
        messages.append(message)
        for call in message.tool_calls:
            result = run_tool(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ""


def agent(row: dict[str, Any], endpoint: Any) -> str:
    """Points the agent at the policy."""
    with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        return answer_with(client, endpoint.model, row["prompt"])


def names_the_answer(answer: str, reference: str) -> bool:
    """Returns whether the answer names the reference, and nothing else of its kind."""
    kind = next(each for each in (_ITEMS, _CITIES, _CARRIERS) if reference in each.split())
    named = set(re.findall(r"\w+", answer.lower())) & set(kind.lower().split())
    return named == {reference.lower()}


REWARDS = [names_the_answer]


def rows() -> Iterator[dict[str, str]]:
    """Yields one question about each shipment, so that no two splits share a name or an id."""
    rng = random.Random(1)
    splits = ["test"] * 180 + ["validation"] * 48
    for shipment, split, family in zip(
        _SHIPMENTS, itertools.chain(splits, itertools.repeat("train")), itertools.cycle(_QUESTIONS)
    ):
        question, field = rng.choice(_QUESTIONS[family])
        prompt, reference = question.format(**shipment._asdict()), getattr(shipment, field)
        yield {"prompt": prompt, "reference": reference, "family": family, "split": split}


if __name__ == "__main__":
    print(*map(json.dumps, rows()), sep="\n")
