"""Runs or resumes a whole run: baselines, warm start, training, the held-out test, and reuse."""

import contextlib
import functools
import itertools
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from grpo_jax import methods
from grpo_jax.learning.learner import State
from grpo_jax.models import sharding
from grpo_jax.models.decoder import Weights
from grpo_jax.reporting import scores
from grpo_jax.reporting.metrics import Health, MetricsWriter, headline, read_metrics
from grpo_jax.reporting.progress import progress
from grpo_jax.reporting.summary import plot
from grpo_jax.reporting.trajectories import load_groups, save_groups, write_groups
from grpo_jax.runs import inputs, memory, warm_start
from grpo_jax.runs.config import with_plugins
from grpo_jax.runs.inputs import Inputs
from grpo_jax.runs.workdir import Busy, Workdir
from grpo_jax.tasks.suite import Suite
from grpo_jax.training import concurrency, diagnosis, evaluation, hosts, policy
from grpo_jax.training.checkpoint import Checkpoints, Progress
from grpo_jax.training.judges import Judges, for_suite
from grpo_jax.training.lookahead import Lookahead
from grpo_jax.training.rollout import require_some_ran
from grpo_jax.training.trainer import LanguageTrainee
from grpo_jax.types import Group, InputError, Stopped, Task

OnMetrics = Callable[[int, Mapping[str, float]], None]

_log = logging.getLogger(__name__)


async def train(
    config: ConfigDict, workdir: str | Path, on_metrics: OnMetrics | None = None, **plugins: Any
) -> dict[str, Any]:
    """Runs or resumes the run in `workdir`, and returns its summary.

    `on_metrics(step, metrics)` gets every row of metrics, for Weights & Biases and the like.

    `plugins` are your own `advantage`, `loss`, `stages`, `optimizer`, `data` or `method`, each an
    object or a reference. An object is recorded by name and source. Pass it again to resume.
    """
    return await train_in(Workdir(workdir), with_plugins(config, **plugins), on_metrics)


async def train_in(
    folder: Workdir,
    config: ConfigDict,
    on_metrics: OnMetrics | None = None,
    sweep: Workdir | None = None,
) -> dict[str, Any]:
    """Does what `train` does. A cell of a `sweep` shares its warm start with the other cells."""
    config = folder.carried_over(config)
    if summary := _finished(folder, config):
        warm_start.go_on(config, folder, is_finished=True)
        return scores.upgraded(summary, config.data.name)
    if not config.system.distributed:
        folder.require_free()  # Before a model is loaded, for which there may be no room.
    policy.start_jax(config.system)
    if folder.holds_run():
        suite, given = warm_start.go_on(config, folder, is_finished=False)
    else:
        suite, given = warm_start.begin(config, sweep)
    with contextlib.ExitStack() as cleanup:
        return await _Run(config, suite, given, folder, on_metrics, sweep, cleanup).finish()


def _finished(folder: Workdir, config: ConfigDict) -> dict[str, Any] | None:
    """Returns the summary, if nothing is left to do. Refuses a folder that holds another run."""
    if not folder.holds_run():
        folder.require_unused()
        return None
    folder.require_same(config)
    return folder.read("summary") if config.grpo.steps == folder.config().grpo.steps else None


@dataclass
class _Run:
    """One run, from its start or its latest checkpoint to its summary."""

    config: ConfigDict
    suite: Suite
    given: Inputs
    workdir: Workdir
    on_metrics: OnMetrics | None
    sweep: Workdir | None
    cleanup: contextlib.ExitStack
    _start_test: Sequence[Group] = ()  # The warm start's test, if this process ran it.

    async def finish(self) -> dict[str, Any]:
        """Does what is left of the run, and returns its summary."""
        at = await self._open()
        if at is None:
            state, at = await self._warm_start()
        else:
            _log.info("Resuming from step %d.", at.step)
            shapes = jax.eval_shape(self.trainee.init, self.trainee.shapes)
            like = sharding.abstract(self.trainee.mesh, shapes)
            state = State(**self.checkpoints.restore(at.step, **like._asdict()))
            at = await self._rescored(at)
        try:
            at = await self._train(state, at)
        finally:
            await self._wind_down()
        del state
        best = self.checkpoints.restore(at.best_step, trainable=self.trainee.shapes)["trainable"]
        return await self._conclude(best, at)

    async def _open(self) -> Progress | None:
        """Builds everything, the cheapest to check first, and only then touches the workdir."""
        config, workdir = self.config, self.workdir
        scored = inputs.pinned(for_suite(config, self.suite), self.given.models)
        self.trainer = await methods.build_trainer(scored, self.suite)
        memory.check(config, self.trainer.rollout)
        self.judges = self.trainer.judges or Judges(scored)
        self.trainee = self.trainer.trainee
        self.ahead = Lookahead(self.trainer, config.grpo.steps) if config.grpo.staleness else None
        # Rollouts that run ahead need the event loop: while it is blocked, their tools time out.
        self._call = concurrency.in_thread if self.ahead else concurrency.inline
        embedder = memory.embedder_for(config) if hosts.is_leader() else None
        self.assess = self.judges.assessor(self.suite)

        at, was_finished = self._claim()
        self.store = self.metrics = None
        if embedder:
            rollout = self.trainer.rollout
            self.store = memory.open_store(workdir.memory, embedder, at, rollout, was_finished)
            self.cleanup.callback(self.store.close)
            self.trainer = memory.remembering(self.trainer, self.store, config.model.name)
        if hosts.is_leader():
            self.metrics = MetricsWriter(workdir.local, at.step if at else -1, self.on_metrics)
            self.cleanup.callback(self.metrics.close)
        return at

    def _claim(self) -> tuple[Progress | None, bool]:
        """Takes the workdir. Returns the latest checkpoint, and whether the run had finished."""
        workdir, was_finished = self.workdir, False
        workdir.create()
        if hosts.is_leader():
            self.cleanup.enter_context(workdir.locked())
            if _finished(workdir, self.config):  # Again, since building takes minutes.
                raise Busy(f"Another process has just finished the run in {workdir.path}.")
            if workdir.holds_run() and inputs.recorded(workdir) not in (None, self.given):
                raise Busy(f"Another process has just begun a run in {workdir.path}.")
            if was_finished := workdir.read("summary") is not None:
                workdir.reopen()
            self.given.write(workdir)
            workdir.write("config", {"config": self.config.to_dict()})
        if not hosts.all_hold(lambda: workdir.read("config") is not None):
            raise InputError(f"The hosts do not share {workdir.path}. Use a network folder.")
        kept = set(itertools.chain(*workdir.earlier_results()))
        self.checkpoints = Checkpoints(workdir.checkpoints, kept)
        return self.checkpoints.latest(), was_finished

    async def _rescored(self, at: Progress) -> Progress:
        """Measures the start and the best checkpoint again, if the user's scoring may differ now.

        The final test must be scored as they were. A format 1 run has no digest of its task file,
        and no digest covers the files and packages that a reward uses.
        """
        if self.config.data.name != "own":
            return at
        is_format_1 = "clusters" not in at.evaluations["warm_start"]
        if is_format_1 and warm_start.is_untrained(self.config):
            tested = {"warm_start": await self._test("warm_start", self.trainee.untrained())}
            at = replace(at, evaluations=tested)
        elif not is_format_1 and (changed := await self._changed_scores(at)):
            warning = (
                f"Step {at.step}: your rewards now score the stored test answers differently. The "
                "start and the best checkpoint were scored again, but earlier metrics were not."
            )
            _log.warning("%s", warning)
            at = replace(at, evaluations=at.evaluations | changed, warnings=[*at.warnings, warning])
        else:
            return at
        if not self.config.eval.every:
            return at
        best = self.checkpoints.restore(at.best_step, trainable=self.trainee.shapes)["trainable"]
        groups = await self._attempt("validation", best, self.suite.validation)
        found = evaluation.summarise(groups, needs_a_score=False)
        reward = found.get("reward", at.best_reward)
        return replace(at, best_success=found["success"], best_reward=reward)

    async def _changed_scores(self, at: Progress) -> dict[str, Any]:
        """Scores the stored tests again, and returns the evaluations that come out differently."""
        changed, chains = dict[str, Any](), self.trainer.rollout.evaluation_chains(self.suite.test)
        for name, before in at.evaluations.items():
            file = self.workdir.path / "trajectories" / f"test_{name}.jsonl"
            if self.config.data.task_file and self.suite.verify and file.exists():
                stored = load_groups(file, len(chains))
                if len(stored) == len(chains):  # `forget` may have removed some.
                    now = evaluation.summarise(
                        await evaluation.reassess(self.assess, chains, stored)
                    )
                    now |= scores.demonstrations_of(before)
                    changed |= {name: now} if now["values"] != before["values"] else {}
        return changed

    async def _warm_start(self) -> tuple[State, Progress]:
        config, trainee = self.config, self.trainee
        make = functools.partial(
            warm_start.make, config, trainee, self.suite, self.assess, self._test
        )
        if self.sweep and not config.system.distributed:
            folder = Workdir(self.sweep.path / ".starts")
            make = functools.partial(
                warm_start.shared, folder, config, self.suite, self.given, trainee.shapes, make
            )
        start, tested = await make()
        state = trainee.init(start)
        return state, await self._keep(state, Progress(config.seed, evaluations=tested), True)

    async def _train(self, state: State, at: Progress) -> Progress:
        config, health = self.config, Health()
        diagnosed = diagnosis.Diagnosis(config, self.suite.demonstrate is not None)
        diagnosed.stop_if_hopeless(at, self.workdir.path)
        if at.step < config.grpo.steps:
            _log.info("Compiling.")
            self.trainee.warm_up(state)
            if self.ahead and at.previous:
                older = self.checkpoints.restore(at.step, sampling=self.trainee.shapes)["sampling"]
                await self.ahead.resume(self.trainer, state, at, older)
                del older
        self._saved = time.monotonic()
        with progress("Training", config.grpo.steps, at.step) as advance, deferred_signals() as got:
            while at.step < config.grpo.steps:
                state, at, groups, metrics = await self.trainer.step(state, at, self.ahead)
                self._record(at.step, metrics)
                await self._call(self._transcribe, f"step_{at.step:05d}", groups)
                at = diagnosis.note_cut_results(config, at, groups)
                if isinstance(self.trainee, LanguageTrainee):  # Others need no advantages.
                    at = diagnosed.review(at, groups, metrics)
                for warning in health.observe(metrics):
                    at = diagnosis.warn(at, warning)
                advance(note=headline(metrics))

                is_late = time.monotonic() - self._saved > 60 * config.system.checkpoint_minutes
                is_late = await self._call(hosts.on_any, is_late)
                is_due = is_late or at.step % config.system.checkpoint_every == 0
                at = await self._keep(state, at, is_due or diagnosed.is_hopeless(at))
                diagnosed.stop_if_hopeless(at, self.workdir.path)
                if await self._call(hosts.on_any, bool(got)):
                    self._stop(state, at, got[0] if got else signal.SIGTERM)
        return at

    async def _wind_down(self) -> None:
        """Cancels the rollouts that run ahead, and waits for the samplers' last passes."""
        if self.ahead:
            await self.ahead.close()
        if isinstance(self.trainee, LanguageTrainee):
            await self.trainee.model.idle()
        await self.judges.idle()

    def _stop(self, state: State, at: Progress, number: int) -> None:
        if at.step not in self.checkpoints.steps():
            self._save(state, at)
        where = f"Stopped, and saved at step {at.step}."
        raise Stopped(f"{where} The same command resumes the run in {self.workdir.path}.", number)

    async def _keep(self, state: State, at: Progress, is_due: bool) -> Progress:
        """Validates and saves, where either is due."""
        every, last = self.config.eval.every, at.step == self.config.grpo.steps
        validate = every and (at.step % every == 0 or last)
        if validate:
            groups = await self._attempt("validation", state.trainable, self.suite.validation)
            found = evaluation.summarise(groups, needs_a_score=False)
            self._record(at.step, {f"validation/{name}": found[name] for name in found["values"]})
            _log.info("Step %d: validation %s.", at.step, scores.headline(found))
            success, reward = found["success"], found.get("reward", at.best_reward)
            if at.is_beaten_by(success, reward, self.suite.assumes_unit_scale):
                at = replace(at, best_step=at.step, best_success=success, best_reward=reward)
        return await self._call(self._save, state, at) if validate or last or is_due else at

    def _save(self, state: State, at: Progress) -> Progress:
        if not self.config.eval.every:
            at = replace(at, best_step=at.step)
        if self.store is not None:
            self.store.commit()
            at = replace(at, memory_position=self.store.position)
        if hosts.is_leader():
            self.workdir.publish()  # First, since a resume can rewind the memory but not refill it.
        self.checkpoints.save(at, sampling=self.ahead and self.ahead.weights, **state._asdict())
        self._saved = time.monotonic()
        return at

    async def _conclude(self, best: Weights, at: Progress) -> dict[str, Any]:
        is_unchanged = at.best_step == 0 and self.trainer.rollout.memory_use != "shared"
        if is_unchanged and self._start_test:  # The agent would give the same answers again.
            final = list(self._start_test)
            await self._call(self._transcribe, "test_final", final)
        else:
            final = await self._attempt("test_final", best, self.suite.test)
        earlier = scores.upgraded({"eval": at.evaluations}, self.config.data.name)["eval"]
        used = self.checkpoints.progress(at.best_step).demonstrations()
        tested = earlier | {"final": evaluation.summarise(final) | used}
        summary = {
            "eval": tested,
            **scores.gains(tested),
            "inputs": self.given.digests(),
            "best_step": at.best_step,
            "skipped_updates": at.skipped_updates,
            "steps_without_gradient": at.steps_without_gradient,
            "cut_results": at.cut_results,
            "warnings": at.warnings,
        }
        if self.store is not None and self.config.reuse.queries:
            summary["reuse"] = await memory.serve(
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
        groups = await self._attempt(f"test_{name}", trainable, self.suite.test)
        if name == "warm_start":
            self._start_test = groups
        return evaluation.summarise(groups)

    async def _attempt(self, name: str, trainable: Weights, tasks: Sequence[Task]) -> list[Group]:
        await self._call(self.trainee.act_with, trainable)
        rollout = self.trainer.rollout
        chains = rollout.evaluation_chains(tasks)
        groups = await evaluation.attempt(
            name, rollout, self.assess, chains, self.store, self.config.eval.temperature
        )
        await self._call(self._transcribe, name, groups)
        episodes = [episode for group in groups for episode in group.trajectories]
        if not any(episode.turns for episode in episodes):  # As when no prompt fits the context.
            require_some_ran(episodes, name)
        return groups

    def _record(self, step: int, metrics: Mapping[str, float]) -> None:
        if self.metrics:
            self.metrics.write(step, metrics)

    def _transcribe(self, name: str, groups: Sequence[Group]) -> None:
        if hosts.is_leader():
            stem = self.workdir.local / "trajectories" / name
            write_groups(stem.with_suffix(".txt"), groups)
            # A resume scores the tests again, so they keep what the rewards saw.
            save_groups(stem.with_suffix(".jsonl"), groups, whole_results=name.startswith("test_"))


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Lets a step end, and be saved, before SIGTERM or Ctrl-C stops the run.

    It yields a list that gets the first signal. A second Ctrl-C has its usual effect.
    """
    received: list[int] = []
    # Python gives signals to the main thread only.
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    usual = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

    def defer(number: int, _: object) -> None:
        # Slurm sends SIGTERM to each process of a job, and a sweep passes its own on as well.
        if not received:
            received.append(number)
            signal.signal(signal.SIGINT, usual[signal.SIGINT])
            _log.warning("Stopping once this step is saved. Ctrl-C now stops at once.")

    with contextlib.ExitStack() as cleanup:
        for number in numbers:
            signal.signal(number, defer)
            cleanup.callback(signal.signal, number, usual[number])
        yield received
