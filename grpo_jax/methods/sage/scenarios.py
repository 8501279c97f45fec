"""SAGE's scenarios: their office, their tasks and chains, and their verifier.

The office is an incident desk and a mailbox, as functions for code: they return values, not prose.
A scenario is one procedure of four steps, asked for on several targets. A quarter of the procedures
are for testing and a twelfth for validation. Training sees their parts, but not those wholes.
"""

import collections
import contextlib
import functools
import itertools
import json
import random
import re
import textwrap
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from grpo_jax import seeds
from grpo_jax.methods.sage.agent import SCENARIO, trace_of
from grpo_jax.tasks.enron.mailbox import MailIndex, MailQuery
from grpo_jax.tasks.incidents.desk import FIELDS, MISSING, Desk, Snapshot, changes_of, normalise
from grpo_jax.tools.functions import (
    FunctionTool,
    SimpleSession,
    ToolError,
    no_such_tool,
    tool_result,
)
from grpo_jax.training.concurrency import inline
from grpo_jax.training.drawing import chains_of
from grpo_jax.types import Chain, InputError, Session, Task, ToolCall, Trajectory, Verdict

Effects = collections.Counter[tuple[str, ...]]
CHANGING = ("assign", "resolve", "send")
# What the model is told of each tool, besides its signature. Prompts are kept short.
_DESCRIPTIONS = {"find": "open ids", "history": "values, oldest first"}

# A procedure fills in the numbered fields, and a task the names.
_REQUEST = (
    "send each {0} it has had to its caller; send its {1} to each group it has had; "
    "send its {2} to the sender of {subject}; assign it to its first {3}"
)
_CODE = """\
for old in history(id, "{0}"):
  send(old, get(id, "caller"))
for old in history(id, "group"):
  send(get(id, "{1}"), old)
send(get(id, "{2}"), sender({subject}))
assign(id, {3}=history(id, "{3}")[0])"""
_MAILED = ("state", "priority", "group", "assignee", "category")
_ASSIGNED = ("group", "assignee")
_TASKS_PER_SCENARIO = 3
_PLAIN_SUBJECT = re.compile(r"[A-Za-z]+( [A-Za-z]+){1,3}")
_MAILS_READ = 500
_OPEN_EACH = (2, 3)  # A target caller's open incidents: enough to need a loop, and a short one.
_TRIES = 30  # How many targets are tried for each task of a scenario.
_MAX_FAILURE_REWARD = 0.5


@dataclass(frozen=True)
class OfficeData:
    """The incidents and the mail, which all episodes share and none changes."""

    snapshot: Snapshot
    mail: MailIndex
    mailbox: str

    @functools.cached_property
    def open_ids(self) -> Mapping[str, Sequence[str]]:
        """Returns the ids of the incidents that are open at the start, by caller."""
        found = collections.defaultdict(list)
        for id, history in self.snapshot.histories.items():
            if history[-1].is_open:
                found[history[-1].caller].append(id)
        return dict(found)


class Office:
    """One episode's copy of the world. All its methods but `effects` are the agent's tools."""

    def __init__(self, world: OfficeData) -> None:
        self._world, self._desk = world, Desk(world.snapshot)
        self._sent: list[tuple[str, str]] = []

    def find(self, caller: str) -> list[str]:
        """Returns the ids of a caller's open incidents."""
        found = self._world.open_ids.get(self._world.snapshot.value("caller", caller), ())
        return [id for id in found if self._desk.history(id)[-1].is_open]

    def get(self, id: str, field: str) -> str:
        """Returns one field of an incident."""
        return getattr(self._desk.history(id)[-1], _field(field))

    def history(self, id: str, field: str) -> list[str]:
        """Returns the values that a field of an incident has had, oldest first."""
        field = _field(field)
        values = (getattr(event, field) for event in changes_of(self._desk.history(id), field))
        return [value for value in values if value != MISSING]

    def assign(self, id: str, group: str = "", assignee: str = "") -> None:
        """Gives an incident to a group, a person, or both."""
        self._desk.assign(id, group, assignee)

    def resolve(self, id: str) -> None:
        """Resolves an incident."""
        self._desk.resolve(id)

    def sender(self, subject: str) -> str:
        """Returns who sent the mail with this subject."""
        hits = self._world.mail.search(self._world.mailbox, MailQuery(subject=subject), 1)
        if not hits or not any(map(str.isalnum, subject)):
            raise ToolError("no such mail")
        return hits[0].sender.name

    def send(self, text: str, to: str) -> None:
        """Puts a mail in the outbox."""
        self._sent.append((to, text))

    def effects(self) -> Effects:
        """Returns how the state differs from the start: the changed fields, and the outbox."""
        changes = self._desk.changes()
        changed = [(id, *change) for id, fields in changes.items() for change in fields.items()]
        sent = [("mail", normalise(to), normalise(text)) for to, text in self._sent]
        return collections.Counter([*changed, *sent])


def _field(text: str) -> str:
    if normalise(text) not in FIELDS:
        raise ToolError(f"the field is one of {', '.join(FIELDS)}")
    return normalise(text)


_TOOLS = {
    name: FunctionTool(getattr(Office, name), replayable=name not in CHANGING, bound=["self"])
    for name in ("find", "get", "history", "assign", "resolve", "sender", "send")
}


@dataclass(frozen=True)
class OfficeEnvironment:
    """The `Environment` of the scenarios."""

    world: OfficeData
    instructions: str

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        """Opens a fresh office for one episode."""
        office = Office(self.world)

        async def run(call: ToolCall) -> str:
            if call.name not in _TOOLS:
                raise no_such_tool(_TOOLS)
            return await _TOOLS[call.name].run(call.arguments, {"self": office}, inline)

        tools = (replace(t.spec, description=_DESCRIPTIONS.get(n, "")) for n, t in _TOOLS.items())
        yield SimpleSession(self.instructions, (*tools,), lambda call: tool_result(call, run(call)))


@dataclass(frozen=True)
class Procedure:
    """What a scenario asks for: to mail three of an incident's fields, and to restore one."""

    for_each: bool  # The target is a caller, and it applies to each of their open incidents.
    fields: tuple[str, ...]  # One for each step.

    @property
    def name(self) -> str:
        """Returns the name of its function, which the request spells out."""
        return "_".join(["each" if self.for_each else "one", *self.fields])

    def prompt(self, target: str, subject: str) -> str:
        """Returns the request in words."""
        which = "each incident of " if self.for_each else ""
        steps = _REQUEST.format(*self.fields, subject=_quoted(subject))
        return f"For {which}{_quoted(target)}: {steps}."

    def definition(self) -> str:
        """Returns the source of a function that does it."""
        body = textwrap.indent(self._body("caller", "subject"), "  ")
        return f"def {self.name}({'caller' if self.for_each else 'id'}, subject):\n{body}"

    def call(self, target: str, subject: str) -> str:
        """Returns a call of that function."""
        return f"{self.name}({_quoted(target)}, {_quoted(subject)})"

    def script(self, target: str, subject: str) -> str:
        """Returns code that does it without a function."""
        body = self._body(_quoted(target), _quoted(subject))
        return body if self.for_each else f"id = {_quoted(target)}\n{body}"

    def fair_effects(self, world: OfficeData, target: str, subject: str) -> Effects | None:
        """Returns what it changes, or None if it needs a missing value or reassigns nothing."""
        office = Office(world)
        names = {name: getattr(office, name) for name in _TOOLS}
        exec(self.definition(), names)  # This module wrote all of that source.
        try:
            names[self.name](target, subject)
        except IndexError:  # The field to restore has never had a value.
            return None
        effects = office.effects()
        is_known = not any(MISSING in effect for effect in effects)
        return effects if is_known and any(effect[0] != "mail" for effect in effects) else None

    def _body(self, caller: str, subject: str) -> str:
        code = _CODE.format(*self.fields, subject=subject)
        return (
            f"for id in find({caller}):\n{textwrap.indent(code, '  ')}" if self.for_each else code
        )


def _all_procedures() -> list[Procedure]:
    choices = itertools.product((False, True), itertools.permutations(_MAILED, 3), _ASSIGNED)
    return [Procedure(for_each, (*mailed, assigned)) for for_each, mailed, assigned in choices]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@dataclass(frozen=True)
class Solution:
    """A task's procedure and arguments, with the effects that solving it has."""

    procedure: Procedure
    target: str
    subject: str
    effects: Effects

    def __str__(self) -> str:
        return "; ".join(" ".join(effect) for effect in self.effects.elements())


def draw_tasks(
    world: OfficeData, sizes: Mapping[str, int], chain_length: int, seed: int
) -> dict[str, list[Task]]:
    """Returns each split's tasks. No procedure is in two splits.

    Sizes count tasks, and are rounded up to whole scenarios.
    """
    procedures = _all_procedures()
    random.Random(seeds.derive(seed, "procedures")).shuffle(procedures)
    tested, held_out = len(procedures) // 4, len(procedures) // 3
    dealt = {
        "test": procedures[:tested],
        "validation": procedures[tested:held_out],
        "train": procedures[held_out:],
    }
    targets, splits = _Targets(world), {}
    for split, own in dealt.items():
        each = max(_TASKS_PER_SCENARIO, chain_length) if split == "train" else _TASKS_PER_SCENARIO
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


def training_chains(tasks: Sequence[Task], length: int) -> list[Chain]:
    """Returns a chain that starts at each task, and goes on round its scenario."""
    return [
        (scenario[start:] + scenario[:start])[:length]
        for scenario in chains_of(tasks)
        for start in range(len(scenario))
    ]


def _task(scenario: str, position: int, reference: Solution) -> Task:
    prompt = reference.procedure.prompt(reference.target, reference.subject)
    ties = (repr(reference.procedure),)  # A large split has several scenarios of one procedure.
    return Task(f"{scenario}/{position}", prompt, {SCENARIO: scenario}, scenario, reference, ties)


class _Targets:
    def __init__(self, world: OfficeData) -> None:
        self._world = world
        by_caller = world.open_ids
        self._incidents = [id for ids in by_caller.values() for id in ids]
        self._callers = [x for x in by_caller if len(by_caller[x]) in _OPEN_EACH and x != MISSING]
        self._subjects = _plain_subjects(world)

    def scenarios(
        self, procedures: Sequence[Procedure], size: int, rng: random.Random
    ) -> Iterator[list[Solution]]:
        """Yields scenarios without end. A procedure comes round again with other targets."""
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

    def _scenario(self, procedure: Procedure, size: int, rng: random.Random) -> list[Solution]:
        pool, scenario = self._callers if procedure.for_each else self._incidents, []
        if len(pool) < size:
            return []
        for target in rng.sample(pool, min(len(pool), _TRIES * size)):
            subject = rng.choice(self._subjects)
            if effects := procedure.fair_effects(self._world, target, subject):
                scenario.append(Solution(procedure, target, subject, effects))
            if len(scenario) == size:
                break
        return scenario


def _plain_subjects(world: OfficeData) -> list[str]:
    """Returns the short subjects whose words only one sender has used."""
    mails = world.mail.search(world.mailbox, MailQuery(), _MAILS_READ)
    subjects = []
    for subject in dict.fromkeys(m.subject for m in mails if _PLAIN_SUBJECT.fullmatch(m.subject)):
        alike = world.mail.search(world.mailbox, MailQuery(subject=subject), _MAILS_READ)
        if len({mail.sender.name for mail in alike}) == 1:
            subjects.append(subject)
    if not subjects:
        raise InputError(f"No mail of {world.mailbox} has a subject of two to four plain words.")
    return subjects


def verify(world: OfficeData, task: Task, trajectory: Trajectory) -> Verdict:
    """Scores a task by the office's final state, whatever code led to it.

    The episode's calls are replayed in a fresh office. A failure earns half the overlap
    (intersection over union) of the effects made and those asked for, or 0 if it did not finish.
    """
    trace, office, reference = trace_of(trajectory), Office(world), task.reference
    changing = [(name, arguments) for name, arguments in trace.calls if name in CHANGING]
    for name, arguments in changing:
        getattr(office, name)(**{key: str(value) for key, value in arguments.items()})
    found, wanted = office.effects(), reference.effects
    is_finished = trajectory.status == "answered"
    success = is_finished and found == wanted
    overlap = (found & wanted).total() / (found | wanted).total() if is_finished else 0.0
    return Verdict(
        success,
        1.0 if success else _MAX_FAILURE_REWARD * overlap,
        right_tools={name for name, _ in changing} == {"assign", "send"},
        measures={
            "skill_shown": float(bool(trace.shown)),
            "skill_used": float(bool(trace.used)),
            "skill_saved": float(bool(trace.saved)),
        },
    )
