"""Finding a config, overriding its fields, and checking it before any work is done."""

import difflib
import functools
import importlib
import inspect
import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from grpo_jax import registry
from grpo_jax.runs import definitions
from grpo_jax.runs import split_variant
from grpo_jax.text import MASK
from grpo_jax.text import masked
from grpo_jax.types import InputError

CHECKPOINTS = '"best", "latest" or the number of a step'

_CHOICES = {
    "model.dtype": ("float32", "bfloat16"),
    "warm_start.kind": ("format", "correct", "remote"),
    "grpo.variant": ("grpo", "dr_grpo", "dapo", "gspo", "cispo", "ppo"),
    "grpo.average": (None, "sequence", "token", "constant"),
    "optimizer.schedule": ("constant", "linear", "cosine"),
    "reward.judge.dtype": (None, "float32", "bfloat16"),
    "system.attention": ("auto", "blocks", "fused"),
    "system.remat": ("elementwise", "full"),
}
_POSITIVE = """model.context model.lora_alpha
    data.num_train data.max_hits data.read_chars data.result_chars data.max_rows data.tool_seconds
    agent.max_turns agent.max_tokens agent.temperature warm_start.epochs warm_start.batch_size
    grpo.groups_per_step grpo.updates_per_batch optimizer.max_gradient_norm
    reward.judge.context remote.max_tokens reuse.concurrency
    ppo.minibatches ppo.value_clip system.microbatch_tokens system.buckets
    system.max_batch system.prefill_tokens system.cache_block system.checkpoint_every"""
_AT_MOST_ONE = "ppo.discount ppo.gae_lambda"
_PATHS = ("data.path", "data.web_path", "data.mail_path", "data.task_file", "warm_start.run")
_AT_LEAST = {"grpo.group_size": 1, "data.num_test": 2, "data.num_validation": 2}
_BELOW_ONE = "optimizer.b1 optimizer.b2 reuse.error_budget reuse.audit_rate"


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """`name` is a shipped name or a Python file, with an optional `:variant`.

    `overrides` maps dotted fields to values, or to their spelling on a command line.
    """
    source, variant = split_variant(name)
    get_config = definitions(source, "configs").get("get_config")
    if get_config is None or (variant and not inspect.signature(get_config).parameters):
        raise InputError(f"{source} must define get_config({'variant' if variant else ''}).")
    return overridden(get_config(variant) if variant else get_config(), overrides or {})


def overridden(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """A checked copy."""
    return from_fields(fields(config) | dict(overrides))


def fields(config: ConfigDict) -> dict[str, Any]:
    """Dotted names and their values."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            flat |= {f"{key}.{name}": inner for name, inner in fields(value).items()}
        else:
            flat[key] = value
    return flat


def from_fields(values: Mapping[str, Any]) -> ConfigDict:
    """The base config with these values, checked and locked against misspelt fields."""
    config = importlib.import_module("grpo_jax.configs.base").get_config()
    defaults = fields(config)
    for name, value in values.items():
        if name not in defaults:
            nearest = difflib.get_close_matches(name, defaults, n=1)
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            raise InputError(f"The config has no field {name}.{hint}")
        section, _, key = name.rpartition(".")
        parent = config[section] if section else config
        if defaults[name] is not None or value not in (None, "None"):
            parent[key] = _typed(name, value, parent.get_type(key))
    for name in _PATHS:  # So that the run can be resumed or evaluated from anywhere.
        section, key = name.split(".")
        if config[name] and "://" not in config[name]:
            config[section][key] = str(Path(config[name]).expanduser().absolute())
    _check(config)
    return config.lock()


def require(config: ConfigDict, name: str, holds: bool, what: str) -> None:
    if not holds:
        raise InputError(masked(f"The config field {name} must be {what}, not {config[name]!r}."))


def require_unmasked(config: ConfigDict, *names: str) -> None:
    """Refuses addresses that came from a stored config, which keeps no password or token."""
    if lacking := [name for name in names if "://" in config[name] and MASK in config[name]]:
        flags = " ".join(f"--config.{name}={shlex.quote(masked(config[name]))}" for name in lacking)
        raise InputError(
            f"A run stores no password or token. Pass {flags} with the real text for {MASK}."
        )


def require_servers(config: ConfigDict) -> None:
    """Checks the addresses that the config's agent and judge use, as `require_unmasked` does."""
    names = ["reward.judge.base_url", "reward.judge.rubric"] if config.reward.weights.ruler else []
    names += [name for method in registry.declared().values() for name in method.servers(config)]
    require_unmasked(config, *names)


def _typed(name: str, value: Any, kind: type) -> Any:
    try:
        if kind is bool:
            return {"true": True, "false": False, "1": True, "0": False}[str(value).lower()]
        if kind is tuple:  # Of whole numbers.
            return tuple(map(int, str(value).strip("()[]").replace(",", " ").split()))
        if value is not None:
            return kind(str(value))
    except (KeyError, ValueError):
        pass
    raise InputError(
        masked(f"The config field {name} takes a value of type {kind.__name__}, not {value!r}.")
    )


def _check(config: ConfigDict) -> None:
    values, must = fields(config), functools.partial(require, config)
    for name, choices in _CHOICES.items():
        must(name, values[name] in choices, "one of " + ", ".join(map(str, choices)))
    start = config.warm_start.checkpoint
    must("warm_start.checkpoint", start in ("best", "latest") or start.isdecimal(), CHECKPOINTS)
    for name, value in values.items():
        if isinstance(value, int | float):
            least = -1 if name.startswith("system.mesh.") else _AT_LEAST.get(name, 0)
            must(name, least <= value < math.inf, f"at least {least}")
    for name in _POSITIVE.split():
        must(name, values[name] > 0, "above 0")
    for name in _BELOW_ONE.split():
        must(name, values[name] < 1, "below 1")
    for name in _AT_MOST_ONE.split():
        must(name, values[name] <= 1, "at most 1")
    is_grpo = config.method in registry.method_names() and registry.method_of(config).trains_model
    if is_grpo and config.grpo.variant != "ppo":
        must("grpo.group_size", config.grpo.group_size >= 2, "at least 2")
    for method in registry.declared().values():
        method.check(config)
    if config.reuse.queries:
        must("reuse.embedder", bool(config.reuse.embedder), "set to serve reuse.queries")
