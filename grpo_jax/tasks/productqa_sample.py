"""A made-up shop in ProductQA's layout, for tests and for runs that have no data."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpo_jax import seeds
from grpo_jax.tasks.productqa_files import PRODUCTS, QUESTIONS

_CATEGORIES = {"lamps": "train", "kettles": "train", "fans": "test"}
_BRANDS = ("Alder", "Birch", "Cedar", "Damson")


def write_sample_shop(folder: str | Path, seed: int) -> None:
    rng = random.Random(seeds.derive(seed, "sample shop"))
    for category, split in _CATEGORIES.items():
        products = {
            f"{category[0].upper()}{number}": {
                "title": f"{brand} {category[:-1]}",
                "price": str(rng.randint(5, 40)),
                "brand": brand,
                "Has Cord": rng.choice(("yes", "no")),
            }
            for number, brand in enumerate(_BRANDS)
        }
        rows = (row for asin in products for row in _questions(category, asin, products, rng))
        (place := Path(folder) / split / category).mkdir(parents=True)
        (place / PRODUCTS).write_text(json.dumps(products))
        (place / QUESTIONS).write_text("".join(json.dumps(row) + "\n" for row in rows))


def _questions(
    category: str, asin: str, products: dict[str, dict[str, str]], rng: random.Random
) -> Iterator[dict[str, Any]]:
    def row(question: str, short: Any, long: str, **extra: str) -> dict[str, Any]:
        answers = {"short_answer": short, "long_answer": long, "extra_data": extra or None}
        return {"asin": asin, "question": question, **answers}

    cord, years, limit = products[asin]["Has Cord"], rng.randint(2, 5), rng.randint(5, 30)
    reason = "It has a cord." if cord == "yes" else "It has a battery."
    for question in ("Does it need a socket?", "Does it need a wall socket?"):
        yield row(question, cord, reason, knowledge="A cord needs a socket.")
    yield row("How long is the warranty?", f"{years} years", f"It is covered for {years} years.")
    cheap = [{"asin": other} for other, found in products.items() if int(found["price"]) < limit]
    sql = f"SELECT product_id FROM `{category}` WHERE price < {limit} LIMIT 1;"
    yield row(f"Find me one under {limit} dollars.", cheap, "", sql=sql)
