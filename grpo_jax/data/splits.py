"""Splits a finite set of tasks into training, validation and test, and streams from the rest.

By default a quarter is for testing and 8% for validation. A task that the weights were already
trained on (`TrainedTasks`) is never held out. It is known by digests of its prompt and context,
since its id may be a line number, and its reference may have been corrected.
"""

import contextlib
import contextvars
import functools
import itertools
import logging
import random
import re
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

from grpo_jax import seeds
from grpo_jax.data.records import require_records
from grpo_jax.memory.records import digest
from grpo_jax.types import InputError, Message, Task

_HELD_OUT_SHARES = {"test": 0.25, "validation": 0.08}
_MIN_SIZES = {"train": 1, "validation": 2, "test": 2}  # An interval needs two.
_REPEAT_SHARE = 0.25
TRAINED_ON = "the weights were trained on it, so it is not held out"

_log = logging.getLogger(__name__)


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
        """Returns the set of these tasks."""
        return cls(frozenset(map(_key, tasks)))

    @classmethod
    def all_but(cls, held_out: Iterable[Task]) -> "TrainedTasks":
        """Returns the set of every other task in the data that `held_out` came from."""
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


def _trained_ids(tasks: Sequence[Task]) -> set[str]:
    """Returns the ids of the tasks that the enclosing `already_trained` names."""
    flags = _current.get().among(tasks)
    return {task.id for task, is_trained in zip(tasks, flags, strict=True) if is_trained}


def wording(task: Task) -> str:
    """Returns what a task asks: its prompt, or its conversation without the system messages."""
    said = [message for message in task.messages if message.role != "system"]
    return "\n".join(map(text_of, said)) if said else task.prompt


def text_of(message: Message) -> str:
    """Returns a message's text and calls, without the ids that two copies of it need not share."""
    return " ".join([message.content, *(f"{c.name} {c.arguments}" for c in message.tool_calls)])


def _setting(task: Task) -> dict[str, str]:
    """Returns what a task is asked under: its context, and any system messages of its own."""
    systems = [message.content for message in task.messages if message.role == "system"]
    return {**task.context, "": "\n".join(systems)} if systems else dict(task.context)


def _key(task: Task) -> str:
    words = unicodedata.normalize("NFKC", wording(task)).casefold().split()
    return f"{digest(words)[:16]}:{digest(_setting(task))[:8]}"


def _prompt(key: str) -> str:
    return key.partition(":")[0]


@dataclass(frozen=True)
class Splits:
    """The tasks of each split, and `stream(n, seed)`, which draws queries outside training.

    `spare` holds the held-out tasks for which their split's size left no room.
    """

    train: Sequence[Task]
    validation: Sequence[Task]
    test: Sequence[Task]
    stream: Callable[[int, int], Sequence[Task]]
    spare: Sequence[Task] = ()


def split_tasks(
    tasks: Sequence[Task],
    ties: Callable[[Task], Iterable[Hashable]],
    given: Mapping[str, str],
    sizes: Mapping[str, int],
    seed: int,
    arrange: Callable[[Sequence[Task]], list[Task]] = list,
) -> Splits:
    """Splits `tasks`. Tasks that share one of their `ties` go to the same split.

    `given` maps a task's id to the split that the data names for it. A held-out split that no task
    is given is taken from the training tasks. `sizes` are upper limits, and move no task.
    `arrange` orders a shuffled split before it is cut to its size. Tasks that an enclosing
    `already_trained` names are never held out.
    """
    tasks = [replace(task, ties=tuple(map(repr, ties(task)))) for task in tasks]
    tasks = random.Random(seeds.derive(seed, "order")).sample(tasks, len(tasks))
    trained = _trained_ids(tasks)
    dealt = {name: [t for t in tasks if given.get(t.id, "train") == name] for name in _MIN_SIZES}
    for name, share in _HELD_OUT_SHARES.items():
        if dealt[name]:
            warn_left_out({TRAINED_ON: [t.id for t in dealt[name] if t.id in trained]})
            dealt[name] = [task for task in dealt[name] if task.id not in trained]
        else:
            count = max(round(share * len(tasks)), _MIN_SIZES[name])
            # Where few tasks are untrained, the test must leave some for validation.
            spare = _MIN_SIZES["validation"] if trained and name == "test" else 0
            spare = 0 if dealt["validation"] else spare
            groups = _untrained_groups(dealt["train"], trained, seed)
            dealt[name], dealt["train"] = _hold_out(dealt["train"], groups, count, spare)
    _remove_overlap(dealt)
    dealt = {name: arrange(found) for name, found in dealt.items()}
    for name, minimum in _MIN_SIZES.items():
        if len(dealt[name]) < minimum:
            fix = "Related tasks stay in one split, so give more that differ."
            if trained:
                fix = f"The weights were trained on {len(trained)} of them, so add some new tasks."
            raise InputError(
                f"{len(tasks)} tasks leave {len(dealt[name])} for the {name} split, which needs "
                f"{minimum}. {fix}"
            )
        used = min(sizes[name], len(dealt[name]))
        _log.info("Using %d of the %d %s tasks.", used, len(dealt[name]), name)
    chosen = {name: dealt[name][: sizes[name]] for name in dealt}
    unused = [task for name in dealt for task in dealt[name][sizes[name] :]]
    unused = [task for task in unused if task.id not in trained]
    untrained = [*unused, *chosen["validation"], *chosen["test"]]
    beyond = [task for name in _HELD_OUT_SHARES for task in dealt[name][sizes[name] :]]
    return Splits(**chosen, stream=functools.partial(stream_from, untrained), spare=beyond)


def stream_from(tasks: Sequence[Task], n: int, seed: int) -> list[Task]:
    """Returns `n` queries: as many of the first `tasks` as needed, shuffled, with repeats."""
    order = arrival_order(n, seeds.derive(seed, "arrivals"))
    needed = len(set(order))
    if needed > len(tasks):
        raise InputError(
            f"A stream of {n} queries needs {needed} distinct tasks outside training, and there "
            f"are {len(tasks)}. Ask for fewer."
        )
    fresh = random.Random(seeds.derive(seed, "mix")).sample(tasks[:needed], needed)
    return [replace(fresh[k], id=f"stream/{seed}/{i}") for i, k in enumerate(order)]


def arrival_order(n: int, seed: int) -> list[int]:
    """Returns the index of the query at each of `n` arrivals, by Simon's process.

    About a quarter copy a random earlier arrival, so popular queries grow more popular.
    """
    rng, new = random.Random(seed), itertools.count()
    order: list[int] = []
    for _ in range(n):
        order.append(rng.choice(order) if order and rng.random() < _REPEAT_SHARE else next(new))
    return order


def warn_left_out(reasons: Mapping[str, Sequence[str]]) -> None:
    """Logs a warning for each cause in `reasons`, which maps it to the ids that it removed."""
    for reason, ids in reasons.items():
        if ids:
            _log.warning("Left out %d task(s), such as %s: %s.", len(ids), ids[0], reason)


def tied_sets(members: Iterable[tuple[Hashable, Iterable[Hashable]]]) -> DisjointSet:
    """Returns the sets that form when members, each given with its ties, join if they share one."""
    tied, first_with = DisjointSet(), dict[Hashable, Hashable]()
    for member, ties in members:
        tied.add(member)
        for tie in ties:
            tied.merge(member, first_with.setdefault(tie, member))
    return tied


def _untrained_groups(tasks: Sequence[Task], trained: Collection[str], seed: int) -> list[set[str]]:
    """Returns the groups of tied tasks that may be held out, as ids, in the order to take them."""
    tied = tied_sets((task.id, task.ties) for task in tasks)
    groups = [
        ids
        for ids in tied.subsets()
        if 2 * len(ids) <= len(tasks) and not any(id in trained for id in ids)
    ]
    # Not by id, which may hold a file's name or a line, and so change when the file is saved anew.
    prompts = {task.id: wording(task) for task in tasks}
    return sorted(groups, key=lambda ids: seeds.derive(seed, min(prompts[id] for id in ids)))


def _hold_out(
    tasks: Sequence[Task], groups: Sequence[set[str]], count: int, spare: int
) -> tuple[list[Task], list[Task]]:
    """Returns the tasks of the first groups, and the rest.

    It takes groups until it has `count` tasks, but leaves at least `spare` in the other groups.
    """
    held: set[str] = set()
    available = sum(map(len, groups)) - spare
    for group in groups:
        if len(held) >= count or len(held) + len(group) > available:
            break
        held |= group
    return [t for t in tasks if t.id in held], [t for t in tasks if t.id not in held]


def _remove_overlap(dealt: dict[str, list[Task]]) -> None:
    """Removes a question that several splits ask from all but the most held-out one."""

    def asked(task: Task) -> Hashable:
        return tuple(wording(task).casefold().split()), tuple(_setting(task).items())

    held_out: set[Hashable] = set()
    repeats: list[str] = []
    for name in ("test", "validation", "train"):
        repeats += [task.id for task in dealt[name] if asked(task) in held_out]
        dealt[name] = [task for task in dealt[name] if asked(task) not in held_out]
        held_out.update(map(asked, dealt[name]))
    warn_left_out({"a held-out split asks the same question": repeats})


def json_files(path: str, what: str, without: Sequence[str] = ()) -> list[Path]:
    """Returns the file at `path`, or the JSON files in that folder.

    A folder's files that are named after one of the splits in `without` are passed over.
    """
    source = Path(path).expanduser()
    if path and source.is_file():
        return [source]
    held = sorted(source.glob("[!.]*")) if path else []
    files = [file for file in held if file.suffix.lower() in (".json", ".jsonl")]
    if files := [file for file in files if not _is_named(file.name, *without)]:
        return files
    raise InputError(f"There is no {what} at {path!r}. Give a JSON file, or a folder of them.")


def split_by_file(
    files: Sequence[Path],
    read: Callable[[Path], Iterable[Task]],
    sizes: Mapping[str, int],
    seed: int,
) -> Splits:
    """Splits the tasks that `read` finds in each of `files`.

    Beside a training file, the dev file is the test.
    """
    placed = require_records(((task, file.name) for file in files for task in read(file)), files)
    tasks = {task.id: task for task, _ in placed}
    tested = {task.id: "test" for task, file in placed if _is_named(file, "dev", "validation")}
    given = tested if len(tested) < len(tasks) else {}
    return split_tasks(list(tasks.values()), lambda task: [task.prompt], given, sizes, seed)


def _is_named(file: str, *splits: str) -> bool:
    return not set(splits).isdisjoint(re.findall("[a-z]+", file.lower()))
