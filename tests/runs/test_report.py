import base64
import csv
import json
import re

import pytest

from grpo_jax import api
from grpo_jax.reporting import intervals
from grpo_jax.reporting.trajectories import save_groups
from grpo_jax.runs.config import from_fields
from grpo_jax.runs.workdir import Workdir
from grpo_jax.training import evaluation
from grpo_jax.types import Conversation, Group, Message, Task, ToolCall, Trajectory
from tests.browser import HOSTILE, browser

FORMULA = "=cmd|<b>$x^$"


def episode(success, **more):
    said = Message("assistant", HOSTILE, (ToolCall("", HOSTILE, "\ud800"),))
    rewards = {"success": success, "right_tools": 1}
    return Trajectory((Conversation((said,)),), rewards=rewards, **more)


def scores(outcomes, prompt="?"):
    episodes = enumerate(episode(x, reward=x) for x in outcomes)
    groups = [Group((Task(str(i), prompt),), ((found,),)) for i, found in episodes]
    return evaluation.summarise(groups)


def write_run(path, outcomes, prompt="?", **settings):
    run = Workdir(path)
    (path / "trajectories").mkdir(parents=True)
    (path / "checkpoints/0").mkdir(parents=True)
    run.write("config", {"config": from_fields(settings).to_dict()})
    logged = ("success", "loss", "kl", "entropy", "generated_tokens", "tied_groups")
    rows = ({"step": i, "format_version": 1} | dict.fromkeys(logged, i / 9) for i in range(1, 9))
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    attempts = [(episode(x, reward=x, notes={"ruler": f"{x} {HOSTILE}"}),) for x in (0, 1)]
    group = Group((Task("t", HOSTILE, reference={1, 2}),), tuple(attempts))
    save_groups(path / "trajectories/step_00001.jsonl", [group])
    if outcomes:
        reuse = {"calls_with": [1, 0], "calls_without": [2, 2], "model_calls_saved": 0.75}
        reuse |= {"success_with": 1, "success_without": 1, "success_difference_interval": [-1, 1]}
        tested = {"warm_start": scores([0] * 8, prompt), "final": scores(outcomes, prompt)}
        run.write("summary", {"eval": tested, "reuse": reuse})


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    write_run(root / "base/seed_0", [1, 1, 1, 1, 1, 1, 0, 0])
    write_run(root / "base/seed_1", [1, 1, 1, 1, 1, 0, 1, 0], seed=1)
    write_run(root / FORMULA, [1, 1, 1, 0, 0, 0, 0, 0], **{"reward.judge.rubric": HOSTILE})
    write_run(root / "other_tasks", [1] * 8, "other", **{"data.seed": 1})
    (root / "broken/seed_0").mkdir(parents=True)
    (root / "broken/seed_0/error.txt").write_text("No room.")
    write_run(root / "running", None, **{"grpo.kl": 1})
    return api.report(root, root / "out/report.html", baseline="base")


def test_differences_are_paired_by_task_and_only_on_the_same_tasks(page):
    with page.with_suffix(".csv").open(newline="") as file:
        rows = {(row["variant"], row["measure"]): row for row in csv.DictReader(file)}
    assert {name for name, _ in rows} == {f"'{FORMULA}", "base", "other_tasks"}
    assert (rows["base", "success"]["seeds"], rows["base", "success"]["mean"]) == ("2", "0.75")
    found = rows[f"'{FORMULA}", "gain"]
    expected = intervals.mean([0, 0, 0, -1, -1, -0.5, -0.5, 0])  # The seeds have equal means.
    assert [float(found[f"difference{x}"]) for x in ("", "_low", "_high")] == pytest.approx(
        expected
    )
    assert found["ratio"] == "0.5" and rows["other_tasks", "success"]["difference"] == ""
    assert r"| =cmd\|\<b\>\$x\^\$ | success |" in page.with_suffix(".md").read_text()


@pytest.mark.slow
def test_the_page_shows_a_group_side_by_side_and_text_as_text(page, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    with browser(tmp_path) as window:
        window.get(page.as_uri())

        def find(selector):
            return window.find_elements("css selector", selector)

        for summary in find("summary")[:3]:
            summary.click()
        best, worst = find(".attempt")[:2]
        assert best.rect["y"] == worst.rect["y"] and best.rect["x"] < worst.rect["x"]
        assert "reward 1.000" in best.text and f"1 {HOSTILE}" in best.text
        assert window.title == "grpo-jax report" and not find("script, td b")
        assert [bool(image.get_property("naturalWidth")) for image in find("img")] == [True, True]
        assert HOSTILE in find("#settings")[0].text and "running, seed 0" in find("p.error")[0].text


def curve_titles(page):
    image = re.search(r'id="curves" src="[^,]*,([^"]*)"', page.read_text())[1]
    return set(re.findall("<!-- (.*?) -->", base64.b64decode(image).decode()))


def test_the_curves_show_how_training_went_and_no_kl_that_was_not_measured(page, tmp_path):
    titles = {"Loss", "Entropy", "Length (tokens per episode)", "Share of tied groups"}
    assert curve_titles(page) >= titles | {"KL from the start"}
    without_kl = curve_titles(api.report(page.parents[1] / "base", tmp_path / "base.html"))
    assert without_kl >= titles and "KL from the start" not in without_kl


def test_a_cell_that_failed_before_saving_is_named(page):
    assert "broken/seed_0 has failed" in page.read_text()


def test_a_sweep_over_the_layout_keeps_its_variants_and_their_seeds(tmp_path):
    for remat, seed in (("elementwise", 0), ("full", 0), ("full", 1), ("full", 2)):
        write_run(
            tmp_path / f"{remat}/seed_{seed}", [1, 0] * 4, seed=seed, **{"system.remat": remat}
        )
    table = api.report(tmp_path, tmp_path / "report.html").with_suffix(".md").read_text()
    assert "| elementwise | success | 1 |" in table and "| full | success | 3 |" in table


def test_only_an_older_report_is_overwritten(page, tmp_path):
    run, mine = page.parents[1] / "running", tmp_path / "prompts.csv"
    mine.write_text("prompt\n")
    with pytest.raises(api.InputError, match="not a report's table"):
        api.report(run, tmp_path / "prompts.html")
    assert mine.read_text() == "prompt\n" and api.report(run, api.report(run, tmp_path / "a.html"))


def test_what_is_no_run_or_no_variant_is_refused(page, tmp_path):
    with pytest.raises(api.InputError, match="holds no run"):
        api.report(tmp_path, tmp_path / "report.html")
    with pytest.raises(api.InputError, match="baseline must be one of"):
        api.report(page.parents[1], tmp_path / "report.html", baseline="none")
