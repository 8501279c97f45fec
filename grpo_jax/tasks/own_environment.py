"""The user's functions and MCP server as an environment, in which a bad tool costs one turn."""

import asyncio
import contextlib
import functools
import json
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.tasks.own_module import OwnModule
from grpo_jax.tools.calls import bounded_result, distinct_names, no_such_tool
from grpo_jax.tools.episode_thread import EpisodeThread
from grpo_jax.tools.functions import as_json
from grpo_jax.tools.side_loop import SideLoop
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

LOST_STATE = ""  # In place of the final state's JSON.

_log = logging.getLogger(__name__)


def row_of(task: Task) -> dict[str, Any]:
    return {name: json.loads(value) for name, value in task.context.items()}


class OwnEnvironment:
    """A call is given up after `seconds`, and its result is cut to `characters`."""

    def __init__(
        self, module: OwnModule, server: "McpServer | None", seconds: float, characters: int
    ) -> None:
        self.module, self.server = module, server
        self.seconds, self.characters, self.loop = seconds, characters, SideLoop()
        self.functions = {function.spec.name: function for function in module.tools}
        tools = [*(function.spec for function in module.tools), *(server.tools if server else ())]
        self.names = distinct_names(tools)
        if unknown := sorted(set(module.replayable) - set(self.names)):
            raise InputError(f"REPLAYABLE_TOOLS names {unknown[0]!r}, which is not a tool.")
        self.tools = tuple(replace(t, replayable=t.name in module.replayable) for t in tools)

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        session = _Session(self, task)
        try:
            yield session
        finally:
            await session.tear_down()


class _Session:
    """The agent sets it up, so that reading its prompt and tools runs none of the user's code."""

    def __init__(self, environment: OwnEnvironment, task: Task) -> None:
        self.instructions, self.tools = environment.module.system_prompt, environment.tools
        self._environment, self._task = environment, task
        self._thread, self._cleanup, self._state = EpisodeThread(), contextlib.ExitStack(), None

    async def set_up(self) -> None:
        if episode := self._environment.module.episode:
            opening = functools.partial(contextlib.contextmanager(episode), row_of(self._task))
            self._state = await self._hook(
                "episode", lambda: self._cleanup.enter_context(opening())
            )

    async def final_state(self) -> str:
        describe = self._environment.module.final_state
        if describe is None:
            return "null"
        return await self._hook("final_state", lambda: as_json(describe(self._state))) or LOST_STATE

    async def tear_down(self) -> None:
        with contextlib.closing(self._thread):
            if self._environment.module.episode:
                await self._hook("episode", self._cleanup.close)

    async def call(self, call: ToolCall) -> Message:
        limits = self._environment.seconds, self._environment.characters
        return await bounded_result(call, self._run(call), *limits)

    async def _run(self, call: ToolCall) -> str:
        environment = self._environment
        if function := environment.functions.get(call.name):
            supplied = {"state": self._state}
            return await function.run(
                call.arguments, supplied, self._thread.run, environment.loop.run
            )
        if environment.server and call.name in environment.names:
            return await environment.server.call(call.name, call.arguments)
        raise no_such_tool(environment.names)

    async def _hook(self, name: str, function: Callable[[], Any]) -> Any:
        """A tool that hung may still hold the state, so a failure after that is only logged."""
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
    """The tool loop, between the user's set-up and a note of the final state."""

    model: LanguageModel
    max_turns: int

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Trajectory:
        assert isinstance(session, _Session)
        await session.set_up()
        trajectory = await ToolLoop(self.model, self.max_turns)(task, session, memory, options)
        return replace(trajectory, notes={"state": await session.final_state()})
