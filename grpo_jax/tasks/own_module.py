"""What a user's task file defines, checked before any work is done."""

import inspect
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic

from grpo_jax.tools.functions import FunctionTool
from grpo_jax.types import InputError

_REWARD_PARAMETERS = ("prompt", "answer", "reference", "row", "calls", "state", "status")

_log = logging.getLogger(__name__)


class _Names(pydantic.BaseModel):
    SYSTEM_PROMPT: str = ""
    RUBRIC: str = ""
    TOOLS: list[Callable[..., Any]] = []
    REPLAYABLE_TOOLS: list[str] = []
    REWARDS: list[Callable[..., Any]] = []
    episode: Callable[..., Any] | None = None
    final_state: Callable[..., Any] | None = None


@dataclass(frozen=True)
class OwnModule:
    system_prompt: str
    rubric: str
    tools: Sequence[FunctionTool]
    replayable: Collection[str]
    rewards: Sequence[Callable[..., Any]]
    episode: Callable[..., Any] | None
    final_state: Callable[..., Any] | None


def read_module(source: str, names: dict[str, Any]) -> OwnModule:
    try:
        given = _Names.model_validate(names)
    except pydantic.ValidationError as invalid:
        first = invalid.errors()[0]
        raise InputError(f"{source}: {first['loc'][0]}: {first['msg']}.") from None
    for name in _Names.model_fields.keys() - names.keys():
        if name.isupper() and isinstance(names.get(name.lower()), str | list | tuple):
            _log.warning("%s: %s is not read. Did you mean %s?", source, name.lower(), name)
    if given.episode and not inspect.isgeneratorfunction(given.episode):
        raise InputError(f"{source}: episode(row) must set up, yield the state, and tear down.")
    for reward in given.REWARDS:
        unknown = inspect.signature(reward).parameters.keys() - set(_REWARD_PARAMETERS)
        if unknown or inspect.iscoroutinefunction(reward):
            raise InputError(
                f"{source}: the reward {name_of(reward)} must be a plain function of any of"
                f" {', '.join(_REWARD_PARAMETERS)}."
            )
    tools = [_as_tool(source, function) for function in given.TOOLS]
    texts = (given.SYSTEM_PROMPT, given.RUBRIC)
    hooks = (given.episode, given.final_state)
    return OwnModule(*texts, tools, given.REPLAYABLE_TOOLS, given.REWARDS, *hooks)


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", repr(function))


def _as_tool(source: str, function: Callable[..., Any]) -> FunctionTool:
    try:
        parameters = inspect.signature(function).parameters
        if any(
            p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters.values()
        ):
            raise TypeError("each parameter needs a name")
        return FunctionTool(function, bound=["state"] * ("state" in parameters))
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{source}: {name_of(function)} cannot be a tool: {cause}") from None
