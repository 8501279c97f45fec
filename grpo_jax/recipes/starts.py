"""The weights that a run starts from, and how they and the baselines do on the test."""

import contextlib
import functools
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from ml_collections import ConfigDict

from grpo_jax.checkpoint import Checkpoints, Progress
from grpo_jax.evaluation import Assess, tasks_digest
from grpo_jax.memory.records import digest
from grpo_jax.models.decoder import Weights
from grpo_jax.recipes.config import fields
from grpo_jax.recipes.locks import Busy, locked
from grpo_jax.recipes.trained import restore
from grpo_jax.recipes.warm_start import fine_tune
from grpo_jax.recipes.workdir import Workdir
from grpo_jax.tasks.suite import Suite
from grpo_jax.trainee import Trainee
from grpo_jax.types import InputError

Start = tuple[Weights, dict[str, Any]]  # And each evaluation's summary, by name.
Test = Callable[[str, Weights], Awaitable[dict[str, Any]]]

# These act only after the warm start and its tests.
_LATER: tuple[str, ...] = (
    "grpo.",
    "ppo.",
    "optimizer.",
    "curriculum.",
    "reward.weights.",
    "system.",
)
_LATER += ("eval.every", "agent.temperature", "reuse.queries", "reuse.error_budget")


async def make(
    config: ConfigDict, trainee: Trainee, suite: Suite, assess: Assess, test: Test
) -> Start:
    settings, tested = config.warm_start, {}
    if settings.run:
        Workdir(settings.run).require_same_weights(config)
        _, start = restore(Workdir(settings.run), trainee.shapes, settings.checkpoint)
    else:
        start = trainee.untrained()
    if settings.demonstrations and not settings.run:
        taught = functools.partial(fine_tune, config, trainee, suite, assess)
        if config.eval.baselines:
            tested["untrained"] = await test("untrained", start)
        if config.eval.baselines and settings.kind != "correct" and suite.demonstrate:
            tested["sft_correct"] = await test("sft_correct", await taught("correct", start))
        start = await taught(settings.kind, start)
    return start, tested | {"warm_start": await test("warm_start", start)}


async def shared(
    folder: Workdir,
    config: ConfigDict,
    suite: Suite,
    shapes: Weights,
    make: Callable[[], Awaitable[Start]],
) -> Start:
    """Runs that would make the same start keep it under `folder`, and make it once."""
    deciding = {name: x for name, x in fields(config).items() if not name.startswith(_LATER)}
    data = tasks_digest([*suite.train, *suite.test])  # It can change under one path.
    kept = Workdir(folder.path / digest([deciding, data, config.grpo.variant == "ppo"]))
    with contextlib.ExitStack() as held:
        if not kept.holds_run():
            kept.create()
            try:
                held.enter_context(locked(kept.path))
            except Busy:  # Making it too is no slower than waiting for it.
                return await make()
        checkpoints = Checkpoints(kept.checkpoints)
        if at := checkpoints.latest():
            return checkpoints.restore(0, trainable=shapes)["trainable"], at.evaluations
        start, tested = await make()
        checkpoints.save(Progress(config.seed, evaluations=tested), trainable=start)
        return start, tested


def require_same_test(at: Progress, suite: Suite, run: Workdir) -> None:
    """The final test is paired with the start's, task by task."""
    before = at.evaluations.get("warm_start", {}).get("tasks")
    if before not in (None, tasks_digest(itertools.chain(*suite.chains(suite.test, False)))):
        raise InputError(
            f"The test's tasks have changed since the run in {run.path} began. Restore its data, "
            "or branch from it with --config.warm_start.run in another workdir."
        )
