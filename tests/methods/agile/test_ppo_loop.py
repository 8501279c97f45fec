"""A tiny model must learn the answers that it can know, and what advice is worth on the rest."""

import asyncio
import functools
import statistics
from dataclasses import replace

import jax
import optax
import pytest

from grpo_jax.learning import losses
from grpo_jax.learning.learner import Learner
from grpo_jax.learning.losses import SFT, Objective
from grpo_jax.methods.agile import AdviceVerifier, gold_expert
from grpo_jax.methods.agile.agent import Advised
from grpo_jax.models.byte_tokenizer import byte_chat_format
from grpo_jax.sampling.layout import Sizes
from grpo_jax.sampling.local_model import LocalModel
from grpo_jax.sampling.sampler import Sampler
from grpo_jax.stages import rewards
from grpo_jax.stages.base import chain
from grpo_jax.stages.verify import verifier
from grpo_jax.tasks.short_answers import Gold
from grpo_jax.tasks.suite import one_by_one
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.tools.functions import FunctionEnvironment
from grpo_jax.training.checkpoint import Progress
from grpo_jax.training.rollout import Rollout
from grpo_jax.training.trainer import LanguageTrainee, Trainer, learn
from grpo_jax.types import Options, Task
from tests import tiny
from tests.methods.checks import settings_of

pytestmark = pytest.mark.slow


def task(sign, answer):
    return Task(sign + answer, sign * 8, reference=Gold((answer,)))


KNOWABLE = [task("<", "l"), task(">", "r")]
COIN_TOSSES = [task("?", "l"), task("?", "r")]


def rollout(model):
    expert = gold_expert(KNOWABLE + COIN_TOSSES)
    agent = Advised(model, 1, expert, settings_of("agile", memory=False))
    return Rollout(agent, FunctionEnvironment([]), Options(max_tokens=8))


@functools.cache
def warm_started():
    """A trainee whose weights answer either way, or ask, whatever the question."""
    chat, mesh, lessons = byte_chat_format(), tiny.one_device(), []
    for asked in (*KNOWABLE, COIN_TOSSES[0]):
        for reply in ("l", "r", calling("ask")):
            shown = asyncio.run(rollout(ScriptedModel(lambda _, r=reply: r)).episode(asked, None))
            conversation = chat.tokenize(shown.conversations[0])
            lessons.append(replace(shown, conversations=(conversation,), advantage=1.0))
    teacher = Learner(tiny.DECODER, mesh, {}, optax.adam(3e-3), SFT, [192])
    state = teacher.init({"params": tiny.tiny_weights()["params"], "value": losses.init_head(64)})
    for _ in range(60):
        state, _ = learn(teacher, state, lessons)
    model = LocalModel(
        Sampler(tiny.DECODER, mesh, Sizes(512, 128, 2, 64), chat.stop_ids), chat, 128
    )
    objective = Objective(average="token", critic=losses.Critic())
    learner = replace(teacher, optimizer=optax.adam(3e-4), objective=objective, minibatches=2)
    return LanguageTrainee(model, learner, state.trainable, lambda: state.trainable)


def trainer(tasks, cost):
    stage = chain(verifier(AdviceVerifier(cost, "l")), rewards.mix({"verifier": 1.0}))
    trainee = warm_started()
    return Trainer(one_by_one(tasks), trainee, rollout(trainee.model), stage, 16, group_size=1)


def run(tasks, cost, steps=30):
    """The mean metrics of the first three steps, and of the last five."""
    ppo, at, history = trainer(tasks, cost), Progress(0), []
    state = ppo.trainee.init(ppo.trainee.untrained())
    for _ in range(steps):
        state, at, _, metrics = asyncio.run(ppo.step(state, at))
        history.append(metrics)
    names = ("reward/total_score", "reward/advice_rate", "value", "logprob_gap")
    return [
        {name.removeprefix("reward/"): statistics.fmean(r[name] for r in rows) for name in names}
        for rows in (history[:3], history[-5:])
    ]


def test_ppo_learns_to_answer_what_it_can_know_and_its_critic_follows():
    first, last = run(KNOWABLE, cost=0.5)
    assert first["total_score"] < 0.65 and last["total_score"] > 0.85
    assert abs(last["value"] - last["total_score"]) < 0.15
    assert last["logprob_gap"] < 1e-4


def test_ppo_asks_less_as_advice_costs_more():
    """A guess is worth 0.5, so advice pays below that price."""
    cheap, dear = (run(COIN_TOSSES, cost)[1]["advice_rate"] for cost in (0.1, 0.9))
    assert cheap > 0.8 and dear < 0.1


def test_nothing_compiles_after_warm_up(caplog):
    ppo = trainer(KNOWABLE, cost=0.5)
    state, at = ppo.trainee.init(ppo.trainee.untrained()), Progress(0)
    ppo.trainee.warm_up(state)
    with jax.log_compiles():
        for groups in (1, 5, 32):
            state, at, *_ = asyncio.run(replace(ppo, groups_per_step=groups).step(state, at))
    assert not [record.message for record in caplog.records if "Compiling" in record.message]
