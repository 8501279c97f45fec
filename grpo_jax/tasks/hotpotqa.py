"""HotpotQA: questions that take two Wikipedia pages to answer, and a search over those pages."""

from collections.abc import Mapping
from pathlib import Path

from grpo_jax import seeds
from grpo_jax.tasks import web_files
from grpo_jax.tasks.cache_folders import built_once
from grpo_jax.tasks.published_splits import answered_files, split_by_file
from grpo_jax.tasks.short_answers import Gold, short_answer_suite
from grpo_jax.tasks.suite import Suite
from grpo_jax.tasks.web_dataset import HotpotPages, HotpotQuestions
from grpo_jax.tools.web import WebTools
from grpo_jax.tools.web_index import PageIndex, write_pages
from grpo_jax.types import Task

_INDEX_VERSION = 1
_INSTRUCTIONS = "Search for names. Then reply with the short answer alone."


def hotpotqa_suite(
    path: str,
    *,
    cache_dir: str,
    seed: int,
    sizes: Mapping[str, int],
    max_hits: int = 3,
    read_chars: int = 240,
) -> Suite:
    """`path` is a file or a folder. Every question's search sees the paragraphs of all of them."""
    files = answered_files(path, "HotpotQA")
    questions = HotpotQuestions.load(files, lambda: web_files.read_questions(files), cache_dir)
    splits = split_by_file([(_task(found), found.file) for found in questions], sizes, seed)
    tools = WebTools(page_index(path, cache_dir), max_hits, read_chars)
    return short_answer_suite(tools.environment(_INSTRUCTIONS), splits)


def page_index(path: str, cache_dir: str) -> PageIndex:
    files = answered_files(path, "HotpotQA")

    def build(folder: Path) -> None:
        pages = HotpotPages.load(files, lambda: web_files.read_pages(files), cache_dir)
        write_pages(folder / "pages.sqlite", pages)

    name = f"hotpot_index-{_INDEX_VERSION}-{web_files.fingerprint(files)}"
    return PageIndex(built_once(cache_dir, name, build) / "pages.sqlite")


def _task(found: web_files.Question) -> Task:
    names = (title.partition(" (")[0] for title in found.titles)  # No text says "Casey (actor)".
    # A page that the question names leads to the other, so it is searched for first.
    searches = tuple({"words": n} for n in sorted(names, key=lambda n: n not in found.question))
    is_choice = found.answer in ("yes", "no")
    gold = Gold((found.answer,), found.support, searches, is_choice, searches_names=True)
    return Task(f"hotpotqa/{seeds.derive(found.question):016x}", found.question, reference=gold)
