import math

import numpy as np
import pytest
from scipy import stats

from grpo_jax.reporting import intervals
from grpo_jax.types import InputError


@pytest.mark.parametrize("wins", [0, 7, 20])
def test_share_matches_scipy(wins):
    expected = stats.binomtest(wins, 20).proportion_ci(method="wilson")
    assert intervals.share(np.arange(20) < wins) == pytest.approx((wins / 20, *expected))


def test_mean_matches_scipy():
    values = [1, 2, 2, 7]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert intervals.mean(values) == pytest.approx((3, *expected))
    assert intervals.mean([4]) == (4, -math.inf, math.inf)


@pytest.mark.parametrize(("won", "lost"), [(0, 0.005), (0.01, 0.01), (0.4, 0.05)])
def test_paired_interval_covers_the_truth(won, lost):
    draws = np.random.default_rng(0).random((500, 200))
    estimates = [intervals.paired_difference(d < won, d > 1 - lost) for d in draws]
    assert np.mean([e.low <= won - lost <= e.high for e in estimates]) > 0.93


def test_equal_outcomes_leave_some_doubt():
    outcomes = [True, False] * 500
    estimate = intervals.paired_difference(outcomes, outcomes)
    assert estimate == pytest.approx((0, -0.0028, 0.0028), abs=1e-4)


def test_paired_numbers_use_their_differences():
    assert intervals.paired_difference([3, 5, 9], [2, 3, 3]) == intervals.mean([1, 2, 6])


def test_missing_outcomes_are_refused():
    with pytest.raises(InputError, match="at least one"):
        intervals.share([])
    with pytest.raises(InputError, match="Cannot pair"):
        intervals.paired_difference([1], [1, 0])


def test_an_unpaired_difference_is_newcombes():
    found = intervals.unpaired_difference(intervals.wilson(56, 70), intervals.wilson(48, 80))
    assert found == pytest.approx((0.2, 0.0524, 0.3339), abs=1e-4)


def test_a_ratios_bounds_are_where_a_paired_test_turns():
    def ratio_of(above, below):
        means = [intervals.mean(x) for x in (above, below, np.subtract(above, below))]
        return intervals.ratio(means[0].mean, means[1].mean, [x.high - x.mean for x in means])

    above, below = np.array([[1, 0, 1, 1, 0, 1, 1, 1] * 4, [1, 1, 1, 1, 0, 1, 0, 2] * 4])
    ratio, *bounds = ratio_of(above, below)
    assert ratio == pytest.approx(6 / 7) and bounds[0] < ratio < bounds[1]
    chances = [stats.ttest_1samp(above - bound * below, 0).pvalue for bound in bounds]
    assert chances == pytest.approx([0.05, 0.05])
    assert ratio_of([1, 1, 1], [1, -1, 1]).high == np.inf


def test_equal_clusters_give_students_interval_over_their_means():
    values, clusters = [1, 3, 2, 2, 9, 5], "aabbcc"
    assert intervals.mean(values, clusters) == pytest.approx(intervals.mean([2, 2, 7]))
    assert intervals.mean(values, "aaaaaa").high == math.inf


@pytest.mark.parametrize("p", [0.02, 0.5, 0.9, 0.98])
@pytest.mark.parametrize("correlation", [0.3, 0.999])
@pytest.mark.parametrize("sizes", [[3] * 50, [32] * 8, [20] * 3, [40, 20, 10, 5, 3, 2, 1, 1] * 2])
def test_intervals_over_clusters_cover_the_truth(sizes, correlation, p):
    rng, clusters = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes).tolist()
    strength, covered = 1 / correlation - 1, []

    def outcomes(p):
        chances = rng.beta(strength * p, strength * (1 - p), len(sizes))
        return rng.random(len(clusters)) < chances[clusters]

    for _ in range(300):
        after, before = outcomes(p), outcomes(0.95)
        numbers = rng.normal(p, correlation, len(sizes))[clusters] + rng.normal(0, 0.3, len(after))
        estimates = intervals.share(after, clusters), intervals.mean(numbers, clusters)
        change = intervals.paired_difference(after, before, clusters=clusters)
        covered.append(
            [*(e.low <= p <= e.high for e in estimates), change.low <= p - 0.95 <= change.high]
        )
    assert np.mean(covered, axis=0).min() > 0.91


def test_clusters_widen_an_interval_only_as_far_as_they_fail_together():
    def width(*arguments):
        found = intervals.share(*arguments)
        return found.high - found.low

    outcomes, clusters = np.random.default_rng(0).random(400) < 0.6, np.arange(400) // 4
    assert width(outcomes, clusters) == pytest.approx(width(outcomes), rel=0.15)
    assert width(outcomes[clusters], clusters) == pytest.approx(width(outcomes[:100]), rel=0.03)
