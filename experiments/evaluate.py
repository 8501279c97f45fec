"""Tests a run's checkpoint under the run's config, or an untrained model under any.

grpo-jax evaluate --workdir=runs/quickstart [--reuse --config.reuse.queries=1000]
grpo-jax evaluate --config=quickstart
grpo-jax evaluate --config=quickstart --remote --config.remote.model=M --config.remote.base_url=URL
"""

import asyncio
from typing import Any

from absl import flags

from grpo_jax.experiments.launch import launch, write_json
from grpo_jax.runs.workdir import choose_config

_CONFIG = flags.DEFINE_string("config", None, "A file or a shipped name. The default is the run's.")
_WORKDIR = flags.DEFINE_string("workdir", None, "A run's folder.")
_CHECKPOINT = flags.DEFINE_string("checkpoint", "best", "Which weights: best, latest or a step.")
_SPLIT: Any = flags.DEFINE_enum("split", "test", ["test", "validation"], "Which tasks.")
_REUSE = flags.DEFINE_bool("reuse", False, "Also serve a stream with and without the memory.")
_REMOTE = flags.DEFINE_bool("remote", False, "Test the model in --config.remote instead.")
_JSON = flags.DEFINE_string("json", None, "A file for the results.")
_OUT = flags.DEFINE_string("out", None, "Keep the trajectories in this folder, not in the run's.")


def main(words: list[str], overrides: dict[str, str]) -> None:
    """Evaluates what the flags name, and prints the results."""
    config = choose_config(_CONFIG.value, _WORKDIR.value, overrides)
    # Imported late, so that --help and a mistaken config need not wait for JAX.
    from grpo_jax.reporting.summary import print_table
    from grpo_jax.runs.evaluate import evaluate

    evaluating = evaluate(
        config,
        _WORKDIR.value,
        checkpoint=_CHECKPOINT.value,
        split=_SPLIT.value,
        reuse=_REUSE.value,
        remote=_REMOTE.value,
        out=_OUT.value,
    )
    summary = asyncio.run(evaluating)
    print_table(summary)
    write_json(_JSON.value, summary)


if __name__ == "__main__":
    launch(main)
