"""ProductQA: shoppers' questions about a product, and their searches of its category."""

import collections
import functools
import itertools
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from grpo_jax import seeds
from grpo_jax.agents.experts import ABOUT
from grpo_jax.agents.notebook import TOPIC
from grpo_jax.tasks import productqa_files as files
from grpo_jax.tasks.answer_match import words
from grpo_jax.tasks.cache_folders import built_once
from grpo_jax.tasks.productqa_dataset import ProductQuestions
from grpo_jax.tasks.short_answers import Gold, short_answer_suite
from grpo_jax.tasks.splits import split_tasks
from grpo_jax.tasks.suite import Suite
from grpo_jax.text import clip
from grpo_jax.tools.products import ProductEnvironment
from grpo_jax.tools.sql_database import Database
from grpo_jax.types import InputError, Task

_TABLE_VERSION = 1


def productqa_suite(
    path: str,
    *,
    cache_dir: str,
    seed: int,
    sizes: Mapping[str, int],
    product_run: int = 1,
    product_chars: int = 600,
    max_rows: int = 5,
    seconds: float = 10.0,
) -> Suite:
    """Categories in a folder named `test` are the test. Validation has products of the others."""
    tasks, given, databases = list[Task](), dict[str, str](), {}
    for folder in files.locate(path):
        products = files.read_products(folder)
        databases[folder.name] = Database(_table(products, cache_dir), seconds)
        found = list(_tasks(folder, products, product_chars, cache_dir))
        tasks += found
        given |= {task.id: "test" for task in found if folder.parent.name == "test"}
    given = given if len(given) < len(tasks) else {}
    arrange = functools.partial(_in_runs, length=product_run, seed=seed)
    splits = split_tasks(tasks, lambda t: [_product(t)], given, sizes, seed, arrange)
    return short_answer_suite(ProductEnvironment(databases, max_rows), splits)


def _table(products: files.Products, cache_dir: str) -> Path:
    name = f"product_table-{_TABLE_VERSION}-{seeds.derive(json.dumps(products)):016x}"
    file = "products.sqlite"
    return built_once(cache_dir, name, lambda to: files.write_table(to / file, products)) / file


def _tasks(folder: Path, products: files.Products, chars: int, cache_dir: str) -> Iterator[Task]:
    source, category = folder / files.QUESTIONS, folder.name
    questions = ProductQuestions.load([source], lambda: files.read_questions(folder), cache_dir)
    cards = {asin: _card(asin, features, chars) for asin, features in products.items()}
    for number, found in enumerate(questions):
        if found.asin not in cards:
            raise InputError(f"{source} asks about {found.asin!r}, which {files.PRODUCTS} lacks.")
        if found.sql:
            clauses = files.clauses_of(found.sql)
            gold = Gold(found.answers, clauses, ({"clauses": clauses},))
        else:
            is_choice = words(found.answers[0]) in (["yes"], ["no"])
            gold = Gold(found.answers, found.explanation, (), is_choice, found.knowledge)
        context = {TOPIC: category, ABOUT: cards[found.asin], "product": found.asin}
        yield Task(f"{category}/{number}", found.question, context, category, gold)


def _card(asin: str, features: Mapping[str, str], chars: int) -> str:
    listed = (f"{name}: {value}" for name, value in features.items() if name != "title")
    return clip("; ".join([features.get("title", asin), *listed]), chars)


def _product(task: Task) -> tuple[str, str]:
    return task.family, task.context["product"]


def _in_runs(tasks: Sequence[Task], length: int, seed: int) -> list[Task]:
    """Runs of questions about one product, from each category in turn.

    In a small sample, runs keep the questions about a product as close as in the whole set.
    """
    shelves: dict[str, dict[str, list[Task]]] = collections.defaultdict(dict)
    for task in tasks:
        shelves[task.family].setdefault(task.context["product"], []).append(task)
    rng, streams = random.Random(seeds.derive(seed, "runs")), []
    for _, shelf in sorted(shelves.items()):
        runs = [
            asked[i : i + length] for asked in shelf.values() for i in range(0, len(asked), length)
        ]
        # A short run would put those after it out of step with the chains.
        streams.append(sorted(rng.sample(runs, len(runs)), key=lambda run: len(run) < length))
    turns = itertools.zip_longest(*streams, fillvalue=())
    return [task for turn in turns for run in turn for task in run]
