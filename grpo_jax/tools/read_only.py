"""Guesses from a tool's name and description whether it only reads. The verbs are English."""

import itertools
import re

_READ_VERBS = """
    browse calculate check compare compute count describe estimate fetch find get glob grep
    inspect list locate look lookup ls preview query read retrieve search show think view"""
_WRITE_VERBS = """
    acknowledge add append apply approve archive assign book buy cancel charge claim clear close
    commit consume create delete deploy disable drop edit enable escalate exchange exec execute
    grant increment insert invite issue kill lock mark merge modify move notify pay place pop post
    publish push put refund register remove rename replace reply reschedule reserve reset restart
    revoke run save schedule send set share start stop store submit transfer update upload upsert
    write"""
_READS, _WRITES = frozenset(_READ_VERBS.split()), frozenset(_WRITE_VERBS.split())
# "Check in" writes, and a tool that takes SQL or a command can do whatever it is given.
_MAY_WRITE = re.compile(r"\bchecks? (in|out)\b|\b(sql|shell|command)\b")


def looks_read_only(name: str, description: str = "") -> bool:
    """Returns whether the first verb of the name, or else the description's first word, reads.

    A second verb that writes, as in `get_or_create_user`, rules the tool out. So does a
    description that says that it writes, or a name and a description that say nothing either way.
    """
    named, told = _words(name), _words(description.split(". ")[0])
    if _MAY_WRITE.search(" ".join(named + told)):
        return False
    for words in (named, told):
        joined = (b for a, b in itertools.pairwise(words) if a in ("and", "or", "then"))
        if any(_stem(word) in _WRITES for word in joined):
            return False
    # Past the first sentence, "Marks it as read" is about this tool, but "Cancel it with" is not.
    later = (word for s in re.split(r"[.;]\s", description)[1:] for word in _words(s)[:1])
    if any(_stem(word) in _WRITES for word in (*told[:1], *set(later) - _WRITES)):
        return False
    verbs = [word for word in named if word in _READS or word in _WRITES]
    opening = [_stem(word) for word in told[:1]]
    # A description that opens with "Returns the" reads, and one with "Return some items" may not.
    return (verbs or opening or [""])[0] in _READS or (not verbs and told[:1] == ["returns"])


def _words(text: str) -> list[str]:
    """Returns the words in lower case, split also where camelCase joins them."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())


def _stem(word: str) -> str:
    """Returns a known verb without the ending of its third person, or else the word."""
    forms = (word, word.removesuffix("s"), word.removesuffix("es"), word.removesuffix("ies") + "y")
    return next((form for form in forms if form in _READS or form in _WRITES), word)
