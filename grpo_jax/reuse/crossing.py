"""Decides whether a stored turn may cross to another request. Every turn from memory is checked.

A system prompt tells the model who is asking, when, and what they may see. Memory cannot know what
the model made of a value there. So the rule rests on what was traced, and on what the model did for
other askers, and never on a guess at which values mattered.

Two prompts may differ only in their ids and times (see `prompt_values`). Across such a difference,
each argument must be traced to the present conversation or prompt, or be a constant that the model
used under three values of each part that differs. In addition:

- A date, weekday, month or hour is never a constant. Nor is a number that has so far always
  equalled part of the time.
- A move does not cross to another asker if the model has declined it: it did something else for a
  query of the same wording, however that episode was rated.
- Turns that memory wrote are no evidence.
- Nothing crosses where the model has written two different turns after the same query and results.
- A value from results that name several times, such as a week's menu, does not cross to another
  time.

docs/concepts.md has the rule as a table.
"""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from grpo_jax.reuse import times
from grpo_jax.reuse.adapter.tracing import Program, is_traceable
from grpo_jax.reuse.episodes import Source
from grpo_jax.reuse.precedents import Precedents, Supporter, TracedTurn
from grpo_jax.reuse.prompt_values import PromptValues, quoted_whole, without_placeholders
from grpo_jax.reuse.steps import Episode, Turn, words
from grpo_jax.types import Message

_MIN_ASKERS = 3
ONE_OFF = "the answer may be a one-off: it needs temperature 0, or to be given twice"

# A word that looks like a code: it has a digit, an inner capital, 16 letters, only capitals, or
# no vowel.
_CODE = re.compile(r"\d|.[A-Z].*[a-z]|[a-z][A-Z]|.{16}|^[A-Z]{4,}$|^[b-df-hj-np-tv-xz]{4,}$")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_TIME_ARGUMENT = re.compile(
    r"(?<![a-z])(?:dates?|datetime|day|weekday|dow|hour|week|month|quarter|year|time|timestamp|ts"
    r"|when)(?![a-z])",
    re.IGNORECASE,
)


def may_be_invented(episode: Episode, prompt: PromptValues) -> bool:
    """Returns whether the answer used no tool, or holds a code or number that has no source.

    The model may have drawn such an answer at random, as it does a password.
    """
    if not isinstance(episode.reply, str):
        return False
    if not episode.steps:
        return True
    given = [*prompt.template, *(span.text for span in prompt.spans), episode.query]
    known = set(words(" ".join([*given, *(result.text for result in episode.results)])))
    written = re.findall(r"\w+", without_placeholders(episode.reply))
    return any(_CODE.search(word) and word.casefold() not in known for word in written)


class Crossing:
    """Applies the rule to the turns that memory has for one request.

    `so_far` and the turns have placeholders for the prompt's values. A turn's sources are the
    stored episodes that it was taken from, and it is enough if it may cross from one of them.

    Attributes:
      reason: why the last turn was refused, if one was.
    """

    def __init__(
        self, precedents: Precedents, so_far: Episode, prompt: PromptValues, is_greedy: bool
    ) -> None:
        self.so_far, self.prompt, self.reason = so_far, prompt, ""
        self._precedents, self._is_greedy, self._depth = precedents, is_greedy, len(so_far.steps)

    def source_of_repeat(self, turn: Turn, sources: Sequence[Source]) -> Source | None:
        """Returns one of `sources` from which a turn may be replayed unchanged, or None."""
        if not (sources := list(self._eligible(turn, sources) or ())):
            return None
        if same := [source for source in sources if source.prompt == self.prompt.fingerprint]:
            return same[0]
        with self._precedents.lock:
            return self._across(turn, sources, True) if self._caught_up() else None

    def allows_proposal(self, turn: Turn, sources: Iterable[Source], is_unrivalled: bool) -> bool:
        """Returns whether a turn that the adapter wrote may be served.

        The adapter learns from every asker, so even a source with this very prompt supports only a
        move that it made itself. `is_unrivalled` is False if stored episodes with the same wording
        and results made another move.
        """
        if (eligible := self._eligible(turn, sources)) is None:
            return False
        if not self.prompt.spans:
            return True
        with self._precedents.lock:
            return self._caught_up() and (
                self._precedents.are_all_from(self.prompt.fingerprint)
                or self._across(turn, eligible, is_unrivalled) is not None
            )

    def _eligible(self, turn: Turn, sources: Iterable[Source]) -> Iterable[Source] | None:
        """Returns the sources in this prompt's setting, or None if none will do.

        None will if the answer may be a one-off. It reads only as many as settle that.
        """
        setting = self.prompt.fingerprint.setting
        rest, read, written = (s for s in sources if s.prompt.setting == setting), [], 0
        for source in rest:
            read.append(source)
            written += self._depth not in source.reused
            if written > 1 or source.given_twice or (self._is_greedy and not source.sampled):
                return itertools.chain(read, rest)
        if not read:
            self.reason = "the stored prompt has another mail domain, or a time has passed another"
        elif may_be_invented(replace(self.so_far, reply=turn), self.prompt):
            self.reason = ONE_OFF
            return None
        return read or None

    def _caught_up(self) -> bool:
        if not (is_ready := self._precedents.catch_up()):
            self.reason = "the episodes of other system prompts are still being read"
        return is_ready

    def _across(self, turn: Turn, sources: Iterable[Source], is_unrivalled: bool) -> Source | None:
        """Returns a source that made this move, and whose prompt differs only in allowed ways."""
        self.reason = "the turn cannot be traced to what a stored episode did"
        if not is_traceable(self.so_far):
            return None
        present = self.prompt.fingerprint
        traced = TracedTurn(Program(replace(self.so_far, reply=turn)), self._depth, present.setting)
        supporters = self._precedents.supporters(traced)
        rule = _Rule(traced, self.prompt, self._precedents, is_unrivalled)
        tried: set[frozenset[int]] = set()
        for source in (source for source in sources if source.id in supporters):
            pairs = enumerate(zip(present.values, source.prompt.values, strict=True))
            if (differing := frozenset(i for i, (a, b) in pairs if a != b)) in tried:
                continue
            tried.add(differing)
            if not (objection := rule.objection(differing)):
                return source
            self.reason = f"the system prompt differs, and {objection}"
        return None


class _Rule:
    """Checks one turn, for a prompt that differs from its source's in some values."""

    def __init__(
        self, turn: TracedTurn, prompt: PromptValues, precedents: Precedents, is_unrivalled: bool
    ) -> None:
        self._turn, self._prompt, self._precedents = turn, prompt, precedents
        self._is_unrivalled = is_unrivalled
        self._has_constants = any(map(_says_something, turn.constants.values()))

    def objection(self, differing: Collection[int]) -> str | None:
        """Returns why the turn may not cross, or None. `differing` indexes the prompt's values."""
        if not differing:
            return None
        ids = {index for index in differing if not self._prompt.spans[index].is_time}
        if not self._is_unrivalled or self._precedents.has_varied(self._turn, bool(ids)):
            return "the model has written another turn here"
        check = self._objection_to_calls if self._turn.move.tools else self._objection_to_answer
        return check(ids, set(differing) - ids)

    def _objection_to_calls(self, ids: set[int], clocks: set[int]) -> str | None:
        """Returns an objection to calls. `ids` and `clocks` index the differing ids and times."""
        turn, parts = self._turn, self._turn.move.parts
        if any(_is_time(parts[path].target, text) for path, text in turn.constants.items()):
            return "a date or time in the call is not traced"
        traced = {at[0] for at, p in parts.items() if p.holes or p.fixed != turn.constants[at]}
        if ids and len(traced) < len(turn.move.tools):
            return "a call has no argument that is traced"
        if ids and self._precedents.was_declined(turn):
            return "the model has declined this move for someone"
        if not all(map(self._is_supported, ids | clocks if self._has_constants else ids)):
            return "the model has not yet made this move under three different values"
        if clocks and self._has_constants and self._follows_the_clock():
            return "a number in the call has always equalled part of the time"
        looked_up = (value for path, value in turn.arguments if parts[path].places)
        if clocks and any(map(times.times_in, looked_up)) and self._has_schedule():
            return "the time may have picked the value from a result"
        return None

    def _objection_to_answer(self, ids: set[int], clocks: set[int]) -> str | None:
        """Returns an objection to an answer, for the same arguments as `_objection_to_calls`."""
        calls = (call.key[1] for step in self._turn.before.steps for call in step.calls)
        spans = self._prompt.spans
        carried = {index for index in quoted_whole(" ".join(calls)) if not spans[index].is_time}
        # An id that looks like a Unix time may be one, unless a tool has been asked about it.
        clocks = clocks | {i for i in ids - carried if re.fullmatch(times.EPOCH, spans[i].text)}
        if clocks and self._has_constants:
            return "the answer's own words may rest on the time"
        if clocks and self._has_schedule():
            return "the time may have picked the value from a result"
        # A value that is the same for everyone, such as the shop's address, is not the asker's.
        if ids and not (
            all(map(self._is_supported, ids)) and any(map(self._is_supported, carried))
        ):
            return "the model has not given this answer to three askers, after calls about each"
        return None

    def _witnesses(self) -> Iterator[Supporter]:
        """Yields the episodes in which the model made this move itself."""
        depth, supporters = len(self._turn.before.steps), self._precedents.supporters(self._turn)
        return (
            supporter for supporter in supporters.values() if depth not in supporter.source.reused
        )

    def _is_supported(self, index: int) -> bool:
        """Returns whether the model made the move under enough different values at this index."""
        values = set()
        for supporter in self._witnesses():
            values.add(supporter.source.prompt.values[index])
            if len(values) >= _MIN_ASKERS:
                return True
        return False

    def _follows_the_clock(self) -> bool:
        """Returns whether a constant was, say, the hour in each witness, but is not now."""
        stale = next(self._witnesses()).time_numbers - self._turn.time_numbers(self._prompt)
        return any(all(found in w.time_numbers for w in self._witnesses()) for found in stale)

    def _has_schedule(self) -> bool:
        """Returns whether the results name several times, so the present time may pick one."""
        results = " ".join(result.text for result in self._turn.before.results)
        shown = self._prompt.show(Message("tool", results))
        return shown is None or len(times.times_in(shown.content)) > 1


def _says_something(text: str) -> bool:
    """Returns whether a text has a word, or a symbol such as a tick."""
    return bool(words(text)) or any(unicodedata.category(letter) == "So" for letter in text)


def _is_time(target: str, constant: str) -> bool:
    """Returns whether a constant is a date or time, by its form or by its argument's name."""
    name, text = (_CAMEL_CASE.sub("_", part) for part in (target.partition(".")[2], constant))
    return bool(times.times_in(text) or (words(text) and _TIME_ARGUMENT.search(name)))
