import collections

from grpo_jax.training import drawing
from grpo_jax.types import Group, Task, Trajectory

CHAINS = [(Task(f"{name}{i}", "", family=name),) for name in "abc" for i in range(50)]


def group(family, *successes, **fields):
    attempts = (Trajectory((), rewards={"success": x}, reward=i) for i, x in enumerate(successes))
    return Group((Task("", "", family=family),), tuple((t,) for t in attempts), **fields)


def test_mixed_and_guided_groups_keep_a_rate_up_and_part_credit_does_not():
    judged = Group(
        (Task("", "", family="judged"),), tuple((Trajectory((), reward=x),) for x in (0, 1))
    )
    groups = [group("mixed", 0, 1), group("solved", 1, 1), group("failed", 0, 0), judged]
    groups.append(group("guided", 0, 0, guides=(Trajectory(()),)))
    rates = drawing.updated_rates({}, groups * 20)
    assert [name for name, rate in rates.items() if rate > 0.99] == ["mixed", "judged", "guided"]
    assert max(rates["solved"], rates["failed"]) < 0.01


def test_draws_follow_the_rates_keep_every_family_and_depend_on_nothing_else():
    rates = {"a": 1.0, "b": 0.0, "c": 0.0}
    drawn = [drawing.by_family(CHAINS, 0, position, rates)[0] for position in range(1300)]
    counts = collections.Counter(task.family for task in drawn)
    assert 1050 < counts["a"] < 1150 and min(counts.values()) > 70
    assert len({task.id for task in drawn[:50]}) == 50
    assert drawing.by_family(CHAINS, 0, 777, dict(reversed(rates.items())))[0] == drawn[777]
