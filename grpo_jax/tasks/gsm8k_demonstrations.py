"""Episodes with the Python tool for the warm start."""

import itertools
import random
import re
import string
from collections.abc import Sequence

from grpo_jax import seeds
from grpo_jax.tasks.scripted import play
from grpo_jax.tasks.suite import DemonstrationKind
from grpo_jax.testing import calling
from grpo_jax.types import Environment, Message, Task, Trajectory

_RANDOM_OPERATOR_SHARE = 0.5
_REPAIR_SHARE = 0.25
_NUMBER = re.compile(r"[\d.]+")


async def demonstrate(
    environment: Environment, task: Task, kind: DemonstrationKind, seed: int
) -> Trajectory:
    """`format` ones garble the arithmetic, and some show a call that fails and is repaired."""
    rng = random.Random(seeds.derive(seed, task.id, kind))
    lines = _program(task.reference["steps"]) or [f"{task.reference['answer']:.12g}"]
    calls = ["; ".join(lines)]
    if kind == "format":

        def garble(operator: re.Match[str]) -> str:
            return rng.choice("+-*") if rng.random() < _RANDOM_OPERATOR_SHARE else operator[0]

        calls = [re.sub(r"(?<=[\w)])[-+*/](?=[\w(.])", garble, calls[0])]
        if rng.random() < _REPAIR_SHARE:
            calls.insert(0, _NUMBER.sub("x", calls[0], count=1))

    def turn(number: int, result: str) -> Message | str:
        if number < len(calls):
            return calling("python", code=calls[number])
        try:
            return rf"\boxed{{{float(result):.10g}}}"
        except ValueError:
            return "I don't know"

    return await play(environment, task, turn)


def _program(steps: Sequence[Sequence[str]]) -> list[str]:
    """A statement for each step, with earlier results by name."""
    names: dict[str, str] = {}
    lines = []

    def named(number: re.Match[str]) -> str:
        return names.get(number[0], number[0])

    for name, (expression, value) in zip(itertools.cycle(string.ascii_lowercase), steps):
        lines.append(f"{name} = {_NUMBER.sub(named, expression)}")
        names = {known: old for known, old in names.items() if old != name} | {value: name}
    return [*lines[:-1], *(line.partition(" = ")[2] for line in lines[-1:])]
