"""Trajectories as entries of a memory."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from grpo_jax.memory.records import digest
from grpo_jax.records import from_data, to_data
from grpo_jax.reuse.prompt_values import Fingerprint, PromptValues, without_seal
from grpo_jax.reuse.steps import Episode, read_episode, turn_key
from grpo_jax.types import Conversation, Entry, Memory, Message, Task, Tool, ToolCall, Trajectory

# MERGED: Passes every text of an episode through the user's function, before it is stored.

Redact = Callable[[str], str]


def guarded(redact: Redact) -> Redact:
    """If the function fails, nothing is stored, and its error does not carry the text to a log."""

    def run(text: str) -> str:
        try:
            result = redact(text)
        except Exception as error:
            raise RuntimeError(f"The redaction raised {type(error).__name__}.") from None
        if not isinstance(result, str):
            raise RuntimeError(f"The redaction returned {type(result).__name__}, not text.")
        return result

    return run


def redacted_trajectory(trajectory: Trajectory, redact: Redact) -> Trajectory:
    conversations = tuple(
        replace(
            conversation,
            messages=tuple(redacted_message(m, redact) for m in conversation.messages),
            tools=tuple(
                replace(
                    tool,
                    description=_text(tool.description, redact),
                    parameters=redacted_data(dict(tool.parameters), redact),
                )
                for tool in conversation.tools
            ),
        )
        for conversation in trajectory.conversations
    )
    return replace(trajectory, conversations=conversations, answer=_text(trajectory.answer, redact))


def redacted_message(message: Message, redact: Redact) -> Message:
    calls = (replace(call, arguments=_text(call.arguments, redact)) for call in message.tool_calls)
    return replace(
        message,
        content=_text(message.content, redact),
        reasoning=_text(message.reasoning, redact),
        tool_calls=tuple(calls),
    )


def redacted_data(data: Any, redact: Redact) -> Any:
    if isinstance(data, dict):
        return {key: redacted_data(value, redact) for key, value in data.items()}
    if isinstance(data, list):
        return [redacted_data(value, redact) for value in data]
    return _text(data, redact) if isinstance(data, str) else data


def _text(text: str, redact: Redact) -> str:
    plain = text
    # In JSON, an escape would hide "é", or the start of a line, from the function.
    if "\\" in text:
        with contextlib.suppress(ValueError, RecursionError):
            plain = json.dumps(redacted_data(data := json.loads(text), redact), ensure_ascii=False)
            if redact(plain) == json.dumps(data, ensure_ascii=False):
                return text
    return redact(plain) if plain else plain


# MERGED: Trajectories as entries of a memory.

# Kinds of entry, each searched by itself. An unrated episode whose last turn came from memory is
# "served": it is no evidence of anything until it is rated.
SUCCESS, FAILURE, UNRATED, SERVED = KINDS = ("success", "failure", "unrated", "served")
MAX_PER_QUERY = 32  # The newest that are read. Over changing data there may be thousands.
# A request's context has this key unless it states a temperature of 0. It splits no partition.
SAMPLED = "reuse.sampled"

Schemas = Mapping[str, str]  # A digest of each tool's description and parameters, by its name.


def partition_key(
    context: Mapping[str, str], prompt: PromptValues, tools: Sequence[Tool], model: str
) -> str:
    """Digests all that a reply may depend on, but the query, the prompt's values and schemas."""
    return digest([_scope(context), prompt.template, sorted(tool.name for tool in tools), model])


def _scope(context: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in context.items() if name != SAMPLED}


def schemas_of(tools: Sequence[Tool]) -> Schemas:
    return {tool.name: digest([tool.description, dict(tool.parameters)]) for tool in tools}


def to_entry(
    trajectory: Trajectory,
    context: Mapping[str, str],
    model: str,
    reward: float | None,
    redact: Redact | None = None,
) -> Entry:
    """Returns an episode as an entry.

    Under one system prompt an episode has one id, whoever wrote its turns and however it is rated.
    """
    conversations = tuple(map(_bare, trajectory.conversations))
    kept = Trajectory(conversations, trajectory.answer, trajectory.status)
    prompt, tools = PromptValues(conversations[0].messages), conversations[0].tools
    partition = partition_key(context, prompt, tools, model)
    payload: dict[str, Any] = {"context": _scope(context), "model": model}
    if prompt.spans:
        payload["prompt"] = to_data(prompt.fingerprint)
    if SAMPLED in context:
        payload["sampled"] = True
    pattern = reusable = prompt.hide(conversations[0].messages) or ()
    if redact:
        kept = redacted_trajectory(kept, redact)
        # The function sees each text whole, since a placeholder could hide a match from it.
        cleaned = kept.conversations[0].messages[-len(reusable) :]
        pattern = tuple(
            redacted_message(hidden, redact)
            if prompt.differs_by_values(hidden, clean, redact)
            else clean
            for hidden, clean in zip(reusable, cleaned, strict=False)
        )
        reusable = _shared_turns(reusable, pattern)
        payload |= {"context": redacted_data(_scope(context), redact), "schemas": schemas_of(tools)}
    opening, *others = kept.conversations
    if reusable != (spoken := tuple(m for m in opening.messages if m.role != "system")):
        payload["pattern"] = list(map(to_data, reusable))
    payload["trajectory"] = to_data(kept)
    actions = [turn.action for turn in trajectory.turns]
    payload["reused"] = [i for i, action in enumerate(actions) if action != "regenerate"]

    query = next((m.content for m in pattern or spoken if m.role == "user"), "")
    content = (Conversation(pattern or spoken, opening.tools), *others)
    said = to_data(Trajectory(content, status=kept.status))
    id = digest([partition, said, *prompt.fingerprint.values])
    kind = SERVED if len(actions) - 1 in payload["reused"] else UNRATED
    entry = Entry(partition, kind, query, payload, 0.0, id)
    return entry if reward is None else rated(entry, reward)


def rated(entry: Entry, reward: float) -> Entry:
    succeeded = reward >= 1 and entry.payload["trajectory"].get("status", "answered") == "answered"
    return replace(entry, kind=SUCCESS if succeeded else FAILURE, reward=float(reward))


def remember(
    memory: Memory, task: Task, trajectory: Trajectory, reward: float | None, model: str
) -> None:
    """Stores an episode. `reward` is absolute: 1 is a verified success, and only that is reused."""
    for part in by_conversation(trajectory):
        memory.add(to_entry(part, task.context, model, reward))


def by_conversation(trajectory: Trajectory) -> list[Trajectory]:
    """Reuse sees one conversation at a time, so each of a team's is an episode of its own."""
    lead, *others = trajectory.conversations
    parts = [Trajectory((lead,), trajectory.answer, trajectory.status)]
    for other in others:
        last = other.messages[-1]
        if last.role == "assistant" and not (last.tool_calls or last.truncated):
            parts.append(Trajectory((other,), last.content))
    return parts


def trajectory_of(entry: Entry) -> Trajectory:
    return from_data(Trajectory, entry.payload["trajectory"])


def check_entry(entry: Entry) -> None:
    """Raises `ValueError` if an entry of one of our kinds could not be read back."""
    if entry.kind in KINDS:
        if not {"trajectory", "context", "model"} <= entry.payload.keys():
            raise ValueError("the payload needs a trajectory, a context and a model")
        if not trajectory_of(entry).conversations:
            raise ValueError("the trajectory has no conversation")
        _ = Stored(entry).source
        if entry.kind == SUCCESS and entry.reward < 1:
            raise ValueError("a success needs a reward of 1")


@dataclass(frozen=True)
class Source:
    """How a stored episode came about, which decides whom it may be served to.

    Attributes:
      id: the entry's.
      prompt: the fingerprint of its system prompt.
      reused: the turns that memory wrote.
      sampled: its request is known not to have stated a temperature of 0.
      given_twice: the model wrote the same episode again.
    """

    id: str
    prompt: Fingerprint
    reused: frozenset[int]
    sampled: bool
    given_twice: bool


class Stored:
    """An entry, parsed. Its episodes are None unless it is one plain conversation that has ended.

    Attributes:
      literal: the episode as it is stored.
      episode: what may be reused of it, with placeholders for the system prompt's values.
      reused: the turns that memory wrote.
    """

    def __init__(self, entry: Entry) -> None:
        trajectory, payload = trajectory_of(entry), entry.payload
        opening, *others = trajectory.conversations
        is_plain = trajectory.status == "answered" and not others
        self.id, self.kind = entry.id, entry.kind
        self.episode = self.literal = _ended(opening.messages) if is_plain else None
        if is_plain and "pattern" in payload:
            pattern = [from_data(Message, data) for data in payload["pattern"]]
            is_format_1 = "prompt" not in payload
            self.episode = _ended(list(map(without_seal, pattern)) if is_format_1 else pattern)
        self.reused = frozenset(payload.get("reused", ()))
        self.schemas: Schemas = payload.get("schemas") or schemas_of(opening.tools)
        # An answer that needed no call may rest on any tool's description.
        called = {call.name for call in trajectory.tool_calls} or set(self.schemas)
        self._called = called & self.schemas.keys()
        self.is_redacted = "schemas" in payload
        self._messages, self._payload = opening.messages, payload

    @functools.cached_property
    def prompt(self) -> PromptValues:
        """The system prompt as it is stored, which may be redacted."""
        return PromptValues(self._messages)

    @functools.cached_property
    def source(self) -> Source:
        stored = self._payload.get("prompt")
        prompt = from_data(Fingerprint, stored) if stored else self.prompt.fingerprint
        flags = (bool(self._payload.get(name)) for name in ("sampled", "given_twice"))
        return Source(self.id, prompt, self.reused, *flags)

    def episode_under(self, schemas: Schemas) -> Episode | None:
        """None if a tool that it called has changed."""
        is_current = all(schemas.get(name) == self.schemas[name] for name in self._called)
        return self.episode if is_current else None


def _ended(messages: Sequence[Message]) -> Episode | None:
    episode = read_episode(messages)
    return episode if episode and episode.reply is not None else None


def _shared_turns(original: Sequence[Message], redacted: Sequence[Message]) -> tuple[Message, ...]:
    """Up to the last turn that neither holds redacted text nor followed any."""
    pairs = zip(original, redacted, strict=True)
    same = [message for message, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
    while same and same[-1].role != "assistant":
        same.pop()
    return tuple(same)


def without_detours(episodes: Mapping[str, Episode]) -> list[str]:
    """Of one query's successes, those that made no call that another did without."""
    made = {
        id: [call.key for turn in episode.turns if not isinstance(turn, str) for call in turn]
        for id, episode in episodes.items()
    }
    ends = {id: turn_key(episode.turns[-1]) for id, episode in episodes.items()}

    def is_detour(long: str, short: str) -> bool:
        is_shorter = ends[short] == ends[long] and 0 < len(made[short]) < len(made[long])
        return is_shorter and set(made[short]) <= set(made[long])

    return [id for id in episodes if not any(is_detour(id, other) for other in episodes)]


def _bare(conversation: Conversation) -> Conversation:
    """Without what differs between two runs of the same episode, so that it is stored once."""
    ids: dict[str, str] = {}
    messages = []
    for turn, message in enumerate(conversation.messages):
        ids |= {call.id: f"call_{turn}_{i}" for i, call in enumerate(message.tool_calls)}
        calls = tuple(_bare_call(call, ids[call.id]) for call in message.tool_calls)
        messages.append(
            Message(
                message.role,
                message.content,
                tool_calls=calls,
                reasoning=message.reasoning,
                truncated=message.truncated,
                tool_call_id=ids.get(message.tool_call_id, ""),
                is_error=message.is_error,
                parts=message.parts,
            )
        )
    return replace(conversation, messages=tuple(messages))


def _bare_call(call: ToolCall, id: str) -> ToolCall:
    try:
        return ToolCall(id, call.name, json.dumps(json.loads(call.arguments), ensure_ascii=False))
    except (ValueError, RecursionError):
        return replace(call, id=id)
