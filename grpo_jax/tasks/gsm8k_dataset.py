"""Word problems in GSM8K's format: their files, and their TFDS builder."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path

import tensorflow_datasets as tfds

from grpo_jax.tasks.record_dataset import RecordDataset
from grpo_jax.tasks.record_files import read_records
from grpo_jax.types import InputError

_ENDINGS = (".jsonl", ".json", ".csv", ".tsv")
_SPLITS = ("train", "validation", "test")
_NUMBER = re.compile(r"-?(\d{1,30}|\d{1,3}(,\d{3}){1,9})?(\.\d{1,30})?")


@dataclass(frozen=True)
class Problem:
    id: str
    split: str  # Empty if its file names none.
    question: str
    solution: str  # Each step stands in it as <<a*b=c>>.
    answer: str


class WordProblems(RecordDataset):
    """Arithmetic in words, each with a worked solution and a number."""

    RECORD = Problem
    FEATURES = dict.fromkeys([field.name for field in fields(Problem)], tfds.features.Text())


def load_problems(path: str, cache_dir: str) -> list[Problem]:
    found = Path(path)
    files = [found] if found.is_file() else sorted(found.glob("*"))
    if not (files := [file for file in files if file.suffix.lower() in _ENDINGS]):
        raise InputError(f"{path} holds no file of problems ({', '.join(_ENDINGS)}).")
    return WordProblems.load(files, lambda: (p for f in files for p in _read(f)), cache_dir)


def read_number(text: str) -> float | None:
    """A number as people write it, with a currency, a percent sign or commas."""
    text = re.sub(r"[\\$%\s]", "", text).removesuffix(".")
    if _NUMBER.fullmatch(text) and text.strip("-"):
        return float(text.replace(",", ""))
    return None


def _read(file: Path) -> Iterator[Problem]:
    split = next((name for name in _SPLITS if file.name.lower().startswith(name)), "")
    for number, (place, record) in enumerate(read_records(file, ("question", "answer"))):
        question = record.get("question")
        solution, _, answer = str(record.get("answer")).rpartition("####")
        if not isinstance(question, str) or not question.strip():
            raise InputError(f"{place}: the question is missing.")
        if read_number(answer) is None:
            raise InputError(f"{place}: the answer must be a number, or end in `#### NUMBER`.")
        if not solution and re.fullmatch(r"-?\d{1,3},\d{3}", answer.strip()):
            raise InputError(
                f"{place}: the comma in {answer} may be decimal. Write it without one."
            )
        yield Problem(f"{file.name}/{number}", split, question.strip(), solution, answer.strip())
