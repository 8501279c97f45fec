"""Loads a config, overrides its fields, and checks it before any work is done."""

import ast
import contextlib
import difflib
import functools
import importlib
import inspect
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from grpo_jax import references, registry
from grpo_jax.runs import definitions, split_variant
from grpo_jax.text import masked, require_unmasked
from grpo_jax.types import InputError

CHECKPOINTS = '"best", "latest" or the number of a step'

# The field that each keyword of `with_plugins` sets.
_KEYWORDS = {
    "advantage": "grpo.advantage",
    "loss": "grpo.loss",
    "stages": "grpo.stages",
    "optimizer": "optimizer.factory",
    "data": "data.name",
    "method": "method",
}
_CHOICES = {
    "model.dtype": ("auto", "float32", "bfloat16"),
    "warm_start.kind": ("format", "correct", "remote", "memory"),
    "grpo.variant": ("grpo", "dr_grpo", "dapo", "gspo", "cispo", "ppo"),
    "grpo.average": (None, "sequence", "token", "constant"),
    "grpo.staleness": (0, 1),
    "grpo.guidance": ("", "demonstrations", "memory"),
    "optimizer.schedule": ("constant", "linear", "cosine"),
    "reward.judge.scoring": ("verdict", "likelihood"),
    "reward.judge.dtype": (None, "auto", "float32", "bfloat16"),
    "system.attention": ("auto", "blocks", "fused"),
    "system.remat": ("auto", "elementwise", "full"),
}
_POSITIVE = """model.context model.lora_alpha
    data.num_train data.max_hits data.read_chars data.result_chars data.max_rows data.tool_seconds
    agent.max_turns agent.max_tokens agent.temperature warm_start.epochs warm_start.batch_size
    grpo.groups_per_step grpo.updates_per_batch optimizer.max_gradient_norm
    reward.judge.context remote.max_tokens reuse.concurrency
    grpo.guidance_weight grpo.guidance_tries
    ppo.minibatches ppo.value_clip system.microbatch_tokens system.buckets
    system.max_batch system.prefill_tokens system.cache_block system.checkpoint_every"""
_AT_MOST_ONE = "ppo.discount ppo.gae_lambda"
_PATHS = """data.path data.web_path data.mail_path data.task_file warm_start.run warm_start.path"""
_DATA_SETS = ("tfds:", "hf:")  # How a `data.path` starts that is a name.
_AT_LEAST = {"grpo.group_size": 1, "data.num_test": 2, "data.num_validation": 2}
_BELOW_ONE = "optimizer.b1 optimizer.b2 reuse.error_budget reuse.audit_rate data.free_questions"


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns a checked config. `name` is a shipped name or a Python file, with any `:variant`.

    `overrides` maps dotted fields to values, or to their spelling on a command line. A plug-in's
    field takes a reference or the object itself. A field under `extra` need not be declared; its
    text is read as JSON or a Python literal if it is one, unless the field already holds text.
    """
    source, variant = split_variant(name)
    get_config = definitions(source, "configs").get("get_config")
    if get_config is None or (variant and not inspect.signature(get_config).parameters):
        raise InputError(f"{source} must define get_config({'variant' if variant else ''}).")
    return overridden(get_config(variant) if variant else get_config(), overrides or {})


def overridden(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a checked copy of `config` with these overrides."""
    return from_fields(fields(config), overrides)


def with_plugins(config: ConfigDict, **plugins: Any) -> ConfigDict:
    """Returns a checked copy of `config` with these plug-ins, each an object or a reference.

    The keywords are `advantage`, `loss`, `stages`, `optimizer`, `data` and `method`.
    """
    if unknown := plugins.keys() - _KEYWORDS.keys():
        raise InputError(f"There is no plug-in {min(unknown)}, only {', '.join(_KEYWORDS)}.")
    return overridden(config, {_KEYWORDS[k]: v for k, v in plugins.items() if v is not None})


def without_training_plugins(config: ConfigDict) -> ConfigDict:
    """Returns a checked copy of `config` without the guidance and plug-ins that only train."""
    return overridden(config, dict.fromkeys([*references.TRAINING_FIELDS, "grpo.guidance"], ""))


def without_judge(config: ConfigDict) -> ConfigDict:
    """Returns a checked copy of `config` in which the verifier's reward replaces the judge's."""
    return overridden(config, {"reward.weights.ruler": 0.0, "reward.weights.verifier": 1.0})


def fields(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config's values by their dotted names."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if not isinstance(key, str) or not key or "." in key:
            raise InputError(f"A key in the config must be text without dots, unlike {key!r}.")
        if not isinstance(value, ConfigDict | Mapping):
            flat[key] = value
        elif len(value):
            flat |= {f"{key}.{name}": inner for name, inner in fields(value).items()}
        elif key != "extra":
            flat[key] = {}
    return flat


def changed_fields(before: Mapping[str, Any], now: Mapping[str, Any]) -> set[str]:
    """Returns the dotted names whose values differ, or that only one side has."""
    both = before.keys() & now.keys()
    # NaN differs from itself, but its text does not.
    changed = {x for x in both if before[x] != now[x] and repr(before[x]) != repr(now[x])}
    return changed | (before.keys() ^ now.keys())


def from_fields(values: Mapping[str, Any], *overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns the base config with these values and then the overrides, checked.

    It is locked against misspelt fields, except under `extra`.
    """
    config = importlib.import_module("grpo_jax.configs.base").get_config()
    defaults, values = fields(config), dict(values)
    for name, value in (item for layer in overrides for item in layer.items()):
        _override(values, name, value)
    for name, value in values.items():
        section, _, key = name.rpartition(".")
        if name.startswith("extra."):
            _set_extra(config, name, value)
        elif name not in defaults:
            nearest = difflib.get_close_matches(name, defaults, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else "Your own fields go under extra."
            raise InputError(f"The config has no field {name}. {hint}")
        else:
            parent = config[section] if section else config
            if name == "grpo.stages":
                parent[key] = tuple(_plugin_text(name, stage) for stage in _listed(value))
            elif name in references.SIGNATURES:
                parent[key] = _plugin_text(name, value)
            elif defaults[name] is not None or value not in (None, "None"):
                parent[key] = _typed(name, value, parent.get_type(key))
    for name in _PATHS.split():  # So that the run can be resumed or evaluated from anywhere.
        section, key = name.split(".")
        if config[name] and "://" not in config[name] and not config[name].startswith(_DATA_SETS):
            config[section][key] = str(Path(config[name]).expanduser().absolute())
    _check(config)
    _check_plugins(config)
    config.lock().extra.unlock()
    return config


def require(config: ConfigDict, name: str, holds: bool, what: str) -> None:
    """Raises an `InputError` that says the field must be `what`, unless the condition `holds`."""
    if not holds:
        raise InputError(masked(f"The config field {name} must be {what}, not {config[name]!r}."))


def require_servers(config: ConfigDict) -> None:
    """Checks the addresses that the config's agent and judge use, as `require_unmasked` does."""
    names = ["reward.judge.base_url", "reward.judge.rubric"] if config.reward.weights.ruler else []
    names += [name for method in registry.declared().values() for name in method.servers(config)]
    require_unmasked(config, *names)


def _override(values: dict[str, Any], name: str, value: Any) -> None:
    """Sets one of the dotted `values`. Under `extra`, it replaces any fields below that name."""
    if name == "extra":
        value = _parsed(value) if isinstance(value, str) else value
        if not isinstance(value, ConfigDict | Mapping):
            raise InputError("The config field extra takes a dict. Or set extra.NAME.")
        values |= fields({"extra": value})
    elif name.startswith("extra."):
        before = values.get(name)
        if isinstance(value, str) and not isinstance(before, str):
            value = _parsed(value)
            value = float(value) if isinstance(before, float) and type(value) is int else value
        for below in [key for key in values if f"{key}.".startswith(f"{name}.")]:
            del values[below]
        values[name] = value
    else:
        values[name] = value


def _parsed(text: str) -> Any:
    """Returns the value that a command line spells as JSON or as Python, or else the text."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    return float(text) if text in ("inf", "-inf") else text


def _set_extra(config: ConfigDict, name: str, value: Any) -> None:
    *sections, key = name.split(".")
    parent = config
    for section in sections:
        if section and section not in parent:
            parent[section] = ConfigDict(type_safe=False)
        if not (section and key and isinstance(parent := parent[section], ConfigDict)):
            raise InputError(f"Cannot set {name}, since {section!r} holds no fields.")
    if isinstance(value, ConfigDict | Mapping):
        if key not in parent:
            parent[key] = ConfigDict(type_safe=False)
        for inner, item in fields(value).items():
            _set_extra(config, f"{name}.{inner}", item)
    else:
        parent[key] = _as_json(name, value)


def _as_json(name: str, value: Any) -> Any:
    """Returns a value of `extra` as `config.json` will give it back, so that a resume is alike."""

    def convert(inner: Any) -> Any:
        if hasattr(inner, "tolist"):  # An array or a scalar of NumPy or JAX.
            return inner.tolist()
        return inner.to_dict() if isinstance(inner, ConfigDict) else os.fspath(inner)

    try:
        return json.loads(json.dumps(value, default=convert, sort_keys=True))
    except (TypeError, ValueError):
        raise InputError(
            f"A run records {name}, so it takes numbers, text, booleans, None, lists and dicts, "
            f"not a {type(value).__name__}. Bind other objects to the plug-in itself."
        ) from None


def _listed(stages: Any) -> list[Any]:
    """Returns the items of `grpo.stages`, which a command line writes as `A,B` or `[A,B]`."""
    if isinstance(stages, str) and not references.is_object(stages):
        listed = stages[1:-1] if stages.startswith(("[", "(")) else stages
        return [item for part in listed.split(",") if (item := part.strip(" '\""))]
    return list(stages) if isinstance(stages, list | tuple) else [stages] if stages else []


def _plugin_text(name: str, value: Any) -> str:
    """Returns the text for a plug-in's field: a name, an absolute reference or a passed object."""
    value = value.value if isinstance(value, references.Passed) else value
    if callable(value):
        return references.Passed.of(value)
    if not isinstance(value, str | None):
        arguments = ", ".join(references.SIGNATURES[name])
        raise InputError(
            f"The config field {name} takes a function of ({arguments}) or a reference to one, "
            f"not a {type(value).__name__}. Try `lambda {arguments}: ...`."
        )
    text = "" if value in (None, "None") else str(value)
    source, _, attribute = text.rpartition(":")
    if source.endswith(".py"):  # So that the run can be resumed or evaluated from anywhere.
        return f"{Path(source).expanduser().absolute()}:{attribute}"
    is_word = not text or (name, text) == ("grpo.stages", references.ADVANTAGES)
    needs_reference = name in references.TRAINING_FIELDS or text.endswith(".py")
    if needs_reference and not is_word and not references.is_plugin(text):
        raise InputError(f"The config field {name} takes FILE.py:NAME or module:NAME, not {text}.")
    return text


def _check_plugins(config: ConfigDict) -> None:
    """Refuses the settings that a plug-in would override, or that would hide data from it."""
    grpo = config.grpo
    if grpo.advantage and grpo.variant == "ppo":
        raise InputError(
            "PPO takes its advantages from a critic, so it cannot use grpo.advantage. "
            "Choose another grpo.variant, or change the rewards with grpo.stages."
        )
    if grpo.advantage and grpo.divide_by_std is not None:
        raise InputError("grpo.advantage replaces the formula, so leave grpo.divide_by_std unset.")
    if grpo.loss and grpo.variant in ("gspo", "cispo"):
        raise InputError(
            f"grpo.loss would replace the loss that defines grpo.variant={grpo.variant}. "
            "Use the variant grpo, with grpo.average and the clips that you want."
        )
    if grpo.loss and grpo.variant == "dapo" and grpo.refills is None:
        raise InputError(
            "DAPO drops the groups whose advantages are all 0, so grpo.loss would not see them. "
            "Set grpo.refills=0 to keep them, or grpo.refills=3 to drop them as DAPO does."
        )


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
        must(name, values[name] in choices, "one of " + ", ".join(str(x) or '""' for x in choices))
    names = registry.method_names()
    is_known = config.method in names or references.is_plugin(config.method)
    must("method", is_known, f"one of {', '.join(names)}, or FILE.py:NAME")
    if config.warm_start.path:
        must("warm_start.kind", config.warm_start.kind != "remote", "unset beside warm_start.path")
    start = config.warm_start.checkpoint
    must("warm_start.checkpoint", start in ("best", "latest") or start.isdecimal(), CHECKPOINTS)
    for name, value in values.items():
        if isinstance(value, int | float) and not name.startswith("extra."):
            least = -1 if name.startswith("system.mesh.") else _AT_LEAST.get(name, 0)
            must(name, least <= value < math.inf, f"at least {least}")
    for name in _POSITIVE.split():
        must(name, values[name] > 0, "above 0")
    for name in _BELOW_ONE.split():
        must(name, values[name] < 1, "below 1")
    for name in _AT_MOST_ONE.split():
        must(name, values[name] <= 1, "at most 1")
    if config.warm_start.per_family == 0:
        needs_one = config.warm_start.kind == "correct" and config.warm_start.demonstrations
        must("warm_start.per_family", not needs_one, 'above 0 under warm_start.kind="correct"')
    must("grpo.importance_cap", (config.grpo.importance_cap or 1) >= 1, "0, or at least 1")
    is_grpo = config.method in names and registry.method_of(config).trains_model
    if is_grpo and config.grpo.variant != "ppo" and not config.grpo.advantage:
        must("grpo.group_size", config.grpo.group_size >= 2, "at least 2")
    for method in registry.declared().values():
        method.check(config)
    if config.data.openenv:
        must("data.openenv", config.data.name == "own", "empty unless data.name=own")
    if config.data.name != "own" and not references.is_plugin(config.data.name):
        for name in ("data.columns", "data.splits"):
            must(name, not values[name], "empty unless data.name=own")
        must(
            "data.path", not config.data.path.startswith(_DATA_SETS), "a path unless data.name=own"
        )
    if config.reuse.queries:
        must("reuse.embedder", bool(config.reuse.embedder), "set to serve reuse.queries")
