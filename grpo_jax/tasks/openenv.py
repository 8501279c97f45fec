"""An environment that is served by the OpenEnv protocol, as a suite: `data.openenv=URL`.

    a task         the arguments of `reset`: a row of `data.path`, one that it lists, or a seed
    the prompt     the observation that `reset` returns
    the tools      those of an MCP environment, or else `step`, whose arguments are the action
    a result       the next observation, without the reward and the metadata
    the reward     the return: the sum of the steps' rewards

An episode ends when the environment says `done`, or when the model writes a message with no call.
But where an action needs nothing but one text, such a message is the action.
"""

import asyncio
import contextlib
import functools
import json
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from ml_collections import ConfigDict

from grpo_jax import registry, seeds
from grpo_jax.agents.tool_loop import ToolLoop, opening
from grpo_jax.data.splits import split_tasks
from grpo_jax.models.call_syntax import json_object
from grpo_jax.tasks.own.environment import load_task_file
from grpo_jax.tasks.own.rows import read_rows
from grpo_jax.tasks.own.users import row_of
from grpo_jax.tasks.suite import Suite, split_sizes
from grpo_jax.text import printable, replace_surrogates, require_unmasked
from grpo_jax.tools.functions import (
    ToolError,
    as_json,
    bounded_result,
    log_first_error,
    no_such_tool,
)
from grpo_jax.tools.openenv_client import Connection, OpenEnvServer, Outcome, Refused, Split
from grpo_jax.types import (
    Conversation,
    InputError,
    LanguageModel,
    Memory,
    Message,
    Options,
    Session,
    Status,
    Task,
    Tool,
    ToolCall,
    Trajectory,
    Verdict,
)

_STEP = "step"
_RETURN = "return"  # The note that holds an episode's return.
_UNPROMPTED = "reset/"  # How the id of a task that has no prompt of its own starts.
_MAX_LISTED = 20_000  # The tasks that are taken from the start of one of the environment's splits.
_OUR_COLUMNS = ("family", "calls_needed")  # They group the results, and `reset` does not get them.

_log = logging.getLogger(__name__)


def build(config: ConfigDict) -> Suite:
    """Returns the suite of the server at `data.openenv`, which it asks for its actions."""
    require_unmasked(config, "data.openenv")
    data, module = config.data, load_task_file(config.data.task_file)
    if data.mcp or module.tools or module.scoring.rewards or module.agent or module.user:
        raise InputError(
            "An OpenEnv environment has its own tools and rewards. Unset data.mcp, and keep "
            "data.task_file to SYSTEM_PROMPT and RUBRIC."
        )
    if not registry.method_of(config).trains_model:
        raise InputError(
            f"{config.method} runs an agent of its own, so it cannot use data.openenv."
        )
    server = OpenEnvServer(data.openenv)
    splits = _rows(config) if data.path else _listed(config, server.splits()) or _seeded(config)
    action = server.action()
    fields = action.get("properties", {}).keys() - {"metadata"}
    is_mcp = not fields or fields >= {"tool_name", "arguments"}
    with ThreadPoolExecutor(1) as thread:  # This thread's loop may be running.
        probing = _probe(server, _reset_arguments(splits["test"][0]), is_mcp)
        listed = thread.submit(asyncio.run, probing).result()
    environment = OpenEnv(
        server,
        module.system_prompt or f"{server.description()}\nAct by calling a tool.".strip(),
        listed if is_mcp else (_step_tool(action),),
        is_mcp,
        "" if is_mcp else _text_field(action),
        data.tool_seconds,
        data.result_chars,
    )
    verify = functools.partial(_verify, data.openenv_success)
    return Suite(environment, verify=verify, agent=OpenEnvAgent, rubric=module.rubric, **splits)


def _seeded(config: ConfigDict) -> dict[str, Any]:
    """Returns the splits, in which each task is a seed that no other split has."""

    def task(split: str, index: int) -> Task:
        seed = seeds.derive(config.data.seed, split, index) % 2**31
        return Task(f"{_UNPROMPTED}{seed}", f"The episode of seed {seed}.", {"seed": str(seed)})

    return {name: [task(name, i) for i in range(n)] for name, n in split_sizes(config).items()}


def _listed(config: ConfigDict, splits: Sequence[Split]) -> dict[str, Any]:
    """Returns the splits of the tasks that an environment lists, or {} if it lists none.

    If it has none for training, its splits are pooled and dealt anew.
    """
    tasks, given = [], {}
    has_training = any(split.type == "train" and split.num_tasks for split in splits)
    if not has_training and any(split.num_tasks for split in splits):
        _log.warning("The environment lists no training tasks, so some of its others are used.")
    for split in splits:
        for index in range(min(split.num_tasks, _MAX_LISTED)):
            id, prompt = f"{_UNPROMPTED}{split.name}/{index}", f"Task {index} of {split.name}."
            tasks.append(Task(id, prompt, {"split": json.dumps(split.name), "index": str(index)}))
            if has_training and split.type in ("validation", "test"):
                given[id] = split.type
    sizes, seed = split_sizes(config), config.data.seed
    return vars(split_tasks(tasks, lambda task: [task.id], given, sizes, seed)) if tasks else {}


def _rows(config: ConfigDict) -> dict[str, Any]:
    """Returns the splits of `data.path`. Rows that are the same stay in one split."""
    data = config.data
    rows = read_rows(data.path, data.columns, data.splits)
    for row in rows:
        seed = row_of(row.task).get("seed")
        if seed not in (None, "") and not str(seed).strip().isdecimal():
            raise InputError(f"{row.place}: the seed is {seed!r}, not a whole number from 0 up.")
    given = {row.task.id: row.split for row in rows if row.split}

    def ties(task: Task) -> list[str]:
        return [json.dumps(_reset_arguments(task), sort_keys=True)]

    tasks = [row.task for row in rows]
    return vars(split_tasks(tasks, ties, given, split_sizes(config), data.seed))


def _reset_arguments(task: Task) -> dict[str, Any]:
    """Returns a task's columns that are not blank, with a seed that all attempts at it share."""
    row = {name: value for name, value in row_of(task).items() if value not in (None, "")}
    row = {name: value for name, value in row.items() if name not in _OUR_COLUMNS}
    seed = row.get("seed", seeds.derive(task.prompt, json.dumps(row, sort_keys=True)) % 2**31)
    return row | {"seed": int(seed)}


async def _probe(server: OpenEnvServer, reset: Mapping[str, Any], is_mcp: bool) -> tuple[Tool, ...]:
    """Checks that a seed decides how an episode starts. Returns the tools of an MCP environment."""
    async with server.session(reset) as (_, first):
        pass
    async with server.session(reset) as (connection, again):
        if _shown(first) != _shown(again):
            _log.warning(
                "%s began two episodes of one seed differently. GRPO compares attempts at the same "
                "task, so it learns best if `reset` depends on the seed alone.",
                server.name,
            )
        if not is_mcp:
            return ()
        try:
            listed = (await connection.ask("step", {"type": "list_tools"})).observation["tools"]
            tools = (Tool(x["name"], x["description"] or "", x["input_schema"]) for x in listed)
            if found := tuple(tools):
                return found
            cause = "the list is empty"
        except (ToolError, LookupError, TypeError) as error:
            cause = printable(repr(error))
    raise InputError(f"{server.name} has no fields in its action, and lists no tools: {cause}.")


def _step_tool(action: Mapping[str, Any]) -> Tool:
    """Returns the tool whose arguments are an action. Titles would only cost tokens."""
    properties = {
        name: {key: value for key, value in described.items() if key != "title"}
        for name, described in action["properties"].items()
        if name != "metadata"
    }
    kept = {key: action[key] for key in ("required", "$defs") if key in action}
    description = action.get("description") or "Takes an action, and returns the next observation."
    return Tool(_STEP, description, {"type": "object", "properties": properties, **kept})


def _text_field(action: Mapping[str, Any]) -> str:
    """Returns the field that takes free text, if an action needs no other, or else ""."""
    needed = action.get("required") or action["properties"].keys() - {"metadata"}
    match [(name, action["properties"].get(name, {})) for name in needed]:
        case [(name, {"type": "string"} as described)] if "enum" not in described:
            return str(name)
    return ""


def _verify(least: float, task: Task, episode: Trajectory) -> Verdict:
    """Scores an episode by its return, which is a success from `least` up."""
    if _RETURN not in episode.notes:
        raise InputError("This method has an agent of its own, so it cannot use data.openenv.")
    total = float(episode.notes[_RETURN])
    return Verdict(total >= least, total, None)


@dataclass(frozen=True)
class OpenEnv:
    """Holds a server's environment.

    Attributes:
      is_mcp: its actions are calls of its tools.
      text_field: the field of an action that a message with no call fills, if there is one.
      seconds: the time limit of a step.
      characters: how much of a step's observation the model is shown.
    """

    server: OpenEnvServer
    instructions: str
    tools: tuple[Tool, ...]
    is_mcp: bool
    text_field: str
    seconds: float
    characters: int
    have_failed: set[str] = field(default_factory=set)  # The tools whose error has been logged.

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        """Opens a session, which takes none of the server's until the agent starts it."""
        async with contextlib.AsyncExitStack() as cleanup:
            yield _Session(self, cleanup)


class _Session:
    """Holds one episode's connection, its return so far, and whether it is done."""

    connection: Connection

    def __init__(self, environment: OpenEnv, cleanup: contextlib.AsyncExitStack) -> None:
        self.instructions, self.tools = environment.instructions, environment.tools
        self.environment, self._cleanup = environment, cleanup
        self.total, self.is_done = 0.0, False

    async def start(self, task: Task) -> Task:
        """Resets the environment, and returns the task with the first observation in its prompt."""
        session = self.environment.server.session(_reset_arguments(task))
        self.connection, first = await self._cleanup.enter_async_context(session)
        if task.id.startswith(_UNPROMPTED):
            return replace(task, prompt=_shown(first) or _shown(first, metadata=True) or "Begin.")
        if task.messages:
            told = [Message("user", text) for text in [_shown(first)] if text]
            return replace(task, messages=(*task.messages, *told))
        return replace(task, prompt=f"{task.prompt}\n\n{_shown(first)}".strip())

    async def call(self, call: ToolCall) -> Message:
        limits = self.environment.seconds, self.environment.characters
        return await bounded_result(call, self._step(call), *limits)

    async def _step(self, call: ToolCall) -> str:
        if self.is_done or self.connection.lost:
            raise ToolError("the episode is over")
        if call.name not in (names := [tool.name for tool in self.tools]):
            raise no_such_tool(names)
        if (action := json_object(call.arguments or "{}")) is None:
            raise ToolError("the arguments are not a JSON object")
        if self.environment.is_mcp:
            action = {"type": "call_tool", "tool_name": call.name, "arguments": action}
        try:
            outcome = await self.connection.ask("step", action)
        except Refused as refused:
            if refused.details.get("code") != "VALIDATION_ERROR":
                log_first_error(self.environment.have_failed, call, refused)
            raise
        self.total, self.is_done = self.total + (outcome.reward or 0), outcome.done
        if not self.environment.is_mcp:
            # Fields that happen to be empty are no reason to show the metadata.
            return _shown(outcome, metadata=outcome.observation.keys() <= {"metadata"})
        if error := outcome.observation.get("error"):
            error = error if isinstance(error, dict) else {"message": error}
            if error.get("error_type") != "invalid_args":
                log_first_error(self.environment.have_failed, call, error.get("message"))
            raise ToolError(error.get("message"))
        return _tool_text(outcome)


def _shown(outcome: Outcome, metadata: bool = False) -> str:
    """Returns an observation's fields that are not empty: a lone text as it is, or else as JSON.

    The metadata may hold what the model is meant to find out, so it is shown only on request.
    """
    fields = dict(outcome.observation)
    about = fields.pop("metadata", None) or outcome.metadata or {}
    found = about if metadata else fields
    found = {name: value for name, value in found.items() if value not in (None, "", [], {})}
    match list(found.values()):
        case []:
            return ""
        case [str(text)]:
            return replace_surrogates(text)
    return replace_surrogates(as_json(found))


def _tool_text(outcome: Outcome) -> str:
    """Returns the result of an MCP environment's tool as text."""
    match outcome.observation:
        case {"result": {"content": [_, *_] as blocks}} if all(isinstance(x, dict) for x in blocks):
            return "\n".join(str(x.get("text", f"[left out: {x.get('type')}]")) for x in blocks)
        case {"result": {"content": [], "data": result}} | {"result": result}:
            return result if isinstance(result, str) else as_json(result)
    return _shown(outcome)


@dataclass(frozen=True)
class OpenEnvAgent:
    """The tool loop, which runs calls one after another and stops when the environment is done."""

    model: LanguageModel
    max_turns: int

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Trajectory:
        """Runs an episode, and stores its return in the note `return`."""
        assert isinstance(session, _Session)
        messages = opening(await session.start(task), session)

        async def respond(reply: Message) -> list[Message]:
            said = await _act(session, reply)
            if not (session.is_done or session.connection.lost):
                return said
            messages.extend(said)
            return []

        loop = ToolLoop(self.model, self.max_turns)
        status: Status = await loop.converse(task, messages, session.tools, options, respond)
        notes = {_RETURN: repr(session.total)}
        if session.connection.lost:
            status, notes["error"] = "failed", f"The episode ended as {session.connection.lost}."
        elif status == "answered" and not session.is_done and session.total <= 0:
            status = "gave_up"  # Or else, where steps cost something, not to try would pay best.
        answer = _last_text(messages) if status == "answered" else ""
        return Trajectory(
            (Conversation(tuple(messages), session.tools),), answer, status, {}, notes
        )


async def _act(session: _Session, reply: Message) -> list[Message]:
    """Takes the actions in a reply, and returns what the environment said."""
    if reply.tool_calls or not (name := session.environment.text_field):
        return [await session.call(call) for call in reply.tool_calls]
    result = await session.call(ToolCall("", _STEP, json.dumps({name: reply.content})))
    return [replace(result, role="user")]


def _last_text(messages: Sequence[Message]) -> str:
    return next(message.content for message in reversed(messages) if message.role == "assistant")
