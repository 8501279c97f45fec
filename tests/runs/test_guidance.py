"""Guidance on the helpdesk. A scripted policy or random weights stand in for a model."""

import asyncio
import collections
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from grpo_jax import api, methods
from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.configs import base
from grpo_jax.reporting.metrics import describe, read_metrics
from grpo_jax.reporting.summary import print_table
from grpo_jax.reporting.trajectories import load_groups, save_groups, without_tasks
from grpo_jax.reuse.binding import Search
from grpo_jax.runs import guidance, memory, warm_start
from grpo_jax.runs.sweep import load_sweep
from grpo_jax.stages import guidance as stages
from grpo_jax.tasks.suite import build_suite, play
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool
from grpo_jax.training.checkpoint import Checkpoints, Progress
from grpo_jax.training.evaluation import by_verifier
from grpo_jax.types import Group, InputError, Options, Task, Trajectory, Verdict
from tests.stages.groups import attempt, run
from tests.tiny import BRIEF_RUN

GUIDE = attempt("right")


def helpdesk(**settings):
    config = api.load_config("helpdesk", {"data.num_train": 90, "grpo.guidance": "memory"})
    config.update_from_flattened_dict(settings)
    return config, build_suite(config)


def writer_of(config, suite, assess=None):
    return asyncio.run(guidance.Writer.load(config, suite, assess or by_verifier(suite.verify)))


def guidance_of(config, suite, assess=None):
    assess = assess or by_verifier(suite.verify)
    writer = writer_of(config, suite, assess) if config.grpo.guidance == "memory" else None
    return guidance.Guides(config, suite, assess, lambda guide: guide, writer)


def scored(success, advantage=0.0):
    return attempt(rewards={"success": success}, reward=0.0, advantage=advantage)


def failed_at(task):
    return Group((task,), ((scored(0),), (scored(0),)))


async def always(task):
    return stages.Found(GUIDE, 3)


def test_only_a_group_without_a_success_is_guided_and_it_leaves_the_policy_loss():
    mixed = run(stages.guidance(always), [scored(1, 1.0), scored(0, -1.0)])
    unscored = run(stages.guidance(always), [attempt(), attempt()])
    untied = run(stages.guidance(always), [scored(0, 1.0), scored(0, -1.0)])
    assert (mixed.guides, unscored.guides, untied.guides) == ((), (), (GUIDE,))
    assert [t.advantage for t in mixed.trajectories + untied.trajectories] == [1, -1, None, None]
    metrics = describe([mixed, untied])
    assert [metrics[x] for x in ("guided_groups", "guidance/found", "success")] == [0.5, 1, 0.25]
    for_a_critic = run(stages.guidance(always, False), [scored(0, 1.0)])
    assert for_a_critic.guides and for_a_critic.trajectories[0].advantage == 1


def test_a_guide_is_logged_and_forgotten_with_its_task(tmp_path):
    tasks = Task("a", "first"), Task("b", "second"), Task("c", "third")
    group = Group(tasks, ((Trajectory(()),) * 3,), guides=(None, GUIDE, Trajectory((), "kept")))
    save_groups(log := tmp_path / "log.jsonl", [group])
    log.write_text(without_tasks(log.read_text(), None, ["second"])[0])
    assert [guide and guide.answer for guide in load_groups(log)[0].guides] == [None, "kept"]


def test_two_demonstrations_a_family_reach_the_other_tasks():
    config, suite = helpdesk()
    shown = []

    async def demonstrate(task, kind, seed):
        shown.append(task.family)
        return await suite.demonstrate(task, kind, seed)

    writer = writer_of(config, replace(suite, demonstrate=demonstrate))
    found = asyncio.run(writer.write_many(suite.train[18:]))
    assert set(collections.Counter(shown).values()) == {2}
    pairs = zip(suite.train[18:], found, strict=True)
    assert all(guide and suite.verify(task, guide).success for task, (guide, _) in pairs)


def test_the_warm_start_and_memory_get_the_same_few_demonstrations():
    config, suite = helpdesk(**{"warm_start.per_family": 1, "warm_start.kind": "correct"})
    shown = guidance.shown_tasks(config, suite, "correct")
    assert shown == writer_of(config, suite).demonstrated == suite.train[:9]
    assert guidance_of(config, suite).after(Progress(0), []).demonstrated == []
    config.update_from_flattened_dict(
        {"grpo.guidance": "demonstrations", "warm_start.kind": "format"}
    )
    guides, at = guidance_of(config, suite), Progress(0)
    groups = [asyncio.run(guides.stage(at)(failed_at(task))) for task in suite.train[8:10]]
    assert [bool(group.guides) for group in groups] == [True, False]
    assert guides.after(at, groups).demonstrated == [suite.train[8].id]


def test_one_success_of_the_policy_reaches_its_kind_from_the_next_step_and_a_held_out_one_never():
    config, suite = helpdesk(**{"warm_start.per_family": 0})
    guides, start = guidance_of(config, suite), Progress(0)

    def after_solving(task):
        success = asyncio.run(suite.demonstrate(task, "correct", 0))
        group = Group((task,), ((replace(success, rewards={"success": 1.0}),),))
        return guides.after(start, [group])

    def is_guided(at, task):
        return bool(asyncio.run(guides.stage(at)(failed_at(task))).guides)

    at, other = after_solving(suite.train[8]), suite.train[17]
    resumed = Progress(0, solutions=json.loads(json.dumps(at.solutions)))
    assert is_guided(at, other) and is_guided(resumed, other) and not is_guided(start, other)
    assert not is_guided(at, suite.test[8]) and not is_guided(at, suite.validation[8])
    assert after_solving(suite.test[8]).solutions == [] == at.demonstrated


def test_the_binding_does_not_depend_on_a_reference_or_a_family():
    config, suite = helpdesk(**{"grpo.guidance_tries": 6})

    def played(task):
        seen = []

        async def refuse(task, episode):
            seen.append(episode)
            return Verdict(False, hash(task.family) % 7, None)

        writer = writer_of(config, suite, refuse)
        assert asyncio.run(writer.write(writer.binder([]), task)) == (None, 6)
        return seen

    task, other = suite.train[25], suite.train[26]
    assert played(task) == played(replace(task, family="", reference=other.reference)) != []


def test_without_a_verifier_a_guide_needs_the_judges_yes_and_few_are_asked_about():
    config, suite = helpdesk()
    task, asked = suite.train[25], []
    attempts = [(Trajectory((), "worse", reward=0.2),), (Trajectory((), "better", reward=0.7),)]

    def guided(passes):
        async def judge(task, episode):
            asked.append(episode.answer)
            return Verdict(passes(episode), 0, None)

        asked.clear()
        stage = guidance_of(config, replace(suite, verify=None), judge).stage(Progress(0))
        return asyncio.run(stage(Group((task,), tuple(attempts)))).guides

    assert not guided(lambda episode: True) and asked == ["better"]
    assert not guided(lambda episode: False) and len(asked) == 1 + 3
    (guide,) = guided(lambda episode: suite.verify(task, episode).success if episode.turns else 0)
    assert guide.answer == task.reference["answer"]


def smoke_trainer(settings, **parts):
    config = api.load_config("quickstart:smoke", {"grpo.guidance": "memory"} | settings)
    config.agent.max_turns = 3
    suite = build_suite(config)
    return config, suite, asyncio.run(methods.build_grpo(config, suite, **parts))


def test_a_methods_own_agent_plays_the_guides():
    def agent(model, max_turns):
        async def episode(task, session, memory, options):
            own = SimpleNamespace(instructions="Be brief.", tools=session.tools, call=session.call)
            return await ToolLoop(model, max_turns)(task, own, memory, options)

        return episode

    config, suite, trainer = smoke_trainer({}, agent=agent)
    stage = asyncio.run(guidance.with_guidance(config, suite, trainer)).guidance.stage(Progress(0))
    (guide,) = asyncio.run(stage(failed_at(suite.train[0]))).guides
    assert guide.messages[0].content == "Be brief."


def test_the_verifier_guides_no_run_that_the_judge_alone_rewards():
    config, suite, trainer = smoke_trainer({})
    config.reward.weights.ruler = 1.0

    async def approves(task, episode):
        return Verdict(episode.answer != "bad", 0, None)

    judges = SimpleNamespace(assessor=lambda s: by_verifier(s.verify) if s.verify else approves)
    trainer = asyncio.run(guidance.with_guidance(config, suite, replace(trainer, judges=judges)))

    def is_guided(answer, success):
        only = Trajectory((), answer, rewards={"success": success}, reward=0.5)
        group = Group((suite.train[0],), ((only,),))
        return bool(asyncio.run(trainer.guidance.stage(Progress(0))(group)).guides)

    assert is_guided("bad", success=1.0) and not is_guided("good", success=0.0)


@pytest.mark.parametrize("may_write", [False, True])
def test_memory_tries_a_tool_with_side_effects_only_when_allowed(may_write, caplog):
    config, suite = helpdesk(**{"grpo.guidance_may_write": may_write, "warm_start.per_family": 1})
    refunded = []

    async def refund(order: int) -> str:
        refunded.append(order)
        return "ok"

    async def demonstrate(task, kind, seed):
        return await play(shop, task, lambda n, _: "Done." if n else calling("refund", order=11))

    shop = FunctionEnvironment([FunctionTool(refund)])
    tasks = [Task(str(n), f"Refund order {n}.") for n in (11, 12)]
    suite = replace(suite, environment=shop, train=tasks, demonstrate=demonstrate)
    writer = writer_of(config, suite, by_verifier(lambda *_: Verdict(True, 1, None)))
    (found,) = asyncio.run(writer.write_many(tasks[1:]))
    assert (refunded, bool(found.guide)) == ([11, 12] if may_write else [11], may_write)
    assert ("guidance_may_write" in caplog.text) != may_write


OWN_AGENT = """
import json, openai

def agent(row, endpoint):
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    tools = [{"type": "function", "function": {"name": "get_stock", "parameters": {}}}]
    messages = [{"role": "user", "content": f"Be brief. {row['prompt']}"}]
    while True:
        asked = client.chat.completions.create(model=endpoint.model, messages=messages, tools=tools)
        if not (reply := asked.choices[0].message).tool_calls:
            return reply.content
        (call,) = reply.tool_calls
        result = f"left: {json.loads(call.function.arguments)['item']}7"
        messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": result}]
"""


@pytest.mark.slow
def test_a_logged_conversation_guides_the_users_own_agent(tmp_path):
    rows = ({"prompt": f"How many of item {n}?", "reference": f"{n}7"} for n in range(100, 130))
    call = {"id": "1", "type": "function"}
    call["function"] = {"name": "get_stock", "arguments": '{"item": 55}'}
    logged = [
        {"role": "user", "content": "Is item 55 in stock?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "left: 557"},
        {"role": "assistant", "content": "557"},
    ]
    files = {
        "data.task_file": ("task.py", OWN_AGENT),
        "data.path": ("rows.jsonl", "\n".join(map(json.dumps, rows))),
        "warm_start.path": ("log.jsonl", json.dumps({"messages": logged})),
    }
    for name, text in files.values():
        (tmp_path / name).write_text(text)
    config = api.load_config("own:smoke", {k: str(tmp_path / x) for k, (x, _) in files.items()})
    suite = build_suite(config)
    found = asyncio.run(writer_of(config, suite).write_many(suite.train[:2]))
    assert [guide.answer for guide, _ in found] == [task.reference for task in suite.train[:2]]
    assert all(len(guide.turns) == 2 for guide, _ in found)


def test_bad_settings_name_their_fix(tmp_path):
    with pytest.raises(InputError, match="demonstrations, memory"):
        api.load_config("quickstart", {"grpo.guidance": "yes"})
    config = api.load_config("own:smoke", {"grpo.guidance": "demonstrations"})
    with pytest.raises(InputError, match="guidance=memory"):
        asyncio.run(api.train(config, tmp_path))


GUIDED_RUN = {
    "grpo.guidance": "memory",
    "grpo.draw_by_family": True,
    "warm_start.per_family": 1,
    "warm_start.kind": "correct",
    "agent.max_turns": 3,
    "eval.baselines": False,
    "reuse.queries": 0,
    "system.checkpoint_every": 1,
}


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_guided_run_resumes_alike_and_is_tested_without_guidance_or_memory(
    staleness, tmp_path, monkeypatch, capsys
):
    settings = GUIDED_RUN | {"grpo.staleness": staleness, "grpo.steps": 4}
    config = api.load_config("quickstart:smoke", settings)
    suite, bound, start = build_suite(config), [], Search.__init__

    def spy(self, binder, query, may_call):
        bound.extend([query, *(solution.query for solution in binder._solutions)])
        start(self, binder, query, may_call)

    monkeypatch.setattr(Search, "__init__", spy)
    summary = asyncio.run(api.train(config, whole := tmp_path / "whole"))
    assert bound and set(bound) <= {task.prompt for task in suite.train}
    steps = [row for row in read_metrics(whole) if "guided_groups" in row]
    assert len(steps) == 4 and all(x["guided_groups"] == 1 and x["gradient_norm"] for x in steps)

    # Memory solves these tasks, and random weights do not.
    final = summary["eval"]["final"]
    assert final["success"] == 0 and final["demonstrations"] == final["correct_demonstrations"] == 9
    for name in ("test_final", "validation"):
        groups = load_groups(whole / "trajectories" / f"{name}.jsonl")
        turns = [turn for group in groups for t in group.trajectories for turn in t.turns]
        assert {turn.action for turn in turns} == {"regenerate"}
        assert not any(group.guides for group in groups)
    print_table(summary)
    assert "Final 9" in capsys.readouterr().out
    assert "The guide" in (whole / "trajectories" / "step_00001.txt").read_text()

    for count in (2, 4):
        config.grpo.steps = count
        asyncio.run(api.train(config, parts := tmp_path / "parts"))
    ours, theirs = (Checkpoints(run / "checkpoints").progress(4) for run in (whole, parts))
    assert ours.solutions == theirs.solutions != [] and ours.mixed_rates == theirs.mixed_rates != {}
    losses = [[x["loss"] for x in read_metrics(run) if "loss" in x] for run in (whole, parts)]
    np.testing.assert_allclose(*losses, rtol=1e-5)


@pytest.mark.slow
def test_the_sweeps_arms_name_their_demonstrations(tmp_path):
    used = {}
    for cell in load_sweep("guidance:smoke", BRIEF_RUN | {"warm_start.demonstrations": 18}, [0]):
        # An arm's own sizes come after the overrides.
        cell.config.grpo.update(steps=min(cell.config.grpo.steps, 1), group_size=2)
        cell.config.warm_start.epochs = 1
        final = asyncio.run(api.train(cell.config, tmp_path / cell.folder))["eval"]["final"]
        used[cell.variant] = final["demonstrations"], final["correct_demonstrations"]
    assert used.pop("grpo")[1] < 9 and list(used.values()) == [(16, 16)] * 3
    table = api.report(tmp_path, tmp_path / "report.html").with_suffix(".md").read_text()
    assert "| memory_sft | demonstrations |" in table and "Family" in table


@pytest.mark.slow
def test_the_baseline_beside_memory_gets_the_same_demonstrations_and_more_passes(
    tmp_path, monkeypatch
):
    passes, imitate = [], warm_start.imitate

    def spy(config, learner, shown, *rest):
        passes.append((len(shown), config.warm_start.epochs))
        return imitate(config, learner, shown[:1], *rest)

    monkeypatch.setattr(warm_start, "imitate", spy)
    config = api.load_config("quickstart:smoke", {"reuse.queries": 0, "agent.max_turns": 3})
    base.learn_from_memory(config, trajectories=16)
    config.warm_start.per_family, config.grpo.steps = 1, 0
    tested = asyncio.run(api.train(config, tmp_path))["eval"]
    assert passes == [(9, 5), (16, 1)]
    assert [tested[name]["demonstrations"] for name in ("sft_correct", "final")] == [9, 9]


def test_the_quickstart_has_two_demonstrations_of_each_family():
    config = api.load_config("quickstart")
    shown = guidance.shown_tasks(config, build_suite(config), "correct")
    assert sorted(collections.Counter(task.family for task in shown).values()) == [2] * 9
    assert (config.warm_start.kind, config.grpo.guidance) == ("memory", "memory")


@pytest.mark.slow
def test_the_reuse_trial_learns_from_what_memory_wrote_for_the_warm_start(monkeypatch):
    settings = {"reuse.embedder": "hashing", "reuse.queries": 20, "reuse.error_budget": 0.1}
    config = api.load_config("quickstart", settings | {"warm_start.demonstrations": 108})
    monkeypatch.setattr(memory, "LanguageTrainee", SimpleNamespace)
    trainer = SimpleNamespace(
        trainee=SimpleNamespace(model=ScriptedModel(lambda messages: "No idea.")),
        rollout=SimpleNamespace(at_temperature=lambda _: SimpleNamespace(options=Options())),
    )
    found = asyncio.run(memory.serve(config, trainer, build_suite(config), None))
    assert found["success_without"] == 0 and found["success_with"] > 0.4

    config.warm_start.demonstrations = 0  # The run has no warm start, so memory wrote nothing.
    found = asyncio.run(memory.serve(config, trainer, build_suite(config), None))
    assert found["success_with"] == 0
