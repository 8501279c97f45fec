"""Describes a query's tokens to the taggers, by what is known of them from the stored queries.

A token's features are its neighbours and case, the roles that it and the known values around it
have had, and the roles that its embedding suggests. A role is an argument's name, such as `city`.
"""

import array
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from grpo_jax.reuse.adapter.linear import hashed
from grpo_jax.reuse.adapter.tracing import Program
from grpo_jax.reuse.adapter.wording import Embed, is_negation
from grpo_jax.reuse.priority import paced
from grpo_jax.reuse.steps import Query, Span

_RIDGE = 0.5
_LEVELS = (0.15, 0.3, 0.5)  # A role is one feature for each level that its share exceeds.

_MAX_VALUE_TOKENS = 12
WORDING = "O"  # The tag, and the role, of a token outside every value.
# A role has a closed set of values if under this share of its uses are values seen only once.
_MAX_NEW_SHARE = 0.05

WordVectors = Float[np.ndarray, "words d"]


class TokenFeatures(NamedTuple):
    """Holds the hashed features of each token of a query, for the CRF and for the network."""

    crf: list[Sequence[int]]
    network: list[Sequence[int]]


class _WordSimilarity:
    """Guesses a word's role from its embedding: "Gabon" is like the countries already seen.

    It is a ridge regression from a word's vector to the share of each role among its uses.
    """

    def __init__(self, words: Mapping[str, Counter[str]], embed: Embed) -> None:
        self._embed = embed
        self._roles = sorted({role for counts in words.values() for role in counts})
        self._known: dict[str, list[str]] = {}
        if not words:
            return
        columns = {role: column for column, role in enumerate(self._roles)}
        shares = np.zeros((len(words), len(self._roles)), np.float32)
        for row, counts in paced(zip(shares, words.values(), strict=True)):
            for role, count in counts.items():
                row[columns[role]] = count / counts.total()
        vectors = embed(list(words))
        solved = vectors @ np.linalg.inv(
            vectors.T @ vectors + _RIDGE * np.eye(vectors.shape[1], dtype=np.float32)
        )
        self._weights = solved.T @ shares
        # Known words get leave-one-out predictions, so that they look as new words will.
        leverage = (solved * vectors).sum(1, keepdims=True)
        guesses = (vectors @ self._weights - leverage * shares) / (1 - leverage)
        self._known = dict(zip(words, map(self._describe, paced(guesses)), strict=True))

    def features(self, words: Sequence[str], vectors: WordVectors | None) -> list[list[str]]:
        """Returns, for each word, CRF features that name its likely roles."""
        rows = [i for i, word in enumerate(words) if word not in self._known] if self._known else []
        new, found = [words[i] for i in rows], {}
        if new:
            guesses = (self._embed(new) if vectors is None else vectors[rows]) @ self._weights
            found = dict(zip(new, map(self._describe, guesses), strict=True))
        return [self._known.get(word) or found.get(word, []) for word in words]

    def _describe(self, shares: Float[np.ndarray, " roles"]) -> list[str]:
        likely = np.flatnonzero(shares > _LEVELS[0])
        return [
            f"like {self._roles[i]} {level}"
            for i in likely
            for level in _LEVELS
            if shares[i] > level
        ]


def role_of(label: str) -> str:
    """Returns an argument's name without its tool, so all tools share what is known of `city`."""
    return label.partition(".")[2]


class Vocabulary:
    """Counts the roles that values and words have had in the stored queries.

    Attributes:
      values: for each value, as lower-case tokens, the number of queries in which it had each role.
      words: the same for single tokens.
    """

    def __init__(self, programs: Sequence[Program], embed: Embed) -> None:
        self.values: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        self.words: dict[str, Counter[str]] = defaultdict(Counter)
        self._counted = {p.query.text: (p.query, p.spans) for p in programs}
        for query, spans in paced(self._counted.values()):
            values, words = _roles(query, spans)
            for value, role in values:
                self.values[value][role] += 1
            for word, role in words:
                self.words[word][role] += 1
        uses, singles = Counter[str](), Counter[str]()
        for counts in self.values.values():
            uses.update(counts)
            singles.update(role for role, count in counts.items() if count == 1)
        self._closed_roles = {role for role in uses if singles[role] < _MAX_NEW_SHARE * uses[role]}
        self._word_similarity = _WordSimilarity(self.words, embed)

    def features(
        self, query: Query, leave_out: bool = False, vectors: WordVectors | None = None
    ) -> TokenFeatures:
        """Returns the features of each token of the query.

        Training sets `leave_out`, which takes the query itself out of the counts. It then looks as
        a new query will. `vectors` are those of its tokens, if they have been embedded.
        """
        own_values, own_words = _roles(*self._counted[query.text]) if leave_out else ((), ())
        tokens, size = query.folded, len(query.folded)
        roles = [
            {
                role: count
                for role, n in self.words.get(token, {}).items()
                if (count := n - ((token, role) in own_words))
            }
            for token in tokens
        ]
        is_wording = [2 * found.get(WORDING, 0) > sum(found.values()) for found in roles]
        word = ["^", "^", *(t if r else "?" for t, r in zip(tokens, roles, strict=True)), "$", "$"]
        look = ["^", *map(word_shape, query.tokens), "$"]
        listed: list[list[str]] = [[] for _ in tokens]
        matches = self._matches(query, own_values)
        for (start, end, role), is_longest in sorted(matches.items(), key=lambda m: not m[1]):
            mark = f"{role} {is_longest}"
            listed[start].append(f"begins {mark} {end - start > 1}")
            for inside in range(start + 1, end):
                listed[inside].append(f"continues {mark}")
        next_wording = ["$"] * size
        for i in reversed(range(size - 1)):
            next_wording[i] = tokens[i + 1] if is_wording[i + 1] else next_wording[i + 1]
        word_similarity = self._word_similarity.features(tokens, vectors)
        found, quotes, last_wording = TokenFeatures([], []), 0, "^"
        for i, token in enumerate(tokens):
            a, b, here, d, e = word[i : i + 5]
            quotes += token in '"\u201c\u201d'
            both = [f"look {look[i + 1]}", f"quoted {quotes % 2}", f"wording {is_wording[i]}"]
            both += [f"uses {min(sum(roles[i].values()), 7).bit_length()}", *listed[i]]
            both += [f"role {role}" for role in roles[i]] if len(roles[i]) <= 4 else []
            row = [f"w {here}", f"-1 {b}", f"+1 {d}", f"-2 {a}", f"+2 {e}"]
            row += [f"-1w {b} {here}", f"w+1 {here} {d}", f"-2-1 {a} {b}", f"+1+2 {d} {e}"]
            row += [f"looks {' '.join(look[i : i + 3])}", f"-1look {b} {look[i + 1]}"]
            row += [f"-look {look[i]}", f"+look {look[i + 2]}"]
            row += [f"end {token[-3:]}", f"start {token[:3]}", *word_similarity[i]]
            row += [f"after {last_wording}", f"before {next_wording[i]}"]
            row += [f"next {mark}" for mark in listed[i + 1]] if i + 1 < size else []
            last_wording = token if is_wording[i] else last_wording
            found.crf.append(ids := array.array("I", hashed(both + row)))
            found.network.append(ids[: len(both)])
        return found

    def _matches(self, query: Query, left_out: Collection[Any]) -> dict[Span, bool]:
        """Returns each span that holds a known value, and whether no longer one covers it."""
        tokens = query.folded
        found = [
            Span(start, end, role)
            for start in range(len(tokens))
            for end in range(start + 1, min(start + _MAX_VALUE_TOKENS, len(tokens)) + 1)
            for role, count in self.values.get(tokens[start:end], {}).items()
            if count > ((tokens[start:end], role) in left_out)
        ]
        return {
            a: not any(b.start <= a.start and a.end <= b.end and a[:2] != b[:2] for b in found)
            for a in found
        }

    def may_hide_a_constraint(self, query: Query, span: Span) -> bool:
        """Returns whether a new value may be more than a value.

        That is so if it holds a negation, or adds words to a value from a closed set, as in "camera
        upstairs". A value in quotes is taken as it is.
        """
        value, role = query.value(span), role_of(span.label)
        before = query.tokens[: span.start]
        if value in self.values or (before[-1:] == ('"',) and before.count('"') % 2):
            return False
        # In a title, "Not" has one capital.
        tokens = [t.lower() if t.isupper() else t for t in query.tokens[span.start : span.end]]
        if any(map(is_negation, tokens, ("", *tokens))):
            return True
        cuts = (part for i in range(1, len(value)) for part in (value[:i], value[i:]))
        return role in self._closed_roles and any(
            role in self.values.get(part, ()) for part in cuts
        )

    def role_share(self, query: Query, span: Span) -> float:
        """Returns the smoothed share of a value's uses in which it had the span's role.

        For a new value it is the mean over its words, and an unseen word counts as a half.
        """
        counted = [self.values.get(query.value(span))]
        counted = counted if counted[0] else [self.words.get(word) for word in query.value(span)]
        shares = [(c[role_of(span.label)] + 0.5) / (c.total() + 1) if c else 0.5 for c in counted]
        return sum(shares) / len(shares)

    def wording_share(self, word: str) -> float:
        """Returns the smoothed share of a word's uses that were outside any value."""
        counts = self.words.get(word)
        return counts[WORDING] / (1 + counts.total()) if counts else 0.0


def _roles(
    query: Query, spans: Sequence[Span]
) -> tuple[set[tuple[tuple[str, ...], str]], set[tuple[str, str]]]:
    """Returns the (value, role) pairs and the (word, role) pairs of a query with these spans."""
    roles = [WORDING] * len(query.folded)
    for span in spans:
        roles[span.start : span.end] = [role_of(span.label)] * (span.end - span.start)
    values = {(query.value(span), role_of(span.label)) for span in spans}
    return values, set(zip(query.folded, roles, strict=True))


@functools.lru_cache(65_536)
def word_shape(token: str) -> str:
    """Returns the shape of a token: "AaAa" for "McKay", and "0000" for "2024"."""
    signs = "".join("A" if c.isupper() else "a" if c.isalpha() else c for c in token)
    return re.sub(r"\d", "0", re.sub(r"(a)a+|(AA)A+", r"\1\2", signs))[:6]
