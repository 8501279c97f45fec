"""The ways in which a model rewords its arguments to no effect, learned from tool results."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from grpo_jax.reuse.steps import Call, Episode, Path, Result, Turn, as_text, turn_key, words
from grpo_jax.reuse.templates import is_code

_WITNESSES = 3  # Distinct results on which a difference must have had no effect.
_TOLERANCE = 0.15  # How much more often than a repeated call a reworded one may change its result.

_Term = tuple[str, str]  # An argument, as `tool.argument`, and a word in it.


def argument_name(tool: str, path: Path) -> str:
    return ".".join([tool, *map(str, path)])


@dataclass(frozen=True)
class Rewording:
    """For each argument that is compared loosely, the words that do not count in it.

    Nor do its case, its punctuation and the order of its words. Any other argument must be exact.
    """

    fillers: Mapping[str, frozenset[str]] = field(default_factory=dict)

    def same(self, a: Turn, b: Turn) -> bool:
        if isinstance(a, str) or isinstance(b, str):
            return turn_key(a) == turn_key(b)
        return Counter(map(self.key, a)) == Counter(map(self.key, b))

    def key(self, call: Call) -> tuple[Any, ...]:
        parts = []
        for path, value in call.leaves.items():
            name = argument_name(call.name, path)
            if name not in self.fillers:
                parts.append((name, repr(value)))
            elif kept := sorted(set(_words(value)) - self.fillers[name]):
                parts.append((name, repr(kept)))
        return call.name, *sorted(parts)


def learn_rewording(episodes: Iterable[Episode]) -> Rewording:
    """A difference is harmless if calls with and without it keep getting the same result."""
    exchanges = [
        (call, result)
        for episode in episodes
        for step in episode.steps
        for call, result in zip(step.calls, step.results, strict=True)
        if not result.is_error
    ]
    by_result: dict[tuple[str, Result], dict[Any, Call]] = defaultdict(dict)
    for call, result in exchanges:
        by_result[call.name, result][call.key] = call
    witnesses, shared = Counter[_Term](), Counter[_Term]()
    for calls in (list(group.values()) for group in by_result.values()):
        terms = list(map(_terms, calls))
        # With no word in common, it is a result like "ok", which tells no calls apart.
        if len(calls) > 1 and (common := set.intersection(*terms)) and not _holds_code(calls):
            witnesses.update(set.union(*terms) - common)
            witnesses.update((name, "") for name in _differing(calls))
            shared.update(common)
    candidates = {term for term, n in witnesses.items() if n >= _WITNESSES + shared[term] / 2}
    if not candidates:
        return Rewording()
    harmless = _without_effect(candidates, exchanges)
    loose = {name for name, word in harmless if not word}
    return Rewording({name: frozenset(w for n, w in harmless if n == name) for name in loose})


def _without_effect(candidates: set[_Term], exchanges: list[tuple[Call, Result]]) -> set[_Term]:
    """Drops those that do sometimes change a result, such as a filter that seldom bites."""
    by_rest = defaultdict(list)
    for call, result in exchanges:
        by_rest[call.name, frozenset(_terms(call) - candidates)].append((call, result))
    pairs, changed = Counter[Any](), Counter[Any]()
    for group in by_rest.values():
        for (a, first), (b, second) in itertools.pairwise(group):
            terms = _terms(a) ^ _terms(b)
            respelt = {(name, "") for name in _differing([a, b])} if not terms else set()
            for difference in terms | respelt or {(a.name, "")}:
                pairs[difference] += 1
                changed[difference] += first != second

    def is_harmless(term: _Term) -> bool:
        tool = (term[0].partition(".")[0], "")
        by_itself = changed[tool] / max(pairs[tool], 1)  # The data changes too.
        return changed[term] <= (by_itself + _TOLERANCE) * pairs[term]

    return set(filter(is_harmless, candidates))


def _words(value: Any) -> tuple[str, ...]:
    return words(as_text(value))


def _terms(call: Call) -> set[_Term]:
    named = ((argument_name(call.name, path), value) for path, value in call.leaves.items())
    return {(name, word) for name, value in named for word in _words(value)}


def _differing(calls: list[Call]) -> set[str]:
    paths = {path for call in calls for path in call.leaves}
    differing = (p for p in paths if len({repr(call.leaves.get(p)) for call in calls}) > 1)
    return {argument_name(calls[0].name, path) for path in differing}


def _holds_code(calls: list[Call]) -> bool:
    """Two programs that agree on some inputs are not thereby the same."""
    return any(isinstance(v, str) and is_code(v) for call in calls for v in call.leaves.values())
