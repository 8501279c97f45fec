"""Made-up two-hop questions in HotpotQA's layout, for tests and for runs that have no data."""

import itertools
import json
import random
from pathlib import Path

from grpo_jax import seeds

_ADJECTIVES = ("Pale", "Iron", "Quiet", "Last", "Salt", "Wild", "Glass", "Slow")
_NOUNS = ("Harbor", "Orchard", "Bridge", "Meadow", "Signal", "Feather", "Canyon", "Clock")
_AUTHORS = ("Abel Finch", "Bea Corwin", "Cyril Dunn", "Dora Ellery", "Emil Frost", "Faye Gale")
_TOWNS = ("Ardmoor", "Belwick", "Corven", "Dunley", "Eastmere")


def write_sample_questions(folder: str | Path, seed: int) -> None:
    """Writes `folder/questions.jsonl`, which asks where the authors of novels were born."""
    rng = random.Random(seeds.derive(seed, "sample questions"))
    towns = {author: rng.choice(_TOWNS) for author in _AUTHORS}
    rows = []
    for novel in map(" ".join, itertools.product(_ADJECTIVES, _NOUNS)):
        author = rng.choice(_AUTHORS)
        row = {
            "question": f"Where was the author of {novel} born?",
            "answer": towns[author],
            "supporting_facts": [(author, 0), (novel, 0)],
            "context": [
                (novel, [f"{novel} is a novel by {author}."]),
                (author, [f"{author} was born in {towns[author]}."]),
            ],
        }
        rows.append(json.dumps(row))
    Path(folder).mkdir(parents=True, exist_ok=True)
    (Path(folder) / "questions.jsonl").write_text("\n".join(rows) + "\n")
