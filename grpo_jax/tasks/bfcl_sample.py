"""Made-up function-calling cases, in BFCL's format."""

import itertools
import json
import random
from pathlib import Path
from typing import Any

_VERBS = ("order", "return", "reserve", "count")
_GOODS = ("lamps", "desks", "chairs", "rugs", "clocks", "shelves", "mirrors", "stools", "vases")
_TOWNS = ("Ashby", "Brook", "Corve", "Dunmere")
_PARAMETERS = {
    "type": "dict",
    "properties": {
        "amount": {"type": "integer"},
        "town": {"type": "string"},
        "speed": {"type": "string", "enum": ["slow", "fast"]},
    },
    "required": ["amount", "town"],
}


def write_sample_cases(folder: Path, seed: int) -> None:
    """Writes the categories simple, multiple, parallel and irrelevance."""
    rng = random.Random(seed)
    files: dict[str, list[dict[str, Any]]] = {}
    for verb, goods in itertools.product(_VERBS, _GOODS):
        other = rng.choice([other for other in _VERBS if other != verb])
        for category in rng.sample(["simple", "multiple", "parallel", "irrelevance"], 2):
            count = 2 if category == "parallel" else 1
            wanted = [(rng.randint(2, 99), town) for town in rng.sample(_TOWNS, count)]
            parts = " and ".join(f"{amount} {goods} in {town}" for amount, town in wanted)
            request = f"Please {'paint' if category == 'irrelevance' else verb} {parts}."
            offered = sorted([verb, other]) if category == "multiple" else [verb]
            id = f"{category}_{verb}_{goods}"
            functions = [
                {"name": f"{goods}.{v}", "description": f"{v} {goods}", "parameters": _PARAMETERS}
                for v in offered
            ]
            question = [[{"role": "user", "content": request}]]
            case = {"id": id, "question": question, "function": functions}
            files.setdefault(f"{category}.json", []).append(case)
            if category != "irrelevance":
                calls = [
                    {f"{goods}.{verb}": {"amount": [amount], "town": [town], "speed": ["", "slow"]}}
                    for amount, town in wanted
                ]
                answer = {"id": id, "ground_truth": calls}
                files.setdefault(f"possible_answer/{category}.json", []).append(answer)
    (folder / "possible_answer").mkdir()
    for name, records in files.items():
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
