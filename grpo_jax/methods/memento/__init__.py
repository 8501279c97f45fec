"""Memento (Zhou et al. 2025, arXiv 2508.16153): improve an agent whose models are frozen.

A planner writes subtasks, an executor does them with MCP tools, and each attempt is kept as a case
for the planner to see later. All of a run's tasks share the bank of cases, and tests add none. The
only weights that are trained are those of a small Q-function, which chooses the cases to show.
"""

import asyncio
import collections
import functools
import re
from collections.abc import MutableMapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from grpo_jax import methods, seeds
from grpo_jax.learning.learner import State
from grpo_jax.memory.embedders import load_embedder
from grpo_jax.methods.memento import bank
from grpo_jax.methods.memento.agent import (
    CaseAgent,
    CaseTrajectory,
    PlannerExecutor,
    Role,
    remember,
)
from grpo_jax.methods.memento.bank import Retriever
from grpo_jax.methods.memento.prompts import Examples, as_examples, most_varied
from grpo_jax.methods.memento.q_function import QNetwork, Replay
from grpo_jax.models import sharding
from grpo_jax.models.decoder import Weights
from grpo_jax.runs.config import overridden, require
from grpo_jax.runs.export import load_trained
from grpo_jax.sampling.local_model import LocalModel
from grpo_jax.stages.base import Outcome, chain, per_task, with_rewards
from grpo_jax.stages.rewards import mix
from grpo_jax.stages.verify import verifier
from grpo_jax.tasks.suite import Suite, one_by_one
from grpo_jax.tools.mcp_client import McpServer, McpTools
from grpo_jax.training.builders import build_optimizer, build_options
from grpo_jax.training.evaluation import Assess
from grpo_jax.training.judges import Judges
from grpo_jax.training.remote import remote_model
from grpo_jax.training.rollout import Rollout
from grpo_jax.training.trainer import Trainer
from grpo_jax.types import InputError, Stage, Task, Trajectory

_EXAMPLES_AMONG = 24  # Examples are chosen among this many of the first training tasks.
_ADDRESS = re.compile(r"""(?:"[^"]*"|'[^']*'|[^;])+""")  # Up to a semicolon outside quotes.
_HELD_OUT_EVERY = 5

_initial_weights = jax.jit(QNetwork().init)


async def build(config: ConfigDict, suite: Suite) -> Trainer:
    """Returns the trainer of the Q-function, whose agent is the planner and the executor."""
    _check(config)
    judges = Judges(config)
    settings, updates = config.memento, config.grpo.updates_per_batch
    examples, tasks = await _examples(config, suite)
    tools = await _tools(config, suite)
    retriever = Retriever(load_embedder(config.reuse.embedder), settings)
    planner, executor = _load_roles(config)
    team = PlannerExecutor(planner, executor, settings, examples)
    places = asyncio.Semaphore(config.system.max_batch)
    agent = CaseAgent(team, retriever, tools, config.agent.max_turns, places)
    local = {role.model for role in (planner, executor) if isinstance(role.model, LocalModel)}
    work = [model.sampler.work for model in local]
    held_out_chains = methods.configured_chains(config, suite)
    score = verifier(suite.verify) if suite.verify else _graded(judges.assessor(suite))
    return Trainer(
        one_by_one(tasks),
        QTrainee(retriever, build_optimizer(config, updates), updates, config.seed, work),
        Rollout(agent, suite.environment, build_options(config), "shared", held_out_chains),
        chain(score, mix({"success": 1.0})),
        config.grpo.groups_per_step,
        group_size=1,
        remember=functools.partial(remember, settings),
        judges=judges,
    )


def _check(config: ConfigDict) -> None:
    settings, must = config.memento, functools.partial(require, config)
    holds_a_step = settings.replay >= config.grpo.groups_per_step
    must("memento.replay", holds_a_step, "at least grpo.groups_per_step")
    must("grpo.group_size", config.grpo.group_size == 1, "1 for memento")
    must("warm_start.demonstrations", not config.warm_start.demonstrations, "0 for memento")
    must("reuse.embedder", bool(config.reuse.embedder), "set for memento")


def _load_roles(config: ConfigDict) -> tuple[Role, Role]:
    """Returns the planner and the executor. If they are one model, it is loaded once."""
    planner, executor = config.memento.planner, config.memento.executor
    for name, given in (("planner", planner), ("executor", executor)):
        if given.base_url and not given.model:
            raise InputError(f"Set memento.{name}.model to the name that its server knows.")
    planner_name = planner.model or config.model.name
    first = _load(config, planner_name, planner)
    are_local = not (planner.base_url or executor.base_url)
    if not executor.model or (are_local and executor.model == planner_name):
        return first, first
    return first, _load(config, executor.model, executor)


def _load(config: ConfigDict, name: str, given: ConfigDict) -> Role:
    if given.base_url:
        remote = overridden(config, {f"remote.{k}": v for k, v in given.items()})
        return Role(remote_model(remote), config.remote.max_tokens)
    local = overridden(config, {"model.name": name})
    return Role(load_trained(None, local), config.agent.max_tokens)


async def _examples(config: ConfigDict, suite: Suite) -> tuple[Examples, Sequence[Task]]:
    """Returns the prompts' examples, and the other training tasks, which alone are trained on."""
    count = config.memento.examples
    if not (count and suite.demonstrate and suite.train):
        return Examples(), suite.train
    if count >= len(suite.train):
        raise InputError(f"memento.examples={count} leaves none of the training tasks.")
    pool = suite.train[: max(count, _EXAMPLES_AMONG)]
    shown = [await suite.demonstrate(task, "correct", config.data.seed) for task in pool]
    chosen = most_varied(shown, count)
    solved = [(pool[i].prompt, shown[i]) for i in chosen]
    rest = [task for i, task in enumerate(suite.train) if i not in chosen]
    return as_examples(solved, with_reports=config.memento.executor_turns > 1), rest


async def _tools(config: ConfigDict, suite: Suite) -> McpTools:
    addresses = filter(None, map(str.strip, _ADDRESS.findall(config.memento.servers)))
    others = [config.memento.servers, config.data.mcp]
    servers = [McpServer(address, others=others) for address in addresses]
    tools = McpTools(servers, config.data.tool_seconds, config.data.result_chars)
    for task in suite.test[:1]:  # So that a clash of names is found before a model is loaded.
        async with suite.environment.open(task.blind()) as session, tools.beside(session):
            pass
    return tools


def _graded(assess: Assess) -> Stage:
    """Returns a stage in which the judge grades each attempt alone, as a case needs a verdict."""

    async def score(task: Task, attempts: Sequence[Trajectory], seed: int) -> Outcome:
        (attempt,) = attempts
        if verdict := await assess(task, attempt):
            attempt = with_rewards(attempt, success=float(verdict.success))
        return [attempt], {"judge/failures": float(not verdict), "judge/judgements": 1.0}

    return per_task(score)


def is_held_out(question: str) -> bool:
    """Says whether a question gives the MLP no gradient. All attempts at one question agree."""
    return seeds.derive("held out", bank.key(question)) % _HELD_OUT_EVERY == 0


class QTrainee:
    """The `Trainee` of the Q-function. Its replay buffer is saved with the optimiser's state.

    `work` is the running totals of the frozen models' samplers, which each step reports.
    """

    def __init__(
        self,
        retriever: Retriever,
        optimizer: optax.GradientTransformation,
        updates: int,
        seed: int = 0,
        work: Sequence[MutableMapping[str, float]] = (),
    ) -> None:
        self._retriever, self._optimizer = retriever, optimizer
        self._capacity, shown = retriever.settings.replay, retriever.settings.cases
        self._seed, self._work = seeds.derive(seed, "q") % 2**31, work
        self._no_choice = retriever.describe("", [])
        self._fit = jax.jit(functools.partial(retriever.q.fit, optimizer, updates, shown))
        self.mesh = sharding.make_mesh(devices=jax.local_devices()[:1])
        self.shapes = sharding.abstract(self.mesh, jax.eval_shape(self.untrained))

    def untrained(self) -> Weights:
        """Returns the initial weights."""
        return dict(_initial_weights(jax.random.key(self._seed), self._no_choice))

    def init(self, trainable: Weights) -> State:
        """Returns a fresh state, with an empty replay buffer."""
        nothing = Replay(self._no_choice, np.float32(0), np.bool_(False))
        replay = jax.tree.map(lambda x: np.zeros((self._capacity, *x.shape), x.dtype), nothing)
        return State(trainable, {"adam": self._optimizer.init(trainable), "replay": replay}, None)

    def warm_up(self, state: State) -> None:
        """Compiles the update."""
        self.learn(state, [])

    def act_with(self, trainable: Weights, version: int = 0) -> None:
        """Makes the retriever rank with these weights."""
        self._retriever.weights = jax.device_get(trainable)
        for totals in self._work:
            totals.clear()

    def stop_acting(self) -> dict[str, float]:
        """Returns the frozen models' work since `act_with`."""
        work: collections.Counter[str] = collections.Counter()
        for totals in self._work:
            work.update(totals)
        return dict(work)

    def learn(
        self, state: State, trajectories: Sequence[Trajectory]
    ) -> tuple[State, dict[str, float]]:
        """Adds scored attempts to the replay buffer, and fits Q to it."""
        # Through the host, so that a restored state compiles to the same program as a fresh one.
        weights, kept = jax.device_get((state.trainable, state.optimizer))
        rows = [_row(attempt) for attempt in trajectories if "success" in attempt.rewards]
        replay = jax.tree.map(self._append, kept["replay"], *rows)
        weights, adam, measured = self._fit(weights, kept["adam"], replay)
        metrics = {name: float(value) for name, value in measured.items()}
        metrics |= {"q/pairs": float(replay.choices.shown.sum()), "skipped_updates": 0.0}
        return State(weights, {"adam": adam, "replay": replay}, None), metrics

    def _append(self, old: np.ndarray, *new: Any) -> np.ndarray:
        return np.concatenate([old, *(np.asarray(row)[None] for row in new)])[-self._capacity :]


def _row(attempt: Trajectory) -> Replay:
    assert isinstance(attempt, CaseTrajectory)
    reward = np.float32(attempt.rewards["success"])
    return Replay(attempt.choice, reward, np.bool_(is_held_out(attempt.case.question)))
