"""An incident desk over a ServiceNow event log: questions to answer, and changes to make.

`log` reads the data, `desk` has the state and the tools, `requests` draws the tasks, and `scoring`
has the reward and the demonstrations.
"""

import functools
import itertools

from ml_collections import ConfigDict

from grpo_jax.data.splits import stream_from
from grpo_jax.tasks.incidents.desk import IncidentEnvironment
from grpo_jax.tasks.incidents.log import load_snapshot, write_sample_log
from grpo_jax.tasks.incidents.requests import Split, generate_tasks
from grpo_jax.tasks.incidents.scoring import demonstrate, verify
from grpo_jax.tasks.suite import Suite, data_path
from grpo_jax.types import InputError, Task


def build(config: ConfigDict) -> Suite:
    """Returns requests about the log at `data.path`: a file, a zip of one, or their folder."""
    data, seed = config.data, config.data.seed
    with data_path(config, "the event log: a CSV file or a zip of one", write_sample_log) as path:
        snapshot = load_snapshot(path, data.states)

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

    environment = IncidentEnvironment(snapshot, data.max_rows)
    return Suite(
        environment=environment,
        train=draw("train", data.num_train),
        validation=draw("validation", data.num_validation),
        test=draw("test", data.num_test),
        verify=functools.partial(verify, snapshot),
        demonstrate=functools.partial(demonstrate, environment),
        stream=stream,
    )
