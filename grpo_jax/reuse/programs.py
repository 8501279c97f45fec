"""An episode as a program: a move for each turn, with holes for what was traced."""

import calendar
import functools
import re

from grpo_jax.reuse.moves import Move
from grpo_jax.reuse.queries import TOKEN, Span, read_query, slots_of
from grpo_jax.reuse.steps import Episode, tool_names
from grpo_jax.reuse.templates import Template
from grpo_jax.reuse.tracing import Draft, Habits, Tracer

_LONGEST_QUERY = 512  # Tokens.
_WEEKDAY = r"(mon|tues|wednes|thurs|fri|satur|sun)day"
_PERIOD = r"(minute|hour|morning|afternoon|evening|night|day|week|weekend|month|quarter|year)s?"
_RELATIVE_TIME = re.compile(
    rf"\b(today|tonight|tomorrow|yesterday|now|ago|{_WEEKDAY}|"
    rf"(this|last|next|past|current|previous|coming|in) (\w+ )?{_PERIOD})\b"
)
_TIME_VALUE = re.compile(rf"\d|\b({_WEEKDAY}|{'|'.join(calendar.month_name[1:])})\b", re.IGNORECASE)
_YEAR_OF_DATE = re.compile(r"(\d{4})[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.](\d{4})")


def is_traceable(episode: Episode) -> bool:
    """A longer query is only ever replayed."""
    return len(TOKEN.findall(episode.query)) <= _LONGEST_QUERY


def is_dated(episode: Episode) -> bool:
    """`Program.is_dated`, without tracing an episode that cannot be."""
    calls = repr([turn for turn in episode.turns if not isinstance(turn, str)])
    may_be = _RELATIVE_TIME.search(episode.query.casefold()) or _YEAR_OF_DATE.search(calls)
    return bool(may_be) and (not is_traceable(episode) or Program(episode).is_dated)


class Program:
    """Of an episode that is whole, or under way."""

    def __init__(self, episode: Episode, habits: Habits | None = None) -> None:
        self.episode, self.query = episode, read_query(episode.query)
        habits = habits or Habits()
        tracer = Tracer(self.query, habits)
        drafts = [tracer.trace(t, episode.before(i).results) for i, t in enumerate(episode.turns)]
        self.spans, self.slots, self.called = tracer.spans, slots_of(tracer.spans), tracer.called
        self.spellings, self.untraced = tracer.spellings, tracer.untraced
        self.sources = tracer.sources
        self.moves = [
            Move(
                tool_names(turn), {p: self._template(d) for p, d in parts.items()}, habits.rewording
            )
            for turn, parts in zip(episode.turns, drafts, strict=True)
        ]

    @functools.cached_property
    def is_dated(self) -> bool:
        """The model, not the query or a tool, supplied a date: it may be another one tomorrow."""
        parts = (part for move in self.moves if move.tools for part in move.parts.values())
        fixed = " ".join(part.fixed for part in parts)
        if any("".join(year) not in self.query.text for year in _YEAR_OF_DATE.findall(fixed)):
            return True
        is_relative = _RELATIVE_TIME.search(" ".join(self.query.pattern(self.spans)))
        return bool(is_relative and (not self.called or _TIME_VALUE.search(fixed)))

    def _template(self, draft: Draft) -> Template:
        pieces = (self.slots[p] if isinstance(p, Span) else p for p in draft.pieces if p != "")
        return Template(draft.target, tuple(pieces), draft.is_text)
