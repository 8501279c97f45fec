"""The policy's training data: would reuse have been right about a query whose outcome is known?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from grpo_jax.memory.store import Fork, Store
from grpo_jax.reuse.episodes import FAILURE, SUCCESS, episode_of, program_of
from grpo_jax.reuse.proposals import ACTIONS, Action, Features, Neighbours, Proposal
from grpo_jax.reuse.steps import Call, Episode, Result, Step, words


@dataclass(frozen=True)
class Outcome:
    query: str
    action: Action
    features: Features
    right: bool


def leave_one_out(memory: Store | Fork, partition: str, query: str) -> list[Outcome]:
    """Rehearses each action from the other queries' programs, against this query's episodes.

    Those include episodes that reuse served, so feedback on them counts like any other reward.
    """
    known = _Known(memory, partition, query)
    neighbours = Neighbours(memory, partition, query, leave_out=True)
    return [outcome for action in ACTIONS for outcome in _rehearse(action, neighbours, known)]


class _Known:
    """What the stored episodes of one query show."""

    def __init__(self, memory: Store | Fork, partition: str, query: str) -> None:
        self.query = query
        successes = memory.entries(partition, SUCCESS, query)
        failures = memory.entries(partition, FAILURE, query)
        self.successes = list(filter(None, map(episode_of, successes)))
        self.failures = list(filter(None, map(episode_of, failures)))
        self.results = {c.key: r for c, r in _exchanges([*self.failures, *self.successes])}
        self._useful = [(c, r) for c, r in _exchanges(self.successes) if not r.is_error]
        programs = list(filter(None, map(program_of, successes)))
        self._guessed = bool(programs) and not any(program.answer.places for program in programs)

    def judge_answer(self, episode: Episode) -> bool | None:
        """None, here and below, means that the stored episodes cannot tell."""
        if any(_same_answer(episode, success) for success in self.successes):
            return True
        return False if self.successes or repeats_failure(episode, self.failures) else None

    def judge_calls(self, calls: Sequence[Call], proposal: Proposal) -> bool | None:
        novel = [call for call in calls if all(call.key != c.key for c, _ in self._useful)]
        if not novel:
            return True
        if any(self.results.get(call.key, Result("")).is_error for call in novel):
            return False
        # A lucky guess says nothing against a program that looks its answer up.
        if not self.successes or (self._guessed and proposal.program.answer.places):
            return None
        reworded = all(any(_rewords(call, c, r) for c, r in self._useful) for call in novel)
        return None if reworded else False


def repeats_failure(episode: Episode, failures: Sequence[Episode]) -> bool:
    return any(_same_answer(episode, failed) and episode.path == failed.path for failed in failures)


def _rehearse(action: Action, neighbours: Neighbours, known: _Known) -> list[Outcome]:
    """Follows one action's proposals for as long as their calls have recorded results."""
    so_far = Episode(known.query)
    judged: list[tuple[Proposal, bool | None]] = []
    while proposal := next((p for p in neighbours.propose(so_far) if p.action == action), None):
        turn = proposal.turn
        if isinstance(turn, str):
            right = known.judge_answer(replace(so_far, answer=turn))
            # Calls that nothing vouches for share the fate of the answer that they led to.
            judged = [(p, right if verdict is None else verdict) for p, verdict in judged]
            judged.append((proposal, right))
            break
        right = known.judge_calls(turn, proposal)
        judged.append((proposal, right))
        if right is False or any(call.key not in known.results for call in turn):
            break
        step = Step(turn, tuple(known.results[call.key] for call in turn))
        so_far = replace(so_far, steps=(*so_far.steps, step))
    return [Outcome(known.query, action, p.features, v) for p, v in judged if v is not None]


def _exchanges(episodes: Sequence[Episode]) -> list[tuple[Call, Result]]:
    steps = (step for episode in episodes for step in episode.steps)
    return [pair for step in steps for pair in zip(step.calls, step.results, strict=True)]


def _same_answer(a: Episode, b: Episode) -> bool:
    return words(a.answer or "") == words(b.answer or "")


def _rewords(call: Call, made: Call, result: Result) -> bool:
    """Each argument shares a word with the one made, and adds only words that the result has."""
    ours, theirs = call.arguments, made.arguments
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return False
    if call.name != made.name or ours.keys() != theirs.keys():
        return False
    found = set(words(result.text))
    pairs = [(set(words(str(ours[name]))), set(words(str(theirs[name])))) for name in ours]
    return all(new == old or (new & old and new <= old | found) for new, old in pairs)
