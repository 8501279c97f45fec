"""An episode as a program: a move for each turn, with holes for what was traced."""

import functools
import re

from grpo_jax.reuse.moves import Move
from grpo_jax.reuse.queries import Span, read_query, slots_of
from grpo_jax.reuse.steps import Episode, tool_names
from grpo_jax.reuse.templates import Template
from grpo_jax.reuse.tracing import Draft, Habits, Tracer

_RELATIVE_TIME = re.compile(
    r"\b(today|tonight|tomorrow|yesterday|now|ago|"
    r"(this|last|next|past) (\w+ )?(hour|day|week|weekend|month|quarter|year)s?|"
    r"(mon|tues|wednes|thurs|fri|satur|sun)day)\b",
    re.IGNORECASE,
)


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
        """The query says "today" or the like, and the model, not a tool, supplied the date."""
        if not _RELATIVE_TIME.search(" ".join(self.query.pattern(self.spans))):
            return False
        parts = (part for move in self.moves if move.tools for part in move.parts.values())
        return not self.called or any(re.search(r"\d", part.fixed) for part in parts)

    def _template(self, draft: Draft) -> Template:
        pieces = (self.slots[p] if isinstance(p, Span) else p for p in draft.pieces if p != "")
        return Template(draft.target, tuple(pieces), draft.is_text)
