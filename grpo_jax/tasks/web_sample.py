"""Made-up paragraphs in HotpotQA's layout, for tests and for runs that have no data."""

import itertools
import json
import random
from datetime import date, timedelta
from pathlib import Path

from grpo_jax import seeds

_FIRST_NAMES = ("Ines", "Jonas", "Kira", "Lorne", "Mina", "Nils", "Opal", "Piet", "Quinn", "Rosa")
_LAST_NAMES = ("Garland", "Holloway", "Ingram", "Jessop", "Kendrick", "Lowell", "Marsh", "Norcott")
_ADJECTIVES = ("Silent", "Amber", "Hollow", "Distant", "Velvet", "Frozen", "Crooked", "Golden")
_NOUNS = ("River", "Lantern", "Winter", "Garden", "Mirror", "Voyage", "Tower", "Letter", "Island")
_DIRECTORS = ("Sven Oakley", "Tilda Pryce", "Ugo Rourke", "Vera Stanhope", "Wim Thorne")
_PARAGRAPHS_IN_A_ROW = 4


def write_sample_hotpot(folder: str | Path, seed: int) -> None:
    """Writes `folder/hotpot.jsonl`, with people and films."""
    rng = random.Random(seeds.derive(seed, "sample pages"))
    context = []
    for name in map(" ".join, itertools.product(_FIRST_NAMES, _LAST_NAMES)):
        day = date(1940, 1, 1) + timedelta(days=rng.randrange(20_000))
        context.append((name, [f"{name} (born {day:%B} {day.day}, {day.year}) is a painter."]))
    for title in map(" ".join, itertools.product(_ADJECTIVES, _NOUNS)):
        made = f"{title} is a {rng.randint(1950, 2015)} film directed by {rng.choice(_DIRECTORS)}."
        context.append((f"{title} (film)", [made, " It was shot in Norway."]))
    starts = range(0, len(context), _PARAGRAPHS_IN_A_ROW)
    rows = (json.dumps({"context": context[i : i + _PARAGRAPHS_IN_A_ROW]}) for i in starts)
    Path(folder).mkdir(parents=True, exist_ok=True)
    (Path(folder) / "hotpot.jsonl").write_text("\n".join(rows) + "\n")
