"""MedMCQA (Pal et al. 2022, MIT): questions from medical entrance exams, each with four options."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pydantic
from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.data.records import read_checked, require_records
from grpo_jax.data.splits import answered_files, split_by_file
from grpo_jax.tasks.short_answers import Gold, short_answer_suite
from grpo_jax.tasks.suite import Suite, data_path, split_sizes
from grpo_jax.tools.functions import FunctionEnvironment
from grpo_jax.types import Task

_LETTERS = "ABCD"
_INSTRUCTIONS = "Answer with the letter alone."


@dataclass(frozen=True)
class Question:
    """One exam question, with its options and the letter of the right one."""

    file: str
    subject: str
    question: str
    options: tuple[str, ...]
    letter: str
    explanation: str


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
        files = answered_files(path, "MedMCQA")
        tasks = [(_task(q), q.file) for q in require_records(read_questions(files), files)]
    splits = split_by_file(tasks, split_sizes(config), config.data.seed)
    return short_answer_suite(FunctionEnvironment([], _INSTRUCTIONS), splits)


def _task(found: Question) -> Task:
    options = dict(zip(_LETTERS, found.options, strict=True))
    prompt = "\n".join([found.question, *(f"{x}. {option}" for x, option in options.items())])
    explanation = ". ".join(filter(None, [options[found.letter], found.explanation]))
    gold = Gold((found.letter,), explanation, is_choice=True)
    return Task(f"medmcqa/{seeds.derive(prompt):016x}", prompt, {}, found.subject, gold)


def read_questions(files: Sequence[Path]) -> Iterator[Question]:
    """Yields the questions in `files`. The field `cop` must count from 1."""
    for file in files:
        for row in read_checked(file, _Row):
            texts = (row.question, row.opa, row.opb, row.opc, row.opd)
            question, *options = (" ".join(text.split()) for text in texts)
            subject, letter = row.subject_name or "", _LETTERS[row.cop - 1]
            yield Question(file.name, subject, question, tuple(options), letter, row.exp or "")


def write_sample_exam(folder: str | Path, seed: int) -> None:
    """Writes made-up questions in MedMCQA's layout, for tests and for runs that have no data."""
    rng, rows = random.Random(seeds.derive(seed, "sample exam")), []
    for days in range(2, 42):
        counts = rng.sample(range(2 * days, 2 * days + 4), 4)
        row = {f"op{x}": count for x, count in zip("abcd", counts, strict=True)}
        asked = {"question": f"Two pills a day for {days} days are:", "subject_name": "Dosage"}
        rows.append(json.dumps(asked | row | {"cop": counts.index(2 * days) + 1}))
    (Path(folder) / "exam.json").write_text("\n".join(rows) + "\n")
