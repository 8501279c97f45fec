"""Reports what a proxy's memory saves and gets wrong, and sets how much it may serve.

grpo-jax rollout --store=DIR                    the report, for every tenant
grpo-jax rollout shadow|25|100|off --store=DIR  a running proxy follows within a second
"""

import contextlib
import json

from absl import flags

from grpo_jax.experiments.launch import launch
from grpo_jax.reuse import read_rollout
from grpo_jax.types import InputError

MAX_WORDS = 1  # Positional arguments.

_STORE = flags.DEFINE_string("store", None, "The proxy's --store.")


def main(words: list[str], overrides: dict[str, str]) -> None:
    """Sets the rollout if one is given, and prints the report."""
    if not _STORE.value or overrides:
        raise InputError("Give --store, and no config.")
    # Imported late, so that --help need not wait for them.
    from grpo_jax.memory.store import Store
    from grpo_jax.serving.accounts import report
    from grpo_jax.serving.ledger import Ledger

    Store(_STORE.value, create=False).close()  # A mistyped name must not get a ledger.
    with contextlib.closing(Ledger(_STORE.value)) as ledger:
        if words:
            ledger.set_rollout(read_rollout(words[0]))
        tenants = {tenant: report(ledger, tenant) for tenant in ledger.tenants()}
        print(json.dumps({"rollout": ledger.rollout(), "tenants": tenants}, indent=1))


if __name__ == "__main__":
    launch(main)
