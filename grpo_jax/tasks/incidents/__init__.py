"""An incident desk over a ServiceNow event log: questions to answer, and changes to make."""

import functools
import itertools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import tensorflow_datasets as tfds
from ml_collections import ConfigDict

from grpo_jax.data.splits import stream_from
from grpo_jax.data.tfds import RecordDataset
from grpo_jax.tasks.incidents import log
from grpo_jax.tasks.incidents.desk import IncidentEnvironment
from grpo_jax.tasks.incidents.log import Incident, read_incidents, write_sample_log
from grpo_jax.tasks.incidents.requests import Split, generate_tasks
from grpo_jax.tasks.incidents.scoring import demonstrate, verify
from grpo_jax.tasks.suite import Suite, cache_dir, data_path, split_sizes
from grpo_jax.types import InputError, Task

# MERGED: The TFDS builder of an incident log.

_TEXT = tfds.features.Text()


class IncidentLog(RecordDataset):
    """The incidents of a ServiceNow event log, each with its history."""

    RECORD = Incident
    FEATURES: ClassVar[dict[str, Any]] = {"number": _TEXT, "events": tfds.features.Sequence(_TEXT)}


def load_incidents(file: Path, cache_dir: str, states: str = "") -> list[Incident]:
    """Returns `read_incidents(file, states)`, from the cache if it has been read before."""
    return IncidentLog.load([file], lambda: read_incidents(file, states), cache_dir, states)


# MERGED: An incident desk over a ServiceNow event log: questions to answer, and changes to make.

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
    incidents = load_incidents(log.locate(path), cache_dir, states)
    snapshot = log.take_snapshot(incidents)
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


# MERGED: An incident desk over a ServiceNow event log.


def build(config: ConfigDict) -> Suite:
    with data_path(config, "the event log: a CSV file or a zip of one", write_sample_log) as path:
        return incidents_suite(
            path,
            cache_dir=cache_dir(config),
            max_rows=config.data.max_rows,
            states=config.data.states,
            seed=config.data.seed,
            sizes=split_sizes(config),
        )
