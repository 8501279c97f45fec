"""Word problems in GSM8K's format, solved with a Python tool and scored by the final number.

A record has `question` and `answer`, which is a number or a solution that ends in `#### NUMBER`. A
file whose name starts with train, validation or test gives that split.
"""

import itertools
import logging
import math
import operator
import random
import re
import statistics
import string
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.data.records import TEXT_ENDINGS, read_records, require_records, write_json_lines
from grpo_jax.data.splits import split_tasks
from grpo_jax.tasks.suite import DemonstrationKind, Script, Suite, data_path, scripted, split_sizes
from grpo_jax.testing import calling
from grpo_jax.tools.python import PythonEnvironment, build_sandbox
from grpo_jax.types import InputError, Task, Trajectory, Verdict

_SPLITS = ("train", "validation", "test")
_NUMBER = re.compile(r"-?(\d{1,30}|\d{1,3}(,\d{3}){1,9})?(\.\d{1,30})?")

# For "format" demonstrations.
_RANDOM_OPERATOR_SHARE = 0.5
_REPAIR_SHARE = 0.25
_OPERAND = re.compile(r"[\d.]+")

INSTRUCTIONS = r"Use Python. End with \boxed{number}."
# For `data.worked_example`. The example's call succeeds, so no fault is taught.
_WITH_EXAMPLE = (
    "Solve the problem with one line: python(...). "
    "When you see the result, reply only \\boxed{number}.\n"
    "Example: Tom has 3 bags of 4 figs and eats 2. How many are left?\n"
    "python(3 * 4 - 2)\n10\n\\boxed{10}"
)
_AFTER_ERROR = "Call python again, with numbers only."

_STEP = re.compile(r"<<([\d.+\-*/() ]+)=([^<>=]+)>>")
_NUMBER_IN_TEXT = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?|\.\d+")
_BOXED = re.compile(r"\\boxed\{([^{}]*)\}")

_SAMPLE_PROBLEMS = (
    ("Ann has {} pens and gets {}. How many now?", "+", operator.add),
    ("Bob has {} figs and eats {}. How many are left?", "-", operator.sub),
    ("Eve has {} bags of {} nuts. How many nuts?", "*", operator.mul),
)

_log = logging.getLogger(__name__)


def build(config: ConfigDict) -> Suite:
    """Returns the problems at `data.path`, with the Python sandbox as their tool.

    With `data.max_steps`, it keeps only those whose marked steps reach the answer in that many
    operations on numbers from the question. Counting steps would not do: GSM8K's problems of one
    step are mostly algebra that was left unmarked.
    """
    with data_path(config, "GSM8K: a folder or a file", write_sample_problems) as path:
        problems = _load_problems(path)
    environment = PythonEnvironment(build_sandbox(config), INSTRUCTIONS)
    if config.data.worked_example:
        environment = replace(environment, instructions=_WITH_EXAMPLE, after_error=_AFTER_ERROR)
    tasks, given = [task for task, _ in problems], {task.id: split for task, split in problems}
    if max_steps := config.data.max_steps:
        tasks = [task for task in tasks if 0 < _count_operations(task) <= max_steps]
        _log.info(
            "%d of %d problems need at most %d operations.", len(tasks), len(problems), max_steps
        )
    sizes, seed = split_sizes(config), config.data.seed
    return Suite(
        environment=environment,
        verify=verify,
        demonstrate=scripted(environment, _script),
        **vars(split_tasks(tasks, lambda task: [task.prompt], given, sizes, seed)),
    )


def verify(task: Task, episode: Trajectory) -> Verdict:
    """Gives 1 if the last boxed number of the closing reply is the answer, and otherwise 0."""
    boxed = _BOXED.findall(episode.answer) if episode.status == "answered" else []
    given = _read_number(boxed[-1]) if boxed else None
    success = given is not None and math.isclose(given, task.reference["answer"], abs_tol=1e-6)
    errors = [message.is_error for message in episode.results]
    measures = {"tool_errors_when_right": statistics.fmean(errors)} if success and errors else {}
    return Verdict(success, float(success), None, measures)


def _count_operations(task: Task) -> float:
    """Counts the steps' operations, or returns infinity if one uses an unexplained number."""
    known, count = set(map(_read_number, _NUMBER_IN_TEXT.findall(task.prompt))), 0
    for expression, value in task.reference["steps"]:
        operands = [_read_number(figure) for figure in _NUMBER_IN_TEXT.findall(expression)]
        if not known.issuperset(operands):
            return math.inf
        known.add(_read_number(value))
        count += len(operands) - 1
    return count


def _load_problems(path: str) -> list[tuple[Task, str]]:
    found = Path(path)
    files = [found] if found.is_file() else sorted(found.glob("[!.~]*"))
    if not (files := [file for file in files if file.suffix.lower() in TEXT_ENDINGS]):
        raise InputError(f"{path} holds no file of problems ({', '.join(TEXT_ENDINGS)}).")
    return require_records((problem for file in files for problem in _read(file)), files)


def _read_number(text: str) -> float | None:
    """Parses a number that may have a currency, a percent sign or commas, or returns None."""
    text = re.sub(r"[\\$%\s]", "", text).removesuffix(".")
    if _NUMBER.fullmatch(text) and text.strip("-"):
        return float(text.replace(",", ""))
    return None


def _read(file: Path) -> Iterator[tuple[Task, str]]:
    """Yields each problem with its split. A solution's steps stand in it as <<a*b=c>>."""
    split = next((name for name in _SPLITS if file.name.lower().startswith(name)), "train")
    for number, (place, record) in enumerate(read_records(file, ("question", "answer"))):
        question = record.get("question")
        solution, _, answer = str(record.get("answer")).rpartition("####")
        if not isinstance(question, str) or not question.strip():
            raise InputError(f"{place}: the question is missing.")
        if (value := _read_number(answer)) is None:
            raise InputError(f"{place}: the answer must be a number, or end in `#### NUMBER`.")
        if not solution and re.fullmatch(r"-?\d{1,3},\d{3}", answer.strip()):
            raise InputError(
                f"{place}: the comma in {answer} may be decimal. Write it without one."
            )
        steps = _STEP.findall(solution)
        if steps and _read_number(steps[-1][1]) != value:
            steps = []
        reference = {"answer": value, "steps": steps}
        yield Task(f"{file.name}/{number}", question.strip(), reference=reference), split


def _script(task: Task, kind: DemonstrationKind, seed: int) -> Script:
    """Writes an episode that runs the solution's steps in Python.

    A "format" one garbles the arithmetic, and sometimes shows a failed call that is then repaired.
    """
    rng = random.Random(seeds.derive(seed, task.id, kind))
    lines = _program(task.reference["steps"]) or [f"{task.reference['answer']:.12g}"]
    calls = ["; ".join(lines)]
    if kind == "format":

        def garble(operator: re.Match[str]) -> str:
            return rng.choice("+-*") if rng.random() < _RANDOM_OPERATOR_SHARE else operator[0]

        calls = [re.sub(r"(?<=[\w)])[-+*/](?=[\w(.])", garble, calls[0])]
        if rng.random() < _REPAIR_SHARE:
            calls.insert(0, _OPERAND.sub("x", calls[0], count=1))
    for code in calls:
        result = yield calling("python", code=code)
    try:
        return rf"\boxed{{{float(result):.10g}}}"
    except ValueError:
        return "I don't know"


def _program(steps: Sequence[Sequence[str]]) -> list[str]:
    """Returns a Python statement for each step, which uses earlier results by name."""
    names: dict[str, str] = {}
    lines = []

    def named(number: re.Match[str]) -> str:
        return names.get(number[0], number[0])

    for name, (expression, value) in zip(itertools.cycle(string.ascii_lowercase), steps):
        lines.append(f"{name} = {_OPERAND.sub(named, expression)}")
        names = {known: old for known, old in names.items() if old != name} | {value: name}
    return [*lines[:-1], *(line.partition(" = ")[2] for line in lines[-1:])]


def write_sample_problems(folder: Path, seed: int) -> None:
    """Writes made-up problems of one step, which a tiny model can learn from scratch."""
    rows = []
    for (wording, sign, work), a, b in itertools.product(
        _SAMPLE_PROBLEMS, range(10, 60), range(2, 10)
    ):
        solution = f"<<{a}{sign}{b}={work(a, b)}>>\n#### {work(a, b)}"
        rows.append({"question": wording.format(a, b), "answer": solution})
    random.Random(seed).shuffle(rows)
    write_json_lines(folder / "problems.jsonl", rows)
