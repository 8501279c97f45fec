"""Plug-ins and `config.extra`, from the config to a whole run."""

import asyncio
import functools
import json
import linecache
import math
import re
import shlex
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from grpo_jax import api, references
from grpo_jax.learning import losses, packing
from grpo_jax.models.byte_tokenizer import byte_chat_format
from grpo_jax.runs import inputs
from grpo_jax.runs.config import fields, overridden, with_plugins
from grpo_jax.runs.sweep import cells_of, grid
from grpo_jax.runs.workdir import Workdir
from grpo_jax.stages.advantages import advantages_by
from grpo_jax.stages.base import per_trajectory
from grpo_jax.tasks.suite import Suite, check_prompts
from grpo_jax.training import builders
from grpo_jax.training.checkpoint import Checkpoints, Progress
from grpo_jax.types import InputError, Task, Verdict
from tests import tiny
from tests.stages.groups import attempt, run

PAGE = (Path(__file__).parents[2] / "docs" / "try-your-own-idea.md").read_text()
IDEAS = "\n\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S))
TASK = Task("t", "?")
SUITE = Suite(None, [TASK], [], [], lambda task, a: Verdict(True, float(a.answer), None))


def smoke(overrides=None, **plugins):
    return with_plugins(api.load_config("quickstart:smoke", overrides), **plugins)


def staged(config, *rewards):
    """Returns attempts with these rewards, after the config's stages. Each makes one call."""
    stage = builders.build_stages(config, SUITE, None)
    return run(stage, [attempt(str(reward)) for reward in rewards]).trajectories


def stored(folder, config):
    """Returns a workdir that looks like a run of `config`."""
    workdir = Workdir(folder)
    (folder / "checkpoints" / "0").mkdir(parents=True)
    workdir.write("config", {"config": config.to_dict()})
    return workdir


@pytest.fixture
def ideas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ideas.py").write_text(IDEAS)
    return tmp_path / "ideas.py"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-0.5", -0.5),
        ("1e-3", 0.001),
        ("true", True),
        ("None", None),
        ("-inf", -math.inf),
        ("(1, -2)", [1, -2]),
        ("a,b", "a,b"),
        ('"7"', "7"),
        ("", ""),
    ],
)
def test_extra_is_read_from_a_command_line_and_survives_storage(text, value, tmp_path):
    config = smoke({"extra.deep.x": text})
    assert repr(config.extra.deep.x) == repr(value)
    assert repr(stored(tmp_path, config).config().extra.deep.x) == repr(value)


def test_extra_can_be_assigned_replaced_and_varied():
    config = smoke({"extra": {"a": {"b": 1, "c": {}}, "tag": "x", "rate": 0.5}})
    config.extra.late = np.arange(2)
    config.extra.rate = "any type"
    found = overridden(config, {"extra.a": '{"d": 2}', "extra.tag": "12"}).extra
    assert found.to_dict() == {"a": {"d": 2}, "tag": "12", "rate": "any type", "late": [0, 1]}
    cells = cells_of(config, grid(["extra.new=-1,[2,3]"]), [0])
    assert [cell.config.extra.new for cell in cells] == [-1, [2, 3]]
    assert fields(cells[0].config)["extra.a.c"] == {}


def test_a_resume_checks_extra_like_any_field(tmp_path):
    given = {"extra.base_url": "a", "extra.pair": (1, 2), "extra.gap": math.nan}
    workdir = stored(tmp_path, smoke(given))
    workdir.require_same(smoke(given))
    with pytest.raises(InputError, match=r"extra\.base_url was 'a', and is now 'b'"):
        workdir.require_same(smoke(given | {"extra.base_url": "b"}))
    with pytest.raises(InputError, match=r"extra\.new was unset.*pair was \[1, 2\], and is now un"):
        workdir.require_same(smoke({"extra.new": 1}))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"grpo.advantage": "m:f", "grpo.variant": "ppo"}, "PPO takes its advantages"),
        ({"grpo.advantage": "m:f", "grpo.divide_by_std": False}, "replaces the formula"),
        ({"grpo.loss": "m:f", "grpo.variant": "gspo"}, "would replace the loss"),
        ({"grpo.loss": "m:f", "grpo.variant": "dapo"}, "Set grpo.refills=0"),
        ({"grpo.loss": "ideas.py"}, "takes FILE.py:NAME or module:NAME"),
        ({"optimizer.factory": optax.sgd(0.1)}, "lambda learning_rate:"),
        ({"method": "mine"}, "or FILE.py:NAME"),
        ({"extra.x": object()}, "not a object"),
        ({"extra.x": {1: 2}}, "text without dots"),
        ({"extra.x": 1, "extra.x.y": 2}, "holds no fields"),
    ],
)
def test_a_config_that_would_mislead_is_refused(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        smoke(overrides)


def test_an_advantage_gets_ties_but_no_missing_reward():
    stage = advantages_by(lambda rewards: rewards * len(rewards))
    group = run(stage, [attempt(reward=r) for r in (1.0, None, 1.0)])
    assert [t.advantage for t in group.trajectories] == [2, None, 2]
    assert group.counts == {"groups": 1, "tied_groups": 1, "missing_rewards": 1}
    assert run(advantages_by(lambda r: 1 / 0), [attempt()]).trajectories[0].advantage is None


def setting(**values):
    return per_trajectory(lambda task, found: replace(found, **values))


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        ({"advantage": lambda r: r.mean()}, "one number for each reward"),
        ({"advantage": lambda r: r * np.nan}, "must be finite"),
        ({"advantage": lambda r, beta: r}, "missing a required argument: 'beta'"),
        ({"advantage": "math:pi"}, "math:pi is a float"),
        ({"advantage": "math:nothing"}, "names no function"),
        ({"advantage": "/no/such.py:f"}, "there is no such file"),
        ({"stages": lambda group: None}, "must return a Group"),
        ({"stages": setting(reward=math.nan)}, "Use None"),
        ({"stages": setting(advantage=1.0)}, "Put the word advantages before it"),
        ({"stages": "advantages,advantages"}, "once"),
    ],
)
def test_a_faulty_advantage_or_stage_is_refused(plugins, message):
    with pytest.raises(InputError, match=re.escape(message)):
        staged(smoke(**plugins), 0, 1)


def test_stages_run_in_order_around_the_advantages():
    def shift(task, found):
        return replace(found, advantage=found.advantage + np.float32(1))

    config = smoke()
    config.grpo.advantage = lambda rewards: 2 * rewards
    config.grpo.stages = [setting(reward=3.0), "advantages", per_trajectory(shift)]
    (found,) = staged(overridden(config, {}), 0)
    assert json.dumps(found.advantage) == "7.0"


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda t: -t.logprobs.mean(), "one loss for each token"),
        (lambda t: t.logprobs / t.advantages, "not finite"),
        (lambda t: t.logprobs * (t.advantages - t.advantages.mean()), "mixes trajectories"),
        (lambda t: t.logprobs - t.reference_logprobs, "None unless grpo.kl"),
    ],
)
def test_a_faulty_loss_is_refused(loss, message):
    with pytest.raises(InputError, match=message):
        losses.checked(loss, "mine", has_reference=False)


def test_a_loss_gets_zero_advantages_and_no_nan_from_padding():
    loss = losses.checked(lambda t: t.logprobs / t.sampler_logprobs, "mine", False)
    tied = [tiny.trajectory(((1, 2), (3, 4)), advantage=0.0)]
    assert not packing.pack(tied, losses.Objective(), [128])
    (batch,) = packing.pack(tied, losses.Objective(loss), [128])
    assert (batch.weight > 0).sum() == 2
    x = jnp.array([-2.0, 0.0])
    tokens = losses.LossInputs(x, x, x, jnp.arange(2), mask=x < 0, sampler_logprobs=x)
    total, gradient = jax.jit(
        jax.value_and_grad(lambda x: loss(tokens._replace(logprobs=x))[0].sum())
    )(x)
    assert (total, gradient.tolist()) == (1, [-0.5, 0])


def first_update(config):
    optimizer = builders.build_optimizer(config)
    return float(jax.jit(lambda w: optimizer.update(w / 2, optimizer.init(w), w)[0])(1.0))


def test_an_optimiser_gets_the_settings_that_it_names_and_ignores_none(tmp_path):
    decayed = {"optimizer.weight_decay": 0.5, "optimizer.learning_rate": 0.1}
    assert first_update(smoke(decayed, optimizer="optax:adamw")) == first_update(smoke(decayed))
    assert first_update(smoke({"optimizer.learning_rate": 1}, optimizer=optax.sgd)) == -0.5
    with pytest.raises(InputError, match=r"would ignore optimizer\.weight_decay"):
        first_update(smoke(decayed, optimizer=optax.sgd))
    with pytest.raises(InputError, match="must return an optax optimiser"):
        first_update(smoke(optimizer=lambda rate: rate))
    stateless = {"trainable": {"w": np.ones(1)}, "optimizer": optax.sgd(0.1).init(1.0)}
    Checkpoints(tmp_path).save(Progress(0), **stateless)
    assert Checkpoints(tmp_path).restore(0, **stateless) == stateless


def test_a_command_finds_a_module_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "idea_here.py").write_text("def negated(rewards):\n    return -rewards\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [entry for entry in sys.path if entry not in ("", ".")])
    attempts = staged(smoke(advantage="idea_here:negated"), 1, 0)
    assert [attempt.advantage for attempt in attempts] == [-1, 0]
    with pytest.raises(InputError, match="No module named 'idea_nowhere'"):
        staged(smoke(advantage="idea_nowhere:negated"), 1, 0)


def test_a_plugin_that_the_method_never_loads_is_refused():
    config = smoke(advantage=np.sign, optimizer="optax:sgd")
    with (
        pytest.raises(InputError, match=r"does not use grpo\.advantage\. "),
        references.require_used(config),
    ):
        builders.build_optimizer(config)


@pytest.mark.parametrize("source", ["edited_idea.py", "edited_idea"])
def test_an_edit_to_a_plugin_or_its_import_is_noticed_and_loaded(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    helper = f"helper_{len(source)}"
    Path("edited_idea.py").write_text(f"from {helper} import K\ndef f(r): return r * K\n")
    Path(f"{helper}.py").write_text("K = 2\n")
    config = smoke(advantage=f"{source}:f")
    before = inputs.of_suite(config, SUITE)
    assert staged(config, 1)[0].advantage == 2
    assert not inputs.of_suite(config, SUITE).changes_from(before)
    Path(f"{helper}.py").write_text("K = 30\n")
    assert inputs.of_suite(config, SUITE).changes_from(before) == [f"{source}:f has changed"]
    assert staged(config, 1)[0].advantage == 30


CELL = """
    import functools
    SCALE, calls, seen = 2, 0, []
    def helper(r): return r + 1
    def plain(r, power=1):
        global calls
        calls += 1
        seen.append(r)
        return helper(r) * SCALE
    class Stateful:
        def __init__(self, k): self.k, self.calls = k, 0
        def __call__(self, r):
            self.calls += 1
            return r * self.k
    def make(k): return lambda r: r * k - 4
    instance, closure, bound = Stateful(5), make(6), functools.partial(plain, power=[7])
"""


def notebook_cell(code, has_source=True):
    """Runs code as IPython does, with its source in `linecache` under a new name."""
    code, name, defined = textwrap.dedent(code), f"<cell {len(linecache.cache)}>", {}
    if has_source:
        linecache.cache[name] = (len(code), None, code.splitlines(True), name)
    exec(compile(code, name, "exec"), defined)
    return defined


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("plain", "r + 1", "r + 9"),
        ("plain", "= 2, 0", "= 3, 0"),
        ("instance", "Stateful(5)", "Stateful(9)"),
        ("instance", "r * self.k", "r / self.k"),
        ("closure", "make(6)", "make(9)"),
        ("closure", "- 4", "- 9"),
        ("bound", "[7]", "[9]"),
    ],
)
def test_an_object_is_identified_by_its_source_and_settings_but_not_its_state(name, old, new):
    first = notebook_cell(CELL)[name]
    text = references.Passed.of(first)
    first(1)
    assert text == references.Passed.of(first) == references.Passed.of(notebook_cell(CELL)[name])
    assert text != references.Passed.of(notebook_cell(CELL.replace(old, new))[name])


def test_an_object_without_source_is_identified_by_its_bytecode():
    codes = [f"def bare(r): return r * {k}" for k in (1, 1, 2)]
    one, same, other = (references.Passed.of(notebook_cell(x, False)["bare"]) for x in codes)
    assert one == same != other


def test_an_object_is_recorded_with_its_source_and_must_be_passed_again(tmp_path):
    config = smoke(advantage=notebook_cell(CELL)["plain"], stages=[setting(reward=1.0)])
    workdir = stored(tmp_path, config)
    inputs.of_suite(config, SUITE).write(workdir)
    assert "def helper(r)" in inputs.recorded(workdir).plugins[config.grpo.advantage].text
    workdir.require_same(config)
    with pytest.raises(InputError, match=r"<object plain .* must be passed again"):
        workdir.require_same(smoke())
    with pytest.raises(InputError, match="Pass the object again"):
        staged(workdir.config(), 1)


def page_settings():
    """Returns the overrides of all the page's commands together."""
    commands = re.findall(r"```sh\n(.*?)```", PAGE, re.S)
    words = [word for command in commands for word in shlex.split(command)]
    return dict(x.removeprefix("--config.").split("=") for x in words if x.startswith("--config."))


def test_the_pages_examples_compute_what_they_say(ideas):
    config = smoke(page_settings())
    assert config.grpo.advantage == f"{ideas}:leave_one_out"
    found = staged(config, 1, 0, 0)
    assert [t.reward for t in found] == pytest.approx([0.95, -0.05, -0.05])
    assert [t.advantage for t in found] == pytest.approx([1, -0.25, -0.25])
    assert first_update(config) == pytest.approx(-config.optimizer.learning_rate)

    loss = losses.checked(references.plugin(config, "grpo.loss"), "with_entropy", False)
    old = jnp.array([-1.0, -3.0])
    tokens = functools.partial(losses.LossInputs, advantages=0 * old, sequence=jnp.zeros(2, int))
    gradient = jax.jit(jax.grad(lambda x: loss(tokens(x, old))[0].sum()))(old)
    assert gradient.tolist() == pytest.approx([0.01, -0.01])  # The rarer token becomes likelier.

    suite = references.plugin(config, "data.name")(config)
    assert len({task.id for task in (*suite.train, *suite.validation, *suite.test)}) == 24
    asyncio.run(check_prompts(config, suite, byte_chat_format()))  # As a run does at its start.
    task = suite.test[0]
    assert suite.verify(task, replace(attempt(), answer=task.reference)).success


@pytest.mark.slow
def test_a_run_with_all_the_pages_plugins_resumes_until_they_are_edited(ideas, tmp_path):
    settings = page_settings() | tiny.BRIEF_RUN
    asyncio.run(api.train(smoke(settings), "run"))
    summary = asyncio.run(api.train(smoke(settings | {"grpo.steps": 2}), "run"))
    rows = list(map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()))
    # Random weights fail every task, so only the page's loss can give a gradient.
    assert [(row["tied_groups"], row["gradient_norm"] > 0) for row in rows] == [(1, True)] * 2
    assert "reward/fee" in rows[0] and "plugins" in summary["inputs"]
    assert len(inputs.recorded(Workdir("run")).plugins) == 5

    ideas.write_text(IDEAS.replace("0.05", "0.06"))
    with pytest.raises(InputError, match=r"ideas\.py:charge_for_calls has changed"):
        asyncio.run(api.train(smoke(settings | {"grpo.steps": 3}), "run"))


@pytest.mark.slow
def test_the_pages_objects_train_and_only_the_method_is_needed_to_evaluate(ideas):
    page = references.load_module(str(ideas))
    summary = asyncio.run(page.main())
    assert asyncio.run(page.main()) == json.loads(json.dumps(summary))
    with pytest.raises(InputError, match="must be passed again"):
        asyncio.run(api.train(smoke({"extra.negative_weight": 0.5}), "runs/mine"))
    config = Workdir("runs/mine").config({"method": page.easy_first})
    (found,) = asyncio.run(api.evaluate(config, "runs/mine"))["eval"].values()
    assert found["values"] == summary["eval"]["final"]["values"]


@pytest.mark.slow
def test_a_sweep_over_a_loss_shares_a_warm_start_that_never_uses_it(ideas):
    def unused(tokens):
        jax.debug.callback(lambda x: sizes.append(x.size), tokens.logprobs)
        return -tokens.logprobs

    sizes = []
    variants = {"plain": {}, "mine": {"grpo.loss": unused, "extra.beta": -1.5}}
    config = smoke(tiny.BRIEF_RUN | {"grpo.steps": 0})
    results = asyncio.run(api.sweep(config, dict(reversed(variants.items())), "sweep"))
    assert all(isinstance(result, dict) for result in results.values()), results
    assert sizes and max(sizes) <= 8  # Only the few tokens that `losses.checked` tries.
    assert len(list(Path("sweep/.starts").iterdir())) == 1
    page = api.report("sweep", "report.html").read_text()
    assert "extra.beta" in page and "object unused" in page


@pytest.mark.slow
def test_a_stage_may_drop_every_attempt(tmp_path):
    config = smoke(tiny.BRIEF_RUN | {"warm_start.demonstrations": 0})
    rows = []
    dropping = api.train(
        config, tmp_path, lambda _, row: rows.append(row), stages=lambda g: replace(g, chains=())
    )
    asyncio.run(dropping)
    assert rows[0]["tokens/update"] == 0
