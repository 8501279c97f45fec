"""A stage that gives a random model a gradient. Other processes load it by its path."""

from dataclasses import replace


def by_text(group):
    """A random model never succeeds, so this varies the rewards of two groups in three."""

    def reward(attempt):
        return sum(attempt.turns[0].tokens.ids) % 97 / 97 if group.seed % 3 else 0.0

    chains = tuple((replace(t, reward=reward(t)),) for t in group.trajectories)
    return replace(group, chains=chains)
