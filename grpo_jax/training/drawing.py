"""Chooses the task of each group: in shuffled epochs, or where there is something to learn.

A group teaches most when it is mixed: some attempts succeed and some fail. A guided group counts as
mixed too, since it has both a failure and a solution. Under `grpo.draw_by_family` a run keeps each
family's recent rate of mixed groups, and draws each task with the weight

    0.1 + its family's rate

so a family that is always solved, or never, still gets an eleventh of the highest weight. A draw
depends only on the seed, its position and those rates, which a checkpoint holds.
"""

import collections
import functools
import random
from collections.abc import Mapping, Sequence

from grpo_jax import seeds
from grpo_jax.stages.guidance import attempts_at
from grpo_jax.types import Chain, Group, Task

_FLOOR = 0.1
_FIRST_RATE = 1.0  # A family is promising until it has been tried.
_RATE_STEP = 0.25  # The share of a family's rate that its latest group makes up.


def chains_of(tasks: Sequence[Task], length: int | None = None) -> list[Chain]:
    """Returns each family's tasks in their order, as one chain or cut into chains of `length`."""
    families = collections.defaultdict(list)
    for task in tasks:
        families[task.family].append(task)
    size = length or len(tasks)
    return [tuple(own[i : i + size]) for own in families.values() for i in range(0, len(own), size)]


def in_epochs(chains: Sequence[Chain], seed: int, position: int) -> Chain:
    """Returns the chain at a position in an endless sequence, which is shuffled each epoch."""
    epoch, index = divmod(position, len(chains))
    return chains[_order(len(chains), seeds.derive(seed, "epoch", epoch))[index]]


def by_family(
    chains: Sequence[Chain], seed: int, position: int, rates: Mapping[str, float]
) -> Chain:
    """Returns a chain drawn by its family's rate. Nearby positions get different chains."""
    families = collections.defaultdict(list)
    for chain in chains:
        families[chain[0].family].append(chain)
    weights = [len(own) * (_FLOOR + rates.get(name, _FIRST_RATE)) for name, own in families.items()]
    (name,) = random.Random(seeds.derive(seed, "family", position)).choices([*families], weights)
    return in_epochs(families[name], seeds.derive(seed, name), position)


def updated_rates(rates: Mapping[str, float], groups: Sequence[Group]) -> dict[str, float]:
    """Returns each family's rate of mixed groups after these groups."""
    now = dict(rates)
    for group in groups:
        before = now.get(family := group.tasks[0].family, _FIRST_RATE)
        now[family] = before + _RATE_STEP * (_is_mixed(group) - before)
    return now


def _is_mixed(group: Group) -> bool:
    """Returns whether the attempts at some task differ in success, or else in a judge's reward."""
    for k in range(len(group.tasks)):
        attempts = attempts_at(group, k)
        outcomes = {attempt.rewards.get("success") for attempt in attempts} - {None}
        if len(outcomes or {attempt.reward for attempt in attempts} - {None}) > 1:
            return True
    return any(group.guides)


@functools.lru_cache(maxsize=32)
def _order(size: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(size), size)
