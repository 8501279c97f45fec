"""MedMCQA (Pal et al. 2022, MIT): questions from medical entrance exams, each with four options."""

import random
from collections.abc import Iterator
from pathlib import Path

import pydantic
from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.data.records import read_checked, write_json_lines
from grpo_jax.data.splits import json_files, split_by_file
from grpo_jax.tasks.short_answers import Gold, short_answer_suite
from grpo_jax.tasks.suite import Suite, data_path, split_sizes
from grpo_jax.tools.functions import FunctionEnvironment
from grpo_jax.types import Task

_LETTERS = "ABCD"
_INSTRUCTIONS = "Answer with the letter alone."


class _Row(pydantic.BaseModel, coerce_numbers_to_str=True):
    question: str = pydantic.Field(pattern=r"\S")
    opa: str
    opb: str
    opc: str
    opd: str
    cop: int = pydantic.Field(ge=1, le=4)  # A copy that counts from 0 is refused, not misread.
    exp: str | None = None
    subject_name: str | None = None


def build(config: ConfigDict) -> Suite:
    """Returns the questions at `data.path`, with no tool. A task's family is its subject."""
    with data_path(config, "MedMCQA: a file or a folder", write_sample_exam) as path:
        files = json_files(path, "MedMCQA", without=["test"])  # The published one has no answers.
        splits = split_by_file(files, read_questions, split_sizes(config), config.data.seed)
    return short_answer_suite(FunctionEnvironment([], _INSTRUCTIONS), splits)


def read_questions(file: Path) -> Iterator[Task]:
    """Yields the questions in `file`. The field `cop` must count from 1."""
    for row in read_checked(file, _Row):
        texts = (row.question, row.opa, row.opb, row.opc, row.opd)
        question, *options = (" ".join(text.split()) for text in texts)
        listed = (f"{x}. {option}" for x, option in zip(_LETTERS, options, strict=True))
        prompt, right = "\n".join([question, *listed]), row.cop - 1
        explanation = ". ".join(filter(None, [options[right], row.exp]))
        gold = Gold((_LETTERS[right],), explanation, is_choice=True)
        yield Task(f"medmcqa/{seeds.derive(prompt):016x}", prompt, {}, row.subject_name or "", gold)


def write_sample_exam(folder: str | Path, seed: int) -> None:
    """Writes made-up questions in MedMCQA's layout, for tests and for runs that have no data."""
    rng, rows = random.Random(seeds.derive(seed, "sample exam")), []
    for days in range(2, 42):
        counts = rng.sample(range(2 * days, 2 * days + 4), 4)
        row = {f"op{x}": count for x, count in zip("abcd", counts, strict=True)}
        asked = {"question": f"Two pills a day for {days} days are:", "subject_name": "Dosage"}
        rows.append(asked | row | {"cop": counts.index(2 * days) + 1})
    write_json_lines(Path(folder) / "exam.json", rows)
