"""Learns how a model turns a query's words into values."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from grpo_jax.reuse.programs import Program
from grpo_jax.reuse.queries import is_hole
from grpo_jax.reuse.rewording import learn_rewording
from grpo_jax.reuse.tracing import LONGEST_CUE, Habits

_FEWEST_WITH_CUE = 3
_CUE_PRECISION = 0.9
_CUE_BY_CHANCE = 0.01
_CASES: tuple[Callable[[str], str], ...] = (str, str.lower, str.title, str.upper)

_Phrase = tuple[str, ...]


def retrace(programs: Sequence[Program]) -> tuple[Habits, list[Program]]:
    """Learns from programs that were traced one by one, and traces them again where it matters."""
    rewording = learn_rewording(program.episode for program in programs)
    sources = Counter(source for program in programs for source in set(program.sources))
    habits = Habits(rewording, _learn_cues(programs), sources)

    def may_change(program: Program) -> bool:
        cued = any(value in habits.cues for value in program.untraced)
        return cued or bool(rewording.fillers) or bool(program.episode.steps)

    return habits, [Program(p.episode, habits) if may_change(p) else p for p in programs]


def _learn_cues(programs: Sequence[Program]) -> dict[tuple[str, str], frozenset[_Phrase]]:
    """A phrase is a cue for a value if the value nearly always follows it, and not by chance."""
    counts = Counter(value for program in programs for value in set(program.untraced))
    frequent = {value for value, count in counts.items() if count >= _FEWEST_WITH_CUE}
    cues = {}
    for tool in {tool for program in programs for tool in program.called}:
        if not (values := {value for value in frequent if value[0].startswith(f"{tool}.")}):
            continue
        callers = [program for program in programs if tool in program.called]
        seen = Counter[_Phrase]()
        together: dict[tuple[str, str], Counter[_Phrase]] = defaultdict(Counter)
        for program in callers:
            phrases = set(_phrases(program))
            seen.update(phrases)
            for value in values.intersection(program.untraced):
                together[value].update(phrases)
        for value, found in together.items():
            fitting = {
                phrase
                for phrase, n in found.items()
                if n >= max(_FEWEST_WITH_CUE, _CUE_PRECISION * seen[phrase])
                and (counts[value] / len(callers)) ** n < _CUE_BY_CHANCE
            }
            if shortest := {p for p in fitting if p[1:] not in fitting and p[:-1] not in fitting}:
                cues[value] = frozenset(shortest)
    return cues


def _phrases(program: Program) -> Iterator[_Phrase]:
    pattern = program.query.pattern(program.spans)
    for start in range(len(pattern)):
        for end in range(start + 1, min(start + LONGEST_CUE, len(pattern)) + 1):
            if is_hole(pattern[end - 1]):
                break
            yield pattern[start:end]


class Spelling:
    """For each target, the case that its values take, and the values that are written otherwise."""

    def __init__(self, programs: Sequence[Program]) -> None:
        examples = defaultdict(list)
        for program in programs:
            for target, said, written in program.spellings:
                examples[target].append((said, written))
        self._cases: dict[str, Callable[[str], str]] = {}
        self._exceptions: dict[tuple[str, str], str] = {}
        for target, pairs in examples.items():
            fits = [sum(case(said) == written for said, written in pairs) for case in _CASES]
            case = _CASES[fits.index(max(fits))]
            copied = sum(said.casefold() == written.casefold() for said, written in pairs)
            # Where most values are translated, one that was never seen cannot be copied.
            if 2 * copied > len(pairs):
                self._cases[target] = case
            ways: dict[str, Counter[str | None]] = defaultdict(Counter)
            for said, written in pairs:
                is_regular = target in self._cases and case(said) == written
                ways[said.casefold()][None if is_regular else written] += 1
            for said, counts in ways.items():
                if (usual := counts.most_common(1)[0][0]) is not None:
                    self._exceptions[target, said] = usual

    def write(self, target: str, said: str) -> str | None:
        if (target, said.casefold()) in self._exceptions:
            return self._exceptions[target, said.casefold()]
        if target in self._cases:
            return self._cases[target](said)
        return said if said.isdecimal() and not said.startswith("0") else None
