"""Questions about SQLite databases."""

import atexit
import contextlib

from ml_collections import ConfigDict

from grpo_jax.recipes.suites import cache_dir, data_path, split_sizes
from grpo_jax.tasks.sql import sql_suite
from grpo_jax.tasks.sql_sample import write_sample_database
from grpo_jax.tasks.suite import Suite


def build(config: ConfigDict) -> Suite:
    # Databases are read in place, so a made-up one has to outlast this call.
    lasting = contextlib.ExitStack()
    atexit.register(lasting.close)
    what = "a folder with a SQLite file and its questions, or to GeoQuery or Spider"
    return sql_suite(
        lasting.enter_context(data_path(config, what, write_sample_database)),
        cache_dir=cache_dir(config),
        max_rows=config.data.max_rows,
        seconds=config.data.tool_seconds,
        seed=config.data.seed,
        sizes=split_sizes(config),
    )
