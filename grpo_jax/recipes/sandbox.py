"""The Python sandbox that a config asks for."""

import dataclasses
import functools
import logging

from ml_collections import ConfigDict

from grpo_jax.tools.sandbox import IsolationUnavailable, Limits, Sandbox

_log = logging.getLogger(__name__)


def build_sandbox(config: ConfigDict) -> Sandbox:
    """Isolated wherever that is possible. Elsewhere it refuses, unless the config accepts that."""
    settings = config.sandbox
    limits = Limits(**{field.name: settings[field.name] for field in dataclasses.fields(Limits)})
    build = functools.partial(
        Sandbox, limits, concurrency=settings.concurrency, max_open=settings.max_open
    )
    sandbox = build()
    try:
        sandbox.check()
    except IsolationUnavailable:
        if not settings.allow_unisolated:
            raise
        _log.warning("The model's code is not isolated: it can reach your files and your network.")
        return build(isolated=False)
    return sandbox
