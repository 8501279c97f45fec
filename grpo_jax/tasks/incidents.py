"""An incident desk over a ServiceNow event log: questions to answer, and changes to make."""

import functools
import itertools
import logging
from collections.abc import Mapping

from grpo_jax.tasks import incident_log
from grpo_jax.tasks.incident_dataset import load_incidents
from grpo_jax.tasks.incident_demonstrations import demonstrate
from grpo_jax.tasks.incident_requests import Split, generate_tasks
from grpo_jax.tasks.incident_verifier import verify
from grpo_jax.tasks.splits import stream_from
from grpo_jax.tasks.suite import Suite
from grpo_jax.tools.incidents import IncidentEnvironment
from grpo_jax.types import InputError, Task

_log = logging.getLogger(__name__)


def incidents_suite(
    path: str,
    *,
    cache_dir: str,
    seed: int,
    sizes: Mapping[str, int],
    max_rows: int = 5,
    states: str = "",
) -> Suite:
    """`path` is the log as a CSV file, a zip archive of one, or a folder that holds either."""
    incidents = load_incidents(incident_log.locate(path), cache_dir, states)
    snapshot = incident_log.take_snapshot(incidents)
    _log.info(
        "The desk stands at %s, with %d of the log's %d incidents, %d of them open.",
        snapshot.now,
        len(snapshot.histories),
        len(incidents),
        sum(history[-1].is_open for history in snapshot.histories.values()),
    )

    def draw(split: Split, count: int) -> list[Task]:
        tasks = list(itertools.islice(generate_tasks(snapshot, split, seed), count))
        if len(tasks) < count:
            raise InputError(
                f"The log at {path} yields only {len(tasks)} distinct {split} tasks, and {count} "
                "are needed. Ask for fewer, or give a longer log."
            )
        return tasks

    def stream(n: int, stream_seed: int) -> list[Task]:
        fresh = itertools.islice(generate_tasks(snapshot, "stream", seed, stream_seed), n)
        return stream_from(list(fresh), n, stream_seed)

    environment = IncidentEnvironment(snapshot, max_rows)
    return Suite(
        environment=environment,
        train=draw("train", sizes["train"]),
        validation=draw("validation", sizes["validation"]),
        test=draw("test", sizes["test"]),
        verify=functools.partial(verify, snapshot),
        demonstrate=functools.partial(demonstrate, environment),
        stream=stream,
    )
