"""Turns typed Python functions into tools, and any tool's outcome into a message for the model."""

import asyncio
import contextlib
import functools
import inspect
import json
import logging
import traceback
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from dataclasses import dataclass, replace
from typing import Any

import pydantic
import pydantic_core

from grpo_jax.text import masked, printable, replace_surrogates
from grpo_jax.types import InputError, Message, Session, Task, Tool, ToolCall

# The modules whose frames lie between a call and the tool's own code.
_CALLERS = (__name__, "grpo_jax.tasks.own", "asyncio.", "concurrent.")
_SHOWN_CHARS = 500  # Of each line of a traceback, which may quote a whole result.

_log = logging.getLogger(__name__)


class ToolError(Exception):
    """Reports a tool's failure, in a message that is meant for the model."""


def no_such_tool(names: Iterable[str]) -> ToolError:
    """Returns the error for a call of an unknown tool, which lists the known ones."""
    return ToolError(f"no such tool; use {', '.join(names)}")


def distinct_names(tools: Iterable[Tool]) -> list[str]:
    """Returns the tools' names, or raises `InputError` if two are the same."""
    names = [tool.name for tool in tools]
    if len(set(names)) < len(names):
        raise InputError(f"Tools need distinct names, but they are called {names}.")
    return names


async def tool_result(call: ToolCall, running: Awaitable[str]) -> Message:
    """Awaits a running call, and returns its result or its error as a tool message."""
    try:
        content, is_error = await running, False
    except Exception as error:  # Whatever a tool raises costs the turn, not the run.
        content, is_error = f"Error: {error if isinstance(error, ToolError) else repr(error)}", True
    return Message("tool", replace_surrogates(content), tool_call_id=call.id, is_error=is_error)


async def bounded_result(
    call: ToolCall, running: Awaitable[str], seconds: float, characters: int
) -> Message:
    """Returns `tool_result` under limits of time and length, for tools that others wrote."""
    result = await tool_result(call, _within(seconds, running))
    if (length := len(result.content)) <= characters:
        return result
    shown = f"{result.content[:characters]} [cut from {length}]"
    return replace(result, content=shown, whole=result.content)


async def _within(seconds: float, running: Awaitable[str]) -> str:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await running
    except TimeoutError:
        if not limit.expired():  # The tool raised it itself.
            raise
        raise ToolError(f"no result after {seconds:g} s") from None


class FunctionTool:
    """Makes a tool from a function's docstring and type hints, under its name or another.

    Arguments listed in `bound` are not shown: the session supplies them from the task's context, so
    the model cannot choose, say, another mailbox. The function's first exception is logged with its
    traceback, since the model gets only its last line and a bug would otherwise pass unseen.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str = "",
        replayable: bool = False,
        bound: Sequence[str] = (),
    ) -> None:
        self._function = function
        self._bound = tuple(bound)
        self._has_raised = False
        self._signature = inspect.signature(function, eval_str=True)
        # Pydantic reserves names such as `_id` and `model_config`, so each is only an alias.
        shown = (p for p in self._signature.parameters.values() if p.name not in bound)
        parameters = {f"parameter_{i}_": p for i, p in enumerate(shown)}
        self._names = {field: p.name for field, p in parameters.items()}
        fields: dict[str, Any] = {
            field: (
                Any if p.annotation is p.empty else p.annotation,
                ... if p.default is p.empty else p.default,
            )
            for field, p in parameters.items()
        }
        config = pydantic.ConfigDict(
            extra="forbid",
            coerce_numbers_to_str=True,
            alias_generator=lambda field: self._names.get(field, field),
        )
        self._arguments = pydantic.create_model(function.__name__, __config__=config, **fields)
        schema = self._arguments.model_json_schema()
        for described in (schema, *schema["properties"].values()):
            described.pop("title", None)  # Titles repeat the names, at a cost in tokens.
        description = inspect.getdoc(function) or ""
        self.spec = Tool(name or function.__name__, description, schema, replayable)

    async def run(
        self,
        arguments: str,
        supplied: Mapping[str, Any],
        in_thread: Callable[[Callable[[], Any]], Awaitable[Any]] = asyncio.to_thread,
        on_loop: Callable[[Any], Awaitable[Any]] = lambda coroutine: coroutine,
    ) -> str:
        """Checks the arguments, calls the function, and returns its result as text.

        Args:
          arguments: the model's arguments, as JSON. Invalid ones raise `ToolError`.
          supplied: the values of the bound arguments.
          in_thread: runs a plain function.
          on_loop: runs the coroutine of an async function.
        """
        try:
            checked = self._arguments.model_validate_json(arguments or "{}")
        except pydantic.ValidationError as invalid:
            first = invalid.errors()[0]
            raise ToolError(": ".join([*map(str, first["loc"][:1]), first["msg"]])) from None
        values = {name: getattr(checked, field) for field, name in self._names.items()}
        values |= {name: supplied[name] for name in self._bound}
        parameters = self._signature.parameters.values()
        positional = [values.pop(p.name) for p in parameters if p.kind is p.POSITIONAL_ONLY]
        call = functools.partial(self._function, *positional, **values)
        try:
            if inspect.iscoroutinefunction(self._function):
                result = await on_loop(call())
            else:
                result = await in_thread(call)
            return result if isinstance(result, str) else as_json(result)
        except Exception as error:
            if not (self._has_raised or isinstance(error, ToolError)):
                self._has_raised = True
                _log_first_exception(self.spec.name, arguments, error)
            raise


def _log_first_exception(name: str, arguments: str, error: Exception) -> None:
    """Logs a tool's exception with the traceback from the tool's own frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_CALLERS):
        frames = frames.tb_next
    told = "".join(traceback.format_exception(type(error), error, frames))
    _log.warning(
        "The tool %s raised an exception on the arguments %s. The model gets it as an error, and "
        "later ones are only counted, in tool_errors.\n%s",
        name,
        printable(masked(arguments)[:_SHOWN_CHARS]),
        "\n".join(printable(line[:_SHOWN_CHARS]) for line in masked(told).splitlines()),
    )


def log_first_error(have_failed: set[str], call: ToolCall, error: object) -> None:
    """Logs the error of a server's tool, unless that is in `have_failed`, to which it is added."""
    if call.name not in have_failed:
        have_failed.add(call.name)
        _log.warning(
            "The tool %s failed on the arguments %s: %s. Later errors are only counted, in "
            "tool_errors. Its server's log may have the traceback.",
            *(printable(masked(str(x))[:_SHOWN_CHARS]) for x in (call.name, call.arguments, error)),
        )


def as_json(value: Any) -> str:
    """Returns `value` as JSON, with any dataclasses, dates and sets as pydantic writes them."""
    return json.dumps(value, ensure_ascii=False, default=pydantic_core.to_jsonable_python)


@dataclass(frozen=True)
class SimpleSession:
    """Holds a `Session`'s instructions and tools, and the async function that answers a call."""

    instructions: str
    tools: tuple[Tool, ...]
    call: Callable[[ToolCall], Coroutine[Any, Any, Message]]


@dataclass(frozen=True)
class FunctionEnvironment:
    """Offers the same functions, and the same instructions, to every task."""

    functions: Sequence[FunctionTool]
    instructions: str = ""

    def __post_init__(self) -> None:
        distinct_names(function.spec for function in self.functions)

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        """Opens a session whose bound arguments come from the task's context."""
        yield self.session(task.context)

    def session(self, supplied: Mapping[str, Any]) -> Session:
        """Returns a session whose bound arguments have these values."""
        functions = {function.spec.name: function for function in self.functions}

        async def run(call: ToolCall) -> str:
            if call.name not in functions:
                raise no_such_tool(functions)
            return await functions[call.name].run(call.arguments, supplied)

        tools = tuple(function.spec for function in self.functions)
        return SimpleSession(self.instructions, tools, lambda call: tool_result(call, run(call)))
