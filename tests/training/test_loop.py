"""A tiny model must learn which of two doors a question points at."""

import asyncio
import functools
import random
import statistics
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.learning.learner import Learner
from grpo_jax.learning.losses import SFT, Objective
from grpo_jax.models.byte_tokenizer import byte_chat_format
from grpo_jax.sampling.layout import Sizes
from grpo_jax.sampling.sampler import Sampler
from grpo_jax.stages import rewards
from grpo_jax.stages.advantages import advantages
from grpo_jax.stages.base import chain
from grpo_jax.stages.verify import verifier
from grpo_jax.tasks.suite import one_by_one
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool
from grpo_jax.training.checkpoint import Progress
from grpo_jax.training.lookahead import PolicyModel
from grpo_jax.training.rollout import Rollout
from grpo_jax.training.trainer import LanguageTrainee, Trainer, learn
from grpo_jax.types import Options, Task, Verdict
from tests import tiny

DOORS = {"<": "l", ">": "r"}
TASKS = [Task(sign, sign * 8, reference=door) for sign, door in DOORS.items()]


async def go(door: str) -> str:
    return "in"


ENVIRONMENT = FunctionEnvironment([FunctionTool(go)])


def verify(task, episode):
    calls = [call.arguments for call in episode.tool_calls]
    success = calls == [f'{{"door": "{task.reference}"}}'] and episode.answer == "ok"
    return Verdict(success, float(success), success)


async def shuffle_rewards(group):
    shuffled = random.Random(group.seed).sample(group.trajectories, len(group.trajectories))
    pairs = zip(group.trajectories, shuffled, strict=True)
    return replace(group, chains=tuple((replace(t, reward=other.reward),) for t, other in pairs))


def stages(*extra):
    return chain(verifier(verify), rewards.mix({"verifier": 1.0}), *extra, advantages())


@functools.cache
def warm_started():
    """A trainer, and weights that know the format but take either door."""
    chat, mesh, options = byte_chat_format(), tiny.one_device(), Options(max_tokens=8)
    lessons = []
    for task in TASKS:
        for door in DOORS.values():
            script = ScriptedModel(lambda m, d=door: calling("go", door=d) if len(m) == 1 else "ok")
            rollout = Rollout(ToolLoop(script), ENVIRONMENT, options)
            shown = asyncio.run(rollout.episode(task, None))
            conversation = chat.tokenize(shown.conversations[0])
            lessons.append(replace(shown, conversations=(conversation,), advantage=1.0))
    teacher = Learner(tiny.DECODER, mesh, {}, optax.adam(3e-3), SFT, [128, 256])
    state = teacher.init({"params": tiny.tiny_weights()["params"]})
    for _ in range(60):
        state, _ = learn(teacher, state, lessons)
    sampler = functools.partial(Sampler, tiny.DECODER, mesh, Sizes(1024, 256, 8, 64), chat.stop_ids)
    model = PolicyModel(sampler, chat, 256)
    learner = replace(teacher, optimizer=optax.adam(3e-4), objective=Objective())
    rollout = Rollout(ToolLoop(model, max_turns=2), ENVIRONMENT, options)
    trainee = LanguageTrainee(model, learner, state.trainable, lambda: state.trainable)
    return Trainer(one_by_one(TASKS), trainee, rollout, stages(), 2, 8), state.trainable


def run(steps, seed=0, **changes):
    trainer, start = warm_started()
    trainer = replace(trainer, **changes)
    state, at, history = trainer.trainee.init(start), Progress(seed), []
    for _ in range(steps):
        state, at, _, metrics = asyncio.run(trainer.step(state, at))
        history.append(metrics)
    return at, history


def success(rows):
    return statistics.fmean(row["success"] for row in rows)


@pytest.mark.slow
def test_reward_rises():
    _, history = run(50)
    assert success(history[:5]) < 0.6 and success(history[-10:]) > 0.8
    assert max(row.get("logprob_gap", 0) for row in history) < 1e-4


@pytest.mark.slow
def test_reward_does_not_rise_when_rewards_are_shuffled():
    ends = [run(50, seed, stage=stages(shuffle_rewards))[1][-10:] for seed in range(3)]
    assert statistics.fmean(map(success, ends)) < 0.6


@pytest.mark.slow
def test_nothing_compiles_after_warm_up(caplog):
    trainer, start = warm_started()
    jax.clear_caches()
    state, at = trainer.trainee.init(start), Progress(0)
    trainer.trainee.warm_up(state)
    with jax.log_compiles():
        for temperature, size in [(1.0, 8), (3.0, 4), (0.0, 2), (2.0, 32)]:
            rollout = replace(trainer.rollout, options=Options(8, temperature))
            varied = replace(trainer, rollout=rollout, group_size=size)
            state, at, *_ = asyncio.run(varied.step(state, at))
        assert not [r.message for r in caplog.records if "Compiling" in r.message]
        jax.jit(lambda x: x)(1)
        assert any("Compiling" in record.message for record in caplog.records)


@pytest.mark.parametrize(("refills", "drawn"), [(0, 2), (3, 8)])
def test_tied_groups_are_replaced_only_so_often(refills, drawn):
    at, (metrics,) = run(1, rollout=warm_started()[0].rollout.at_temperature(0.0), refills=refills)
    assert (at.tasks_drawn, metrics["tied_groups"], metrics["tokens/update"]) == (drawn, 1, 0)


def test_a_step_is_its_public_pieces():
    trainer, start = warm_started()
    at = Progress(0)
    whole, whole_at, groups, _ = asyncio.run(trainer.step(trainer.trainee.init(start), at))

    async def scored(position):
        return await trainer.stage(await trainer.roll_out(at, position))

    state = trainer.trainee.init(start)
    trainer.trainee.act_with(state.trainable)
    ours = [asyncio.run(scored(position)) for position in range(2)]
    state, at, _ = trainer.update(state, at, ours)
    answers = [
        [(t.tool_calls, t.advantage) for g in x for t in g.trajectories] for x in (ours, groups)
    ]
    assert at == whole_at and answers[0] == answers[1]
    close = functools.partial(np.allclose, atol=1e-5)
    assert jax.tree.all(jax.tree.map(close, state.trainable, whole.trainable))


def test_every_epoch_has_every_task_in_an_order_of_its_own():
    trainer = replace(warm_started()[0], chains=range(10))
    first, second = ([trainer.chain(0, start + i) for i in range(10)] for start in (0, 10))
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
