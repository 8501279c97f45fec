"""Learns from many programs what no single episode shows about their values.

That is the `ValueRules` by which `tracing` finds a value's source, and the `Spelling` by which a
value from a query is written.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from grpo_jax.reuse.adapter.templates import learn_rewording
from grpo_jax.reuse.adapter.tracing import MAX_CUE_TOKENS, Program, ValueRules
from grpo_jax.reuse.priority import paced
from grpo_jax.reuse.steps import is_hole

_MIN_WITH_CUE = 3
_CUE_PRECISION = 0.9
_CUE_BY_CHANCE = 0.01
_CASES: tuple[Callable[[str], str], ...] = (str, str.lower, str.title, str.upper)

_Phrase = tuple[str, ...]


def retrace(programs: Sequence[Program]) -> tuple[ValueRules, list[Program]]:
    """Learns `ValueRules` from programs that were traced one at a time.

    Returns the rules, and the programs traced again wherever the rules could change them.
    """
    rewording = learn_rewording(program.episode for program in programs)
    sources = Counter(source for program in paced(programs) for source in set(program.sources))
    value_rules = ValueRules(rewording, _learn_cues(programs), sources)

    def may_change(program: Program) -> bool:
        cued = any(value in value_rules.cues for value in program.untraced)
        return cued or bool(rewording.fillers) or bool(program.episode.steps)

    traced = [Program(p.episode, value_rules) if may_change(p) else p for p in paced(programs)]
    return value_rules, traced


def _learn_cues(programs: Sequence[Program]) -> dict[tuple[str, str], frozenset[_Phrase]]:
    """Returns, for each constant, the shortest phrases that it nearly always follows.

    A phrase is no cue if the constant is so common that it could have followed by chance.
    """
    counts = Counter(value for program in programs for value in set(program.untraced))
    frequent = {value for value, count in counts.items() if count >= _MIN_WITH_CUE}
    cues = {}
    for tool in {tool for program in programs for tool in program.called}:
        if not (values := {value for value in frequent if value[0].startswith(f"{tool}.")}):
            continue
        callers = [program for program in programs if tool in program.called]
        seen = Counter[_Phrase]()
        together: dict[tuple[str, str], Counter[_Phrase]] = defaultdict(Counter)
        for program in paced(callers):
            phrases = set(_phrases(program))
            seen.update(phrases)
            for value in values.intersection(program.untraced):
                together[value].update(phrases)
        for value, found in together.items():
            fitting = {
                phrase
                for phrase, n in found.items()
                if n >= max(_MIN_WITH_CUE, _CUE_PRECISION * seen[phrase])
                and (counts[value] / len(callers)) ** n < _CUE_BY_CHANCE
            }
            if shortest := {p for p in fitting if p[1:] not in fitting and p[:-1] not in fitting}:
                cues[value] = frozenset(shortest)
    return cues


def _phrases(program: Program) -> Iterator[_Phrase]:
    pattern = program.query.pattern(program.spans)
    for start in range(len(pattern)):
        for end in range(start + 1, min(start + MAX_CUE_TOKENS, len(pattern)) + 1):
            if is_hole(pattern[end - 1]):
                break
            yield pattern[start:end]


class Spelling:
    """Learns how values from the query are written in each target: their case, and exceptions."""

    def __init__(self, programs: Sequence[Program]) -> None:
        examples = defaultdict(list)
        for program in paced(programs):
            for target, said, written in program.spellings:
                examples[target].append((said, written))
        self._cases: dict[str, Callable[[str], str]] = {}
        self._exceptions: dict[tuple[str, str], str] = {}
        for target, pairs in examples.items():
            fits = [sum(case(said) == written for said, written in pairs) for case in _CASES]
            case = _CASES[fits.index(max(fits))]
            copied = sum(said.casefold() == written.casefold() for said, written in pairs)
            # If most values are translated ("May" to "05"), copying a new one would be wrong.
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
        """Returns the query's text `said` as `target` takes it, or None if that is unknown."""
        if (target, said.casefold()) in self._exceptions:
            return self._exceptions[target, said.casefold()]
        if target in self._cases:
            return self._cases[target](said)
        return said if said.isdecimal() and not said.startswith("0") else None
