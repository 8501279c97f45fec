"""A coordinator that hands questions to specialists, each with its own conversation and tools."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, replace

from grpo_jax import seeds
from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.models.call_syntax import json_object
from grpo_jax.types import (
    ContextOverflow,
    Conversation,
    Environment,
    InputError,
    LanguageModel,
    Memory,
    Message,
    Options,
    Session,
    Task,
    Tool,
    ToolCall,
    Trajectory,
)

_PARAMETERS = {
    "type": "object",
    "properties": {"question": {"type": "string"}},
    "required": ["question"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Specialist:
    """An agent with tools of its own, which the coordinator sees as the tool `name(question)`."""

    name: str
    description: str
    environment: Environment


@dataclass(frozen=True)
class TeamSession:
    """One episode's sessions of a team. `instructions` and `tools` are the coordinator's."""

    instructions: str
    tools: tuple[Tool, ...]
    specialists: Mapping[str, Session]

    async def call(self, call: ToolCall) -> Message:
        """Refuses the call, which only a `Coordinator` can run."""
        raise InputError("A team's tools are agents, and only a Coordinator can run them.")


@dataclass(frozen=True)
class Team:
    """The `Environment` of a `Coordinator`: its instructions and its specialists."""

    instructions: str
    specialists: tuple[Specialist, ...]

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        """Opens a session for each specialist, for one episode."""
        async with contextlib.AsyncExitStack() as opened:
            sessions = {
                s.name: await opened.enter_async_context(s.environment.open(task))
                for s in self.specialists
            }
            is_safe = {name: all(t.replayable for t in s.tools) for name, s in sessions.items()}
            tools = tuple(
                Tool(s.name, s.description, _PARAMETERS, is_safe[s.name]) for s in self.specialists
            )
            yield TeamSession(self.instructions, tools, sessions)


@dataclass(frozen=True)
class Coordinator:
    """An agent in which one model plays the coordinator and each specialist, for `max_turns` each.

    The trajectory holds the coordinator's conversation, then one for each question that it asked.
    A specialist sees only that question, and the coordinator only the specialist's answer.
    """

    model: LanguageModel
    max_turns: int = 10

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Trajectory:
        """Runs one episode."""
        if not isinstance(session, TeamSession):
            raise InputError("A Coordinator needs a Team for its environment.")
        loop = ToolLoop(self.model, self.max_turns)
        handoffs = Handoffs(loop, task, session, options)
        return handoffs.added_to(await loop(task, handoffs, memory, options))


class Handoffs:
    """The coordinator's session, in which each call runs a specialist's whole episode."""

    def __init__(self, loop: ToolLoop, task: Task, team: TeamSession, options: Options) -> None:
        self.instructions, self.tools = team.instructions, team.tools
        self._conversations: list[tuple[Conversation, ...]] = []
        self._loop, self._task, self._options = loop, task, options
        self._specialists = team.specialists

    async def call(self, call: ToolCall) -> Message:
        """Asks a specialist, and returns its answer as the tool's result."""
        if call.name not in self._specialists:
            result = _failure(f"no such tool; use {', '.join(self._specialists)}")
        elif not (question := _question(call)):
            result = _failure("give one question")
        else:
            result = await self._ask(self._specialists[call.name], question)
        return replace(result, tool_call_id=call.id)

    def added_to(self, led: Trajectory) -> Trajectory:
        """Returns the coordinator's trajectory, followed by the specialists' conversations."""
        return replace(led, conversations=sum(self._conversations, led.conversations))

    async def _ask(self, specialist: Session, question: str) -> Message:
        # The place is taken before any wait, so that order and seeds follow the calls.
        place = len(self._conversations)
        self._conversations.append(())
        options = replace(self._options, seed=seeds.derive(self._options.seed, "handoff", place))
        task = replace(self._task, prompt=question)
        try:
            episode = await self._loop(task, specialist, None, options)
        except ContextOverflow:
            return _failure("the question is too long")
        self._conversations[place] = episode.conversations
        results = episode.results
        if results and all(result.is_error for result in results):
            return results[-1]  # An outage must not reach the coordinator as "nothing found".
        return Message("tool", episode.answer) if episode.answer else _failure("no answer")


def _question(call: ToolCall) -> str:
    arguments = json_object(call.arguments) or {}
    question = arguments.get("question") if len(arguments) == 1 else None
    return question.strip() if isinstance(question, str) else ""


def _failure(cause: str) -> Message:
    return Message("tool", f"Error: {cause}", is_error=True)
