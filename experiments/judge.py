"""Checks a config's judge before hours are spent on it.

grpo-jax judge --config=quickstart [--config.reward.judge.base_url=URL --price=2.5,10]
grpo-jax judge --workdir=runs/quickstart    on attempts by that run's model
"""

import asyncio
import json

from absl import flags

from grpo_jax.experiments.launch import launch, write_json
from grpo_jax.runs.workdir import choose_config

_CONFIG = flags.DEFINE_string("config", None, "A file or a shipped name. The default is the run's.")
_WORKDIR = flags.DEFINE_string("workdir", None, "A run's folder.")
_GROUPS = flags.DEFINE_integer("groups", 20, "How many training tasks to attempt and judge.", 1)
_PRICE = flags.DEFINE_string("price", None, "INPUT,OUTPUT for a million of the judge's tokens.")
_JSON = flags.DEFINE_string("json", None, "A file for the results.")


def main(words: list[str], overrides: dict[str, str]) -> None:
    config = choose_config(_CONFIG.value, _WORKDIR.value, overrides)
    # Imported late, so that --help and a mistaken config need not wait for JAX.
    from grpo_jax.clients.costs import read_price
    from grpo_jax.runs.judge_check import check

    price = read_price(_PRICE.value) if _PRICE.value else None
    result = asyncio.run(check(config, _WORKDIR.value, _GROUPS.value, price))
    print(json.dumps(result, indent=1))
    write_json(_JSON.value, result)


def run() -> None:
    launch(main, __doc__)


if __name__ == "__main__":
    run()
