"""A whole run: baselines, warm start, GRPO, the held-out test, and reuse."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from grpo_jax import evaluation, hosts
from grpo_jax.checkpoint import Checkpoints, Progress
from grpo_jax.learning.learner import State
from grpo_jax.models import sharding
from grpo_jax.models.decoder import Weights
from grpo_jax.recipes import curriculum, methods, policy, reuse_stage
from grpo_jax.recipes.config import fields, from_fields
from grpo_jax.recipes.judges import Judges, for_suite
from grpo_jax.recipes.suites import build_suite
from grpo_jax.recipes.warm_start import fine_tune
from grpo_jax.recipes.workdir import Workdir
from grpo_jax.reporting import intervals
from grpo_jax.reporting.health import Health
from grpo_jax.reporting.metrics import MetricsWriter, read_metrics
from grpo_jax.reporting.progress import progress
from grpo_jax.reporting.summary import plot
from grpo_jax.reporting.transcripts import write_groups
from grpo_jax.types import Group, InputError, Task

OnMetrics = Callable[[int, Mapping[str, float]], None]

_log = logging.getLogger(__name__)


async def train(
    config: ConfigDict, workdir: str | Path, on_metrics: OnMetrics | None = None
) -> dict[str, Any]:
    """Runs or resumes the run in `workdir`, and returns its summary.

    `on_metrics(step, metrics)` gets every row of metrics, for Weights & Biases and the like.
    """
    config, folder = from_fields(fields(config)), Workdir(workdir)
    if folder.holds_run():
        folder.require_same(config)
        if summary := folder.read("summary"):
            return summary
    else:
        folder.require_unused()
    with contextlib.ExitStack() as cleanup:
        return await _Run(config, folder, on_metrics, cleanup).finish()


class _Run:
    def __init__(
        self,
        config: ConfigDict,
        workdir: Workdir,
        on_metrics: OnMetrics | None,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.config, self.workdir = config, workdir
        self.on_metrics, self.cleanup = on_metrics, cleanup

    async def finish(self) -> dict[str, Any]:
        at = await self._open()
        if at is None:
            state, at = await self._warm_start()
        else:
            _log.info("Resuming from step %d.", at.step)
            shapes = jax.eval_shape(self.trainee.init, self.trainee.shapes)
            like = sharding.abstract(self.trainee.mesh, shapes)
            state = State(**self.checkpoints.restore(at.step, **like._asdict()))
        at = await self._train(state, at)
        del state
        best = self.checkpoints.restore(at.best_step, trainable=self.trainee.shapes)["trainable"]
        return await self._conclude(best, at)

    async def _open(self) -> Progress | None:
        """Builds everything, the cheapest to check first, and only then touches the workdir."""
        config, workdir = self.config, self.workdir
        policy.start_jax(config.system)
        self.suite = build_suite(config)
        if not self.suite.train:
            raise InputError(f"The {config.data.name} tasks are for evaluation only.")
        scored = for_suite(config, self.suite)
        curriculum.check(config, self.suite)
        self.judges = Judges(scored)
        self.trainer = await methods.build_trainer(scored, self.suite, self.judges)
        self.trainee = self.trainer.trainee
        embedder = reuse_stage.embedder_for(config) if hosts.is_leader() else None
        self.assess = self.judges.assessor(self.suite)

        workdir.create()
        if hosts.is_leader():
            self.cleanup.callback(workdir.lock().release)
            workdir.write("config", {"config": config.to_dict()})
        if not hosts.all_hold(lambda: workdir.read("config") is not None):
            raise InputError(f"The hosts do not share {workdir.path}. Use a network folder.")
        self.checkpoints = Checkpoints(workdir.checkpoints)
        at = self.checkpoints.latest()
        self.store = self.metrics = None
        if embedder:
            self.store = reuse_stage.open_store(workdir.memory, embedder, at)
            self.cleanup.callback(self.store.close)
            self.trainer = reuse_stage.remembering(self.trainer, self.store, config.model.name)
        if hosts.is_leader():
            self.metrics = MetricsWriter(workdir.path, at.step if at else -1, self.on_metrics)
            self.cleanup.callback(self.metrics.close)
        return at

    async def _warm_start(self) -> tuple[State, Progress]:
        config, tested = self.config, {}
        start = self.trainee.untrained()
        if config.warm_start.demonstrations:
            kind = config.warm_start.kind
            taught = functools.partial(fine_tune, config, self.trainee, self.suite, self.assess)
            if config.eval.baselines:
                tested["untrained"] = await self._test("untrained", start)
            if config.eval.baselines and kind != "correct" and self.suite.demonstrate:
                tested["sft_correct"] = await self._test(
                    "sft_correct", await taught("correct", start)
                )
            start = await taught(kind, start)
        tested["warm_start"] = await self._test("warm_start", start)
        state = self.trainee.init(start)
        return state, await self._keep(state, Progress(config.seed, evaluations=tested))

    async def _train(self, state: State, at: Progress) -> Progress:
        steps, health = self.config.grpo.steps, Health()
        if at.step < steps:
            _log.info("Compiling.")
            self.trainee.warm_up(state)
        with progress("Training", steps, at.step) as advance:
            while at.step < steps:
                state, at = await curriculum.enter(self.config, self.trainer, self.suite, state, at)
                trainer = curriculum.at_step(self.config, self.trainer, self.suite, at)
                state, at, groups, metrics = await trainer.step(state, at)
                self._record(at.step, metrics)
                self._transcribe(f"step_{at.step:05d}", groups)
                for warning in health.observe(metrics):
                    _log.warning(warning)
                    at = replace(at, warnings=[*at.warnings, f"Step {at.step}: {warning}"])
                shown = (name for name in ("success", "tied_groups") if name in metrics)
                advance(note=", ".join(f"{name} {metrics[name]:.2f}" for name in shown))
                at = await self._keep(state, at)
        return at

    async def _keep(self, state: State, at: Progress) -> Progress:
        """Validates and saves, where either is due. The later of two equal checkpoints wins."""
        every, last = self.config.eval.every, at.step == self.config.grpo.steps
        validate = every and (at.step % every == 0 or last)
        if validate:
            groups = await self._attempt("validation", state.trainable, self.suite.validation)
            found = evaluation.summarise(groups)
            names = ("success", "tool_accuracy", "turns", "tokens")
            self._record(at.step, {f"validation/{name}": found[name] for name in names})
            _log.info("Step %d: validation success %.3f.", at.step, found["success"])
            if found["success"] >= at.best_success:
                at = replace(at, best_step=at.step, best_success=found["success"])
        if validate or last or at.step % self.config.system.checkpoint_every == 0:
            if not every:
                at = replace(at, best_step=at.step)
            if self.store is not None:
                self.store.commit()
                at = replace(at, memory_position=self.store.position)
            self.checkpoints.save(at, **state._asdict())
        return at

    async def _conclude(self, best: Weights, at: Progress) -> dict[str, Any]:
        final = await self._attempt("test_final", best, self.suite.test)
        tested = at.evaluations | {"final": evaluation.summarise(final)}
        gain, *interval = intervals.paired_difference(
            tested["final"]["outcomes"], tested["warm_start"]["outcomes"]
        )
        summary = {
            "eval": tested,
            "gain": {"mean": gain, "interval": interval},
            "best_step": at.best_step,
            "skipped_updates": at.skipped_updates,
            "warnings": at.warnings,
        }
        if self.store is not None and self.config.reuse.queries:
            summary["reuse"] = await reuse_stage.serve(
                self.config, self.trainer, self.suite, self.workdir.memory
            )
        if self.suite.verify is None:
            untrained = self.trainee.untrained()
            before = await self._attempt("test_untrained", untrained, self.suite.test)
            summary["win_rate"] = await evaluation.win_rate(self.judges.relative, final, before)
        if hosts.is_leader():
            plot(summary, read_metrics(self.workdir.path), self.workdir.plot)
            self.workdir.write("summary", summary)
        hosts.barrier("finished")
        return summary

    async def _test(self, name: str, trainable: Weights) -> dict[str, Any]:
        return evaluation.summarise(await self._attempt(f"test_{name}", trainable, self.suite.test))

    async def _attempt(self, name: str, trainable: Weights, tasks: Sequence[Task]) -> list[Group]:
        self.trainee.act_with(trainable)
        rollout, chains = self.trainer.rollout, self.suite.chains(tasks, False)
        groups = await evaluation.attempt(name, rollout, self.assess, chains, self.store)
        self._transcribe(name, groups)
        return groups

    def _record(self, step: int, metrics: Mapping[str, float]) -> None:
        if self.metrics:
            self.metrics.write(step, metrics)

    def _transcribe(self, name: str, groups: Sequence[Group]) -> None:
        if hosts.is_leader():
            write_groups(self.workdir.trajectories / f"{name}.txt", groups)
