"""Skills: cutting them out of a model's code, storing them in a memory, and finding them again."""

import ast
import itertools
import re
import warnings
from dataclasses import dataclass

from grpo_jax import records, seeds
from grpo_jax.types import Entry, Hit, InputError, Memory, Task

PARTITION, KIND = "skills", "skill"
SCENARIO = "scenario"  # The key, in a task's context, of a label that its related tasks share.
# Each way of retrieval, with the lowest similarity that it accepts by default.
RETRIEVALS = {"scenario": 0.0, "ngram": 0.3, "embedding": 0.65}
_FORMAT_VERSION = 1
_ALL = 2**20
_NEAREST = 64  # Enough to get past the many versions that a group leaves for one task.


@dataclass(frozen=True)
class Skill:
    """A function that an agent wrote and ran."""

    name: str
    source: str  # With the imports and the functions that it needs.
    query: str = ""  # The task that it was written for.
    scenario: str = ""
    replaces: str = ""  # The id of the skill that it repairs.

    @property
    def id(self) -> str:
        """Returns an id that depends only on the skill's content."""
        return f"{seeds.derive(*vars(self).values()):016x}"


@dataclass(frozen=True)
class Library:
    """Saves skills in a memory, and retrieves them for a task.

    "scenario" retrieves the skills of the task's own scenario. "ngram" compares the tasks by the
    overlap of their word pairs, and "embedding" by cosine.
    """

    retrieval: str = "scenario"
    max_skills: int = 4
    min_similarity: float | None = None

    def __post_init__(self) -> None:
        if self.retrieval not in RETRIEVALS:
            choices = ", ".join(RETRIEVALS)
            raise InputError(f"sage.retrieval must be one of {choices}, not {self.retrieval!r}.")
        if self.max_skills < 1 or not 0 <= (self.min_similarity or 0) <= 1:
            raise InputError("sage.max_skills must be above 0, and sage.min_similarity at most 1.")

    def save(self, memory: Memory, skill: Skill) -> None:
        """Adds a skill to the memory."""
        payload = {"format_version": _FORMAT_VERSION, **vars(skill)}
        # It ran, but the agent cannot know whether it did the right thing.
        memory.add(Entry(PARTITION, KIND, payload.pop("query"), payload, 0.0, skill.id))

    def retrieve(self, memory: Memory, task: Task) -> list[Skill]:
        """Returns the nearest skills first, one for each name. A repair hides what it replaces."""
        least = RETRIEVALS[self.retrieval] if self.min_similarity is None else self.min_similarity
        k = _NEAREST if self.retrieval == "embedding" else _ALL
        scores = {}
        for hit in memory.search(PARTITION, KIND, task.prompt, k):
            skill = _read(hit.entry)
            if (score := self._score(task, skill, hit)) > 0 and score >= least:
                scores[skill] = score
        replaced = {skill.replaces for skill in scores}
        by_name: dict[str, Skill] = {}
        # Of one task's functions, the longest source is the one that calls the others.
        for skill in sorted(scores, key=lambda s: (-scores[s], -len(s.source), s.id)):
            if skill.id not in replaced:
                by_name.setdefault(skill.name, skill)
        return list(by_name.values())[: self.max_skills]

    def _score(self, task: Task, skill: Skill, hit: Hit) -> float:
        if self.retrieval == "scenario":
            return float(skill.scenario == task.context.get(SCENARIO))
        if self.retrieval == "ngram":
            ours, theirs = _bigrams(task.prompt), _bigrams(skill.query)
            return len(ours & theirs) / len(ours | theirs)
        return hit.similarity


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
