import matplotlib.image

from grpo_jax.reporting.summary import plot, print_table


def scores(success):
    means = {"success": success, "tool_accuracy": 0.8, "turns": 2.2, "tokens": 14.0}
    intervals = {f"{name}_interval": [0.9 * mean, 1.1 * mean] for name, mean in means.items()}
    return {"n": 200, **means, **intervals}


FULL = {
    "eval": {"final": scores(0.8), "warm_start": scores(0.3), "untrained": scores(0)},
    "gain": {"mean": 0.5, "interval": [0.4, 0.6]},
    "reuse": {
        "n": 4,
        "model_calls_saved": 0.625,
        "success_with": 0.75,
        "success_without": 1.0,
        "success_difference_interval": [-0.7, 0.4],
        "exact_repeats": 0.25,
        "calls_with": [2, 0, 1, 0],
        "calls_without": [2, 2, 2, 2],
    },
}
BARE = {"eval": {r"[/red] $\x$": scores(0.5)}}
ROWS = [
    *({"step": step, "success": step / 20} for step in range(1, 17)),
    {"step": 8, "validation/success": 0.5},
    {"step": 17, "success": None},
]


def test_the_table_shows_every_part_in_order(capsys):
    print_table(FULL)
    shown = capsys.readouterr().out
    parts = ["Untrained", "Warm start", "0.800", "[0.720, 0.880]", "+0.500", "-0.250", "62.5%"]
    positions = [shown.index(part) for part in parts]
    assert positions == sorted(positions)


def test_a_name_is_not_markup(capsys):
    print_table(BARE)
    assert r"[/red] $\x$" in capsys.readouterr().out


def test_the_figure_has_a_second_panel_only_for_reuse(tmp_path):
    plot(FULL, ROWS, tmp_path / "full.png")
    plot(BARE, [], tmp_path / "bare.png")
    full, bare = (matplotlib.image.imread(tmp_path / f"{name}.png") for name in ("full", "bare"))
    assert full.shape[1] == 2 * bare.shape[1]
