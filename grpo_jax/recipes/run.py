"""A whole run: baselines, warm start, GRPO, the held-out test, and reuse."""

import contextlib
import functools
import logging
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from grpo_jax import evaluation, hosts
from grpo_jax.checkpoint import Checkpoints, Progress
from grpo_jax.learning.learner import State
from grpo_jax.models import sharding
from grpo_jax.models.decoder import Weights
from grpo_jax.recipes import curriculum, methods, policy, reuse_stage, starts
from grpo_jax.recipes.config import overridden
from grpo_jax.recipes.judges import Judges, for_suite
from grpo_jax.recipes.locks import Busy, locked, require_free
from grpo_jax.recipes.stopping import deferred_signals
from grpo_jax.recipes.suites import build_suite
from grpo_jax.recipes.workdir import Workdir
from grpo_jax.reporting import intervals
from grpo_jax.reporting.group_files import save_groups
from grpo_jax.reporting.health import Health
from grpo_jax.reporting.metrics import MetricsWriter, read_metrics
from grpo_jax.reporting.progress import progress
from grpo_jax.reporting.summary import plot
from grpo_jax.reporting.transcripts import write_groups
from grpo_jax.types import Group, InputError, Stopped, Task

OnMetrics = Callable[[int, Mapping[str, float]], None]

_log = logging.getLogger(__name__)


async def train(
    config: ConfigDict, workdir: str | Path, on_metrics: OnMetrics | None = None
) -> dict[str, Any]:
    """Runs or resumes the run in `workdir`, and returns its summary.

    `on_metrics(step, metrics)` gets every row of metrics, for Weights & Biases and the like.
    """
    return await train_in(Workdir(workdir), config, on_metrics)


async def train_in(
    folder: Workdir,
    config: ConfigDict,
    on_metrics: OnMetrics | None = None,
    shared_starts: Workdir | None = None,
) -> dict[str, Any]:
    config = overridden(config, {})
    if summary := _finished(folder, config):
        return summary
    if not config.system.distributed:
        require_free(folder.path)  # Before a model is loaded, for which there may be no room.
    with contextlib.ExitStack() as cleanup:
        return await _Run(config, folder, on_metrics, shared_starts, cleanup).finish()


def _finished(folder: Workdir, config: ConfigDict) -> dict[str, Any] | None:
    """The summary, if nothing is left to do. Refuses a folder that holds anything but this run."""
    if not folder.holds_run():
        folder.require_unused()
        return None
    folder.require_same(config)
    return folder.read("summary") if config.grpo.steps == folder.config().grpo.steps else None


@dataclass
class _Run:
    config: ConfigDict
    workdir: Workdir
    on_metrics: OnMetrics | None
    shared_starts: Workdir | None
    cleanup: contextlib.ExitStack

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

        at = self._claim()
        self.store = self.metrics = None
        if embedder:
            self.store = reuse_stage.open_store(workdir.memory, embedder, at)
            self.cleanup.callback(self.store.close)
            self.trainer = reuse_stage.remembering(self.trainer, self.store, config.model.name)
        if hosts.is_leader():
            self.metrics = MetricsWriter(workdir.local, at.step if at else -1, self.on_metrics)
            self.cleanup.callback(self.metrics.close)
        return at

    def _claim(self) -> Progress | None:
        workdir, stored = self.workdir, {"config": self.config.to_dict()}
        workdir.create()
        if hosts.is_leader():
            self.cleanup.enter_context(locked(workdir.path))
            if _finished(workdir, self.config):  # Again, since building takes minutes.
                raise Busy(f"Another process has just finished the run in {workdir.path}.")
            if not workdir.holds_run():
                workdir.write("config", stored)
        if not hosts.all_hold(lambda: workdir.read("config") is not None):
            raise InputError(f"The hosts do not share {workdir.path}. Use a network folder.")
        self.checkpoints = Checkpoints(workdir.checkpoints)
        if at := self.checkpoints.latest():
            starts.require_same_test(at, self.suite, workdir)
        if at and hosts.is_leader():
            if workdir.read("summary"):
                workdir.reopen()
            workdir.write("config", stored)
        return at

    async def _warm_start(self) -> tuple[State, Progress]:
        config, trainee = self.config, self.trainee
        make = functools.partial(starts.make, config, trainee, self.suite, self.assess, self._test)
        if self.shared_starts and not config.system.distributed:
            make = functools.partial(
                starts.shared, self.shared_starts, config, self.suite, trainee.shapes, make
            )
        start, tested = await make()
        state = trainee.init(start)
        return state, await self._keep(state, Progress(config.seed, evaluations=tested), True)

    async def _train(self, state: State, at: Progress) -> Progress:
        config, health = self.config, Health()
        if at.step < config.grpo.steps:
            _log.info("Compiling.")
            self.trainee.warm_up(state)
        self._saved = time.monotonic()
        with progress("Training", config.grpo.steps, at.step) as advance, deferred_signals() as got:
            while at.step < config.grpo.steps:
                state, at = await curriculum.enter(config, self.trainer, self.suite, state, at)
                trainer = curriculum.at_step(config, self.trainer, self.suite, at)
                state, at, groups, metrics = await trainer.step(state, at)
                self._record(at.step, metrics)
                self._transcribe(f"step_{at.step:05d}", groups)
                for warning in health.observe(metrics):
                    _log.warning(warning)
                    at = replace(at, warnings=[*at.warnings, f"Step {at.step}: {warning}"])
                shown = (name for name in ("success", "tied_groups") if name in metrics)
                advance(note=", ".join(f"{name} {metrics[name]:.2f}" for name in shown))

                is_late = time.monotonic() - self._saved > 60 * config.system.checkpoint_minutes
                is_due = at.step % config.system.checkpoint_every == 0 or hosts.on_any(is_late)
                at = await self._keep(state, at, is_due)
                if hosts.on_any(bool(got)):
                    self._stop(state, at, got[0] if got else signal.SIGTERM)
        return at

    def _stop(self, state: State, at: Progress, number: int) -> None:
        if (saved := self.checkpoints.latest()) is None or saved.step != at.step:
            self._save(state, at)
        where = f"Stopped, and saved at step {at.step}."
        raise Stopped(f"{where} The same command resumes the run in {self.workdir.path}.", number)

    async def _keep(self, state: State, at: Progress, is_due: bool) -> Progress:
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
        return self._save(state, at) if validate or last or is_due else at

    def _save(self, state: State, at: Progress) -> Progress:
        if not self.config.eval.every:
            at = replace(at, best_step=at.step)
        if self.store is not None:
            self.store.commit()
            at = replace(at, memory_position=self.store.position)
        if hosts.is_leader():
            self.workdir.publish()  # First, since a resume can rewind the memory but not refill it.
        self.checkpoints.save(at, **state._asdict())
        self._saved = time.monotonic()
        return at

    async def _conclude(self, best: Weights, at: Progress) -> dict[str, Any]:
        final = await self._attempt("test_final", best, self.suite.test)
        tested = at.evaluations | {"final": evaluation.summarise(final)}
        gain, *interval = intervals.paired_difference(
            *(tested[name]["values"]["success"] for name in ("final", "warm_start"))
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
            plot(summary, read_metrics(self.workdir.local), self.workdir.local / "summary.png")
            self.workdir.publish()
            self.workdir.write("summary", summary)
        hosts.barrier("finished")
        return summary

    async def _test(self, name: str, trainable: Weights) -> dict[str, Any]:
        return evaluation.summarise(await self._attempt(f"test_{name}", trainable, self.suite.test))

    async def _attempt(self, name: str, trainable: Weights, tasks: Sequence[Task]) -> list[Group]:
        self.trainee.act_with(trainable)
        rollout, chains = self.trainer.rollout, self.suite.chains(tasks, False)
        groups = await evaluation.attempt(
            name, rollout, self.assess, chains, self.store, self.config.eval.temperature
        )
        self._transcribe(name, groups)
        return groups

    def _record(self, step: int, metrics: Mapping[str, float]) -> None:
        if self.metrics:
            self.metrics.write(step, metrics)

    def _transcribe(self, name: str, groups: Sequence[Group]) -> None:
        if hosts.is_leader():
            stem = self.workdir.local / "trajectories" / name
            write_groups(stem.with_suffix(".txt"), groups)
            save_groups(stem.with_suffix(".jsonl"), groups)
