"""Reads streams from SNIPS, GeoQuery and PAWS as their authors publish them, or from a file."""

import csv
import json
import random
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import pydantic

from grpo_jax.data.records import read_checked, require_records
from grpo_jax.experiments.benchmarks.reuse.streams import GoldCall, Stream, tools_for
from grpo_jax.reuse.steps import Call
from grpo_jax.types import InputError

_HALF_OF_DRIFT = 4000
_MISTAKES = 0.1
_PAWS_PAIRS = 2000
_PAWS_DELAY = 50  # Pairs between a sentence and its twin.


class _Request(pydantic.BaseModel):
    query: str
    tool: str
    arguments: dict[str, Any]


def _read_snips(folder: Path, lower: bool = False) -> list[GoldCall]:
    """Reads SNIPS. The intent is the tool, and slots are arguments. A repeated slot is a list."""
    requests = []
    for file in sorted(folder.glob("train_*_full.json")):
        # One file has emoji as encoded surrogates, which is not valid UTF-8.
        text = file.read_bytes().decode("utf-8", "surrogatepass")
        text = text.encode("utf-16", "surrogatepass").decode("utf-16")
        ((intent, examples),) = json.loads(text).items()
        for example in examples:
            parts = [
                (p["text"].lower() if lower else p["text"], p.get("entity"))
                for p in example["data"]
            ]
            slots = defaultdict(list)
            for words, entity in parts:
                if entity:
                    slots[entity].append(words.strip())
            arguments = {name: v[0] if len(v) == 1 else v for name, v in slots.items()}
            query = "".join(words for words, _ in parts).strip()
            requests.append(GoldCall(query, Call(intent, arguments)))
    if not requests:
        raise InputError(f"{folder} holds none of SNIPS's train_*_full.json files.")
    return requests


def _shuffled(requests: list[GoldCall], seed: int, measured: int) -> Stream:
    random.Random(seed).shuffle(requests)
    return Stream(tools_for([r.gold for r in requests]), requests, min(measured, len(requests)))


def snips(folder: Path, seed: int, lower: bool = False) -> Stream:
    """Returns SNIPS in a seeded order. With `lower`, no capitals give the values away."""
    return _shuffled(_read_snips(folder, lower), seed, 3000)


def requests(folder: Path, seed: int) -> Stream:
    """Returns any set of requests with their right calls, such as HWU64, in a seeded order.

    Each line of `requests.jsonl` holds a `query`, a `tool` and its `arguments`.
    """
    file = folder / "requests.jsonl"
    rows = require_records(read_checked(file, _Request), [file])
    found = [GoldCall(row.query, Call(row.tool, row.arguments)) for row in rows]
    return _shuffled(found, seed, min(3000, (len(found) + 2) // 3))


def drift(folder: Path, seed: int) -> Stream:
    """Returns SNIPS requests of half of the intents, followed by requests of only the others."""
    rng, everything = random.Random(seed), _read_snips(folder)
    rng.shuffle(everything)
    tools = tools_for([request.gold for request in everything])
    first = {tool.name for tool in rng.sample(tools, (len(tools) + 1) // 2)}
    before = [r for r in everything if r.gold.name in first][:_HALF_OF_DRIFT]
    after = [r for r in everything if r.gold.name not in first][:_HALF_OF_DRIFT]
    return Stream(tools, before + after, len(after) // 2)


def noisy_drift(folder: Path, seed: int) -> Stream:
    """Returns `drift` with a tenth of the stand-in's calls, and of the ratings, made wrong."""
    rng, stream = random.Random(seed), drift(folder, seed)
    for request in stream.requests:
        if isinstance(request, GoldCall) and rng.random() < _MISTAKES:
            kept = list(request.gold.arguments.items())
            del kept[rng.randrange(len(kept))]
            request.written = Call(request.gold.name, dict(kept))
    return replace(stream, rates_reuses=True, wrong_feedback=_MISTAKES)


def geoquery(folder: Path, seed: int) -> Stream:
    """Returns GeoQuery with one tool, whose argument is the SQL text with its values in place."""
    requests = []
    for family in json.loads((folder / "geography.json").read_bytes()):
        examples = {variable["name"]: variable["example"] for variable in family["variables"]}
        for sentence in family["sentences"]:
            values = examples | {k: v for k, v in sentence["variables"].items() if v}
            query, sql = (_substitute(t, values) for t in (sentence["text"], family["sql"][0]))
            requests.append(GoldCall(query, Call("sql", {"query": sql})))
    return _shuffled(requests, seed, 277)


def _substitute(text: str, values: dict[str, str]) -> str:
    return re.sub(r"\w+", lambda word: values.get(word[0], word[0]), text)


def paws(folder: Path, seed: int) -> Stream:
    """Returns PAWS pairs. Each sentence fetches a record that only a true paraphrase shares."""
    with (folder / "dev.tsv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    random.Random(seed).shuffle(rows)
    seen: set[str] = set()
    timed: list[tuple[int, GoldCall]] = []
    for row in rows:
        first, second, at = row["sentence1"], row["sentence2"], len(timed) // 2
        if at < _PAWS_PAIRS and first != second and seen.isdisjoint([first, second]):
            seen |= {first, second}
            own, another = (Call("fetch", {"record": f"r{at}{end}"}) for end in "ab")
            gold, kind = (own, "paraphrase") if row["label"] == "1" else (another, "different")
            twin = GoldCall(second, gold, probe=kind, other=own)
            timed += [(at, GoldCall(first, own)), (at + _PAWS_DELAY, twin)]
    requests = [request for _, request in sorted(timed, key=lambda pair: pair[0])]
    return Stream(tools_for([r.gold for r in requests]), requests, len(requests) // 2)
