"""Checks a user's task file, and runs its tools and an MCP server's as an environment.

A tool that raises or times out gives the model an error, and the episode goes on. A plain function
that hangs is left running, and the episode continues in another thread. If the teardown then fails
or hangs, that is only logged; if `final_state` does, the episode scores 0. `async` tools share an
event loop apart from the run's, so that they cannot block or end the run.
"""

import asyncio
import contextlib
import functools
import inspect
import logging
import os
import queue
import threading
import urllib.request
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pydantic

from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.data.records import checked
from grpo_jax.references import load_module
from grpo_jax.tasks.own.rewards import Scoring, read_scoring
from grpo_jax.tasks.own.scoring import LOST_STATE
from grpo_jax.tasks.own.users import User, find_user, next_message, row_of
from grpo_jax.tools.functions import (
    FunctionTool,
    ToolError,
    as_json,
    bounded_result,
    distinct_names,
    log_first_error,
    no_such_tool,
)
from grpo_jax.types import (
    InputError,
    LanguageModel,
    Memory,
    Message,
    Options,
    Session,
    Task,
    ToolCall,
    Trajectory,
)

if TYPE_CHECKING:
    from grpo_jax.tools.mcp_client import McpServer

_Job = tuple[Future[Any], Callable[[], Any]]

_GRACE_SECONDS = 0.1  # How long the async tools' loop has to show that it is not blocked.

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
    """The checked contents of a task file."""

    system_prompt: str
    rubric: str
    tools: Sequence[FunctionTool]
    replayable: Collection[str]
    scoring: Scoring
    episode: Callable[..., Any] | None
    final_state: Callable[..., Any] | None
    user: User | None
    agent: Callable[..., Any] | None


def load_task_file(source: str) -> OwnModule:
    """Runs and checks a task file. If it has an `agent`, loopback is exempted from any proxy.

    An HTTP client reads the proxy variables when it is made, which may be as the file runs.
    """
    before = {name: os.environ.get(name) for name in ("no_proxy", "NO_PROXY")}
    proxies = urllib.request.getproxies()
    exempt = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    must_change = bool(source and proxies and not {"*", "127.0.0.1"} & set(exempt))
    if must_change:
        os.environ.update(dict.fromkeys(before, ",".join([*exempt, "127.0.0.1"])))
    module = None
    try:
        return (module := read_module(source, vars(load_module(source)) if source else {}))
    finally:
        if must_change and not (module and module.agent):
            for name in before:
                os.environ.pop(name, None)
            os.environ.update({name: value for name, value in before.items() if value is not None})


def read_module(source: str, names: dict[str, Any]) -> OwnModule:
    """Checks the `names` that the task file `source` defines, before any work is done."""
    if agent := _find_agent(source, names):  # It brings its own prompt and tools, in any form.
        names = {**names, "SYSTEM_PROMPT": "", "TOOLS": []}
    given = checked(_Names, source, names)
    for name in _Names.model_fields.keys() - names.keys():
        if name.isupper() and isinstance(names.get(name.lower()), str | list | tuple):
            _log.warning("%s: %s is not read. Did you mean %s?", source, name.lower(), name)
    if given.episode and not inspect.isgeneratorfunction(given.episode):
        raise InputError(f"{source}: episode(row) must set up, yield the state, and tear down.")
    tools = [_as_tool(source, function) for function in given.TOOLS]
    texts = (given.SYSTEM_PROMPT, given.RUBRIC)
    user = find_user(source, names, [*given.TOOLS, *given.REWARDS])
    hooks = (given.episode, given.final_state, user, agent)
    return OwnModule(*texts, tools, given.REPLAYABLE_TOOLS, read_scoring(source, names), *hooks)


def _find_agent(source: str, names: dict[str, Any]) -> Callable[..., Any] | None:
    """Returns the file's `agent(row, endpoint)`. A tool or a helper of that name is not one."""
    agent, tools = names.get("agent"), names.get("TOOLS")
    tools = tools if isinstance(tools, list | tuple) else []
    if agent is None or inspect.ismodule(agent) or any(agent is tool for tool in tools):
        return None
    with contextlib.suppress(TypeError, ValueError):
        signature = inspect.signature(agent)
        state = {"state": None} if "state" in signature.parameters else {}
        signature.bind({}, None, **state)
        if "endpoint" in signature.parameters or not any(map(inspect.isroutine, tools)):
            return agent
    _log.warning("%s: agent is not called, since it is no function of (row, endpoint).", source)
    return None


def _as_tool(source: str, function: Callable[..., Any]) -> FunctionTool:
    try:
        parameters = inspect.signature(function).parameters
        if any(
            p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters.values()
        ):
            raise TypeError("each parameter needs a name")
        return FunctionTool(function, bound=["state"] * ("state" in parameters))
    except Exception as error:
        name, cause = getattr(function, "__name__", repr(function)), str(error).partition("\n")[0]
        raise InputError(f"{source}: {name} cannot be a tool: {cause}") from None


class _EpisodeThread:
    """One thread for an episode's blocking code, since a connection often belongs to its thread.

    Python cannot stop a thread. One that hangs is left behind, and does not delay the exit.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] | None = None
        self.has_hung = False

    async def run(self, function: Callable[[], Any]) -> Any:
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            threading.Thread(target=_work, args=(self._jobs,), daemon=True).start()
        self._jobs.put((future := Future[Any](), function))
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self.has_hung = True
            self.close()
            raise

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
        self._jobs = None


def _work(jobs: queue.SimpleQueue[_Job | None]) -> None:
    for future, function in iter(jobs.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except (SystemExit, StopIteration) as error:  # Neither can pass through asyncio.
                future.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))
            except BaseException as error:
                future.set_exception(error)


class _SideLoop:
    """The event loop of `async` tools, which is replaced if one of them blocks it.

    All calls share it, since they may share a client.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._answered = threading.Event()

    async def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        if self._loop and not self._answered.is_set():
            await asyncio.sleep(_GRACE_SECONDS)
        if self._loop is None or not self._answered.is_set():
            self._loop, self._answered = asyncio.new_event_loop(), threading.Event()
            self._answered.set()
            threading.Thread(target=self._loop.run_forever, daemon=True).start()
        loop = self._loop
        try:
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(_held(coroutine), loop)
            )
        except asyncio.CancelledError:
            if loop is self._loop:
                self._answered.clear()
                loop.call_soon_threadsafe(self._answered.set)
            raise


async def _held(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Awaits a tool, and turns its own exit or cancellation into an ordinary error.

    An exit would stop the loop, and a cancellation would be mistaken for our timeout.
    """
    try:
        return await coroutine
    except (SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(repr(error)).with_traceback(error.__traceback__) from None


class OwnEnvironment:
    """The user's tools. A call is given up after `seconds`, and its result cut to `characters`."""

    def __init__(
        self, module: OwnModule, server: "McpServer | None", seconds: float, characters: int
    ) -> None:
        self.module, self.server = module, server
        self.seconds, self.characters, self.loop = seconds, characters, _SideLoop()
        self.functions = {function.spec.name: function for function in module.tools}
        tools = [*(function.spec for function in module.tools), *(server.tools if server else ())]
        self.names, self.have_failed = distinct_names(tools), set[str]()
        if not module.agent and (unknown := sorted(set(module.replayable) - set(self.names))):
            raise InputError(f"REPLAYABLE_TOOLS names {unknown[0]!r}, which is not a tool.")
        self.tools = tuple(replace(t, replayable=t.name in module.replayable) for t in tools)

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        """Opens a session, and runs the user's teardown when it ends."""
        session = OwnSession(self, task)
        try:
            yield session
        finally:
            await session.tear_down()


class OwnSession:
    """One episode's state and tools.

    The agent calls `set_up`, so that reading the prompt and the tools runs none of the user's code.
    """

    def __init__(self, environment: OwnEnvironment, task: Task) -> None:
        self.instructions, self.tools = environment.module.system_prompt, environment.tools
        self._environment, self._task = environment, task
        self._thread, self._cleanup, self.state = _EpisodeThread(), contextlib.ExitStack(), None
        self.in_thread = self._thread.run

    async def set_up(self) -> None:
        """Runs the user's `episode` up to its yield."""
        if episode := self._environment.module.episode:
            opening = functools.partial(contextlib.contextmanager(episode), row_of(self._task))
            self.state = await self._hook("episode", lambda: self._cleanup.enter_context(opening()))

    async def final_state(self) -> str:
        """Returns the JSON of what the user's `final_state` makes of the state."""
        describe = self._environment.module.final_state
        if describe is None:
            return "null"
        return await self._hook("final_state", lambda: as_json(describe(self.state))) or LOST_STATE

    async def ask_user(self, messages: Sequence[Message]) -> str | None:
        """Returns the reply of the task file's `user` to an answer, or None to end the episode."""
        if (user := self._environment.module.user) is None:
            return None
        runners = self._thread.run, self._environment.loop.run
        return await next_message(user, self._task, messages, *runners)

    async def tear_down(self) -> None:
        """Runs the rest of the user's `episode`."""
        with contextlib.closing(self._thread):
            if self._environment.module.episode:
                await self._hook("episode", self._cleanup.close)

    async def call(self, call: ToolCall) -> Message:
        """Returns a tool's result, or its error."""
        limits = self._environment.seconds, self._environment.characters
        return await bounded_result(call, self._run(call), *limits)

    async def _run(self, call: ToolCall) -> str:
        environment = self._environment
        if function := environment.functions.get(call.name):
            supplied = {"state": self.state}
            return await function.run(
                call.arguments, supplied, self._thread.run, environment.loop.run
            )
        if environment.server and call.name in environment.names:
            try:
                return await environment.server.call(call.name, call.arguments)
            except ToolError as error:
                log_first_error(environment.have_failed, call, error)
                raise
        raise no_such_tool(environment.names)

    async def _hook(self, name: str, function: Callable[[], Any]) -> Any:
        """Runs the user's set-up, teardown or `final_state`, whose failure stops the run.

        A tool that hung may still hold the state, so a failure after that is only logged.
        """
        after_a_hang = self._thread.has_hung
        try:
            async with asyncio.timeout(self._environment.seconds if after_a_hang else None):
                return await self._thread.run(function)
        except Exception as error:
            problem = f"Your {name} raised {error!r} for task {self._task.id}"
            if not after_a_hang:
                raise InputError(f"{problem}.") from None
            _log.warning("%s, after a tool hung.", problem)
            return None


@dataclass(frozen=True)
class OwnAgent:
    """The tool loop, which first runs the user's set-up and afterwards notes the final state."""

    model: LanguageModel
    max_turns: int

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Trajectory:
        """Runs an episode, and stores its final state as JSON in the note `state`."""
        assert isinstance(session, OwnSession)
        await session.set_up()
        loop = ToolLoop(self.model, self.max_turns, session.ask_user)
        trajectory = await loop(task, session, memory, options)
        return replace(trajectory, notes={"state": await session.final_state()})
