"""Guesses the next tokens of a sequence with no model, for speculative decoding.

Agents copy ids and values from their context, and replies repeat one another within a group and
from step to step. So the guess is what followed the last few tokens before, either in the sequence
itself or in any reply. A guess only decides which positions a pass computes, never what is drawn.

Sequences are strings here, with one character for each token, since those are fast to search.
"""

import collections
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

_REPLY_ORDERS = (12, 5, 2)  # How many tokens are looked up among the replies.
_CONTEXT_ORDERS = (4, 2, 1)  # How many are looked up in the sequence itself.
_MAX_STREAK = 3
_MAX_ENTRIES = 200_000
_MIN_CHANCE = 0.15  # A draft ends where it is less likely than this to be kept so far.
_DECAY = 0.995  # Hit rates follow the policy as it learns.

# Where a guess was found, after how many tokens, and how many times in a row it has come there.
_Kind = tuple[str, int, int]


class Guess(NamedTuple):
    """Holds one token of a draft."""

    token: int
    chance: float  # The estimated probability that the draft is right up to and including it.
    kind: _Kind


def as_text(tokens: Iterable[int]) -> str:
    """Returns the tokens in the form that the drafter reads."""
    return "".join(map(chr, tokens))


class Drafter:
    """Proposes drafts, and learns from what is sampled how often each kind of guess is right."""

    def __init__(self, stop_ids: Collection[int]) -> None:
        self._stop_ids = stop_ids
        self._next: dict[str, tuple[str, int]] = {}  # n-gram -> what last followed, and its streak
        self._older: dict[str, tuple[str, int]] = {}  # The table before it was last full.
        self._hits_and_tries: dict[_Kind, tuple[float, float]] = collections.defaultdict(
            lambda: (0.5, 2.0)
        )

    def propose(self, text: str, limit: int) -> list[Guess]:
        """Returns up to `limit` guesses at what follows. The last may be too unlikely to try."""
        draft: list[Guess] = []
        chance = 1.0
        while len(draft) < limit and chance >= _MIN_CHANCE:
            found = max(self._candidates(text), key=lambda c: self._rate(c[1]), default=None)
            if found is None or ord(found[0]) in self._stop_ids:
                break
            chance *= self._rate(found[1])
            draft.append(Guess(ord(found[0]), chance, found[1]))
            text += found[0]
        return draft

    def learn(self, text: str, draft: Sequence[Guess], sampled: Sequence[int]) -> str:
        """Scores a draft, tried or not, against what followed `text`. Returns the longer text."""
        for guess, token in zip(draft, sampled, strict=False):
            hits, tries = self._hits_and_tries[guess.kind]
            self._hits_and_tries[guess.kind] = (
                hits * _DECAY + (guess.token == token),
                tries * _DECAY + 1,
            )
            if guess.token != token:
                break
        if len(self._next) > _MAX_ENTRIES:
            self._older, self._next = self._next, {}
        for character in as_text(sampled):
            for order in _REPLY_ORDERS:
                ngram = text[-order:]
                before, streak = self._next.get(ngram, ("", 0))
                self._next[ngram] = character, streak + 1 if before == character else 1
            text += character
        return text

    def _candidates(self, text: str) -> Iterator[tuple[str, _Kind]]:
        """Yields what followed the longest known end of `text`, in replies and in `text` itself."""
        for order in _REPLY_ORDERS:
            if found := self._next.get(text[-order:]) or self._older.get(text[-order:]):
                yield found[0], ("replies", order, min(found[1], _MAX_STREAK))
                break
        for order in _CONTEXT_ORDERS:
            if len(text) > order and (at := text.rfind(text[-order:], 0, -1)) >= 0:
                yield text[at + order], ("context", order, 1)
                break

    def _rate(self, kind: _Kind) -> float:
        hits, tries = self._hits_and_tries[kind]
        return hits / tries
