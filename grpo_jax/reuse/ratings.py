"""Says what a rating reaches: the rounds of a conversation, and the entries that share its fate."""

from collections.abc import Iterable

from grpo_jax.reuse.episodes import SUCCESS, UNRATED, Stored, rated
from grpo_jax.reuse.policy.learners import PartitionLearner
from grpo_jax.reuse.tracking import Round
from grpo_jax.types import InputError


def check_reward(reward: float) -> None:
    """Raises `InputError` unless the reward is a number from 0 to 1."""
    if isinstance(reward, str) or not 0 <= reward <= 1:
        raise InputError(f"A reward is a number from 0 to 1, not {reward!r}.")


def covered(rounds: Iterable[Round]) -> list[Round]:
    """Returns the rounds that a rating of their whole conversation goes to, the latest one last.

    The rating is the latest round's own. An earlier round takes it unless it has its own, or was
    tried again and the conversation went on from another attempt.
    """
    in_order = sorted(rounds, key=lambda round: round.replied)
    if (latest := in_order[-1]).is_rated:  # This rating may be for a later round that got no reply.
        latest = next((r for r in in_order if r.previous == latest.id and not r.replied), latest)
    earlier = [round for round in in_order if round is not latest]
    continued = {round.previous for round in in_order}
    attempts = sorted(in_order, key=lambda round: (round is latest, round.id in continued))
    kept = {(round.previous, round.asked): round.id for round in attempts}
    return [*(r for r in earlier if kept[r.previous, r.asked] == r.id and not r.is_rated), latest]


def retire_on_failure(learner: PartitionLearner, failed: Stored, reward: float) -> None:
    """Retires the episodes that were repeated, and the same episode under other prompts.

    One failure does not retire a program, but its next use is audited.
    """
    if not (episode := failed.episode):
        return
    reused = failed.reused & set(range(len(episode.turns)))
    if not (reused or failed.source.prompt.values):
        return
    first = min(reused, default=None)
    for kind in (SUCCESS, UNRATED):
        for entry in learner.store.entries(learner.partition, kind, episode.query):
            other = Stored(entry).episode
            was_repeated = (
                other
                and first is not None
                and other.next_turn(episode.before(first)) == episode.turns[first]
            )
            if was_repeated or other == episode:
                learner.store.replace(rated(entry, reward))
    learner.audit_branches_of(failed)
