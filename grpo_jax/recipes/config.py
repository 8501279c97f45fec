"""Finding a config, overriding its fields, and checking it before any work is done."""

import difflib
import importlib
import inspect
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from grpo_jax.recipes.shipped import definitions, split_variant
from grpo_jax.types import InputError

_CHOICES = {
    "method": ("grpo", "memento"),
    "grpo.selection": ("", "sample", "lowest"),
    "model.dtype": ("float32", "bfloat16"),
    "warm_start.kind": ("format", "correct", "remote"),
    "warm_start.checkpoint": ("best", "latest"),
    "grpo.variant": ("grpo", "dr_grpo", "dapo", "gspo", "cispo", "ppo"),
    "grpo.average": (None, "sequence", "token", "constant"),
    "optimizer.schedule": ("constant", "linear", "cosine"),
    "system.attention": ("auto", "blocks", "fused"),
    "system.remat": ("elementwise", "full"),
}
_POSITIVE = """model.context model.lora_alpha data.num_train data.max_hits data.read_chars
    data.result_chars remote.max_tokens
    data.max_rows data.tool_seconds agent.max_turns agent.max_tokens
    agent.temperature warm_start.epochs warm_start.batch_size grpo.groups_per_step
    grpo.updates_per_batch optimizer.max_gradient_norm reward.judge.context system.microbatch_tokens
    system.buckets system.max_batch system.prefill_tokens system.cache_block
    system.checkpoint_every reuse.concurrency curriculum.probes"""
_PATHS = ("data.path", "data.web_path", "data.mail_path", "data.task_file", "warm_start.run")
_AT_LEAST = {"grpo.group_size": 1, "data.num_test": 2, "data.num_validation": 2}
_BELOW_ONE = ("optimizer.b1", "optimizer.b2", "reuse.error_budget", "reuse.audit_rate")


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """`name` is a shipped name or a Python file, with an optional `:variant`.

    `overrides` maps dotted fields to values, or to their spelling on a command line.
    """
    source, variant = split_variant(name)
    get_config = definitions(source, "configs").get("get_config")
    if get_config is None or (variant and not inspect.signature(get_config).parameters):
        raise InputError(f"{source} must define get_config({'variant' if variant else ''}).")
    config = get_config(variant) if variant else get_config()
    return from_fields(fields(config) | dict(overrides or {}))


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
    _check(fields(config))
    return config.lock()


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
        f"The config field {name} takes a value of type {kind.__name__}, not {value!r}."
    )


def _check(values: Mapping[str, Any]) -> None:
    def require(name: str, holds: bool, what: str) -> None:
        if not holds:
            raise InputError(f"The config field {name} must be {what}, not {values[name]!r}.")

    for name, choices in _CHOICES.items():
        require(name, values[name] in choices, "one of " + ", ".join(map(str, choices)))
    for name, value in values.items():
        if isinstance(value, int | float):
            least = -1 if name.startswith("system.mesh.") else _AT_LEAST.get(name, 0)
            require(name, least <= value < math.inf, f"at least {least}")
    for name in _POSITIVE.split():
        require(name, values[name] > 0, "above 0")
    for name in _BELOW_ONE:
        require(name, values[name] < 1, "below 1")
    if values["method"] == "grpo" and values["grpo.variant"] != "ppo":
        require("grpo.group_size", values["grpo.group_size"] >= 2, "at least 2")
    if values["grpo.selection"] and values["reward.weights.ruler"]:
        is_set = values["grpo.success_threshold"] is not None
        require("grpo.success_threshold", is_set, "set, to select by a judge's scores")
    until = values["curriculum.until"]
    require("curriculum.until", list(until) == sorted(set(until)), "a rising list of steps")
    for name in ("max_tokens", "max_turns"):
        limits, last = values[f"curriculum.{name}"], values[f"agent.{name}"]
        holds = len(limits) == len(until) and all(0 < limit <= last for limit in limits)
        require(
            f"curriculum.{name}", holds, f"a limit from 1 to {last} for each of curriculum.until"
        )
    if values["reuse.queries"]:
        require("reuse.embedder", bool(values["reuse.embedder"]), "set to serve reuse.queries")
