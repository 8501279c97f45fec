"""SAGE's agent: each message is Python, and a function that ran is kept for later tasks.

`Definitions` cuts such a skill out of the code, and `Library` stores it and finds it again.
"""

import ast
import functools
import itertools
import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from ml_collections import ConfigDict

from grpo_jax import records, seeds
from grpo_jax.agents.tool_loop import ToolLoop, drop_until_it_fits
from grpo_jax.tools.functions import SimpleSession
from grpo_jax.tools.python import signature
from grpo_jax.tools.sandbox import Interpreter, Result, Sandbox
from grpo_jax.types import (
    Conversation,
    Entry,
    Hit,
    InputError,
    LanguageModel,
    Memory,
    Message,
    Options,
    Session,
    Task,
    ToolCall,
    Trajectory,
)

PARTITION, KIND = "skills", "skill"
SCENARIO = "scenario"  # The key, in a task's context, of a label that its related tasks share.
# The key, in a training task's context, of other procedures' functions, with blank lines between.
MISFITS = "misfits"
# Each way of retrieval, with the lowest similarity that it accepts by default.
RETRIEVALS = {"scenario": 0.0, "ngram": 0.3, "embedding": 0.65}
_FORMAT_VERSION = 1
_ALL = 2**20
_NEAREST = 64  # Enough to get past the many versions that a group leaves for one task.


_NOTE = "trace"
DONE = "done"
NO_OUTPUT = "ok"
_FENCED = re.compile(r"^```\w*[ \t]*\n(.*?)(?:^```|\Z)", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Skill:
    """A function that an agent wrote and ran."""

    name: str
    source: str  # With the imports and the functions that it needs.
    query: str = ""  # The task that it was written for.
    scenario: str = ""
    replaces: str = ""  # The id of the skill that it repairs.

    @classmethod
    def of(cls, source: str) -> Self:
        """Returns the skill whose source is one function."""
        return cls(source.removeprefix("def ").partition("(")[0], source)

    @property
    def id(self) -> str:
        """Returns an id that depends only on the skill's content."""
        return f"{seeds.derive(*vars(self).values()):016x}"

    @property
    def signature(self) -> str:
        """Returns the function's name and parameters, as a call would have them."""
        functions = (node for node in _parse(self.source) if isinstance(node, ast.FunctionDef))
        parameters = (ast.unparse(node.args) for node in functions if node.name == self.name)
        return f"{self.name}({next(parameters, '')})"


class Library:
    """Saves skills in a memory, and retrieves them for a task, as `config.sage` says.

    "scenario" retrieves the skills of the task's own scenario. "ngram" compares the tasks by the
    overlap of their word pairs, and "embedding" by cosine.
    """

    def __init__(self, settings: ConfigDict) -> None:
        self.settings, retrieval, least = settings, settings.retrieval, settings.min_similarity
        if retrieval not in RETRIEVALS:
            choices = ", ".join(RETRIEVALS)
            raise InputError(f"sage.retrieval must be one of {choices}, not {retrieval!r}.")
        if settings.max_skills < 1 or not 0 <= (least or 0) <= 1:
            raise InputError("sage.max_skills must be above 0, and sage.min_similarity at most 1.")
        self._min_similarity = RETRIEVALS[retrieval] if least is None else least

    def save(self, memory: Memory, skill: Skill) -> None:
        """Adds a skill to the memory."""
        payload = {"format_version": _FORMAT_VERSION, **vars(skill)}
        # It ran, but the agent cannot know whether it did the right thing.
        memory.add(Entry(PARTITION, KIND, payload.pop("query"), payload, 0.0, skill.id))

    def retrieve(self, memory: Memory, task: Task) -> list[Skill]:
        """Returns the nearest skills first, one for each name, and then any that the task brings.

        A repair hides what it replaces.
        """
        k = _NEAREST if self.settings.retrieval == "embedding" else _ALL
        scores = {}
        for hit in memory.search(PARTITION, KIND, task.prompt, k):
            skill = _read(hit.entry)
            if (score := self._score(task, skill, hit)) > 0 and score >= self._min_similarity:
                scores[skill] = score
        replaced = {skill.replaces for skill in scores}
        by_name: dict[str, Skill] = {}
        # Of one task's functions, the longest source is the one that calls the others.
        for skill in sorted(scores, key=lambda s: (-scores[s], -len(s.source), s.id)):
            if skill.id not in replaced:
                by_name.setdefault(skill.name, skill)
        for source in filter(None, task.context.get(MISFITS, "").split("\n\n")):
            by_name.setdefault((skill := Skill.of(source)).name, skill)
        return list(by_name.values())[: self.settings.max_skills]

    def _score(self, task: Task, skill: Skill, hit: Hit) -> float:
        if self.settings.retrieval == "scenario":
            return float(skill.scenario == task.context.get(SCENARIO))
        if self.settings.retrieval == "ngram":
            return ngram_overlap(task.prompt, skill.query)
        return hit.similarity


def ngram_overlap(one: str, other: str) -> float:
    """Returns the intersection over union of two texts' word pairs."""
    ours, theirs = _bigrams(one), _bigrams(other)
    return len(ours & theirs) / len(ours | theirs)


def _bigrams(text: str) -> set[tuple[str, str]]:
    return set(itertools.pairwise(["", *re.findall(r"\w+", text.casefold()), ""]))


def _read(entry: Entry) -> Skill:
    with records.reading(f"The skill {entry.id}", entry.payload, _FORMAT_VERSION) as stored:
        texts = {name: stored[name] for name in ("name", "source", "scenario", "replaces")}
        return records.from_data(Skill, {"query": entry.query, **texts})


@dataclass(frozen=True)
class _Definition:
    origin: str
    text: str
    mentions: frozenset[str]


class Definitions:
    """The latest top-level function or import of each name, read without running any code."""

    def __init__(self) -> None:
        self._latest: dict[str, _Definition] = {}

    def read(self, code: str, origin: str) -> bool:
        """Records the code's definitions, and says whether it defines or calls a function.

        That it parses would not show that it is code, since a lone word is valid Python.
        """
        statements = _parse(code)
        for node in statements:
            if isinstance(node, ast.FunctionDef):
                names = [node.name]
                decorators = [f"@{ast.get_source_segment(code, d)}\n" for d in node.decorator_list]
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names = [alias.asname or alias.name.partition(".")[0] for alias in node.names]
                decorators = []
            else:
                continue
            text = "".join(decorators) + str(ast.get_source_segment(code, node))
            mentions = frozenset(n.id for n in ast.walk(node) if isinstance(n, ast.Name))
            self._latest |= dict.fromkeys(names, _Definition(origin, text, mentions))
        nodes = (node for statement in statements for node in ast.walk(statement))
        return any(isinstance(node, ast.FunctionDef | ast.Call) for node in nodes)

    def source(self, origin: str, name: str) -> str:
        """Returns code that defines the function and all it needs, or "" if it was replaced."""
        if name not in self._latest or self._latest[name].origin != origin:
            return ""
        needed, unread = {name}, [name]
        while unread:
            new = (self._latest[unread.pop()].mentions & self._latest.keys()) - needed
            needed |= new
            unread += new
        texts = [found.text for key, found in self._latest.items() if key in needed]
        return "\n".join(dict.fromkeys(texts))


def _parse(code: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


@dataclass
class Trace:
    """What happened when an episode's code ran. Verifiers and rewards read this, not its text."""

    has_code: bool = False
    calls: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # Those that succeeded.
    used: list[str] = field(default_factory=list)  # The ids of skills from the library.
    saved: list[str] = field(default_factory=list)
    shown: int = 0  # How many skills the prompt had.

    def as_notes(self) -> dict[str, str]:
        """Returns the trace as a trajectory's notes."""
        return {_NOTE: json.dumps(asdict(self))}


def trace_of(trajectory: Trajectory) -> Trace:
    """Returns the trace that a trajectory's notes hold."""
    return Trace(**json.loads(trajectory.notes.get(_NOTE, "{}")))


def _recorded(session: Session, trace: Trace) -> Session:
    """Returns the session, with each successful tool call added to a trace."""

    async def answer(call: ToolCall) -> Message:
        result = await session.call(call)
        if not result.is_error:
            trace.calls.append((call.name, json.loads(call.arguments or "{}")))
        return result

    return SimpleSession(session.instructions, session.tools, answer)


class _Workbench:
    """Runs one episode's code, and records the skills that it uses and makes.

    A function counts, as used or as made, once it has run in a step that did not fail.
    """

    def __init__(
        self, python: Interpreter, task: Task, given: Sequence[Skill], trace: Trace
    ) -> None:
        self.made: dict[str, Skill] = {}  # By name.
        self._python, self._task, self._trace = python, task, trace
        self._given = {skill.id: skill for skill in given}
        self._definitions = Definitions()
        self._is_loaded, self._steps = False, 0

    async def run(self, code: str) -> Result:
        if not self._is_loaded:
            # The nearest skill goes last, so that its helpers win a clash of names.
            for id, skill in reversed(self._given.items()):
                self._definitions.read(skill.source, id)
                await self._python.run(skill.source, origin=id)
        self._steps += 1
        step = f"step {self._steps}"
        self._trace.has_code |= self._definitions.read(code, step)
        result = await self._python.run(code, origin=step)
        self._is_loaded = not result.is_state_lost
        if not result.is_error:
            for origin, name in sorted(result.called):
                self._count(origin, name)
        return result

    def _count(self, origin: str, name: str) -> None:
        if origin in self._given:
            self._trace.used = sorted({*self._trace.used, origin})
        elif source := self._definitions.source(origin, name):
            replaces = next((id for id, old in self._given.items() if old.name == name), "")
            scenario = self._task.context.get(SCENARIO, "")
            self.made[name] = Skill(name, source, self._task.prompt, scenario, replaces)


@dataclass(frozen=True)
class SkillAgent:
    """An agent whose messages are Python. With a library, it saves and reuses its functions."""

    model: LanguageModel
    max_turns: int
    sandbox: Sandbox
    library: Library | None = None

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Trajectory:
        """Runs one episode, with as many of the retrieved skills as fit the context."""
        found = self.library.retrieve(memory, task) if self.library and memory is not None else []
        attempt = functools.partial(self.attempt, task, session, memory, options)
        return await drop_until_it_fits(found, attempt)

    async def attempt(
        self,
        task: Task,
        session: Session,
        memory: Memory | None,
        options: Options,
        skills: Sequence[Skill],
    ) -> Trajectory:
        """Runs one episode in which these skills are shown, and already defined."""
        shows_source = self.library is None or self.library.settings.show_source
        shown = [skill.source if shows_source else skill.signature for skill in skills]
        messages, trace = _opening(task, session, shown), Trace(shown=len(skills))
        loop = ToolLoop(self.model, self.max_turns)
        async with self.sandbox.interpreter(_recorded(session, trace)) as python:
            workbench = _Workbench(python, task, skills, trace)
            respond = functools.partial(_run_code, workbench)
            status = await loop.converse(task, messages, (), options, respond)
        if self.library and memory is not None:
            for skill in workbench.made.values():
                self.library.save(memory, skill)
                trace.saved.append(skill.id)
        answer = messages[-1].content if status == "answered" else ""
        return Trajectory((Conversation(tuple(messages)),), answer, status, notes=trace.as_notes())


async def _run_code(workbench: _Workbench, reply: Message) -> list[Message]:
    code = "".join(_FENCED.findall(reply.content)) or reply.content
    if code.strip(" \n.!").casefold() in (DONE, ""):
        return []
    result = await workbench.run(code)
    # Not a tool's message: endpoints refuse one that answers no call.
    return [Message("user", result.text or NO_OUTPUT, is_error=result.is_error)]


def _opening(task: Task, session: Session, skills: Sequence[str]) -> list[Message]:
    system = "\n".join(filter(None, [*map(signature, session.tools), session.instructions]))
    defined = ["Defined:", *skills, ""] if skills else []
    return [Message("system", system), Message("user", "\n".join([*defined, task.prompt]))]
