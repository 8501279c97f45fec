"""Checks that the tests of the suites and of the methods share."""

from dataclasses import replace

from grpo_jax.runs.config import from_fields
from tests.tasks.episodes import demonstrated

UNFINISHED = ("truncated", "out_of_turns", "out_of_context")


def settings_of(method, **changes):
    """A method's section of the config, with its defaults and these changes."""
    return from_fields({f"{method}.{name}": value for name, value in changes.items()})[method]


def assert_unfinished_is_unpaid(suite):
    ((episode, verdict),) = demonstrated(suite, suite.train[:1], "correct")
    assert verdict.success and verdict.reward > 0
    for status in UNFINISHED:
        verdict = suite.verify(suite.train[0], replace(episode, status=status))
        cost = 0.3 * verdict.measures.get("advice_rate", 0)
        assert (verdict.success, verdict.reward) == (False, -cost)
