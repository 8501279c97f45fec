"""HotpotQA (Yang et al. 2018, CC BY-SA 4.0): two-hop questions, and a search over their pages.

Both the original layout and Hugging Face's are read.
"""

import html
import itertools
import random
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import pydantic
from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.data.cache import built_once, fingerprint
from grpo_jax.data.records import read_checked, write_json_lines
from grpo_jax.data.splits import json_files, split_by_file
from grpo_jax.tasks.short_answers import Gold, short_answer_suite
from grpo_jax.tasks.suite import Suite, cache_dir, data_path, split_sizes
from grpo_jax.text import replace_surrogates
from grpo_jax.tools.web import Page, PageIndex, WebTools, write_pages
from grpo_jax.types import InputError, Task

_INDEX_VERSION = 1
_INSTRUCTIONS = "Search for names. Then reply with the short answer alone."

# The words of the sample questions.
_ADJECTIVES = ("Pale", "Iron", "Quiet", "Last", "Salt", "Wild", "Glass", "Slow")
_NOUNS = ("Harbor", "Orchard", "Bridge", "Meadow", "Signal", "Feather", "Canyon", "Clock")
_AUTHORS = ("Abel Finch", "Bea Corwin", "Cyril Dunn", "Dora Ellery", "Emil Frost", "Faye Gale")
_TOWNS = ("Ardmoor", "Belwick", "Corven", "Dunley", "Eastmere")


def _paired(left: str, right: str) -> pydantic.BeforeValidator:
    """Returns a validator that zips Hugging Face's two lists into the original's list of pairs."""

    def pair(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        lefts, rights = value.get(left), value.get(right)
        if not (isinstance(lefts, list) and isinstance(rights, list)):
            raise ValueError(f"the lists {left!r} and {right!r} are needed")
        if len(lefts) != len(rights):
            raise ValueError(f"{left!r} has {len(lefts)} items, but {right!r} has {len(rights)}")
        return list(zip(lefts, rights, strict=True))

    return pydantic.BeforeValidator(pair)


class _Row(pydantic.BaseModel):
    context: Annotated[list[tuple[str, list[str]]], _paired("title", "sentences")]


class _AnsweredRow(_Row):
    question: str = pydantic.Field(pattern=r"\S")
    answer: str = pydantic.Field(pattern=r"\S")
    type: str | None = None  # "bridge" or "comparison", which is the task's family.
    supporting_facts: Annotated[
        list[tuple[str, int]], pydantic.Field(min_length=1), _paired("title", "sent_id")
    ]


def build(config: ConfigDict) -> Suite:
    """Returns the questions at `data.path`, with a search over the paragraphs of all of them."""
    data = config.data
    with data_path(config, "HotpotQA: a file or a folder", write_sample_questions) as path:
        files = json_files(path, "HotpotQA", without=["test"])  # The published one has no answers.
        splits = split_by_file(files, read_questions, split_sizes(config), data.seed)
        folder = built_once(
            cache_dir(config),
            f"hotpot_index-{_INDEX_VERSION}-{fingerprint(files)}",
            lambda draft: write_pages(draft / "pages.sqlite", read_pages(files)),
        )
    tools = WebTools(PageIndex(folder / "pages.sqlite"), data.max_hits, data.read_chars)
    return short_answer_suite(tools.environment(_INSTRUCTIONS), splits)


def read_pages(files: Sequence[Path]) -> list[Page]:
    """Returns the Wikipedia paragraphs in `files`, one page to a title, sorted by title."""
    texts: dict[str, str] = {}
    for file in files:
        for row in read_checked(file, _Row):
            for title, sentences in row.context:
                if (title := _tidy(title)) and (text := _tidy(" ".join(sentences))):
                    texts.setdefault(title, text)
    if not texts:
        raise InputError(f"There is no paragraph in {', '.join(map(str, files))}.")
    return [
        Page(title, f"https://en.wikipedia.org/wiki/{quote(title.replace(' ', '_'))}", text)
        for title, text in sorted(texts.items())
    ]


def read_questions(file: Path) -> Iterator[Task]:
    """Yields the questions in `file`, each of which must have an answer.

    A reference's explanation is the supporting sentences, the one with the answer first.
    """
    for row in read_checked(file, _AnsweredRow):
        question, answer = _tidy(row.question), _tidy(row.answer)
        pages, facts = dict(row.context), row.supporting_facts
        # Some facts point past the end of their page, or at a page that the row lacks.
        found = (_tidy(s) for title, n in facts for s in pages.get(title, [])[n : n + 1])
        support = " ".join(sorted(found, key=lambda sentence: answer not in sentence))
        titles = dict.fromkeys(_tidy(title) for title, _ in facts)
        names = (title.partition(" (")[0] for title in titles)  # No text says "Casey (actor)".
        # A page that the question names leads to the other, so it is searched for first.
        searches = tuple({"words": n} for n in sorted(names, key=lambda n: n not in question))
        gold = Gold((answer,), support, searches, answer in ("yes", "no"), searches_names=True)
        id = f"hotpotqa/{seeds.derive(question):016x}"
        yield Task(id, question, {}, row.type or "", gold, calls_needed=len(searches))


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", replace_surrogates(html.unescape(text))).split())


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
        rows.append(row)
    write_json_lines(Path(folder) / "questions.jsonl", rows)
