"""How close a short answer is to the right one, by the rules of SQuAD and HotpotQA."""

import string
from collections import Counter

_ARTICLES = ("a", "an", "the")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ALL_OR_NOTHING = (["yes"], ["no"], ["noanswer"])


def words(text: str) -> list[str]:
    """In lower case, without punctuation or articles. A lone "A" stays: it may name a choice."""
    found = text.lower().translate(_NO_PUNCTUATION).split()
    return [word for word in found if word not in _ARTICLES] or found


def exact_match(answer: str, gold: str) -> bool:
    return bool(answer.strip()) and words(answer) == words(gold)


def f1(answer: str, gold: str) -> float:
    """The harmonic mean of precision and recall over words. Yes and no earn no part credit."""
    given, wanted = words(answer), words(gold)
    if given == wanted or given in _ALL_OR_NOTHING or wanted in _ALL_OR_NOTHING:
        return float(exact_match(answer, gold))
    shared = (Counter(given) & Counter(wanted)).total()
    return 2 * shared / (len(given) + len(wanted))


def mentions(text: str, answer: str) -> bool:
    return f" {' '.join(words(answer))} " in f" {' '.join(words(text))} "
