"""Defines the records and protocols that all other modules share."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self, runtime_checkable

Role = Literal["system", "user", "assistant", "tool"]
# An episode "gave_up" if the model left an environment that was not done, with nothing earned.
Status = Literal["answered", "truncated", "out_of_turns", "out_of_context", "failed", "gave_up"]
# What of the run's memory a chain starts with. A "private" chain starts empty, though what it adds
# is kept. "unused" is for agents that never look.
MemoryUse = Literal["unused", "shared", "private"]
ReuseAction = Literal["replay", "adapt", "regenerate"]


class InputError(ValueError):
    """Reports a mistake that the user can fix. Commands print it without a traceback."""


@contextmanager
def os_errors_as(failure: str) -> Iterator[None]:
    """Turns an `OSError` in the block into an `InputError` that says `failure` and the cause."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{failure}: {error.strerror}.") from None


class ContextOverflow(InputError):
    """A conversation does not fit the model's context."""


class StoreUnavailable(RuntimeError):
    """A store's database is down, slow or full. The same call may succeed later."""


class Stopped(Exception):
    """A signal stopped a run, which was saved first."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


class ModelError(RuntimeError):
    """A remote model gave no usable reply."""


@dataclass(frozen=True)
class Task:
    """Holds one question. Its `context`, such as a mailbox, also scopes reuse.

    A task that goes on from a conversation has the whole of it in `messages`. Its `prompt` is then
    the last of the user's messages.
    """

    id: str
    prompt: str
    context: Mapping[str, str] = field(default_factory=dict)
    family: str = ""
    reference: Any = None
    ties: tuple[str, ...] = field(default=(), compare=False)  # Tasks that share one fail together.
    # How many tool calls a solution takes, where that is known. Like `family`, it groups results.
    calls_needed: int | None = field(default=None, compare=False)
    messages: tuple["Message", ...] = ()

    def blind(self) -> Self:
        """Returns the task without what agents, judges and the reuse policy must not see."""
        return replace(self, family="", reference=None, ties=(), calls_needed=None)


Chain = tuple[Task, ...]  # Attempted in turn, on one fork of the memory.


@dataclass(frozen=True)
class Tool:
    """Describes a tool to a model. `parameters` is a JSON Schema of type object.

    Memory calls only a `replayable` tool: one that has no side effects, and that any of the
    tenant's users may call. A tool that leaves permission to the prompt is not replayable.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]
    replayable: bool = False


@dataclass(frozen=True)
class ToolCall:
    """Holds one call. `arguments` is JSON text as the model wrote it, so it may be invalid."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Tokens:
    """Records exactly what a local model saw and wrote for one message."""

    prompt: tuple[int, ...]
    ids: tuple[int, ...]  # With the stop token, if one was sampled.
    logprobs: tuple[float, ...]  # One for each id, at the sampling temperature.
    forced: tuple[int, ...] = ()  # Indices of ids that were inserted, and so get no gradient.
    policy_version: int = 0


@dataclass(frozen=True)
class Usage:
    """Counts the tokens that a model read and wrote for one message."""

    prompt_tokens: int = 0
    completion_tokens: int = 0


@dataclass(frozen=True)
class Message:
    """Holds one message of a conversation, in any role."""

    role: Role
    content: str = ""
    # Assistant messages.
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    truncated: bool = False
    tokens: Tokens | None = None
    usage: Usage = Usage()
    action: ReuseAction = "regenerate"  # Anything else came from memory, and cost no model call.
    # Tool results.
    tool_call_id: str = ""
    is_error: bool = False
    # The whole result, if `content` is only its start. Rewards read it, and a model never does.
    whole: str = field(default="", compare=False, repr=False)
    # A turn or a result that the task supplied as history. It is not the policy's own work.
    given: bool = False
    # The phase and length of each message of a Responses reply. A blank line joins them.
    parts: tuple[tuple[str, int], ...] = ()
    # A remote model's turn as its provider sent it, in JSON, to be sent back. It is never stored.
    original: str = field(default="", compare=False, repr=False, metadata={"exclude": True})


@dataclass(frozen=True)
class Conversation:
    """Holds the messages of one agent, and the tools that it was offered."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()


class _Displayed:
    def _repr_html_(self: Any) -> str:
        """Returns the HTML that a notebook shows, with all text escaped."""
        from grpo_jax.reporting.page import as_html  # Late, since that module imports this one.

        return as_html(self)


@dataclass(frozen=True)
class Trajectory(_Displayed):
    """Records one episode. A reward that could not be computed is absent or None, never 0."""

    conversations: tuple[Conversation, ...]
    answer: str = ""
    status: Status = "answered"
    rewards: Mapping[str, float] = field(default_factory=dict)  # By the name of their source.
    notes: Mapping[str, str] = field(default_factory=dict)  # Reasons, by the same names.
    reward: float | None = None  # The weighted mix of `rewards`.
    advantage: float | None = None

    @property
    def messages(self) -> tuple[Message, ...]:
        """Returns the messages of all its conversations."""
        return tuple(m for conversation in self.conversations for m in conversation.messages)

    @property
    def turns(self) -> tuple[Message, ...]:
        """Returns the assistant's messages, without those that were given."""
        return tuple(m for m in self.messages if m.role == "assistant" and not m.given)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """Returns the calls of all its turns."""
        return tuple(call for turn in self.turns for call in turn.tool_calls)

    @property
    def results(self) -> tuple[Message, ...]:
        """Returns the results of its calls. The calls of a turn that was cut off have none."""
        return tuple(m for m in self.messages if m.role == "tool" and not m.given)

    @property
    def generated_tokens(self) -> int:
        """Returns how many tokens the model wrote."""
        return sum(turn.usage.completion_tokens for turn in self.turns)


@dataclass(frozen=True)
class Group(_Displayed):
    """Holds G chains over the same K tasks: `chains[g][k]` is member g's attempt at `tasks[k]`."""

    tasks: Chain
    chains: tuple[tuple[Trajectory, ...], ...]
    seed: int = 0
    counts: Mapping[str, float] = field(default_factory=dict)  # Stages' tallies, summed per step.
    dropped: tuple[tuple[Trajectory, ...], ...] = ()  # Chains that are measured, but not learnt.
    # For each task, a verified trajectory to imitate, or None. It is empty if no task has one.
    guides: tuple[Trajectory | None, ...] = ()

    @property
    def trajectories(self) -> tuple[Trajectory, ...]:
        """Returns the trajectories of all its chains, one chain after another."""
        return tuple(trajectory for chain in self.chains for trajectory in chain)


Stage = Callable[[Group], Awaitable[Group]]


@dataclass(frozen=True)
class Verdict:
    """Holds a verifier's judgement of one trajectory."""

    success: bool
    reward: float | None  # With part credit, and usually from 0 to 1. None is "not scored".
    right_tools: bool | None  # It called the tools that the task needs, and no other, if known.
    measures: Mapping[str, float] = field(default_factory=dict)  # Whatever else is to be reported.


Verifier = Callable[[Task, Trajectory], Verdict]


@runtime_checkable
class GroupVerifier(Protocol):
    """Is a verifier that can also score several attempts at once, and without blocking."""

    async def score(self, task: Task, attempts: Sequence[Trajectory]) -> list[Verdict]:
        """Returns a verdict on each attempt."""


@dataclass(frozen=True)
class Options:
    """Holds the settings for sampling one message."""

    max_tokens: int = 256
    temperature: float = 1.0  # 0 is greedy.
    seed: int = 0
    thinking: bool = False
    thinking_budget: int | None = None
    context: Mapping[str, str] = field(default_factory=dict)  # The task's; it scopes reuse.


class LanguageModel(Protocol):
    """Writes the next message of a conversation."""

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        """Returns the next assistant message. May raise `ContextOverflow` or `ModelError`."""


@runtime_checkable
class ScoringModel(LanguageModel, Protocol):
    """Also gives the log-probabilities of given texts, as a local model can."""

    async def score(self, messages: Sequence[Message], continuations: Sequence[str]) -> list[float]:
        """Returns the log-probability that the next assistant message starts with each text."""


class Session(Protocol):
    """Gives one episode its instructions and runs its tool calls."""

    @property
    def instructions(self) -> str:
        """Returns the system prompt."""

    @property
    def tools(self) -> tuple[Tool, ...]:
        """Returns the tools that the agent may call."""

    async def call(self, call: ToolCall) -> Message:
        """Returns the tool's result. A failure is a result with `is_error`, not an exception."""


class Environment(Protocol):
    """Provides the tools for a set of tasks."""

    def open(self, task: Task) -> AbstractAsyncContextManager[Session]:
        """Starts a session for one episode of the task."""


@dataclass(frozen=True)
class Entry:
    """Holds one item of a memory, which is found by `query` within its `partition` and `kind`."""

    partition: str
    kind: str
    query: str
    payload: Mapping[str, Any]  # JSON.
    reward: float
    id: str = field(default="", compare=False)  # If empty, the memory derives one from the rest.


@dataclass(frozen=True)
class Hit:
    """Holds an entry that a search found, and its cosine similarity to the query."""

    entry: Entry
    similarity: float


class Memory(Protocol):
    """Stores entries, and finds those whose queries are nearest to a new one."""

    def search(self, partition: str, kind: str, query: str, k: int) -> list[Hit]:
        """Returns up to k entries, nearest first."""

    def add(self, entry: Entry) -> None:
        """Stores an entry, unless one with its id is already there."""

    def fork(self, empty: bool = False) -> "Memory":
        """Returns an overlay that sees this memory, unless `empty`, and keeps its own additions."""

    def commit(self) -> None:
        """Hands a fork's additions to its parent; makes a store's additions durable."""


class Agent(Protocol):
    """Attempts a task with a session's tools."""

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Trajectory:
        """Runs one episode and returns its trajectory."""
