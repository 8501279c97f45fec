"""Finds the installed methods, so that no other code has to name one.

The method NAME has its code in `grpo_jax/methods/NAME`, and its settings in
`configs/methods/NAME.py`, which defines a `DECLARATION`. Only the settings are imported here, so a
config loads without JAX. Deleting both removes the method.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ml_collections import ConfigDict

GRPO = "grpo"  # The default method. It is `methods.build_grpo`, and needs no declaration.

_SETTINGS = "grpo_jax.configs.methods"


@dataclass(frozen=True)
class Declaration:
    """What configs, runs and sweeps must know of a method without importing its code.

    The defaults describe a method that trains `model.name`, and has no fields of its own.

    Attributes:
      add_fields: adds the method's fields, with their defaults, to the base config.
      check: raises `InputError` for a bad value in those fields. Every config is checked.
      is_on: says whether a config asks for the method's parts, whatever its `method` is.
      suites: references to the method's own data sets, by `data.name`.
      servers: returns the fields that hold an address which the method reaches under a config.
      trains_model: whether the run's weights are a language model's, which can be exported.
      model_fields: returns the fields that name a model which the method loads locally.
      shows_examples: says whether its prompts hold solved training tasks, which no log lists.
      weight_fields: the fields that decide what the trained weights mean.
      task_fields: prefixes of its fields that decide which tasks a run has.
      training_fields: prefixes of its fields that act only after the warm start.
      mcp_fields: its fields that list MCP servers.
      sticky_fields: its fields that, when None, take the value of the run that is resumed.
    """

    add_fields: Callable[[ConfigDict], None] = lambda config: None
    check: Callable[[ConfigDict], None] = lambda config: None
    is_on: Callable[[ConfigDict], bool] = lambda config: False
    suites: Mapping[str, str] = field(default_factory=dict)
    servers: Callable[[ConfigDict], Sequence[str]] = lambda config: ()
    trains_model: bool = True
    model_fields: Callable[[ConfigDict], Sequence[str]] = lambda config: ("model.name",)
    shows_examples: Callable[[ConfigDict], bool] = lambda config: False
    weight_fields: Sequence[str] = ("model.lora_rank", "model.lora_alpha")
    task_fields: Sequence[str] = ()
    training_fields: Sequence[str] = ()
    mcp_fields: Sequence[str] = ()
    sticky_fields: Sequence[str] = ()


@functools.cache
def declared() -> Mapping[str, Declaration]:
    """Returns the declaration of each installed method but GRPO, by name."""
    modules = pkgutil.iter_modules(importlib.import_module(_SETTINGS).__path__)
    names = sorted(module.name for module in modules)
    return {name: importlib.import_module(f"{_SETTINGS}.{name}").DECLARATION for name in names}


def method_names() -> list[str]:
    """Returns the names that `config.method` takes, besides references."""
    return [GRPO, *declared()]


def method_of(config: ConfigDict) -> Declaration:
    """Returns the declaration of `config.method`. GRPO and a user's method have the defaults."""
    return declared().get(config.method, Declaration())


def switched_on(config: ConfigDict) -> list[str]:
    """Returns the names of the methods whose parts the config's fields ask for."""
    return [name for name, method in declared().items() if method.is_on(config)]


def listed(attribute: str) -> tuple[str, ...]:
    """Returns the fields that all the methods list under one attribute, such as "mcp_fields"."""
    return tuple(name for method in declared().values() for name in getattr(method, attribute))
