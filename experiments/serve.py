"""Serves OpenAI's or Anthropic's API with a memory in front. Point your client's base_url at it.

grpo-jax serve --upstream=https://HOST/v1 --store=DIR --port=8000 --replayable_tools=search,read
grpo-jax serve --checkpoint=runs/quickstart --store=DIR [--config.FIELD=VALUE]
grpo-jax serve --upstream=https://HOST/v1 --store=postgresql://HOST/DATABASE --workers=4

If GRPO_JAX_ACCESS_TOKEN is set, callers must send it. See docs/proxy.md and docs/fleet.md.
"""

import contextlib
import functools
import logging
import os
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from absl import flags

from grpo_jax.experiments.launch import define_budgets, launch
from grpo_jax.memory.location import locate
from grpo_jax.reuse import read_rollout
from grpo_jax.types import InputError, Options

if TYPE_CHECKING:
    from grpo_jax.serving.http import Upstream
    from grpo_jax.serving.ratings import BackgroundJudge

_UPSTREAM = flags.DEFINE_string("upstream", None, "The provider's URL, which ends in /v1.")
_CHECKPOINT = flags.DEFINE_string(
    "checkpoint", None, "A run's folder, whose model replaces --upstream."
)
_STORE = flags.DEFINE_string(
    "store", None, "The memory's folder, which is made if need be, or a postgresql:// URL."
)
_WORKERS = flags.DEFINE_integer("workers", 1, "How many processes share the port.", 1, 256)
_HOST = flags.DEFINE_string("host", "127.0.0.1", "The address to listen on.")
_PORT = flags.DEFINE_integer("port", 8000, "The port to listen on; 0 takes a free one.", 0, 65535)
_REPLAYABLE = flags.DEFINE_list(
    "replayable_tools", [], "Tools with no side effects, which any of a tenant's users may call."
)
_BUDGET, _WASTE, _AUDIT = define_budgets()
_EXAMPLES = flags.DEFINE_bool(
    "examples", False, "Show the model the nearest successful conversation."
)
_UNRATED = flags.DEFINE_bool("reuse_unrated", False, "Count the model's unrated episodes as good.")
_ROLLOUT = flags.DEFINE_string(
    "rollout",
    None,
    "The percentage of episodes that memory may serve, or shadow or off. The store keeps it.",
)
_PRICES = flags.DEFINE_multi_string("price", [], "MODEL=INPUT,OUTPUT for a million tokens.")
_TENANTS = flags.DEFINE_string("tenants", None, "A JSON file that names tenants.")
_HARMLESS = flags.DEFINE_list(
    "harmless_headers", [], "More headers that do not say who calls, such as x-run-id or x-acme-*."
)
_SHARE = flags.DEFINE_bool("share_users", False, "Let a tenant's users share one memory.")
_REDACT = flags.DEFINE_string("redact", None, "FILE.py:FUNCTION, from text to what may be stored.")
_JUDGE = flags.DEFINE_string(
    "judge_model", None, "A model that rates the episodes that get no feedback."
)
_JUDGE_URL = flags.DEFINE_string("judge_url", None, "The judge's URL. The default is --upstream.")
_JUDGE_KEY = flags.DEFINE_string(
    "judge_key_env",
    "",
    "The variable with the judge's key. Without it, OPENAI_API_KEY goes to OpenAI or"
    " OPENAI_BASE_URL alone.",
)
_JUDGE_RUBRIC = flags.DEFINE_string("judge_rubric", "", "What makes an episode good.")
_JUDGE_AFTER = flags.DEFINE_float(
    "judge_after", 60, "Seconds that the judge waits for feedback.", 0
)
_EMBEDDER = flags.DEFINE_string(
    "embedder", None, "A BERT's name or folder, or hashing. The default is the store's, or MiniLM."
)
_MAX_ENTRIES = flags.DEFINE_integer(
    "max_entries", None, "Delete the least useful entries above this many.", 1
)
_MAX_AGE = flags.DEFINE_float("max_age_days", None, "Delete entries older than this many days.")
_MAX_BODY = flags.DEFINE_float(
    "max_body_mb", 32, "Refuse a request with a larger body.", 0.001, 4096
)

_MAX_REPLY = 1024  # Of a checkpoint, unless the request sets its own limit.


def main(words: list[str], overrides: dict[str, str]) -> None:
    """Serves until it is stopped."""
    if bool(_UPSTREAM.value) == bool(_CHECKPOINT.value) or not _STORE.value:
        raise InputError("Give --store, and either --upstream or --checkpoint.")
    if overrides and not _CHECKPOINT.value:
        raise InputError("--config.FIELD is for --checkpoint.")
    # Imported late, so that --help need not wait for JAX.
    from grpo_jax.serving import app
    from grpo_jax.serving.supervisor import supervise

    listener = app.bind(_HOST.value, _PORT.value)
    serve = functools.partial(_serve, listener, overrides)
    if _WORKERS.value == 1:
        serve(True, lambda: None)
    else:
        app.log_as_json()
        supervise(serve, _WORKERS.value)


def _serve(
    listener: socket.socket, overrides: dict[str, str], is_first: bool, started: Callable[[], None]
) -> None:
    """Serves in this process, and ends it."""
    from grpo_jax.clients.costs import read_prices
    from grpo_jax.memory.store import Store
    from grpo_jax.references import load_function
    from grpo_jax.reuse.engine import Reuse
    from grpo_jax.serving import app
    from grpo_jax.serving.ledger import Ledger
    from grpo_jax.serving.service import Service
    from grpo_jax.serving.tenants import Tenants

    rollout = None if _ROLLOUT.value is None else read_rollout(_ROLLOUT.value)
    prices = read_prices(_PRICES.value)
    tenants = Tenants(_TENANTS.value, _SHARE.value, _HARMLESS.value)
    redact = load_function(_REDACT.value) if _REDACT.value else None
    app.prepare_process(has_model=bool(_CHECKPOINT.value))
    judge, upstream = _judge(), _upstream(overrides)

    limits: dict[str, Any] = {"max_entries": _MAX_ENTRIES.value, "max_age_days": _MAX_AGE.value}

    def opening() -> tuple[Reuse, Ledger]:
        with contextlib.ExitStack() as on_failure:
            store = Store(str(_STORE.value), _EMBEDDER.value, **limits)
            on_failure.callback(store.close)
            on_failure.callback((ledger := Ledger(str(_STORE.value))).close)
            reuse = Reuse(
                store,
                error_budget=_BUDGET.value,
                waste_budget=_WASTE.value,
                examples=_EXAMPLES.value,
                audit_rate=_AUDIT.value,
                reuse_unrated=_UNRATED.value,
                redact=redact,
            )
            app.warm_up(store.embedder)
            if rollout is not None and is_first:  # A replaced worker must not undo `rollout off`.
                ledger.set_rollout(rollout)
            on_failure.pop_all()
        return reuse, ledger

    options: dict[str, Any] = {"replayable_tools": _REPLAYABLE.value, "prices": prices}
    if isinstance(locate(str(_STORE.value)), str):
        service = Service.once_open(opening, **options)
    else:
        service = Service(*opening(), **options)
    token = os.environ.get("GRPO_JAX_ACCESS_TOKEN", "").strip()
    limit = int(_MAX_BODY.value * 2**20)
    routes = app.build_app(
        service, upstream, tenants, judge=judge, access_token=token, max_body_bytes=limit
    )
    started()
    app.run(routes, listener, bool(token))
    # All is stored by now. Python would wait for a training under way, which may take a minute.
    logging.shutdown()
    sys.stdout.flush()
    os._exit(0)


def _upstream(overrides: dict[str, str]) -> "Upstream":
    if _UPSTREAM.value:
        from grpo_jax.serving.remote import Remote

        return Remote(_UPSTREAM.value)
    from grpo_jax.runs.export import load_trained
    from grpo_jax.runs.workdir import Workdir
    from grpo_jax.serving.local import Local

    folder = str(_CHECKPOINT.value)
    config = Workdir(folder).config_here(overrides | {"reward.weights.ruler": "0"})
    agent = config.agent
    options = Options(_MAX_REPLY, thinking=agent.thinking, thinking_budget=agent.thinking_budget)
    return Local(load_trained(folder, config), config.model.name, options)


def _judge() -> "BackgroundJudge | None":
    if not _JUDGE.value:
        return None
    if not (url := _JUDGE_URL.value or _UPSTREAM.value):
        raise InputError("With --checkpoint, --judge_model needs --judge_url.")
    from grpo_jax.clients.openai_chat import OpenAIChat
    from grpo_jax.serving.ratings import BackgroundJudge

    model = OpenAIChat(_JUDGE.value, url, _JUDGE_KEY.value)
    return BackgroundJudge(model, _JUDGE.value, _JUDGE_RUBRIC.value, _JUDGE_AFTER.value)


if __name__ == "__main__":
    launch(main)
