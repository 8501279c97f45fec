"""ProductQA (Feng et al. 2024, Apache-2.0): shoppers' questions about a product, and searches.

The data is a folder for each category, with `metadata.json` and `qa.jsonl`. For a search, any
product that fits is right, and so is "none" when none does. Long answers are not graded.
"""

import collections
import contextlib
import functools
import html
import json
import random
import re
import sqlite3
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import pydantic
from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.data.cache import built_once
from grpo_jax.data.records import read_bytes, read_checked, require_records, write_json_lines
from grpo_jax.data.splits import split_tasks
from grpo_jax.tasks.short_answers import ABOUT, TOPIC, Gold, short_answer_suite, words
from grpo_jax.tasks.suite import Suite, cache_dir, data_path, in_turns, split_sizes
from grpo_jax.text import clip
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool, ToolError
from grpo_jax.tools.sql import SqlDatabase
from grpo_jax.types import InputError, Session, Task

_TABLE, _KEY, _NOTHING = "products", "asin", "none"
_KEY_CHARS = 40
_MAX_CHOICES = 6  # The instructions list a column's values if it has no more than this.

_QUESTIONS, _PRODUCTS = "qa.jsonl", "metadata.json"

Products = Mapping[str, Mapping[str, str]]  # By asin, and then by column.

_SELECT = re.compile(r"^\s*SELECT\s+\w+\s+FROM\s+\S+?(\s+|;|$)", re.IGNORECASE)
_Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]
_METADATA = pydantic.TypeAdapter(dict[str, dict[str, str | int | float | None]])

_TABLE_VERSION = 1

_SAMPLE_CATEGORIES = {"lamps": "train", "kettles": "train", "fans": "test"}
_SAMPLE_BRANDS = ("Alder", "Birch", "Cedar", "Damson")


class _Match(pydantic.BaseModel):
    asin: _Text


class _Extra(pydantic.BaseModel):
    knowledge: str = ""
    sql: str = ""  # Empty unless it is a search.


class Question(pydantic.BaseModel):
    """One question about a product, with its answers."""

    asin: _Text
    question: _Text
    short_answer: _Text | list[_Match]
    long_answer: str = ""
    extra_data: _Extra | None = None

    @property
    def extra(self) -> _Extra:
        """Returns the extra data, which is empty where the row has none."""
        return self.extra_data or _Extra()

    @property
    def answers(self) -> tuple[str, ...]:
        """Returns the right answers. For a search, that is every product that fits."""
        if isinstance(self.short_answer, str):
            return (self.short_answer,)
        return tuple(match.asin for match in self.short_answer) or (_NOTHING,)


class ProductEnvironment:
    """The `search` tool: read-only SQL over the products of the task's category.

    Its docstring is what the model is told. A query may leave out `SELECT asin FROM products`.
    """

    def __init__(
        self, databases: Mapping[str, SqlDatabase], schemas: Mapping[str, str], max_rows: int
    ) -> None:
        self._databases, self._schemas, self._max_rows = databases, schemas, max_rows
        self._tools = [FunctionTool(self.search, replayable=True, bound=["topic"])]

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        """Opens a session whose instructions list the columns of the task's category."""
        instructions = f"Answer briefly.\n{_TABLE}: {self._schemas[task.context[TOPIC]]}"
        yield FunctionEnvironment(self._tools, instructions).session(task.context)

    def search(self, topic: str, clauses: str) -> str:
        """SELECT asin FROM products ..."""
        is_whole = clauses.lstrip().upper().startswith("SELECT")
        query = clauses if is_whole else f"SELECT {_KEY} FROM {_TABLE} {clauses}"
        if not (rows := self._databases[topic].run(query, self._max_rows).rows):
            raise ToolError(f"{_NOTHING} found")  # As often as not, the query is at fault.
        return "\n".join(clip(str(key), _KEY_CHARS) for key, *_ in rows)


def build(config: ConfigDict, product_run: int = 1, product_chars: int = 600) -> Suite:
    """Returns the questions at `data.path`, with a SQL search over each category's products.

    Categories in a folder named `test` are the test, and validation has products of the others.
    Each split comes in runs of `product_run` questions about one product, whose description is cut
    to `product_chars`.
    """
    data = config.data
    tasks, given, databases, schemas = list[Task](), dict[str, str](), {}, {}
    with data_path(config, "ProductQA: the folder with train and test", write_sample_shop) as path:
        for folder in locate(path):
            products = read_products(folder)
            table = _cached_table(products, cache_dir(config))
            schemas[folder.name] = schema_of(products)
            databases[folder.name] = SqlDatabase(table, data.tool_seconds)
            found = list(_tasks(folder, products, product_chars))
            tasks += found
            given |= {task.id: "test" for task in found if folder.parent.name == "test"}
    given = given if len(given) < len(tasks) else {}
    arrange = functools.partial(_in_runs, length=product_run, seed=data.seed)
    sizes = split_sizes(config)
    splits = split_tasks(tasks, lambda t: [_product(t)], given, sizes, data.seed, arrange)
    return short_answer_suite(ProductEnvironment(databases, schemas, data.max_rows), splits)


def locate(path: str) -> list[Path]:
    """Returns the folders of the categories, at or below `path`."""
    root = Path(path).expanduser()
    files = (file for depth in range(3) for file in root.glob("*/" * depth + _QUESTIONS))
    if not (folders := sorted(file.parent for file in files) if path else []):
        raise InputError(f"There is no ProductQA at {path!r}: no folder there has a {_QUESTIONS}.")
    if len({folder.name for folder in folders}) < len(folders):
        raise InputError(f"Two categories in {path} have the same name.")
    return folders


def read_questions(folder: Path) -> Iterator[Question]:
    """Yields the questions of one category."""
    return read_checked(folder / _QUESTIONS, Question)


def read_products(folder: Path) -> Products:
    """Returns the features of one category's products."""
    file = folder / _PRODUCTS
    try:
        products = _METADATA.validate_json(read_bytes(file))
    except pydantic.ValidationError as invalid:
        reason = invalid.errors()[0]["msg"]
        raise InputError(f"{file} must map each asin to its features: {reason}.") from None
    return {
        asin: {name: html.unescape(str(x)) for name, x in found.items() if x is not None}
        for asin, found in products.items()
    }


def write_table(file: Path, products: Products) -> None:
    """Writes the products to a SQLite file.

    Columns are numeric and ignore case, since the data has numbers as text and the gold queries
    were written for MySQL.
    """
    products = {asin: {_column(k): x for k, x in found.items()} for asin, found in products.items()}
    names = [name for name in _names(products) if name != _KEY]
    columns = [f"{_KEY} TEXT", *(f'"{name}" NUMERIC COLLATE NOCASE' for name in names)]
    rows = [(asin, *map(found.get, names)) for asin, found in products.items()]
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        database.execute(f"CREATE TABLE {_TABLE} ({', '.join(columns)})")
        database.executemany(f"INSERT INTO {_TABLE} VALUES ({', '.join('?' * len(columns))})", rows)


def schema_of(products: Products) -> str:
    """Returns the columns that shoppers search by, with the values of those that have few.

    ProductQA names those columns in lower case, and capitalises the ones that only describe.
    """
    names = [name for name in _names(products) if name != "title"]
    described = []
    for name in [name for name in names if name.islower()] or names:
        values = sorted({found[name].lower() for found in products.values() if name in found})
        is_choice = len(values) <= _MAX_CHOICES and not all(x[:1].isdigit() for x in values)
        described.append(f"{_column(name)} ({'|'.join(values)})" if is_choice else _column(name))
    return ", ".join(described)


def clauses_of(sql: str) -> str:
    """Returns a gold query as `search` takes it: without SELECT or LIMIT 1, in standard quotes."""
    rest = re.sub(r"(?i)\s*(LIMIT 1)?\s*;?\s*$", "", _SELECT.sub("", sql), count=1)
    rest = re.sub(r"(?i)\bFROM\s+(`[^`]*`|\w+)", f"FROM {_TABLE}", rest)
    return re.sub(r'"([^"]*)"', lambda text: "'" + text[1].replace("'", "''") + "'", rest)


def _names(products: Products) -> list[str]:
    return list(dict.fromkeys(name for found in products.values() for name in found))


def _column(name: str) -> str:
    return "_".join(re.findall(r"\w+", name.lower())) or "_"


def _cached_table(products: Products, cache_dir: str) -> Path:
    name = f"product_table-{_TABLE_VERSION}-{seeds.derive(json.dumps(products)):016x}"
    file = "products.sqlite"
    return built_once(cache_dir, name, lambda to: write_table(to / file, products)) / file


def _tasks(folder: Path, products: Products, chars: int) -> Iterator[Task]:
    source, category = folder / _QUESTIONS, folder.name
    questions = require_records(read_questions(folder), [source])
    descriptions = {
        asin: _description(asin, features, chars) for asin, features in products.items()
    }
    for number, found in enumerate(questions):
        if found.asin not in descriptions:
            raise InputError(f"{source} asks about {found.asin!r}, which {_PRODUCTS} lacks.")
        if found.extra.sql:
            clauses = clauses_of(found.extra.sql)
            gold = Gold(found.answers, "", ({"clauses": clauses},))
        else:
            is_choice = words(found.answers[0]) in (["yes"], ["no"])
            gold = Gold(found.answers, found.long_answer, (), is_choice, found.extra.knowledge)
        context = {TOPIC: category, ABOUT: descriptions[found.asin], "product": found.asin}
        id, calls = f"{category}/{number}", len(gold.searches)
        yield Task(id, found.question, context, category, gold, calls_needed=calls)


def _description(asin: str, features: Mapping[str, str], chars: int) -> str:
    listed = (f"{name}: {value}" for name, value in features.items() if name != "title")
    return clip("; ".join([features.get("title", asin), *listed]), chars)


def _product(task: Task) -> tuple[str, str]:
    return task.family, task.context["product"]


def _in_runs(tasks: Sequence[Task], length: int, seed: int) -> list[Task]:
    """Orders tasks in runs of questions about one product, from each category in turn.

    In a small sample, runs keep the questions about a product as close as in the whole set.
    """
    by_category: dict[str, dict[str, list[Task]]] = collections.defaultdict(dict)
    for task in tasks:
        by_category[task.family].setdefault(task.context["product"], []).append(task)
    rng, streams = random.Random(seeds.derive(seed, "runs")), []
    for _, by_product in sorted(by_category.items()):
        runs = [
            asked[i : i + length]
            for asked in by_product.values()
            for i in range(0, len(asked), length)
        ]
        # A short run would put those after it out of step with the chains.
        streams.append(sorted(rng.sample(runs, len(runs)), key=lambda run: len(run) < length))
    return [task for run in in_turns(streams) for task in run]


def write_sample_shop(folder: str | Path, seed: int) -> None:
    """Writes a made-up shop in ProductQA's layout, for tests and for runs that have no data."""
    rng = random.Random(seeds.derive(seed, "sample shop"))
    for category, split in _SAMPLE_CATEGORIES.items():
        products = {
            f"{category[0].upper()}{number}": {
                "title": f"{brand} {category[:-1]}",
                "price": str(rng.randint(5, 40)),
                "brand": brand,
                "Has Cord": rng.choice(("yes", "no")),
            }
            for number, brand in enumerate(_SAMPLE_BRANDS)
        }
        rows = (
            row for asin in products for row in _sample_questions(category, asin, products, rng)
        )
        write_json_lines((place := Path(folder) / split / category) / _QUESTIONS, rows)
        (place / _PRODUCTS).write_text(json.dumps(products))


def _sample_questions(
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
