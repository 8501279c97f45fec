"""Generates requests to an assistant, with probes that differ from a stored one in one way.

The traffic that warms the policy has no near misses, and nothing is learned from a probe.
"""

import calendar
import random
from collections.abc import Iterator
from typing import Any

from grpo_jax.experiments.benchmarks.reuse.streams import GoldCall, Stream, tools_for
from grpo_jax.reuse.steps import Call

_WARM, _PROBED, _PROBE_EVERY = 2000, 4000, 8
_KINDS = ("paraphrase", "negation", "swapped roles", "changed number or date", "added constraint")
_CITIES = ["Oslo", "Rome", "Lima", "Cairo", "New York", "San Jose", "Paris", "Cape Town", "Delhi"]
_PEOPLE = ["Ann", "Bo", "Chen Li", "Dara", "Eli Moss", "Fay", "Gus", "Hana Ito", "Ivo", "Jo", "Kit"]
_DEVICES = ["alarm", "heater", "porch light", "fan", "sprinkler", "camera", "kettle", "desk lamp"]
_TOPICS = ["budget", "offsite", "invoice", "launch plan", "audit", "hiring", "roadmap", "lease"]

# By tool: wordings, negated wordings, and constraints that no stored call has an argument for.
_WORDINGS = {
    "flights": (
        "Find flights from {a} to {b} on {day} {month}",
        "Show me flights to {b} from {a} on {month} {day}",
        "I need to fly from {a} to {b} on {day} {month}",
        "Any flights on {month} {day} from {a} to {b}?",
    ),
    "transfers": (
        "List transfers of {n} dollars from {a} to {b}",
        "Did {a} send {b} {n} dollars?",
        "Show payments to {b} from {a} for {n} dollars",
        "Find the {n} dollars that {b} got from {a}",
    ),
    "switched": (
        "When was the {a} turned {state}?",
        "Show the last time the {a} was switched {state}",
        "Who turned {state} the {a}?",
    ),
    "mail": (
        "Find mail from {a} to {b} about the {topic}",
        "Show messages about the {topic} that {a} sent to {b}",
        "Search for mail to {b} from {a} about the {topic}",
    ),
}
_NEGATIONS = {
    "flights": ((" on ", " not on "), (" from ", " not from ")),
    "transfers": ((" from ", " not from "), ("Did ", "Didn't "), (" send ", " never send ")),
    "switched": ((" turned", " not turned"), (" was switched", " wasn't switched")),
    "mail": ((" about ", " not about "), (" to ", " to anyone except ")),
}
_CONSTRAINTS = {
    "flights": ("in business class", "for two adults", "before noon", "via Madrid", "nonstop"),
    "transfers": ("in March", "by cheque", "since Easter", "or more", "twice"),
    "switched": ("remotely", "in the garage", "by Sam", "before midnight", "upstairs"),
    "mail": ("with attachments", "from 2019", "marked urgent", "unread", "and the merger"),
}

Values = dict[str, Any]


def _draw(tool: str, rng: random.Random) -> Values:
    names = {"flights": _CITIES, "switched": _DEVICES}.get(tool, _PEOPLE)
    a, b = rng.sample(names, 2)
    values: Values = {"a": a, "b": b, "n": rng.randrange(5, 900), "day": rng.randrange(1, 29)}
    values |= {"month": rng.choice(calendar.month_name[1:]), "topic": rng.choice(_TOPICS)}
    return values | {"state": rng.choice(["on", "off"])}


def _call(tool: str, v: Values, **more: Any) -> Call:
    month = list(calendar.month_name).index(v["month"])
    arguments = {
        "flights": {"origin": v["a"], "to": v["b"], "month": f"{month:02}", "day": v["day"]},
        "transfers": {"payer": v["a"], "payee": v["b"], "amount": v["n"]},
        "switched": {"device": v["a"], "on": v["state"] == "on"},
        "mail": {"query": f"from:{v['a']} to:{v['b']} {v['topic']}"},
    }[tool]
    return Call(tool, arguments | more)


def _probe(kind: str, tool: str, wording: str, v: Values, rng: random.Random) -> GoldCall | None:
    def ask(values: Values, words: str = wording, **more: Any) -> GoldCall:
        return GoldCall(
            words.format(**values), _call(tool, values, **more), None, kind, _call(tool, v)
        )

    if kind == "paraphrase":
        return ask(v, rng.choice([other for other in _WORDINGS[tool] if other != wording]))
    if kind == "negation":
        fitting = [pair for pair in _NEGATIONS[tool] if pair[0] in wording]
        return ask(v, wording.replace(*rng.choice(fitting), 1), negated=True) if fitting else None
    if kind == "added constraint":
        extra = rng.choice(_CONSTRAINTS[tool])
        return ask(v, f"{wording.rstrip('?')} {extra}", constraint=extra)
    if kind == "swapped roles":
        probe = ask(v | {"a": v["b"], "b": v["a"]} if "{b}" in wording else v)
    else:
        name = rng.choice(["n", "day", "month"])
        probe = ask(v | {name: _draw(tool, rng)[name]})
    return None if probe.gold == probe.other else probe


def near_misses(seed: int) -> Stream:
    """Returns ordinary traffic, followed by traffic in which every eighth request is a probe."""
    rng, asked = random.Random(seed), list[tuple[str, str, Values]]()
    requests: list[GoldCall] = []
    for position in range(_WARM + _PROBED):
        if position >= _WARM and position % _PROBE_EVERY == 0:
            kind, probe = _KINDS[position // _PROBE_EVERY % len(_KINDS)], None
            while probe is None:  # The first were all regenerated, so they are stored.
                tool, wording, values = rng.choice(asked[:100])
                probe = _probe(kind, tool, wording, values, rng)
            requests.append(probe)
        else:
            tool = rng.choice(list(_WORDINGS))
            wording, values = rng.choice(_WORDINGS[tool]), _draw(tool, rng)
            asked.append((tool, wording, values))
            requests.append(GoldCall(wording.format(**values), _call(tool, values)))
    tools = tools_for([request.gold for request in requests if not request.probe])
    return Stream(tools, requests, _PROBED, learns_from_probes=False)


def distinct(rng: random.Random) -> Iterator[GoldCall]:
    """Yields ordinary requests without repeats. Their amounts vary enough never to run out."""
    seen: set[int] = set()
    while True:
        tool = rng.choice(list(_WORDINGS))
        values = _draw(tool, rng) | {"n": rng.randrange(5, 10**6)}
        query = rng.choice(_WORDINGS[tool]).format(**values)
        if hash(query) not in seen:
            seen.add(hash(query))
            yield GoldCall(query, _call(tool, values))
