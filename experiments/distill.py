"""Trains a small model on a memory's successes, and promotes it only if it is no worse.

grpo-jax distill --store=DIR --config=helpdesk --workdir=runs/student [--start=runs/quickstart]
grpo-jax distill --workdir=runs/student --rollback

A fifth of the queries are held out. The new weights become WORKDIR/current if, on those, they make
the stored calls as often as the old weights and the judge scores their answers as high.

A model may repeat one caller's data to another. So if the successes or the starting weights come
from several tenants, the command refuses and lists them. Choose with --tenant, or allow all with
--mix_tenants. Given both, a name such as name:acme also covers name:acme/user=ann.
"""

import asyncio
import json

from absl import flags

from grpo_jax.experiments.launch import launch, write_json
from grpo_jax.runs.config import load_config
from grpo_jax.types import InputError

_STORE = flags.DEFINE_string("store", None, "The memory's folder, file or PostgreSQL URL.")
_CONFIG = flags.DEFINE_string("config", None, "A config's file or name, for model and judge.")
_WORKDIR = flags.DEFINE_string("workdir", None, "A folder for the versions.")
_START = flags.DEFINE_string("start", None, "A run whose best weights are the first version.")
_PARTITION = flags.DEFINE_string("partition", None, "Learn from this partition only.")
_TENANTS = flags.DEFINE_multi_string("tenant", [], "Learn from this tenant only. Repeat it to mix.")
_MIX = flags.DEFINE_bool("mix_tenants", False, "Allow one model to learn from several tenants.")
_ROLLBACK = flags.DEFINE_bool("rollback", False, "Go back to the version before the current one.")
_JSON = flags.DEFINE_string("json", None, "A file for the results.")


def main(words: list[str], overrides: dict[str, str]) -> None:
    """Runs one round of distillation, or rolls the last one back."""
    if not _WORKDIR.value or not (_ROLLBACK.value or (_STORE.value and _CONFIG.value)):
        raise InputError("Give --workdir, and either --store and --config, or --rollback.")
    config = None if _ROLLBACK.value else load_config(str(_CONFIG.value), overrides)
    # Imported late, so that --help and a mistaken config need not wait for JAX.
    from grpo_jax.runs.distill import Versions, distill

    if config is None:
        print(f"The current version is now {Versions(_WORKDIR.value).roll_back()}.")
        return
    paths = (str(_STORE.value), _WORKDIR.value, _START.value)
    distilling = distill(
        config, *paths, partition=_PARTITION.value, tenants=_TENANTS.value, mix_tenants=_MIX.value
    )
    result = asyncio.run(distilling)
    print(json.dumps(result, indent=1))
    write_json(_JSON.value, result)


if __name__ == "__main__":
    launch(main)
