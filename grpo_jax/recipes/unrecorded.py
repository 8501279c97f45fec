"""Works out from its trajectories what a run of format 1 was given, since it recorded no inputs."""

import itertools
import logging
import math
import sys
from collections.abc import Iterator

from ml_collections import ConfigDict

from grpo_jax.checkpoint import Checkpoints, Progress
from grpo_jax.evaluation import tasks_digest
from grpo_jax.recipes.config import overridden
from grpo_jax.recipes.suites import build_suite
from grpo_jax.recipes.workdir import Workdir, listing
from grpo_jax.reporting.group_files import load_groups
from grpo_jax.tasks.suite import Suite
from grpo_jax.tasks.trained_tasks import TrainedTasks
from grpo_jax.types import Group, InputError

_HELD_OUT = ("test_", "validation")

_log = logging.getLogger(__name__)


def trained_tasks(run: Workdir, config: ConfigDict, knows_start: bool) -> TrainedTasks:
    """Returns the tasks that the run trained on, erring towards too many.

    Its steps' trajectories name most. A warm start left none, so its tasks come from the run's
    data, if that is unchanged. Failing that, only the tasks that the run held out are safe. The
    same holds without `knows_start`: for a branch whose parent is gone.
    """
    at, stored = _progress(run), run.config({"system.cache_dir": config.system.cache_dir})
    steps = list(_groups(run, "step_"))
    trained = TrainedTasks.of(task for group in steps for task in group.tasks)
    # A version that `distill` saved has no evaluations, and made no warm start.
    demonstrated = at.evaluations and stored.warm_start.demonstrations and not stored.warm_start.run
    was_shown = demonstrated or (stored.method == "memento" and stored.memento.examples)
    if knows_start and not was_shown and len(steps) >= at.tasks_drawn:
        return trained
    if suite := _original_suite(stored, at):
        trained |= TrainedTasks.of(suite.train)
        if knows_start:
            return trained
        return trained | TrainedTasks.all_but([*suite.validation, *suite.test])
    _log.warning(
        "%s left no full list of its training tasks, and its data has changed or gone. Of that "
        "data, only the tasks in its stored tests count as held out.",
        run.path,
    )
    return trained | TrainedTasks.all_but(t for g in _groups(run, *_HELD_OUT) for t in g.tasks)


def changes(run: Workdir, suite: Suite, check_scores: bool) -> list[str]:
    """Returns, in words, how `suite` differs from what the run's checkpoint and trajectories show.

    With `check_scores`, the stored answers are scored again, and must get the scores they got.
    """
    if not _has_same_test(_progress(run), suite):
        return ["the test tasks have changed, or hold some that the run's start was trained on"]
    tasks = {task.id: task for task in (*suite.train, *suite.validation, *suite.test)}
    for group in _groups(run, "step_", *_HELD_OUT):
        for index, old in enumerate(group.tasks):
            new = tasks.get(old.id)
            if not new or (new.prompt, new.context) != (old.prompt, old.context):
                return [f"the task {old.id} has changed"]
            if old.reference != (None if new.reference is None else str(new.reference)):
                return [f"the reference of {old.id} has changed"]
            episodes = [chain[index] for chain in group.chains] if check_scores else []
            # The rule for episodes that were cut off has changed, so they say nothing of the file.
            for episode in (e for e in episodes if e.status == "answered" and suite.verify):
                assert suite.verify
                now, then = suite.verify(new, episode), episode.rewards
                if now.success != then.get("success", now.success) or not math.isclose(
                    now.reward, then.get("verifier", now.reward)
                ):
                    return [f"a stored answer to {old.id} now gets another score"]
    return []


def _original_suite(stored: ConfigDict, at: Progress) -> Suite | None:
    """Returns the run's suite, if its data is still there and still gives the run's test."""
    try:
        # The tasks do not depend on the servers, which may have gone.
        suite = build_suite(overridden(stored, {"data.mcp": "", "data.search_url": ""}))
    except InputError:
        return None
    return suite if _has_same_test(at, suite) else None


def _has_same_test(at: Progress, suite: Suite) -> bool:
    before = at.evaluations.get("warm_start", {}).get("tasks")
    return before in (None, tasks_digest(itertools.chain(*suite.chains(suite.test, False))))


def _progress(run: Workdir) -> Progress:
    at = Checkpoints(run.checkpoints).latest()
    assert at, "`run.config()` refuses a folder without a checkpoint."
    return at


def _groups(run: Workdir, *prefixes: str) -> Iterator[Group]:
    for file in listing(run.path / "trajectories"):
        if file.name.startswith(prefixes) and file.suffix == ".jsonl":
            yield from load_groups(file, sys.maxsize)
