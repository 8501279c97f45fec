"""An incident desk over a ServiceNow event log."""

from ml_collections import ConfigDict

from grpo_jax.recipes.suites import cache_dir, data_path, split_sizes
from grpo_jax.tasks.incident_sample import write_sample_log
from grpo_jax.tasks.incidents import incidents_suite
from grpo_jax.tasks.suite import Suite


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
