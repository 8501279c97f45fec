"""Requests that need the right tool with the right arguments, or no call at all."""

import collections
import json
import logging
from collections.abc import Hashable, Mapping

from grpo_jax.tasks import bfcl_files
from grpo_jax.tasks.bfcl_agent import SingleTurn
from grpo_jax.tasks.bfcl_dataset import BfclCases
from grpo_jax.tasks.bfcl_demonstrations import demonstrate
from grpo_jax.tasks.bfcl_verifier import passing_arguments, verify
from grpo_jax.tasks.splits import split_tasks, warn_left_out
from grpo_jax.tasks.suite import Suite
from grpo_jax.tools.declared import DeclaredTools, tools_of
from grpo_jax.types import Task

_log = logging.getLogger(__name__)


def function_calling_suite(
    path: str, *, cache_dir: str, seed: int, sizes: Mapping[str, int]
) -> Suite:
    """`path` is a folder of files in BFCL's format, or one such file."""
    files, others = bfcl_files.locate(path)
    if others:
        names = ", ".join(file.name for file in others)
        _log.warning("Left out categories that cannot be scored here: %s.", names)
    sources = [*files, *bfcl_files.answer_files(files)]
    tasks, left_out = [], collections.defaultdict(list)
    for case in BfclCases.load(sources, lambda: bfcl_files.read_cases(files), cache_dir):
        context, expected = json.loads(case.context), json.loads(case.expected)
        task = Task(case.id, case.prompt, context, case.category, expected)
        if flaw := _flaw(task):
            left_out[flaw].append(task.id)
        else:
            tasks.append(task)
    warn_left_out(left_out)
    return Suite(
        environment=DeclaredTools(),
        verify=verify,
        demonstrate=demonstrate,
        agent=lambda model, max_turns: SingleTurn(model),
        **vars(split_tasks(tasks, _ties, {}, sizes, seed)),
    )


def _flaw(task: Task) -> str:
    if not task.prompt.strip():
        return "the question is not one message from the user"
    tools = {tool.name: tool for tool in tools_of(task)}
    for name, allowed in task.reference:
        if name not in tools or passing_arguments(tools[name], allowed) is None:
            return "no call can pass, since the ground truth contradicts the functions"
    return ""


def _ties(task: Task) -> list[Hashable]:
    """Categories reuse each other's requests and functions, which must not cross splits."""
    names = [name for name, _ in task.reference] or [tool.name for tool in tools_of(task)]
    return [tuple(task.prompt.casefold().split()), *names]
