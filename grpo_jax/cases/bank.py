"""Cases in a memory."""

from dataclasses import dataclass, replace

from grpo_jax import records
from grpo_jax.agents.planner_prompts import Case, Subtask
from grpo_jax.text import clip
from grpo_jax.types import Entry, Hit, Memory

PARTITION = "memento"
KINDS = {True: "case", False: "failed_case"}
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Candidate:
    case: Case
    similarity: float  # Of its question to the one being asked.


def add(memory: Memory, case: Case) -> None:
    payload = {"format_version": _FORMAT_VERSION, "case": records.to_data(case)}
    kind, reward = KINDS[case.succeeded], float(case.succeeded)
    memory.add(Entry(PARTITION, kind, case.question, payload, reward))


def nearest(memory: Memory, question: str, count: int, with_failures: bool) -> list[Candidate]:
    """One case for each of the nearest other questions: a success, if there is one.

    The question's own earlier attempts are left out, since they would give its answer away.
    """
    hits: dict[str, Hit] = {}
    for succeeded in (False, True) if with_failures else (True,):
        hits |= _distinct(memory, KINDS[succeeded], question, count)
    best = sorted(hits.values(), key=lambda hit: -hit.similarity)[:count]
    return [Candidate(_read(hit.entry), hit.similarity) for hit in best]


def shortened(case: Case, characters: int) -> Case:
    """With each result cut: a planner needs to see what a step yields, not all of it."""
    plans = (tuple(Subtask(s.text, clip(s.result, characters)) for s in p) for p in case.plans)
    return replace(case, plans=tuple(plans))


def key(question: str) -> str:
    """The same for questions that differ only in case and spacing."""
    return " ".join(question.casefold().split())


def _distinct(memory: Memory, kind: str, question: str, count: int) -> dict[str, Hit]:
    wanted = count + 1
    while True:
        hits = memory.search(PARTITION, kind, question, wanted)
        distinct = {key(hit.entry.query): hit for hit in hits}
        distinct.pop(key(question), None)
        if len(distinct) >= count or len(hits) < wanted:
            return distinct
        wanted *= 4


def _read(entry: Entry) -> Case:
    with records.reading(f"The case {entry.id}", entry.payload, _FORMAT_VERSION) as stored:
        return records.from_data(Case, stored["case"])
