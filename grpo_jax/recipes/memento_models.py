"""Memento's two frozen models. Each is loaded here or reached at an endpoint."""

from ml_collections import ConfigDict

from grpo_jax.agents.planner import Role
from grpo_jax.recipes.config import overridden
from grpo_jax.recipes.remote import remote_model
from grpo_jax.recipes.trained import load_trained
from grpo_jax.types import InputError


def load_roles(config: ConfigDict) -> tuple[Role, Role]:
    """The planner and the executor. If they are one model, it is loaded once."""
    planner, executor = config.memento.planner, config.memento.executor
    for name, given in (("planner", planner), ("executor", executor)):
        if given.base_url and not given.model:
            raise InputError(f"Set memento.{name}.model to the name that its server knows.")
    planner_name = planner.model or config.model.name
    first = _load(config, planner_name, planner)
    are_local = not (planner.base_url or executor.base_url)
    if not executor.model or (are_local and executor.model == planner_name):
        return first, first
    return first, _load(config, executor.model, executor)


def _load(config: ConfigDict, name: str, given: ConfigDict) -> Role:
    if given.base_url:
        remote = overridden(config, {f"remote.{k}": v for k, v in given.items()})
        return Role(remote_model(remote), config.remote.max_tokens)
    local = overridden(config, {"model.name": name})
    return Role(load_trained(None, local), config.agent.max_tokens)
