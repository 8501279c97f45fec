"""Runs a task file's `agent(row, endpoint)`: the user's own code, which calls the policy over HTTP.

`serving.recorder` answers its calls and keeps their tokens, and `running` keeps it from blocking
the run. This module turns both into an episode.
"""

import asyncio
import functools
import inspect
import logging
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ml_collections import ConfigDict

from grpo_jax.serving import loopback
from grpo_jax.serving.recorder import Gathering, Recorder
from grpo_jax.tasks.own.environment import OwnModule, OwnSession
from grpo_jax.tasks.own.running import AgentRunner, Failure, Stalled
from grpo_jax.tasks.own.users import whole_row
from grpo_jax.text import replace_surrogates
from grpo_jax.tools.functions import as_json
from grpo_jax.types import (
    Agent,
    Conversation,
    InputError,
    LanguageModel,
    Memory,
    Message,
    Options,
    Session,
    Status,
    Task,
    Trajectory,
)

# Frameworks choose an API or a provider by the model's name, so it is one that none of them knows.
_MODEL_NAME = "policy"
_TOOL_CALLS = 6  # By default, an agent may be idle for as long as this many tool calls may take.
_MIN_AT_ONCE = 64
_MAX_SHOWN = 5  # Distinct errors in the log. Each is in its trajectory anyway.
# Where frameworks keep one key or client for the whole process: a module, and its variable.
_GLOBALS = {
    "openai.api_key": ("openai", "api_key"),
    "litellm.api_key": ("litellm", "api_key"),
    "set_default_openai_key": ("agents.models._openai_shared", "_default_openai_key"),
    "set_default_openai_client": ("agents.models._openai_shared", "_default_openai_client"),
}

_log = logging.getLogger(__name__)


def build_agent(config: ConfigDict, module: OwnModule) -> Callable[[LanguageModel, int], Agent]:
    """Returns the suite's `agent` for a task file that has one of its own."""
    seconds = config.data.agent_seconds or _TOOL_CALLS * config.data.tool_seconds
    step = config.grpo.groups_per_step * config.grpo.group_size * (1 + config.grpo.staleness)
    at_once = max(_MIN_AT_ONCE, step, 2 * config.system.max_batch)
    return functools.partial(EndpointAgent, _Shared(module, AgentRunner(seconds), at_once))


@dataclass
class _Shared:
    """Holds what all episodes of one task file share."""

    module: OwnModule
    runner: AgentRunner
    at_once: int  # How many agents may run. Each takes a thread and a connection.
    shown: set[str] = field(default_factory=set)
    _of_loops: weakref.WeakKeyDictionary = field(default_factory=weakref.WeakKeyDictionary)

    def on_this_loop(self) -> tuple[asyncio.Semaphore, Gathering]:
        made = asyncio.Semaphore(self.at_once), Gathering()
        return self._of_loops.setdefault(asyncio.get_running_loop(), made)

    def warn_once(self, key: str, message: str) -> None:
        if key not in self.shown and len(self.shown) < _MAX_SHOWN:
            self.shown.add(key)
            _log.warning("%s", message)


@dataclass(frozen=True)
class EndpointAgent:
    """An agent that calls the user's function, with an endpoint that lasts for the episode."""

    shared: _Shared
    model: LanguageModel
    max_turns: int

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Trajectory:
        """Runs an episode. The note `error` has the traceback of an agent that raised or hung."""
        assert isinstance(session, OwnSession)
        seats, gathering = self.shared.on_this_loop()
        async with seats:
            while True:
                await session.set_up()
                try:
                    episode = await self._attempt(task, session, options, gathering)
                except Stalled:
                    await session.tear_down()
                else:
                    notes = {**episode.notes, "state": await session.final_state()}
                    return replace(episode, notes=notes)

    async def _attempt(
        self, task: Task, session: OwnSession, options: Options, gathering: Gathering
    ) -> Trajectory:
        options = replace(options, context=task.context)
        replayable = self.shared.module.replayable
        recorder = Recorder(self.model, _MODEL_NAME, options, self.max_turns, gathering, replayable)
        try:
            async with loopback.serve(recorder) as endpoint:
                gathering.expect(recorder)
                outcome, limit = await self._converse(task, session, recorder, endpoint)
        finally:
            gathering.forget(recorder)
        if recorder.fatal:
            raise recorder.fatal
        _require_a_private_key(endpoint.api_key)
        unasked = Conversation(task.messages or (Message("user", task.prompt),))
        said = recorder.conversations() or (unasked,)
        if isinstance(outcome, Failure):
            return self._failed(task, said, outcome, recorder)
        if limit == "out_of_context" and not recorder.turns:
            return Trajectory(said, status=limit, notes={"error": recorder.overflow})
        if not (limit or recorder.turns or recorder.overflow):
            self.shared.warn_once(
                "no calls",
                f"Your agent answered task {task.id} without the model, so there is nothing to "
                "learn from it. Give its client endpoint.base_url and endpoint.api_key.",
            )
        return Trajectory(said, status=limit) if limit else Trajectory(said, outcome)

    async def _converse(
        self, task: Task, session: OwnSession, recorder: Recorder, endpoint: loopback.Endpoint
    ) -> tuple[str | Failure, Status | None]:
        """Calls the agent for each of the user's messages. Returns its answer, and any limit."""
        dialogue = list(task.messages or [Message("user", task.prompt)])
        recorder.dialogue = dialogue
        row = whole_row(task)
        for _ in range(self.max_turns):
            if self.shared.module.user:  # Both forms, so that an agent of either kind can go on.
                row = whole_row(replace(task, messages=tuple(dialogue)))
                row["prompt"] = next(m.content for m in reversed(dialogue) if m.role == "user")
            row.pop("family", None)
            answer = await self._ask(row, session, recorder, endpoint)
            if isinstance(answer, Failure):
                return answer, None
            if limit := recorder.limit_met(answer):
                return answer, limit
            dialogue.append(Message("assistant", answer))
            if (said := await session.ask_user(dialogue)) is None:
                return answer, None
            dialogue.append(Message("user", said))
            if recorder.turns >= self.max_turns:
                break
        return "", "out_of_turns"

    async def _ask(
        self,
        row: dict[str, Any],
        session: OwnSession,
        recorder: Recorder,
        endpoint: loopback.Endpoint,
    ) -> str | Failure:
        function = self.shared.module.agent
        assert function
        state = (
            {"state": session.state} if "state" in inspect.signature(function).parameters else {}
        )
        answer = await self.shared.runner.run(
            functools.partial(function, row, endpoint, **state),
            session.in_thread,
            lambda: (recorder.under_way, recorder.turns),
        )
        if isinstance(answer, Failure):
            return answer
        try:
            text = answer if isinstance(answer, str) else "" if answer is None else as_json(answer)
        except Exception:
            kind = type(answer).__name__
            return Failure(f"TypeError: The agent returned a {kind}. Return text, or JSON data.")
        return replace_surrogates(str(text))

    def _failed(
        self, task: Task, said: tuple[Conversation, ...], failure: Failure, recorder: Recorder
    ) -> Trajectory:
        """Returns the episode of an agent that hung or raised, perhaps since a limit refused it."""
        limit = None if failure.has_hung else recorder.limit_met(None)
        error = replace_surrogates(failure.text)
        if limit is None:
            places = [line for line in error.splitlines() if line.lstrip().startswith("File ")]
            self.shared.warn_once(
                "".join(places[-1:]),
                f"Your agent failed on task {task.id}, so that episode scores 0.\n{error}",
            )
        return Trajectory(said, status=limit or "failed", notes={"error": error})


def _require_a_private_key(key: str) -> None:
    """Refuses an agent that has left its key where other episodes' clients would find it."""
    held = {"os.environ": os.environ.get("OPENAI_API_KEY")} | {
        place: getattr(sys.modules.get(module), name, None)
        for place, (module, name) in _GLOBALS.items()
    }
    for place, value in held.items():
        if getattr(value, "api_key", value) == key:
            raise InputError(
                f"Your agent puts its key in {place}, which all episodes share, so their calls "
                "would be mixed up. Pass endpoint.api_key to a client of the episode's own."
            )
