"""Lists the reads that a conversation's state allows, and describes each one to the policy.

`Sources` counts where each tool's arguments have come from. `State` walks through a sketch, and at
any turn gives the candidates: a tool, with a value from such a source for each argument. Their
features are local: who spoke last, which values are new, which listed ids are still unread.
"""

import collections
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from grpo_jax.records import from_data
from grpo_jax.reuse.lookups.sketch import (
    BY_MODEL,
    BY_USER,
    PARTLY_BY_USER,
    Fact,
    Read,
    Signature,
    Sketch,
    SketchStep,
)
from grpo_jax.reuse.lookups.values import hashed

_MIN_CONVERSATIONS = 3  # A source counts once an argument has come from it in this many.
_MIN_PRECISION = 0.02
_CLEARLY_GIVEN = 0.3
_BACK_OFF = 2  # A specific source starts with this many observations of its general one.
_MAX_CANDIDATES = 24
_MAX_CHOICES = 48  # Of values for one argument.
_MAX_ANCHORS = 8
_MAX_COMBINATIONS = 4  # For one anchor.
_MAX_CUES = 8

NUM_NUMBERS, MAX_TRAITS, FIRST_HINT = 24, 28, 16

Slot = tuple[Signature, int]  # One argument of a signature.


class Copies(NamedTuple):
    """Holds what one conversation shows of where arguments come from.

    Attributes:
      offered: a source for each value that stood there.
      copied: an argument and a source for each value that went from the one to the other.
      general: the same for the most general sources alone, and each pair once.
    """

    offered: list[int]
    copied: list[tuple[Slot, int]]
    general: set[tuple[Slot, int]]


def count_copies(sketch: Sketch) -> Copies:
    """Returns the sources of a conversation's values, and those that its reads drew on."""
    sources_of = collections.defaultdict[int, set[tuple[int, ...]]](set)
    copies, general = set[tuple[Slot, int, int]](), set[tuple[Slot, int]]()
    for step in sketch.steps:
        for fact in step.facts:
            sources_of[fact.value].add(fact.sources)
        for read in step.reads:
            for i, value in enumerate(read.values):
                for sources in sources_of[value]:
                    copies.update(((read.signature, i), source, value) for source in sources)
                    general.add(((read.signature, i), sources[0]))
    offered = [source for found in sources_of.values() for source in set().union(*found)]
    return Copies(offered, [(slot, source) for slot, source, _ in sorted(copies)], general)


class Sources:
    """Estimates how often a value from each source becomes each argument.

    Args:
      offered: how many values each source has had.
      copied: for each argument, how many values of each source it was given.
    """

    def __init__(self, offered: Mapping[int, int], copied: Mapping[Slot, Mapping[int, int]]):
        self._offered, self._copied = offered, copied
        self._slots_of = collections.defaultdict[int, list[Slot]](list)
        for slot, counts in copied.items():
            for source in counts:
                self._slots_of[source].append(slot)

    @classmethod
    def of(cls, counts: Iterable[Copies]) -> "Sources":
        """Returns the sum of these conversations' counts."""
        offered = collections.Counter[int]()
        copied = collections.defaultdict[Slot, collections.Counter[int]](collections.Counter)
        conversations = collections.Counter[tuple[Slot, int]]()
        for count in counts:
            offered.update(count.offered)
            conversations.update(count.general)
            for slot, source in count.copied:
                copied[slot][source] += 1
        rare = [key for key, count in conversations.items() if count < _MIN_CONVERSATIONS]
        for slot, source in rare:
            del copied[slot][source]
        return cls({source: n for source, n in offered.items() if n > 1}, copied)

    def precisions(self, sources: Sequence[int]) -> Iterator[tuple[Slot, float]]:
        """Yields each argument that a value with these sources may become, and how often."""
        for slot in self._slots_of.get(sources[0], ()):
            copied = self._copied[slot]
            general = copied[sources[0]] / (self._offered[sources[0]] + 1)
            specific = [
                (copied.get(s, 0) + _BACK_OFF * general) / (self._offered.get(s, 1) + _BACK_OFF)
                for s in sources[1:]
            ]
            precision = sum(specific) / len(specific) if specific else general
            if precision >= _MIN_PRECISION:
                yield slot, precision

    def to_json(self) -> Any:
        """Returns the counts as JSON data."""
        copied = [[*slot, list(counts.items())] for slot, counts in self._copied.items()]
        return [list(self._offered.items()), copied]

    @classmethod
    def from_json(cls, data: Any) -> "Sources":
        """Returns the counts that `to_json` wrote."""
        offered, copied = data
        slots = {(from_data(Signature, signature), i): dict(n) for signature, i, n in copied}
        return cls(dict(offered), slots)


class Family(NamedTuple):
    """Names a set of siblings: the reads of one tool whose values share a message and a source."""

    signature: Signature
    step: int
    source: int


class Candidate(NamedTuple):
    """Holds a read that memory could make, with its features.

    Attributes:
      read: the call.
      family: it and its siblings, such as the reads of each id in one list.
      siblings_made: those of them that the conversation has made.
      is_open: False if memory has read a sibling since the model's last turn. When the model starts
        on a list, it tends to go on. When memory does, that shows nothing, so it must not go on.
      numbers: `NUM_NUMBERS` measures that mean the same for every tool.
      traits: the hashes of up to `MAX_TRAITS` facts about this tool and source, such as "this path,
        just after that tool". They range from general to specific, so the policy can back off.
        A 0 stands for none. Those from `FIRST_HINT` on are hints from what the user has said.
    """

    read: Read
    family: Family
    siblings_made: tuple[Read, ...]
    is_open: bool
    numbers: tuple[float, ...]
    traits: tuple[int, ...]


class _Choice(NamedTuple):
    """Holds a value that an argument could take, and the step in which it stands."""

    precision: float
    step: int
    fact: Fact


_trait = functools.lru_cache(1 << 16)(hashed)


class State:
    """Follows a sketch step by step, and lists the candidates at each point."""

    def __init__(self, sketch: Sketch, sources: Sources) -> None:
        self._sketch, self._sources, self.at = sketch, sources, 0
        self._choices = collections.defaultdict[Slot, list[_Choice]](list)
        self._reads: dict[Signature, dict[Read, tuple[_Choice, ...]]] = {}
        self._made: set[Read] = set()
        self._unconfirmed: set[Read] = set()  # Memory's reads since the model's last turn.
        self._passed: set[int] = set()  # The values that have been given to any read.
        self._calls = collections.Counter[str]()
        self._first_seen: dict[int, int] = {}
        self._records = collections.defaultdict[tuple[int, tuple[int, ...]], list[int]](list)
        self._mentioned_news = collections.defaultdict[str, list[tuple[int, Fact]]](list)
        self._turn_steps: list[int] = []
        self._user_steps: list[int] = []
        self._writes, self._last_write = 0, -1
        self._cues: dict[str, None] = {}  # An ordered set, with the latest last.

    def advance(self, to: int) -> None:
        """Takes in the steps before this index."""
        for index in range(self.at, to):
            self._take(index, self._sketch.steps[index])
        self.at = to

    def candidates(self) -> list[Candidate]:
        """Returns the likeliest reads that the conversation has not made yet."""
        for signature in dict.fromkeys(signature for signature, _ in self._choices):
            if signature not in self._reads:
                self._reads[signature] = self._combine(signature)
        known = {read: c for reads in self._reads.values() for read, c in reads.items()}
        unmade = [read for read in known if read not in self._made]
        unmade.sort(key=lambda read: -min(choice.precision for choice in known[read]))
        siblings = collections.defaultdict[Family, list[Read]](list)
        for read, choices in known.items():
            siblings[_family(read, choices)].append(read)
        mentions = {read: self._mention(known[read]) for read in unmade}
        # The tools for which the user has given all the arguments.
        given = {
            read.signature.tool
            for read, choices in known.items()
            if all(c.precision >= _CLEARLY_GIVEN and c.step in self._user_steps for c in choices)
        }
        return [
            self._describe(read, known[read], siblings[_family(read, known[read])], mentions, given)
            for read in unmade[:_MAX_CANDIDATES]
        ]

    def _take(self, index: int, step: SketchStep) -> None:
        for fact in step.facts:
            self._records[index, fact.record].append(fact.value)
            is_new = self._first_seen.setdefault(fact.value, index) == index
            if step.speaker == "result" and is_new and fact.value in self._sketch.mentions:
                self._mentioned_news[step.tool].append((index, fact))
            for slot, precision in self._sources.precisions(fact.sources):
                if slot[0].is_retry == (step.speaker == "error"):
                    self._choices[slot].append(_Choice(precision, index, fact))
                    self._reads.pop(slot[0], None)
        self._made.update(step.reads)
        self._unconfirmed.update(step.reads)
        if step.speaker == "model":
            self._unconfirmed.clear()
        self._passed.update(value for read in step.reads for value in read.values)
        self._calls.update(read.signature.tool for read in step.reads)
        if step.writes:
            self._writes, self._last_write = self._writes + 1, index
        if step.speaker in ("model", "memory"):
            self._turn_steps.append(index)
        elif step.speaker == "user":
            self._user_steps.append(index)
            self._cues = {c: None for c in self._cues if c not in step.cues}
            self._cues |= dict.fromkeys(step.cues)

    def _combine(self, signature: Signature) -> dict[Read, tuple[_Choice, ...]]:
        """Returns the reads of one signature, each with where its values stand.

        With several arguments, one is the anchor, and the others take likely values close to it.
        """
        slots = [self._choices.get((signature, i), []) for i in range(len(signature.arguments))]
        if not all(slots):
            return {}
        slots = [sorted(s, key=lambda c: (-c.precision, -c.step))[:_MAX_CHOICES] for s in slots]
        combinations: list[tuple[_Choice, ...]] = [(choice,) for choice in slots[0]]
        if len(slots) > 1:
            combinations, lead = [], max(slots, key=lambda choices: choices[0].precision)
            for anchor in lead[:_MAX_ANCHORS]:
                near = [[anchor] if slot is lead else _nearest(anchor, slot) for slot in slots]
                combinations += itertools.islice(itertools.product(*near), _MAX_COMBINATIONS)
        reads: dict[Read, tuple[_Choice, ...]] = {}
        for choices in combinations:
            values = tuple(choice.fact.value for choice in choices)
            if len(set(values)) == len(values):
                reads.setdefault(Read(signature, values), choices)
        return reads

    def _latest(self, value: int, how: int) -> int:
        """Returns the latest step so far that mentions a value in this way, or -1."""
        mentions = self._sketch.mentions.get(value, ())
        return max((step for step, kind in mentions if kind == how and step < self.at), default=-1)

    def _mention(self, choices: Sequence[_Choice]) -> int:
        """Returns how clearly the user has named a read's record, as a product is by its name.

        0 is not at all, 1 in part, 2 in full, and 3 in full in the latest message.
        """
        _, step, fact = choices[0]
        if not self._user_steps or self._sketch.steps[step].speaker != "result":
            return 0
        level = 0
        for value in self._records[step, fact.record]:
            if value in self._sketch.mentions:
                whole = self._latest(value, BY_USER)
                part = self._latest(value, PARTLY_BY_USER)
                level = max(level, 2 * (whole >= 0) + (whole == self._user_steps[-1]), part >= 0)
        return int(level)

    def _describe(
        self,
        read: Read,
        choices: Sequence[_Choice],
        siblings: Sequence[Read],
        mentions: Mapping[Read, int],
        given: Collection[str],
    ) -> Candidate:
        tool, steps = read.signature.tool, self._sketch.steps
        newest = max(choice.step for choice in choices)
        last = steps[self.at - 1]
        event = f"{last.speaker} {last.tool}"
        age = min(sum(step > newest for step in self._turn_steps), 6)
        replies = min(sum(step > newest for step in self._user_steps), 3)
        precisions = [choice.precision for choice in choices]
        likelihood = _logit(min(precisions)), _logit(sum(precisions) / len(precisions))
        source = _trait(tool, *(choice.fact.sources[0] for choice in choices))
        if read.signature.is_retry:  # Only the kind of error, and its age, tell.
            blank, own = (0,) * (NUM_NUMBERS - 2), (_trait(source), _trait(source, age, replies))
            return Candidate(read, _family(read, choices), (), True, (*likelihood, *blank), own)

        unread = [other for other in siblings if other not in self._made]
        rank, done = min(unread.index(read), 4), min(len(siblings) - len(unread), 3)
        calls, writes = min(self._calls[tool], 3), min(self._writes, 2)
        is_stale = self._last_write > newest
        named = mentions[read]
        rival = max((mentions[other] for other in unread if other != read), default=0)
        value = read.values[0]
        by_user, by_model = self._latest(value, BY_USER), self._latest(value, BY_MODEL)
        quoted = (by_user >= 0) + (by_user >= 0 and by_user == self._user_steps[-1])
        has_quoted_sibling = any(
            self._latest(other.values[0], BY_USER) >= 0 for other in siblings if other != read
        )
        # Whether this tool has already returned something that the user had asked for.
        hits = [
            (i, f) for i, f in self._mentioned_news[tool] if self._latest(f.value, BY_USER) >= 0
        ]
        found = min(len({index for index, _ in hits}), 2)
        just_found = any(index > self._turn_steps[-1] for index, _ in hits)
        layout = tuple(_relation(a, b) for a, b in itertools.pairwise(choices))
        best = max(min(c.precision for c in cs) for cs in self._reads[read.signature].values())
        is_reused = sum(v in self._passed for v in read.values) / len(read.values)

        numbers = (
            *likelihood,
            *(min(precisions) / best, age / 3, age == 0, replies / 2, rank / 2, rank == 0),
            *(done / 2, calls / 2, writes / 2, is_stale, named / 2, named < rival, quoted / 2),
            *(by_model >= 0, has_quoted_sibling, found / 2, just_found, is_reused),
            *(last.speaker == "user", last.tool == tool, last.speaker == "error"),
            tool in given and newest not in self._user_steps,
        )
        specific = [
            (),
            (event,),
            (event, "rank", rank, done > 0),
            ("age", age, replies),
            ("named", named, named < rival),
            ("quoted", quoted, has_quoted_sibling, by_model >= 0),
            ("calls", calls > 0, writes > 0, age == 0),
            ("found", found, just_found, last.tool == tool),
            ("layout", layout, calls > 0),
            ("done", done),
        ]
        traits = [_trait(source, *trait) for trait in specific]
        traits += [_trait(tool), _trait(tool, event)]
        speaker = steps[newest].speaker
        traits += [_trait(tool, speaker, "given", *sorted(given))]
        traits += [_trait(tool, speaker, "given", other) for other in sorted(given)[:3]]
        traits += [0] * (FIRST_HINT - len(traits))
        traits += [_trait(tool, "hit", s) for s in sorted({f.sources[0] for _, f in hits})[:4]]
        traits += [_trait(tool, "cue", cue, named > 0) for cue in list(self._cues)[-_MAX_CUES:]]
        is_open = self._unconfirmed.isdisjoint(siblings)
        made = tuple(other for other in siblings if other in self._made)
        return Candidate(read, _family(read, choices), made, is_open, numbers, tuple(traits))


def _family(read: Read, choices: Sequence[_Choice]) -> Family:
    return Family(read.signature, choices[0].step, choices[0].fact.sources[0])


def _relation(first: _Choice, second: _Choice) -> str:
    """Returns how close two values stand, as one of the keys of `_CLOSENESS`."""
    if first.step != second.step:
        return "other message"
    if (a := first.fact.record) == (b := second.fact.record):
        return "next" if second.fact.position - first.fact.position == 1 else "same record"
    return "nested" if a[: len(b)] == b[: len(a)] else "other record"


_CLOSENESS = {"next": 1, "same record": 1, "nested": 0.5, "other message": 0.3, "other record": 0.1}


def _nearest(anchor: _Choice, choices: Sequence[_Choice]) -> list[_Choice]:
    """Returns the likeliest choice to go with the anchor, and the next if it is nearly as good."""
    others = [choice for choice in choices if choice.fact.value != anchor.fact.value]
    scored = [(c.precision * _CLOSENESS[_relation(anchor, c)], c) for c in others]
    scored.sort(key=lambda pair: -pair[0])
    return [choice for score, choice in scored[:2] if score > 0.5 * scored[0][0]]


def _logit(share: float) -> float:
    return math.log(share / (1.01 - min(share, 1))) / 2
