"""Rollouts that run one step ahead, on the tiny model of the two doors."""

import asyncio
import contextlib
import itertools
import random
import threading
from dataclasses import replace

import jax
import numpy as np
import pytest

from grpo_jax import api
from grpo_jax.learning.learner import State
from grpo_jax.memory.fork import Snapshot
from grpo_jax.memory.store import Store
from grpo_jax.training.checkpoint import Checkpoints, Progress
from grpo_jax.training.concurrency import in_thread
from grpo_jax.training.lookahead import Lookahead
from grpo_jax.training.trainer import LanguageTrainee
from grpo_jax.types import Entry, InputError, Task
from tests import tiny
from tests.training.test_loop import TASKS, stages, warm_started

_DEADLOCK_SECONDS = 120


def stale_trainer(around=None, **changes):
    """The doors' trainer with importance weights. `around` wraps each episode of its agent."""
    trainer, start = warm_started()
    trainee, agent = trainer.trainee, trainer.rollout.agent
    objective = replace(trainee.learner.objective, importance_cap=2.0)
    trainee = replace(trainee, learner=replace(trainee.learner, objective=objective))

    async def wrapped(task, session, memory, options):
        return await around(lambda: agent(task, session, memory, options), task, memory, options)

    rollout = replace(trainer.rollout, agent=wrapped if around else agent)
    return replace(trainer, trainee=trainee, rollout=rollout, **changes), start


def version(episode):
    (found,) = {turn.tokens.policy_version for turn in episode.turns}
    return found


async def steps(trainer, state, at, until, older=None):
    """Returns the state, the progress, the older weights, and each step's groups and metrics."""
    ahead, history = Lookahead(trainer, until), []
    async with asyncio.timeout(_DEADLOCK_SECONDS):
        try:
            if older:
                await ahead.resume(trainer, state, at, older)
            while at.step < until:
                state, at, groups, metrics = await trainer.step(state, at, ahead)
                history.append((groups, metrics, jax.device_get(ahead.weights)))
            return state, at, ahead.weights, history
        finally:
            await ahead.close()


def from_start(trainer, start, until):
    return steps(trainer, trainer.trainee.init(start), Progress(0), until)


def test_each_step_samples_from_the_weights_that_the_step_before_began_with():
    trainer, start = stale_trainer()
    _, at, _, history = asyncio.run(from_start(trainer, start, 3))
    assert at.tasks_drawn == 6
    versions = [{version(t) for g in groups for t in g.trajectories} for groups, *_ in history]
    assert versions == [{0}, {0}, {1}]

    tokens = history[2][0][0].trajectories[0].turns[0].tokens
    errors = [
        np.abs(tiny.plain_logprobs(weights, tokens.prompt, tokens.ids) - np.array(tokens.logprobs))
        for *_, weights in history
    ]
    assert errors[1].max() < 1e-4 < 1e-3 < min(errors[0].max(), errors[2].max())
    gaps = [metrics["logprob_gap"] for _, metrics, _ in history]
    assert gaps[0] < 1e-4 < min(gaps[1:])
    assert all(0 <= metrics["importance_capped"] < 0.5 for _, metrics, _ in history)


def test_the_next_steps_episodes_run_during_this_ones_stragglers_and_update():
    numbers, next_step_sampled = itertools.count(), asyncio.Event()
    is_updating, next_step_ended = threading.Event(), threading.Event()

    async def around(episode, *_):
        is_next_step = next(numbers) >= 16
        found = await episode()
        if is_next_step:
            next_step_sampled.set()
            while not is_updating.is_set():
                await asyncio.sleep(0.01)
            found = await episode()
            next_step_ended.set()
        await next_step_sampled.wait()
        return found

    class Slow(LanguageTrainee):
        def learn(self, state, trajectories):
            is_updating.set()
            assert next_step_ended.wait(_DEADLOCK_SECONDS)
            return super().learn(state, trajectories)

    trainer, start = stale_trainer(around)
    trainer = replace(trainer, trainee=Slow(**vars(trainer.trainee)))
    assert asyncio.run(from_start(trainer, start, 2))[1].step == 2


def demanding_trainer(store, timing):
    """Has refills, a schedule that reads and changes the state, a shared memory and slow tools."""
    rng = random.Random(timing)

    async def around(episode, task, memory, options):
        await asyncio.sleep(rng.uniform(0, 0.02))
        found = await episode()
        await asyncio.sleep(rng.choice([0, 0, 0, 0.2]))
        seen = [hit.entry.id for hit in memory.search("", "note", task.prompt, 1000)]
        memory.add(Entry("", "note", task.prompt, {}, 0.0, str(options.seed)))
        return replace(found, notes={"seen": " ".join(sorted(seen))})

    async def tie_some(group):
        tied = tuple((replace(t, reward=0.0),) for t in group.trajectories)
        return group if group.seed % 3 else replace(group, chains=tied)

    async def schedule(trainer, state, at):
        state = trainer.trainee.init(state.trainable) if at.step == 1 else state
        return replace(trainer, groups_per_step=2 + at.step % 2), state, at

    tasks = [(Task(str(i), t.prompt, reference=t.reference),) for i, t in enumerate(TASKS * 20)]
    trainer, start = stale_trainer(
        around, chains=tasks, stage=stages(tie_some), refills=2, schedule=schedule, memory=store
    )
    return replace(trainer, rollout=replace(trainer.rollout, memory_use="shared")), start


def sampled(history):
    return [
        (group.tasks, [([m.tokens.ids for m in t.turns], t.notes) for t in group.trajectories])
        for groups, *_ in history
        for group in groups
    ]


def test_a_run_that_is_resumed_at_every_step_equals_a_whole_one_with_other_timing(tmp_path):
    with contextlib.closing(Store(tmp_path / "whole", "hashing")) as store:
        whole, whole_at, _, expected = asyncio.run(from_start(*demanding_trainer(store, 0), 4))
        entries = store.entries()
    drawn = [task.id for (task,), _ in sampled(expected)]
    assert len(set(drawn)) == len(drawn) > 9  # Some were refilled, and no task was drawn twice.
    seen = [{len(t.notes["seen"].split()) for g in x for t in g.trajectories} for x, *_ in expected]
    added = [8 * len(groups) for groups, *_ in expected]
    assert seen == [{0}, {0}, {added[0]}, {added[0] + added[1]}]

    checkpoints, found = Checkpoints(tmp_path / "checkpoints"), []
    with contextlib.closing(Store(tmp_path / "parts", "hashing")) as store:
        trainer, start = demanding_trainer(store, 1)
        state, at, older = trainer.trainee.init(start), Progress(0), None
        for until in range(1, 5):
            state, at, older, history = asyncio.run(steps(trainer, state, at, until, older))
            found += history
            checkpoints.save(at, sampling=older, **state._asdict())
            trees = checkpoints.restore(until, sampling=older, **state._asdict())
            older, state, at = trees.pop("sampling"), State(**trees), checkpoints.latest()
        assert store.entries() == entries
    assert sampled(found) == sampled(expected) and at == whole_at
    for a, b in zip(jax.tree.leaves(state), jax.tree.leaves(whole), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)


@pytest.mark.parametrize("failing", [3, 20, None])
def test_an_error_or_a_cancel_leaves_no_task_running(failing):
    numbers, unfinished, is_running = itertools.count(), set(), asyncio.Event()

    async def around(episode, *_):
        unfinished.add(number := next(numbers))
        try:
            found = await episode()
            is_running.set()
            if number == failing:
                raise LookupError("the agent's own")
            while number // 16 >= (failing or 0) // 16:  # Other steps end, and these never do.
                await episode()
            return found
        finally:
            await asyncio.sleep(0.01)  # A session takes time to close.
            unfinished.remove(number)

    trainer, start = stale_trainer(around)

    async def run():
        training = asyncio.create_task(from_start(trainer, start, 3))
        await is_running.wait()
        if failing is None:
            training.cancel()
        with pytest.raises(asyncio.CancelledError if failing is None else LookupError):
            await training
        assert asyncio.all_tasks() == {asyncio.current_task()} and not unfinished

    asyncio.run(run())


@pytest.mark.slow
def test_nothing_compiles_after_warm_up(caplog):
    trainer, start = stale_trainer()
    jax.clear_caches()
    state = trainer.trainee.init(start)
    trainer.trainee.warm_up(state)
    jax.config.update("jax_log_compiles", True)  # The context manager covers one thread only.
    try:
        asyncio.run(steps(trainer, state, Progress(0), 3))
        assert not [r.message for r in caplog.records if "Compiling" in r.message]
        asyncio.run(in_thread(jax.jit(lambda x: x), 1))
        assert any("Compiling" in record.message for record in caplog.records)
    finally:
        jax.config.update("jax_log_compiles", False)


def test_a_snapshot_neither_finds_nor_holds_what_came_later(tmp_path):
    old, new = (Entry("", "note", query, {}, 0.0, query) for query in ("a door", "the left door"))
    with contextlib.closing(Store(tmp_path, "hashing")) as store:
        store.add(old)
        snapshot = Snapshot(store, store.position)
        store.add(new)
        assert [hit.entry for hit in snapshot.search("", "note", new.query, 1)] == [old]
        fork = snapshot.fork()
        fork.add(old)
        fork.add(new)
        assert [hit.entry for hit in fork.search("", "note", new.query, 3)] == [new, old]


def test_what_cannot_run_ahead_is_refused():
    with pytest.raises(InputError, match=r"Set grpo\.staleness=0"):
        Lookahead(replace(warm_started()[0], trainee=object()), 1)
    with pytest.raises(InputError, match=r"grpo\.staleness must be one of 0, 1"):
        api.load_config("quickstart", {"grpo.staleness": 2})
