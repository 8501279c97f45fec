"""A scenario is one procedure, asked for on several targets. Its tasks are attempted in chains."""

import collections
import itertools
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from grpo_jax import seeds
from grpo_jax.agents.skill_library import SCENARIO
from grpo_jax.tasks.scenario_procedures import Procedure, all_procedures
from grpo_jax.tools.email_index import Query
from grpo_jax.tools.incident_desk import MISSING
from grpo_jax.tools.office import Effects, Office, World
from grpo_jax.types import Chain, InputError, Task

TASKS_EACH = 3
_PLAIN_SUBJECT = re.compile(r"[A-Za-z]+( [A-Za-z]+){1,3}")
_MAILS_READ = 500
_OPEN_EACH = (2, 3)  # Of a caller who is a target: a loop is needed, and it is short.
_TRIES = 30  # For each task of a scenario.


@dataclass(frozen=True)
class Reference:
    procedure: Procedure
    target: str
    subject: str
    effects: Effects

    def __str__(self) -> str:
        return "; ".join(" ".join(effect) for effect in self.effects.elements())


def draw_tasks(
    world: World, sizes: Mapping[str, int], chain_length: int, seed: int
) -> dict[str, list[Task]]:
    """No procedure is in two splits. Sizes count tasks, and are rounded up to whole scenarios."""
    procedures = all_procedures(world.snapshot)
    random.Random(seeds.derive(seed, "procedures")).shuffle(procedures)
    tested, held_out = len(procedures) // 4, len(procedures) // 3
    dealt = {
        "test": procedures[:tested],
        "validation": procedures[tested:held_out],
        "train": procedures[held_out:],
    }
    targets, splits = _Targets(world), {}
    for split, own in dealt.items():
        each = max(TASKS_EACH, chain_length) if split == "train" else TASKS_EACH
        rng = random.Random(seeds.derive(seed, split))
        scenarios = itertools.islice(targets.scenarios(own, each, rng), -(-sizes[split] // each))
        splits[split] = [
            _task(f"{split}/{number}", position, reference)
            for number, scenario in enumerate(scenarios)
            for position, reference in enumerate(scenario)
        ]
    # The warm start takes the first tasks, which should show many procedures.
    random.Random(seeds.derive(seed, "order")).shuffle(splits["train"])
    return splits


def chains(length: int, tasks: Sequence[Task], training: bool) -> list[Chain]:
    """Whole scenarios in evaluation. In training, each task starts a chain within its scenario."""
    scenarios = collections.defaultdict(list)
    for task in tasks:
        scenarios[task.family].append(task)
    if not training:
        return [tuple(scenario) for scenario in scenarios.values()]
    return [
        tuple(scenario[start:] + scenario[:start])[:length]
        for scenario in scenarios.values()
        for start in range(len(scenario))
    ]


def _task(scenario: str, position: int, reference: Reference) -> Task:
    prompt = reference.procedure.prompt(reference.target, reference.subject)
    ties = (repr(reference.procedure),)  # A large split has several scenarios of one procedure.
    return Task(f"{scenario}/{position}", prompt, {SCENARIO: scenario}, scenario, reference, ties)


class _Targets:
    def __init__(self, world: World) -> None:
        self._world = world
        now_open = {id: h[-1] for id, h in world.snapshot.histories.items() if h[-1].is_open}
        callers = collections.Counter(event.caller for event in now_open.values())
        self._incidents = list(now_open)
        self._callers = [name for name, n in callers.items() if n in _OPEN_EACH and name != MISSING]
        self._subjects = _plain_subjects(world)

    def scenarios(
        self, procedures: Sequence[Procedure], size: int, rng: random.Random
    ) -> Iterator[list[Reference]]:
        """Without end: a procedure comes round again with other targets."""
        while True:
            drawn = (self._scenario(procedure, size, rng) for procedure in procedures)
            whole = (scenario for scenario in drawn if len(scenario) == size)
            if not (first := next(whole, None)):
                raise InputError(
                    f"The desk has too few open incidents for scenarios of {size} tasks. "
                    "Give a longer log, or lower sage.chain_length."
                )
            yield first
            yield from whole

    def _scenario(self, procedure: Procedure, size: int, rng: random.Random) -> list[Reference]:
        pool, scenario = self._callers if procedure.for_each else self._incidents, []
        if len(pool) < size:
            return []
        for target in rng.sample(pool, min(len(pool), _TRIES * size)):
            office, subject = Office(self._world), rng.choice(self._subjects)
            if procedure.apply(office, target, subject):
                scenario.append(Reference(procedure, target, subject, office.effects()))
            if len(scenario) == size:
                break
        return scenario


def _plain_subjects(world: World) -> list[str]:
    """Short ones, whose words only one sender has used."""
    mails = world.mail.search(world.mailbox, Query(), _MAILS_READ)
    subjects = []
    for subject in dict.fromkeys(m.subject for m in mails if _PLAIN_SUBJECT.fullmatch(m.subject)):
        alike = world.mail.search(world.mailbox, Query(subject=subject), _MAILS_READ)
        if len({mail.sender.name for mail in alike}) == 1:
            subjects.append(subject)
    if not subjects:
        raise InputError(f"No mail of {world.mailbox} has a subject of two to four plain words.")
    return subjects
