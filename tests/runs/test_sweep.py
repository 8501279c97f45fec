import asyncio
import json
import subprocess
import sys

import pytest

from grpo_jax import api
from grpo_jax.runs import inputs, shipped, sweep, warm_start, workdir
from grpo_jax.runs.sweep import cells_of, grid, load_sweep
from grpo_jax.runs.workdir import Workdir
from grpo_jax.tasks.suite import build_suite
from tests import tiny


def command(*arguments):
    program = [sys.executable, "-m", "grpo_jax.experiments.sweep", *arguments]
    return subprocess.run(program, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("name", shipped("sweeps"))
def test_every_shipped_sweep_has_cells_that_differ(name):
    for variant in ("", ":smoke"):
        cells = load_sweep(name + variant, {}, [0, 1])
        assert len({cell.folder for cell in cells}) == len(cells) >= 4
    assert len({repr(cell.config) for cell in load_sweep(name, {}, [0, 1])}) == len(cells)


@pytest.mark.slow
def test_a_grid_is_numbered_seed_by_seed():
    listed = command("--config=quickstart", "--vary=grpo.kl=0,0.1", "--seeds=3,4", "--list")
    assert listed.stdout.split()[1::2] == [
        f"grpo.kl={kl}/seed_{seed}" for seed in (3, 4) for kl in ("0", "0.1")
    ]
    assert list(grid(["model.name=a/b", "grpo.kl=0,1"])) == [
        f"model.name=a_b,grpo.kl={kl}" for kl in (0, 1)
    ]


def test_a_folder_is_not_named_after_a_secret_and_an_old_one_is_renamed(tmp_path):
    variants = grid(["remote.base_url=http://me:SECRET@a/v1,http://me:OTHER@a/v1"])
    names = ["remote.base_url=http_______a_v1", "remote.base_url=http_______a_v1-2"]
    assert list(variants) == names
    assert variants[names[1]] == {"remote.base_url": "http://me:OTHER@a/v1"}

    cells = cells_of(api.load_config("quickstart"), variants, [0])
    old = tmp_path / "remote.base_url=http___me_SECRET_a_v1" / "seed_0"
    old.mkdir(parents=True)
    stored = {"format_version": 1, "config": cells[0].config.to_dict()}
    (old / "config.json").write_text(json.dumps(stored))
    sweep._mask_folder_names(Workdir(tmp_path), cells)
    assert [path.name for path in tmp_path.iterdir()] == names[:1]


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ({"../up": {}}, "a folder's name"),
        ({"a": {"grpo.kll": 1}}, "Did you mean"),
        ({}, "at least"),
    ],
)
def test_a_mistake_is_found_before_anything_runs(variants, message):
    with pytest.raises(api.InputError, match=message):
        cells_of(api.load_config("quickstart"), variants, [0])


@pytest.mark.parametrize("line", ["VARIANTS = ['a']", "SETTINGS = None", "CONFIG = 3"])
def test_a_file_of_the_wrong_form_is_refused(line, tmp_path):
    (tmp_path / "mine.py").write_text(f"CONFIG = 'quickstart'\nVARIANTS = {{'a': {{}}}}\n{line}")
    with pytest.raises(api.InputError, match=line.split()[0]):
        load_sweep(str(tmp_path / "mine.py"), {}, [0])


def test_a_retest_waits_for_its_run_and_a_busy_cell_has_not_failed(tmp_path, monkeypatch):
    config = api.load_config("quickstart:smoke")
    cells = cells_of(config, {"run": {}, "other": {}}, [0], {"terse": {"agent.max_tokens": 1}})
    run, other = (Workdir(tmp_path / cell.folder) for cell in cells[:2])

    async def evaluate(config, folder):
        return {"eval": {"step_3": Workdir(folder).read("summary")}, "inputs": {}}

    async def meanwhile():
        with run.locked():
            retest = asyncio.create_task(sweep.run_cell(cells[2], cells, tmp_path))
            await asyncio.sleep(0)
            (run.checkpoints / "3").mkdir(parents=True)
            run.write("config", {"config": cells[0].config.to_dict()})
            inputs.of_suite(config, build_suite(config)).write(run)
            run.write("summary", {"eval": {}})
        return await retest

    monkeypatch.setattr("grpo_jax.runs.evaluate.evaluate", evaluate)
    monkeypatch.setattr(sweep, "_POLLING_SECONDS", 0)
    assert asyncio.run(meanwhile())["eval"] == {"final": {"eval": {}}}
    with other.locked(), pytest.raises(workdir.Busy):
        asyncio.run(sweep.run_cell(cells[1], cells, tmp_path))
    assert not list(tmp_path.rglob("error.txt"))


@pytest.mark.slow
def test_the_command_goes_on_past_a_failed_cell(tmp_path):
    done = command("--config=quickstart:smoke", "--vary=data.name=a,b", f"--workdir={tmp_path}")
    assert done.returncode == 1 and "data.name=a/seed_0 data.name=b/seed_0" in done.stderr
    assert "not 'b'" in (tmp_path / "data.name=b/seed_0/error.txt").read_text()


@pytest.mark.slow
def test_variants_share_a_start_and_a_second_pass_repeats_nothing(tmp_path, monkeypatch):
    made, make = [], warm_start.make
    monkeypatch.setattr(
        warm_start, "make", lambda config, *rest: made.append(1) or make(config, *rest)
    )
    config = api.load_config("quickstart:smoke", tiny.BRIEF_RUN)
    variants = {"plain": {}, "broken": {"data.name": "nothing"}, "hot": {"agent.temperature": 2}}
    variants["cold_start"] = {"warm_start.demonstrations": 0}
    results = asyncio.run(api.sweep(config, variants, tmp_path))
    assert isinstance(results.pop("broken/seed_0"), api.InputError) and len(made) == 2
    starts_of = [summary["eval"]["warm_start"] for summary in results.values()]
    assert starts_of[0] == starts_of[1]

    cells = cells_of(config, variants, [0], {"terse": {"agent.max_tokens": 1}})
    retest = asyncio.run(sweep.run_cell(cells[-1], cells, tmp_path))
    assert retest["eval"]["final"]["tokens"] == 1 and len(made) == 2

    table = api.report(tmp_path, tmp_path / "report.html").with_suffix(".md").read_text()
    rows = [line.split(" | ") for line in table.splitlines() if " success " in line]
    assert [row[0] for row in rows] == ["| plain", "| hot", "| cold_start", "| terse"]
