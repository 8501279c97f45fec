import pytest

from grpo_jax.reporting import metrics
from grpo_jax.reporting.metrics import Health

HEALTHY = {"tied_groups": 0.3, "success": 0.5, "skipped_updates": 0}


@pytest.fixture(autouse=True)
def short_window(monkeypatch):
    monkeypatch.setattr(metrics, "_WINDOW", 4)


def warnings(steps):
    health = Health()
    return [(i, warning) for i, step in enumerate(steps) for warning in health.observe(step)]


@pytest.mark.parametrize(
    ("trouble", "phrase"),
    [
        ({"tied_groups": 1, "success": 1}, "tasks are solved (100%"),
        ({"tied_groups": 1, "success": 0.2}, "stalled"),
        ({"judge/failure_rate": 0.8}, "judgements failed"),
        ({"skipped_updates": 1}, "4 updates were skipped"),
    ],
)
def test_lasting_trouble_is_told_once(trouble, phrase):
    ((step, warning),) = warnings([HEALTHY | trouble] * 20)
    assert step == 3
    assert phrase in warning


def test_only_a_real_recovery_rearms_the_warning():
    tied, hovering = [{"tied_groups": 1}] * 4, [{"tied_groups": 0.8}] * 4
    steps = [*tied, *hovering, *tied, *[HEALTHY] * 4, *tied]
    assert [step for step, _ in warnings(steps)] == [3, 19]


def test_one_bad_step_is_no_trouble():
    bad = {"tied_groups": 1, "success": 0, "skipped_updates": 1}
    assert warnings([bad, *[HEALTHY] * 5, bad, HEALTHY]) == []


def test_a_judge_that_fails_from_the_start_is_reported_at_once():
    health = Health()
    first, second = (health.observe({"judge/failure_rate": 1.0}) for _ in range(2))
    assert "Every judgement" in first[0] and not second
