"""Collects the evidence for the crossing rule: for whom the model made or declined each move.

`crossing.py` decides by it. It is collected only for partitions whose system prompt has ids or
times, from the latest 10,000 successes, failures and unrated episodes each.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from grpo_jax.reuse import times
from grpo_jax.reuse.adapter.tracing import Program, is_traceable
from grpo_jax.reuse.corpus import Trusted
from grpo_jax.reuse.episodes import FAILURE, SERVED, SUCCESS, UNRATED, Schemas, Source, Stored
from grpo_jax.reuse.priority import paced
from grpo_jax.reuse.prompt_values import Fingerprint, PromptValues, without_placeholders
from grpo_jax.reuse.steps import Episode, Slot, as_text, is_hole, shape_of, turn_key
from grpo_jax.types import Entry

_MAX_READ = 10_000  # The latest episodes of each kind.
_MAX_HELD = 100_000  # Then the evidence is gathered afresh, so that it does not grow for ever.
_MAX_READ_IN_A_REQUEST = 64
_NOTHING = frozenset[Any]()  # Each new one would take 216 bytes.

TimeNumbers = frozenset[tuple[int, str, float]]  # (index in the prompt, unit, number).


class Intent(NamedTuple):
    """Says what a turn does, wherever its values come from. Every answer has the same intent."""

    tools: tuple[str, ...]
    fixed: frozenset[tuple[Any, str]]  # By path: the text of an argument that is not traced.


class TracedTurn:
    """Holds one turn of an episode, traced without any rule learned from other episodes.

    Attributes:
      move: the turn as templates.
      before: the episode up to the turn.
      point: a key for the prompt's setting, the earlier moves and the shape of their results.
      case: a hash of the setting, the exact query, and the exact calls and results so far.
      said: a hash of the exact turn.
      constants: the untraced text of each template.
      arguments: the (path, text) of each argument.
      numbers: those among the constants.
      intent: what the turn does.
      wording: the query's words, split where the calls so far have taken a value from it.
      query: the query's tokens, joined by spaces.
      reads_query: whether the turn's calls take a value from the query.
    """

    def __init__(self, program: Program, depth: int, setting: str) -> None:
        episode, moves = program.episode, program.moves
        self.move, self.before, turn = moves[depth], episode.before(depth), episode.turns[depth]
        self.point = (setting, *(move.key for move in moves[:depth]), shape_of(self.before.results))
        self.case = hash((setting, episode.query, self.before.path))
        self.said = hash(turn_key(turn))
        parts = self.move.parts
        self.constants = {path: without_placeholders(part.fixed) for path, part in parts.items()}
        calls = () if isinstance(turn, str) else turn
        leaves = ((i, *leaf) for i, call in enumerate(calls) for leaf in call.leaves.items())
        self.arguments = frozenset(((i, *at), as_text(v)) for i, at, v in leaves) or _NOTHING
        self.numbers = set(map(float, re.findall(r"[0-9]+", " ".join(self.constants.values()))))
        fixed = ((path, part.fixed) for path, part in parts.items() if calls and part.fixed)
        self.intent = Intent(self.move.tools, frozenset(fixed))

        used = {h for move in moves[: depth + 1] for p in move.parts.values() for h in p.holes}
        tokens = program.query.pattern([s for s, slot in program.slots.items() if slot in used])
        # The query's words, split where the calls so far have taken a value from it.
        self.wording = tuple(_spaced(["\0" if is_hole(t) else t for t in tokens]).split("\0"))
        self.query = _spaced(program.query.folded)
        own = (hole for part in parts.values() for hole in part.holes)
        self.reads_query = bool(calls) and any(isinstance(hole, Slot) for hole in own)

    def time_numbers(self, prompt: PromptValues) -> TimeNumbers:
        """Returns the parts of the prompt's times that equal a number among the constants."""
        return frozenset(
            (index, unit, number)
            for index, span in enumerate(prompt.spans if self.numbers else ())
            if span.is_time
            for unit, number in times.numbers_of(span.text)
            if number in self.numbers
        )


class Supporter(NamedTuple):
    """Describes a trusted episode that made a given move."""

    source: Source
    time_numbers: TimeNumbers


_Choices = dict[Intent, frozenset[tuple[Any, str]]]  # Each intent's first arguments.


@dataclass
class _Point:
    """Records the turns that followed one sequence of moves, in one setting."""

    supporters: dict[Any, dict[str, Supporter]] = field(default_factory=lambda: defaultdict(dict))
    by_query: dict[str, _Choices] = field(default_factory=lambda: defaultdict(dict))
    by_wording: dict[tuple[str, ...], _Choices] = field(default_factory=lambda: defaultdict(dict))
    # Turns that took no value from their query, such as refusals, and turns that did. The first
    # kind has no wording of its own, so its query is matched against the second kind's wordings.
    unread: dict[str, _Choices] = field(default_factory=lambda: defaultdict(dict))
    read: dict[tuple[str, ...], _Choices] = field(default_factory=lambda: defaultdict(dict))
    declined: set[Intent] = field(default_factory=set)

    def add_choice(self, turn: TracedTurn) -> None:
        """Records a turn that the model wrote, and each intent that it thereby declined."""
        ours = {turn.intent: turn.arguments}
        self.by_wording[turn.wording].setdefault(turn.intent, turn.arguments)
        rivals = [self.by_query[turn.query]]
        if turn.reads_query and turn.intent not in self.read[turn.wording]:
            self.read[turn.wording] |= ours
            rivals += [found for query, found in self.unread.items() if _fits(query, turn.wording)]
        elif not turn.reads_query and turn.intent not in self.unread[turn.query]:
            self.unread[turn.query] |= ours
            rivals += [found for wording, found in self.read.items() if _fits(turn.query, wording)]
        for theirs in rivals:
            self.declined |= {intent for intent in theirs if _departs(ours, intent)}
            self.declined |= {turn.intent} if _departs(theirs, turn.intent) else set()
        self.by_query[turn.query].setdefault(turn.intent, turn.arguments)


class Precedents:
    """Holds one partition's evidence, and follows the store. Hold `lock` while querying it.

    Only trusted episodes support a move. But any turn that the model wrote counts against another
    move, since someone who was refused may give a bad rating, or none.
    """

    def __init__(
        self, trusted: Trusted, schemas: Schemas, trace: Callable[[str, Episode], Program]
    ) -> None:
        self._trusted, self._schemas, self._store = trusted, schemas, trusted.store
        self.lock, self._trace = threading.RLock(), trace
        self._clear()

    def catch_up(self) -> bool:
        """Reads the new episodes if they are few, and returns whether none is left unread."""
        with self.lock:
            self.drop_forgotten()
            unread, count = self._unread(_MAX_READ_IN_A_REQUEST + 1)
            if count > _MAX_READ_IN_A_REQUEST:
                return False
            for record in self._store.get_many(unread):
                self._read(unread[record.entry.id], record.entry)
            return True

    def read_all(self) -> None:
        """Reads every new episode, and lets requests go first."""
        with self.lock:
            if len(self._listed_in) > _MAX_HELD:
                self._clear()
            (unread, _), points = self._unread(_MAX_READ), self._points
        for record in paced(self._store.get_many(unread)):
            with self.lock:
                if self._points is not points or self._is_plain:
                    return
                self._read(unread[record.entry.id], record.entry)

    def drop_forgotten(self) -> None:
        """Starts afresh if any process has forgotten entries."""
        with self.lock:
            if self._erasures != self._store.erasures:
                self._clear()

    def are_all_from(self, prompt: Fingerprint) -> bool:
        """Returns whether every episode had exactly this system prompt."""
        return self._prompts <= {prompt}

    def supporters(self, turn: TracedTurn) -> dict[str, Supporter]:
        """Returns the trusted episodes that made this move at this point, by id."""
        point = self._points.get(turn.point)
        return point.supporters.get(turn.move.key, {}) if point else {}

    def was_declined(self, turn: TracedTurn) -> bool:
        """Returns whether the model did something else for a query with this move's wording."""
        point = self._points.get(turn.point, _Point())
        alike = point.by_wording.get(turn.wording, {})
        if turn.intent in point.declined or _departs(alike, turn.intent):
            return True
        # A wording that the model never acted on has not been matched against its refusals yet.
        unread = point.unread.items() if turn.wording not in point.read else ()
        fitting = (found for query, found in unread if _fits(query, turn.wording))
        return any(_departs(found, turn.intent) for found in fitting)

    def has_varied(self, turn: TracedTurn, count_failures: bool) -> bool:
        """Returns whether the model wrote another turn after the same query and results."""
        others = (ids for said, ids in self._cases.get(turn.case, {}).items() if said != turn.said)
        return any(ids or count_failures for ids in others)

    def _clear(self) -> None:
        self._erasures, self._position = self._store.erasures, 0
        self._is_plain = False  # The partition's prompt has no values, so nothing needs evidence.
        self._prompts: set[Fingerprint] = set()  # At most two, which shows whether they differ.
        self._points: dict[Any, _Point] = defaultdict(_Point)
        # By case and turn: the episodes in which the model wrote it, less those that failed.
        self._cases: dict[int, dict[int, dict[str, None]]] = defaultdict(dict)
        self._listed_in: dict[str, list[dict[str, Any]]] = {}  # What a new rating takes an id from.
        self._intents: dict[Intent, Intent] = {}  # One copy of each, for all its episodes.

    def _unread(self, n: int) -> tuple[dict[str, int], int]:
        """Returns the positions by id of each kind's last n unread entries, and their count.

        Entries that arrive meanwhile are counted, but left for the next call.
        """
        if self._is_plain:
            return {}, 0
        end, partition = self._store.position, self._trusted.partition
        kinds = (SUCCESS, UNRATED, FAILURE)
        found = self._store.newest(partition, kinds, n, self._position)
        return {id: position for position, id in found if position <= end}, len(found)

    def _read(self, position: int, entry: Entry) -> None:
        if position <= self._position:
            return
        self._position = position
        for ids in self._listed_in.pop(entry.id, ()):  # It has been rated since.
            ids.pop(entry.id, None)
        if entry.kind == SERVED:
            return
        stored = Stored(entry)
        if not stored.source.prompt.values and not stored.is_redacted:
            self._is_plain = True
        if len(self._prompts) < 2:
            self._prompts.add(stored.source.prompt)
        if stored.episode and is_traceable(stored.episode) and stored.source.prompt.values:
            self._add(stored, self._trace(entry.id, stored.episode))

    def _add(self, stored: Stored, program: Program) -> None:
        id, source = stored.id, stored.source
        is_trusted = stored.kind in self._trusted.kinds and stored.episode_under(self._schemas)
        listed_in = self._listed_in[id] = []
        for depth in range(len(program.moves)):
            turn = TracedTurn(program, depth, source.prompt.setting)
            turn.intent = self._intents.setdefault(turn.intent, turn.intent)
            point = self._points[turn.point]
            if is_trusted:
                supporters = point.supporters[turn.move.key]
                numbers = turn.time_numbers(stored.prompt) if turn.numbers else _NOTHING
                supporters[id] = Supporter(source, numbers or _NOTHING)
                listed_in.append(supporters)
            if depth not in source.reused:
                point.add_choice(turn)
                writers = self._cases[turn.case].setdefault(turn.said, {})
                if stored.kind != FAILURE:
                    writers[id] = None
                    listed_in.append(writers)


def _departs(choices: _Choices, intent: Intent) -> bool:
    """Returns whether any choice has another intent.

    A constant that happened to occur in a choice's query was traced there, and is no difference.
    """
    return any(
        other.tools != intent.tools or not other.fixed <= intent.fixed <= other.fixed | arguments
        for other, arguments in choices.items()
    )


def _spaced(tokens: Any) -> str:
    return f" {' '.join(tokens)} "


def _fits(query: str, wording: tuple[str, ...]) -> bool:
    """Returns whether the query is the wording, with any text in its gaps."""
    if len(wording) == 1:
        return query == wording[0]
    first, *middle, last = wording
    if not (query.startswith(first) and query.endswith(last)):
        return False
    at = len(first)
    for piece in middle:
        if (at := query.find(piece, at)) < 0:
            return False
        at += len(piece)
    return at <= len(query) - len(last)
