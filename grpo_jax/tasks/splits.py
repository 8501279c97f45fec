"""Deals a finite set of tasks into training, validation and test, and streams from the rest."""

import functools
import itertools
import logging
import random
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from scipy.cluster.hierarchy import DisjointSet

from grpo_jax import seeds
from grpo_jax.tasks.trained_tasks import trained_ids
from grpo_jax.types import InputError, Task

_HELD_OUT_SHARES = {"test": 0.25, "validation": 0.08}
_LEAST = {"train": 1, "validation": 2, "test": 2}  # An interval needs two.
_REPEAT_SHARE = 0.25
TRAINED_ON = "the weights were trained on it, so it is not held out"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    train: Sequence[Task]
    validation: Sequence[Task]
    test: Sequence[Task]
    stream: Callable[[int, int], Sequence[Task]]


def split_tasks(
    tasks: Sequence[Task],
    ties: Callable[[Task], Iterable[Hashable]],
    given: Mapping[str, str],
    sizes: Mapping[str, int],
    seed: int,
    arrange: Callable[[Sequence[Task]], list[Task]] = list,
) -> Splits:
    """Deals `tasks` into splits. Tasks that share one of their `ties` go to the same split.

    `given` maps a task's id to the split that the data names for it. A held-out split that no task
    is given is taken from the training tasks. `sizes` are upper limits, and move no task.
    `arrange` orders a shuffled split before it is cut to its size. Tasks that an enclosing
    `already_trained` names are never held out.
    """
    tasks = [replace(task, ties=tuple(map(repr, ties(task)))) for task in tasks]
    tasks = random.Random(seeds.derive(seed, "order")).sample(tasks, len(tasks))
    trained = trained_ids(tasks)
    dealt = {name: [t for t in tasks if given.get(t.id, "train") == name] for name in _LEAST}
    for name, share in _HELD_OUT_SHARES.items():
        if dealt[name]:
            warn_left_out({TRAINED_ON: [t.id for t in dealt[name] if t.id in trained]})
            dealt[name] = [task for task in dealt[name] if task.id not in trained]
        else:
            count = max(round(share * len(tasks)), _LEAST[name])
            # Where few tasks are untrained, the test must leave some for validation.
            spare = _LEAST["validation"] if trained and name == "test" else 0
            spare = 0 if dealt["validation"] else spare
            groups = _untrained_groups(dealt["train"], ties, trained, seed)
            dealt[name], dealt["train"] = _hold_out(dealt["train"], groups, count, spare)
    _remove_overlap(dealt)
    dealt = {name: arrange(found) for name, found in dealt.items()}
    for name, least in _LEAST.items():
        if len(dealt[name]) < least:
            fix = "Related tasks stay in one split, so give more that differ."
            if trained:
                fix = f"The weights were trained on {len(trained)} of them, so add some new tasks."
            raise InputError(
                f"{len(tasks)} tasks leave {len(dealt[name])} for the {name} split, which needs "
                f"{least}. {fix}"
            )
        used = min(sizes[name], len(dealt[name]))
        _log.info("Using %d of the %d %s tasks.", used, len(dealt[name]), name)
    chosen = {name: dealt[name][: sizes[name]] for name in dealt}
    unused = [task for name in dealt for task in dealt[name][sizes[name] :]]
    unused = [task for task in unused if task.id not in trained]
    untrained = [*unused, *chosen["validation"], *chosen["test"]]
    return Splits(**chosen, stream=functools.partial(stream_from, untrained))


def stream_from(tasks: Sequence[Task], n: int, seed: int) -> list[Task]:
    """The first of `tasks`, shuffled, and with repeats."""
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
    """Simon's process: a repeat copies any earlier arrival, so popular queries grow more so."""
    rng, new = random.Random(seed), itertools.count()
    order: list[int] = []
    for _ in range(n):
        order.append(rng.choice(order) if order and rng.random() < _REPEAT_SHARE else next(new))
    return order


def warn_left_out(reasons: Mapping[str, Sequence[str]]) -> None:
    """`reasons` maps each cause to the tasks that it removed."""
    for reason, ids in reasons.items():
        if ids:
            _log.warning("Left out %d task(s), such as %s: %s.", len(ids), ids[0], reason)


def _untrained_groups(
    tasks: Sequence[Task],
    ties: Callable[[Task], Iterable[Hashable]],
    trained: Collection[str],
    seed: int,
) -> list[set[str]]:
    """Returns the groups of tied tasks that may be held out, as ids, in the order to take them."""
    tied = DisjointSet(task.id for task in tasks)
    first_with: dict[Hashable, str] = {}
    for task in tasks:
        for tie in ties(task):
            tied.merge(task.id, first_with.setdefault(tie, task.id))
    groups = [
        ids
        for ids in tied.subsets()
        if 2 * len(ids) <= len(tasks) and not any(id in trained for id in ids)
    ]
    # Not by id, which may hold a file's name or a line, and so change when the file is saved anew.
    prompts = {task.id: task.prompt for task in tasks}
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
    """Published splits can ask one question twice. The test keeps it."""

    def asked(task: Task) -> Hashable:
        return tuple(task.prompt.casefold().split()), tuple(task.context.items())

    held_out: set[Hashable] = set()
    repeats: list[str] = []
    for name in ("test", "validation", "train"):
        repeats += [task.id for task in dealt[name] if asked(task) in held_out]
        dealt[name] = [task for task in dealt[name] if asked(task) not in held_out]
        held_out.update(map(asked, dealt[name]))
    warn_left_out({"a held-out split asks the same question": repeats})
