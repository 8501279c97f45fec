"""Generates a shop's episodes, of three to five calls and a prose answer, over changing data.

The stand-in rewords its arguments, and has two ways to put some of its answers.
"""

import json
import random
import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from grpo_jax.experiments.benchmarks.reuse.streams import Stream
from grpo_jax.reuse.steps import Call, CallResult, Episode, Turn
from grpo_jax.types import Tool

_QUERIES, _MEASURED, _CUSTOMERS = 3000, 1000, 400
_FIRST = "Ada Ben Cleo Dev Ema Finn Gia Hugo Iris Jon Kira Leo Mia Noor Otis Pia Raj Sara Tom Uma"
_LAST = "Abe Bay Cruz Diaz Eng Fox Gill Hart Ito Jain Kerr Lund Mori Nash Oh Park Reed Shah Tan Vo"
_GOODS = "kettle lamp tent drill scarf blender helmet kayak printer rug"
_ARGUMENTS = {
    "find_customer": ["name"],
    "last_order": ["customer", "detail"],
    "track": ["parcel"],
    "product": ["sku"],
    "stock": ["sku"],
    "policy": ["search"],
}
_WORDINGS = {
    "where": (
        "Where is {}'s order?",
        "Has the parcel for {} arrived?",
        "{} asks when the delivery is due",
        "Track the latest order of {}",
    ),
    "cost": (
        "What did {} last buy, and what does it cost?",
        "Price of the item that {} ordered",
        "How much is the thing {} bought?",
    ),
    "again": (
        "Can {} order the same item again?",
        "{} wants another one. Do we have it?",
        "Is what {} bought still available?",
    ),
    "return": (
        "Can {} still return the last order?",
        "{} would like a refund. What are the terms?",
        "Check the return rules for the purchase by {}",
    ),
}

# What is right at one turn: the calls, or the answer, in every form that the stand-in may give.
_Script = Generator[Sequence[Turn], dict[str, Any], None]


class _Shop:
    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.names = [f"{first} {last}" for first in _FIRST.split() for last in _LAST.split()]
        self.products: dict[str, dict[str, Any]] = {
            f"SKU{100 + i}": {"item": rng.choice(_GOODS.split()), "price": rng.randrange(9, 400)}
            for i in range(60)
        }
        self.records: dict[tuple[str, str], dict[str, Any]] = {}
        for i, name in enumerate(self.names[: _CUSTOMERS - 15]):  # The rest are unknown.
            tier = rng.choice(["gold", "basic"])
            self.records["find_customer", name.lower()] = {"customer": f"C{7000 + i}", "tier": tier}
            self.reorder(f"c{7000 + i}")
        for sku, product in self.products.items():
            self.records["product", sku.lower()] = product
            self.records["stock", sku.lower()] = {"units": rng.choice([0, *range(1, 60, 6)])}
        for item in _GOODS.split():
            self.records["policy", item] = {"item": item, "days": rng.choice([14, 30, 60, 90])}

    def reorder(self, customer: str) -> None:
        rng, parcel = self.rng, f"P{self.rng.randrange(10**5, 10**6)}"
        order = {"sku": rng.choice(list(self.products)), "parcel": parcel}
        self.records["last_order", customer] = order if rng.random() < 0.96 else {}
        self.records["track", parcel.lower()] = {
            "state": rng.choices(["moving", "delayed", "delivered"], [5, 2, 3])[0],
            "date": f"2031-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
        }

    def change(self) -> None:
        rng, sku = self.rng, self.rng.choice(list(self.products))
        self.reorder(f"c{7000 + rng.randrange(_CUSTOMERS - 15)}")
        self.records["stock", sku.lower()] = {"units": max(0, rng.randrange(-15, 60))}
        self.products[sku]["price"] += rng.choice([0, 0, 0, 1])


def _meaning(call: Call) -> tuple[str, str]:
    """Returns what a call asks for. The tools ignore case, a few filler words, and `detail`."""
    value = str(call.arguments.get(_ARGUMENTS[call.name][0], "")).lower()
    idle = {"parcel", "return", "returns", "policy", "for", "refund", "terms"}
    return call.name, " ".join(word for word in re.findall(r"\w+", value) if word not in idle)


def _ways(tool: str, *values: str) -> list[Turn]:
    return [(Call(tool, {_ARGUMENTS[tool][0]: value}),) for value in values]


def _script(kind: str, name: str) -> _Script:
    customer = yield _ways("find_customer", name, name, name.lower(), name.upper())
    if not customer:
        yield [f"I cannot find a customer called {name}."]
    detailed = Call("last_order", {"customer": customer["customer"], "detail": "full"})
    order = yield [*_ways("last_order", customer["customer"]), (detailed,)]
    if not order:
        yield [f"{name} has not ordered anything yet."]
    if kind in ("where", "return"):
        parcel = yield _ways(
            "track", order["parcel"], f"#{order['parcel']}", f"parcel {order['parcel']}"
        )
    if kind == "where":
        yield {
            "moving": [f"The parcel for {name} is on time, and is due on {parcel['date']}."],
            "delayed": [
                f"Sorry, the parcel for {name} is running late. Expect it on {parcel['date']}."
            ],
            "delivered": [f"{name} received the parcel on {parcel['date']}."],
        }[parcel["state"]]
    product = yield _ways("product", order["sku"], order["sku"].lower())
    item = product["item"]
    if kind == "cost":
        price = product["price"]
        yield [
            f"{name} bought the {item}, which costs {price} euros.",
            f"It was the {item}, at {price} euros.",
        ]
    if kind == "again":
        units = (yield _ways("stock", order["sku"]))["units"]
        if units == 0:
            yield [f"No, the {item} is sold out."]
        yield [
            f"Yes, but hurry: only {units} left of the {item}."
            if units < 10
            else f"Yes, we have plenty of the {item}."
        ]
    days = (
        yield _ways(
            "policy", f"return policy {item}", f"{item} returns", f"refund terms for {item}"
        )
    )["days"]
    if parcel["state"] != "delivered":
        yield [
            f"The {item} has not arrived yet. Once it does, there are {days} days to send it back."
        ]
    yield [
        f"The {item} can go back within {days} days of {parcel['date']}.",
        f"{name} has {days} days from {parcel['date']} to return the {item}.",
    ]


@dataclass
class _ShopRequest:
    query: str
    kind: str
    name: str
    shop: _Shop

    def _right_turns(self, so_far: Episode) -> Sequence[Turn]:
        script = _script(self.kind, self.name)
        turns = next(script)
        for result in so_far.results:
            turns = script.send({} if result.is_error else json.loads(result.text))
        return turns

    def upstream(self, so_far: Episode) -> Turn:
        return self.shop.rng.choice(self._right_turns(so_far))

    def run(self, call: Call) -> CallResult:
        if call.name == "find_customer":
            self.shop.change()
        record = self.shop.records.get(_meaning(call))
        return (
            CallResult("Error: not found", True)
            if record is None
            else CallResult(json.dumps(record))
        )

    def is_right(self, so_far: Episode, turn: Turn) -> bool:
        right = self._right_turns(so_far)
        if isinstance(turn, str) or isinstance(right[0], str):
            return turn in right
        return list(map(_meaning, turn)) == list(map(_meaning, right[0]))


def shop(seed: int) -> Stream:
    """Returns the shop's stream for a seed."""
    rng = random.Random(seed)
    world, requests = _Shop(random.Random(rng.random())), []
    for _ in range(_QUERIES):
        kind, name = rng.choice(list(_WORDINGS)), rng.choice(world.names)
        requests.append(_ShopRequest(rng.choice(_WORDINGS[kind]).format(name), kind, name, world))
    tools = [
        Tool(
            name, "", {"type": "object", "properties": {a: {"type": "string"} for a in names}}, True
        )
        for name, names in _ARGUMENTS.items()
    ]
    return Stream(tools, requests, _MEASURED)
