"""The roles that values and words have had, as features of a query's tokens."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from grpo_jax.reuse.likeness import EmbedWords, Likeness
from grpo_jax.reuse.programs import Program
from grpo_jax.reuse.queries import Query, Span
from grpo_jax.reuse.wording import is_negation

_LONGEST_VALUE = 12  # Tokens.
WORDING = "O"
_NEW_WHEN_SETTLED = 0.05  # The share of a role's values that were seen only once.


def _role(label: str) -> str:
    """The argument's own name: what one tool has learned about a `city` helps another."""
    return label.partition(".")[2]


class Vocabulary:
    """Which values and words have stood in which roles, counted by query."""

    def __init__(self, programs: Sequence[Program], embed: EmbedWords) -> None:
        self.values: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        self.words: dict[str, Counter[str]] = defaultdict(Counter)
        self._counted = {program.query.text: program for program in programs}
        for program in self._counted.values():
            values, words = _roles(program)
            for value, role in values:
                self.values[value][role] += 1
            for word, role in words:
                self.words[word][role] += 1
        uses, singles = Counter[str](), Counter[str]()
        for counts in self.values.values():
            uses.update(counts)
            singles.update(role for role, count in counts.items() if count == 1)
        self._settled = {role for role in uses if singles[role] < _NEW_WHEN_SETTLED * uses[role]}
        self._likeness = Likeness(self.words, embed)

    def features(self, query: Query, leave_out: bool = False) -> list[list[str]]:
        """In training a query is left out of the counts, as a new one will be."""
        own_values, own_words = _roles(self._counted[query.text]) if leave_out else ((), ())
        tokens, size = query.folded, len(query.folded)
        roles = [
            [r for r, n in self.words.get(token, {}).items() if n > ((token, r) in own_words)]
            for token in tokens
        ]
        word = ["^", "^", *(t if r else "?" for t, r in zip(tokens, roles, strict=True)), "$", "$"]
        look = ["^", *map(look_of, query.tokens), "$"]
        listed: list[list[str]] = [[] for _ in tokens]
        for (start, end, role), is_longest in self._matches(query, own_values).items():
            mark = f"{role} {is_longest}"
            listed[start].append(f"begins {mark} {end - start > 1}")
            for inside in range(start + 1, end):
                listed[inside].append(f"continues {mark}")
        likeness = self._likeness.features(tokens)
        rows, quotes, last_wording = [], 0, "^"
        for i, token in enumerate(tokens):
            a, b, here, d, e = word[i : i + 5]
            quotes += token in '"\u201c\u201d'
            row = ["bias", f"w {here}", f"-1 {b}", f"+1 {d}", f"-2 {a}", f"+2 {e}"]
            row += [f"-1w {b} {here}", f"w+1 {here} {d}", f"-2-1 {a} {b}", f"+1+2 {d} {e}"]
            row += [f"look {look[i + 1]}", f"looks {' '.join(look[i : i + 3])}"]
            row += [f"-1look {b} {look[i + 1]}", f"-look {look[i]}", f"+look {look[i + 2]}"]
            row += [f"end {token[-3:]}", f"start {token[:3]}", f"quoted {quotes % 2}"]
            row += [f"after {last_wording}", *listed[i], *likeness[i]]
            row += [f"role {role}" for role in roles[i]] if len(roles[i]) <= 4 else []
            row += [f"next {mark}" for mark in listed[i + 1]] if i + 1 < size else []
            if WORDING in roles[i] and 2 * self.words[token][WORDING] > self.words[token].total():
                last_wording = token
                row.append("usually wording")
            rows.append(row)
        return rows

    def _matches(self, query: Query, left_out: Collection[Any]) -> dict[Span, bool]:
        """Where the query holds a known value, and whether no longer one covers it."""
        tokens = query.folded
        found = [
            Span(start, end, role)
            for start in range(len(tokens))
            for end in range(start + 1, min(start + _LONGEST_VALUE, len(tokens)) + 1)
            for role, count in self.values.get(tokens[start:end], {}).items()
            if count > ((tokens[start:end], role) in left_out)
        ]
        return {
            a: not any(b.start <= a.start and a.end <= b.end and a[:2] != b[:2] for b in found)
            for a in found
        }

    def may_hide_a_constraint(self, query: Query, span: Span) -> bool:
        """For a new value: it holds a negation, or adds words to one of a settled set of values."""
        value, role = query.value(span), _role(span.label)
        if value in self.values or query.tokens[span.start - 1 : span.start] == ('"',):
            return False
        tokens = query.tokens[span.start : span.end]  # In a title, "Not" has a capital.
        if any(map(is_negation, tokens, ("", *tokens))):
            return True
        cuts = (part for i in range(1, len(value)) for part in (value[:i], value[i:]))
        return role in self._settled and any(role in self.values.get(part, ()) for part in cuts)

    def role_share(self, query: Query, span: Span) -> float:
        """How often the value has had this role, or else its words have. A half if never seen."""
        counted = [self.values.get(query.value(span))]
        counted = counted if counted[0] else [self.words.get(word) for word in query.value(span)]
        shares = [(c[_role(span.label)] + 0.5) / (c.total() + 1) if c else 0.5 for c in counted]
        return sum(shares) / len(shares)

    def wording_share(self, word: str) -> float:
        counts = self.words.get(word)
        return counts[WORDING] / (1 + counts.total()) if counts else 0.0


def _roles(program: Program) -> tuple[set[tuple[tuple[str, ...], str]], set[tuple[str, str]]]:
    query = program.query
    roles = [WORDING] * len(query.folded)
    for span in program.spans:
        roles[span.start : span.end] = [_role(span.label)] * (span.end - span.start)
    values = {(query.value(span), _role(span.label)) for span in program.spans}
    return values, set(zip(query.folded, roles, strict=True))


@functools.lru_cache(65_536)
def look_of(token: str) -> str:
    """ "McKay" -> "AaAa", "2024" -> "0000"."""
    signs = "".join("A" if c.isupper() else "a" if c.isalpha() else c for c in token)
    return re.sub(r"\d", "0", re.sub(r"(a)a+|(AA)A+", r"\1\2", signs))[:6]
