"""Checks a config's judge before hours are spent on it.

grpo-jax judge --config=helpdesk [--config.reward.judge.base_url=URL --price=2.5,10]
grpo-jax judge --workdir=runs/quickstart    on attempts by that run's model

Each group is judged twice, in two orders. Without --workdir the attempts are demonstrations of the
format, which are right or wrong by chance, or else the untrained model's. The results are:

  agreement             the share of pairs of a success and a failure that the judge ranks as the
                        verifier does: a mean over groups, with a 95% interval. Chance is 0.5.
  credit_agreement      the same, for pairs whose verifier rewards differ at all
  changed_by_order      the share of ranked pairs whose ranking changed with the order
  failure_rate          the share of attempts left without a score; first_failure says why
  shortened             the share of attempts that were judged with text cut
  grading_failure_rate  without a verifier, how often the judge gives evaluation no verdict
  cost_of_the_run       calls, tokens, money and minutes for grpo.steps, without evaluation
"""

import asyncio
import json

from absl import flags

from grpo_jax.experiments.launch import launch, write_json
from grpo_jax.runs.workdir import choose_config

_CONFIG = flags.DEFINE_string("config", None, "A file or a shipped name. The default is the run's.")
_WORKDIR = flags.DEFINE_string(
    "workdir", None, "Judge attempts by the model of the run in this folder."
)
_GROUPS = flags.DEFINE_integer("groups", 20, "How many training tasks to attempt and judge.", 1)
_PRICE = flags.DEFINE_string("price", None, "INPUT,OUTPUT for a million of the judge's tokens.")
_JSON = flags.DEFINE_string("json", None, "Also write the results to this file.")


def main(words: list[str], overrides: dict[str, str]) -> None:
    """Checks the judge, and prints the results as JSON."""
    config = choose_config(_CONFIG.value, _WORKDIR.value, overrides)
    # Imported late, so that --help and a mistaken config need not wait for JAX.
    from grpo_jax.clients.costs import read_price
    from grpo_jax.runs.judge_check import check

    price = read_price(_PRICE.value) if _PRICE.value else None
    result = asyncio.run(check(config, _WORKDIR.value, _GROUPS.value, price))
    print(json.dumps(result, indent=1))
    write_json(_JSON.value, result)


if __name__ == "__main__":
    launch(main)
