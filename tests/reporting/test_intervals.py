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


def test_an_unpaired_difference_is_welchs():
    after, before = [1, 4, 2, 8, 5], [0, 1, 1]
    expected = stats.ttest_ind(after, before, equal_var=False).confidence_interval()
    assert intervals.difference(after, before)[1:] == pytest.approx(expected)


def test_a_ratios_bounds_are_where_a_paired_test_turns():
    above, below = np.array([[1, 0, 1, 1, 0, 1, 1, 1] * 4, [1, 1, 1, 1, 0, 1, 0, 2] * 4])
    ratio, *bounds = intervals.paired_ratio(above, below)
    assert ratio == pytest.approx(6 / 7) and bounds[0] < ratio < bounds[1]
    chances = [stats.ttest_1samp(above - bound * below, 0).pvalue for bound in bounds]
    assert chances == pytest.approx([0.05, 0.05])
    assert intervals.paired_ratio([1, 1, 1], [1, -1, 1]).high == np.inf
