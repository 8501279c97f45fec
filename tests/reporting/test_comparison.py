"""Seeded simulations of the report's intervals, over chained tasks and several seeds."""

import numpy as np
import pytest
from scipy import special, stats

from grpo_jax.reporting import intervals, scores
from grpo_jax.reporting.comparison import Run, Variant, cells, compare

TRIALS = 300


def evaluated(success, **fields):
    values = {"success": list(map(int, success))} | fields.pop("values", {})
    return {"n": len(success), "tasks": "t", "values": values, **fields}


def variant(name, finals, start=None, first_seed=0):
    starts = {"warm_start": start} if start else {}
    summaries = ({"eval": {**starts, "final": final}} for final in finals)
    return Variant(name, [Run({"seed": i}, s, [], {}) for i, s in enumerate(summaries, first_seed)])


def row(ours, baseline, measure="success"):
    rows = compare([baseline, ours], baseline)
    return next(r for r in rows if (r.variant, r.measure) == (ours.name, measure))


def holds(estimate, truth):
    return estimate.low <= truth <= estimate.high


def solving(count, n=200):
    return evaluated(np.arange(n) < count)


@pytest.mark.parametrize(
    ("seeds", "their_seeds", "luck"),
    [(2, 2, 0.5), (3, 3, 0.5), (5, 5, 0.1), (3, 1, 0.5), (3, 4, 1)],
)
def test_intervals_cover_the_luck_of_both_tasks_and_seeds(seeds, their_seeds, luck):
    rng, clusters, found = np.random.default_rng(0), np.arange(90) // 3, []

    def trained(name, count):
        chances = special.expit(ease + rng.normal(0, luck, (count, 1)))  # 0.5 on average.
        outcomes = (rng.random(chances.shape) < chances)[:, clusters]
        return variant(name, [evaluated(x, clusters=clusters.tolist()) for x in outcomes])

    for _ in range(TRIALS):
        ease = rng.normal(0, 1, 30)
        found.append(row(trained("b", seeds), trained("a", their_seeds)))
    assert np.mean([holds(r.estimate, 0.5) for r in found]) > 0.93
    assert np.mean([holds(r.difference, 0) for r in found]) > 0.93


def test_seeds_that_disagree_show_no_clear_difference_and_seeds_that_agree_do():
    def rows(*counts):
        baseline = variant("a", [solving(100)] * len(counts), solving(60))
        ours = variant("b", map(solving, counts), solving(60))
        return row(ours, baseline), row(ours, baseline, "gain")

    for found in rows(190, 90):
        assert found.difference.mean == pytest.approx(0.2) and holds(found.difference, 0)
    assert holds(found.ratio, 1)
    for found in rows(150, 158, 146):
        assert found.difference.low > 0.1
    assert found.ratio.low > 1


def test_a_measure_that_some_tasks_lack_is_unpaired_and_shows_the_seeds_spread():
    def final(level, first):
        errors = [level + 0.01 * (i % 2) for i in range(50)]
        positions = {"errors": list(range(first, first + 50))}
        return evaluated([1] * 60, values={"errors": errors}, positions=positions)

    baseline = variant("a", [final(0.5, 0), final(0.5, 1)])
    found = row(variant("b", [final(0.9, 2), final(0.4, 3)]), baseline, "errors")
    assert found.difference.mean == pytest.approx(0.15)
    assert not found.is_paired and holds(found.difference, 0)


def test_one_seed_of_independent_tasks_gets_the_textbook_intervals():
    found = row(variant("b", [solving(150)]), variant("a", [solving(120)]))
    assert found.estimate[1:] == pytest.approx(
        stats.binomtest(150, 200).proportion_ci(0.95, "wilson")
    )
    pair = (solving(count)["values"]["success"] for count in (150, 120))
    assert found.difference == intervals.paired_difference(*pair)


@pytest.mark.parametrize("sizes", [[3] * 20, [8] * 7 + [2]])
def test_format_1_has_its_chains_read_as_runs_of_consecutive_tasks(sizes):
    clusters = np.repeat(np.arange(len(sizes)), sizes)
    passed = [int(i % 4 > 0) for i in range(len(sizes))]
    values = {"chain_success": passed, "tool_accuracy": [1] * len(clusters)}
    final = evaluated(np.array(passed)[clusters], values=values)
    start = evaluated([0] * len(clusters), values={"chain_success": [0] * len(sizes)})
    old = {"eval": {"warm_start": start, "final": final}, "gain": {}}
    found, successes = scores.upgraded(old, "own"), final["values"]["success"]
    assert found["eval"]["final"]["success_interval"] == [*intervals.share(successes, clusters)[1:]]
    assert found["eval"]["final"]["chain_success_interval"] == [*intervals.share(passed)[1:]]
    gain = intervals.paired_difference(successes, start["values"]["success"], clusters=clusters)
    assert found["gain"] == scores.as_data(gain)
    assert found["eval"]["final"]["no_tool_error"] == 1
    assert "tool_accuracy" not in found["eval"]["final"]["values"]


def test_a_reward_tells_variants_apart_where_none_succeeds():
    def rewarded(level):
        return evaluated([0] * 20, values={"reward": [level + i / 100 for i in range(20)]})

    baseline, ours = (variant(str(x), [rewarded(x)], rewarded(0.1)) for x in (0.3, 0.5))
    assert row(ours, baseline, "reward").difference.low > 0.19
    assert row(ours, baseline, "reward_gain").ratio.mean == pytest.approx(2)
    gains = scores.gains(ours.runs[0].summary["eval"])
    assert (gains["gain"]["mean"], gains["reward_gain"]["mean"]) == pytest.approx((0, 0.4))


@pytest.mark.parametrize(
    ("path", "changed", "is_compared"),
    [
        ("a.py", "train", True),
        ("a.py", "test", False),
        ("a.py", "task_file", False),
        ("b.py", "task_file", True),
    ],
)
def test_no_difference_is_given_across_an_edit(path, changed, is_compared):
    def recorded(name, path, **inputs):
        inputs = dict.fromkeys(["train", "test", "task_file"], "old") | inputs
        summary = {"eval": {"final": solving(9)}, "inputs": inputs}
        return Variant(name, [Run({"seed": 0, "data.task_file": path}, summary, [], {})])

    found = row(recorded("b", path, **{changed: "new"}), recorded("a", "a.py"))
    assert (found.difference is not None) == is_compared


def test_each_family_is_compared_on_its_own_tasks():
    labels = {"by_family": ["easy"] * 20 + ["hard"] * 20 + ["lone"]}
    baseline = variant("a", [evaluated([1] * 20 + [0] * 21, labels=labels)] * 2)
    ours = variant("b", [evaluated([1] * 41, labels=labels)] * 2)
    older = variant("c", [solving(3, 41)])
    rows = {(r.variant, r.measure): r for r in compare([baseline, ours, older], baseline, True)}
    assert list(rows) == [(v, f"Family: {x}") for x in ("easy", "hard", "lone") for v in "ab"]
    easy, hard = rows["b", "Family: easy"], rows["b", "Family: hard"]
    assert (hard.n, hard.seeds, hard.is_paired) == (20, 2, True)
    assert holds(easy.difference, 0) and hard.difference.low > 0.5
    assert rows["a", "Family: lone"].n == 1 and cells(rows["b", "Family: lone"])
