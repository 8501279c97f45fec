"""Warm-starts, trains and tests an agent, or resumes the run in the workdir.

grpo-jax train --config=quickstart --workdir=runs/quickstart [--config.grpo.steps=40 ...]
grpo-jax train --workdir=runs/quickstart    resumes under the config that the run stored
"""

import asyncio
import signal
import sys

from absl import flags

from grpo_jax.experiments.launch import launch
from grpo_jax.runs import shipped
from grpo_jax.runs.config import load_config
from grpo_jax.runs.workdir import Workdir
from grpo_jax.types import InputError

_CONFIG = flags.DEFINE_string(
    "config",
    None,
    f"A Python file or one of {', '.join(shipped('configs'))}; add :smoke to try it.",
)
_WORKDIR = flags.DEFINE_string("workdir", None, "The folder for checkpoints, logs and results.")


def main(words: list[str], overrides: dict[str, str]) -> None:
    """Trains under the config that the flags name, and prints the results."""
    if not (_WORKDIR.value and (_CONFIG.value or Workdir(_WORKDIR.value).holds_run())):
        raise InputError("Give --config and --workdir. Only a resume can leave out --config.")
    if _CONFIG.value:
        config = load_config(_CONFIG.value, overrides)
    else:
        config = Workdir(_WORKDIR.value).config(overrides)
    # Imported late, so that --help and a mistaken config need not wait for JAX.
    from grpo_jax.reporting.summary import print_table
    from grpo_jax.runs.train import train

    signal.signal(signal.SIGTERM, _stop)
    print_table(asyncio.run(train(config, _WORKDIR.value)))
    print(f"The plot (summary.png), metrics and trajectories are in {_WORKDIR.value}.")


def _stop(number: int, _: object) -> None:
    """Exits on a SIGTERM outside the training steps, whose own handler saves first."""
    print("Stopped. The same command resumes from the last checkpoint.", file=sys.stderr)
    sys.exit(128 + number)


if __name__ == "__main__":
    launch(main)
