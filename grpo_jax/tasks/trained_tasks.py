"""The tasks that some weights were trained on, so that no test of those weights holds one.

A task is known by digests of its prompt and its context. Its id may be a line number, and its
reference may have been corrected since.
"""

import contextlib
import contextvars
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from grpo_jax.memory.records import digest
from grpo_jax.types import Task


@dataclass(frozen=True)
class TrainedTasks:
    """A set of trained tasks. `a | b` is the union, as for a run and the run that it branched from.

    Attributes:
      keys: for each task, "PROMPT:CONTEXT" as digests.
      held_out: for each run that left no full list of its training tasks, the digests of the
        prompts that it held out. Any other task of the same data counts as trained.
    """

    keys: frozenset[str] = frozenset()
    held_out: frozenset[frozenset[str]] = frozenset()

    @classmethod
    def of(cls, tasks: Iterable[Task]) -> "TrainedTasks":
        return cls(frozenset(map(_key, tasks)))

    @classmethod
    def all_but(cls, held_out: Iterable[Task]) -> "TrainedTasks":
        return cls(held_out=frozenset([frozenset(_prompt(_key(task)) for task in held_out)]))

    def __or__(self, other: "TrainedTasks") -> "TrainedTasks":
        return TrainedTasks(self.keys | other.keys, self.held_out | other.held_out)

    def among(self, tasks: Sequence[Task]) -> list[bool]:
        """Returns, for each task of a data set, whether it was trained on.

        One prompt in two contexts, such as a question about two products, makes two tasks. But
        where the trained context is no longer in the data it may only have been edited, so then
        the prompt alone decides.
        """
        if not (self.keys or self.held_out):
            return [False] * len(tasks)
        keys = [_key(task) for task in tasks]
        prompts = set(map(_prompt, keys))
        barred = set(map(_prompt, self.keys.difference(keys)))
        for held_out in self.held_out:
            if prompts & held_out:  # Otherwise this is other data.
                barred |= prompts - held_out
        return [key in self.keys or _prompt(key) in barred for key in keys]


NO_TASKS = TrainedTasks()
_current = contextvars.ContextVar("trained tasks", default=NO_TASKS)


@contextlib.contextmanager
def already_trained(trained: TrainedTasks) -> Iterator[None]:
    """Makes every `split_tasks` in the block keep `trained` out of its held-out splits.

    Suites therefore need not know about earlier runs.
    """
    token = _current.set(trained)
    try:
        yield
    finally:
        _current.reset(token)


def trained_ids(tasks: Sequence[Task]) -> set[str]:
    """Returns the ids of the tasks that the enclosing `already_trained` names."""
    flags = _current.get().among(tasks)
    return {task.id for task, is_trained in zip(tasks, flags, strict=True) if is_trained}


def _key(task: Task) -> str:
    words = unicodedata.normalize("NFKC", task.prompt).casefold().split()
    return f"{digest(words)[:16]}:{digest(dict(task.context))[:8]}"


def _prompt(key: str) -> str:
    return key.partition(":")[0]
