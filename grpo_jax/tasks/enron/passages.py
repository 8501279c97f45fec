"""Compares texts by their keywords, to find a passage of a mail and to score an answer."""

import re

from grpo_jax.text import split_words

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z])")
_FUNCTION_WORDS = frozenset(
    split_words(
        "a about an and are as at be by did do does for from had has have he her him his how i in "
        "is it me my of on or our s she that the their they to was we were what when where which "
        "who why will with would you"
    )
)
_STEM_CHARS = 5  # Words that agree this far count as one: "arrives" and "arriving".


def keywords(text: str) -> list[str]:
    """Returns the distinct words of a text, in order and in lower case, without function words."""
    return [word for word in dict.fromkeys(split_words(text)) if word not in _FUNCTION_WORDS]


def sentences(text: str) -> list[str]:
    """Returns a text's sentences."""
    return _SENTENCE_END.split(text)


def keyword_f1(question: str, answer: str, gold: str) -> float:
    """Returns the F1 of an answer's keywords against `gold`'s. The question's own do not count."""
    asked, wanted = set(keywords(question)), set(keywords(gold))
    asked = asked if wanted - asked else set()
    wanted, given = wanted - asked, set(keywords(answer)) - asked
    return 2 * len(wanted & given) / max(len(wanted) + len(given), 1)


def from_best_passage(text: str, words: str, characters: int) -> str:
    """Returns `text` from the start of the passage that best fits `words`, on one line.

    A passage begins with a sentence, or within one that is too long to show. A word counts for
    more where it is rare in the text and early in the passage, since an answer tends to follow it.
    """
    pieces = [
        piece
        for sentence in sentences(" ".join(text.split()))
        for piece in re.findall(rf"\S.{{0,{characters // 2}}}\S*", sentence)
    ]
    wanted = _stems(words)
    held = [_stems(piece) & wanted for piece in pieces]
    rarity = {stem: sum(stem in stems for stems in held) ** -0.5 for stem in set().union(*held)}

    def fit(start: int) -> float:
        found, used = dict[str, float](), 0
        for i in range(start, len(pieces)):
            if used >= characters:
                break
            for stem in held[i]:
                found.setdefault(stem, rarity[stem] * (1 - used / characters))
            used += len(pieces[i]) + 1
        return sum(found[stem] for stem in sorted(found))

    if sum(len(piece) + 1 for piece in pieces) <= characters + 1:
        return " ".join(pieces)
    return " ".join(pieces[max(range(len(pieces)), key=fit) :])


def _stems(text: str) -> set[str]:
    return {word[:_STEM_CHARS] for word in keywords(text)}
