"""Word problems, solved with a Python tool and scored by the final number alone."""

import functools
import logging
import math
import re
import statistics
from collections.abc import Mapping, Sequence

from grpo_jax.tasks.gsm8k_dataset import load_problems, read_number
from grpo_jax.tasks.gsm8k_demonstrations import demonstrate
from grpo_jax.tasks.splits import split_tasks
from grpo_jax.tasks.suite import Suite
from grpo_jax.types import Environment, Task, Trajectory, Verdict

INSTRUCTIONS = r"Use Python. End with \boxed{number}."

_STEP = re.compile(r"<<([\d.+\-*/() ]+)=([^<>=]+)>>")
_FIGURE = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?|\.\d+")
_BOXED = re.compile(r"\\boxed\{([^{}]*)\}")

_log = logging.getLogger(__name__)


def gsm8k_suite(
    path: str,
    environment: Environment,
    *,
    cache_dir: str,
    max_steps: int,
    sizes: Mapping[str, int],
    seed: int,
) -> Suite:
    """With `max_steps`, only problems that so many operations on their own numbers solve."""
    tasks, given, problems = [], {}, load_problems(path, cache_dir)
    for problem in problems:
        steps, answer = _STEP.findall(problem.solution), read_number(problem.answer)
        if not steps or read_number(steps[-1][1]) != answer:
            steps = []
        if not max_steps or 0 < _operations(problem.question, steps) <= max_steps:
            tasks.append(
                Task(problem.id, problem.question, reference={"answer": answer, "steps": steps})
            )
            given[problem.id] = problem.split or "train"
    if max_steps:
        _log.info(
            "%d of %d problems need at most %d operations.", len(tasks), len(problems), max_steps
        )
    return Suite(
        environment=environment,
        verify=verify,
        demonstrate=functools.partial(demonstrate, environment),
        **vars(split_tasks(tasks, lambda task: [task.prompt], given, sizes, seed)),
    )


def _operations(question: str, steps: Sequence[tuple[str, str]]) -> float:
    """Infinite if a number comes from nowhere: the work that made it was not written as a step."""
    known, count = set(map(read_number, _FIGURE.findall(question))), 0
    for expression, value in steps:
        operands = [read_number(figure) for figure in _FIGURE.findall(expression)]
        if not known.issuperset(operands):
            return math.inf
        known.add(read_number(value))
        count += len(operands) - 1
    return count


def verify(task: Task, episode: Trajectory) -> Verdict:
    boxed = _BOXED.findall(episode.answer) if episode.status == "answered" else []
    given = read_number(boxed[-1]) if boxed else None
    success = given is not None and math.isclose(given, task.reference["answer"], abs_tol=1e-6)
    errors = [message.is_error for message in episode.results]
    measures = {"tool_errors_when_right": statistics.fmean(errors)} if success and errors else {}
    return Verdict(success, float(success), None, measures)
