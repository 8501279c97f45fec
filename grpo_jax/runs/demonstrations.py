"""Turns the conversations at `warm_start.path` into demonstrations.

`load` chooses those that may be imitated: no failure, no other tenant's, and none that asks a
held-out task. `fitted` tokenizes them, and keeps of each what fits the model's context. That is
always its first turns, so that no turn is learnt without the messages that it drew on.
"""

import collections
import contextlib
import itertools
import logging
import random
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.clients.openai_wire import read_message, read_tool
from grpo_jax.data.conversations import LoggedConversation, read_conversations
from grpo_jax.data.splits import TrainedTasks, wording
from grpo_jax.models.chat import ChatFormat
from grpo_jax.records import file_sha256
from grpo_jax.reuse.episodes import SERVED
from grpo_jax.runs.distill_data import tenant_of
from grpo_jax.tasks.suite import Suite
from grpo_jax.types import Conversation, InputError, Message, Task, Tool, Trajectory

_ALL_TENANTS = "all"
_MAX_LISTED = 20
_IN_A_FOLDER = (".jsonl", ".jsonl.gz", ".parquet")  # A .json there is often about the data.
_MIN_QUOTED_WORDS = 4  # A shorter prompt may be part of another message by chance.
_SYSTEM_CHARS_PER_TOKEN = (2.0, 1.0, 0.25)  # Of the context: what a cut system prompt keeps.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Demonstrations:
    """Holds the conversations that may be imitated, and how many were left out for each reason."""

    conversations: Sequence[Conversation]
    left_out: Mapping[str, int]

    def tasks(self, suite: Suite) -> TrainedTasks:
        """Returns what they ask beside the suite's training tasks, so that no later test has it."""
        known, asked = {_plain(wording(task)) for task in suite.train}, []
        for messages in (conversation.messages for conversation in self.conversations):
            for place, message in enumerate(messages):
                if message.role == "user":
                    so_far = Task("", message.content, messages=messages[: place + 1])
                    asked += [Task("", message.content), so_far]
        return TrainedTasks.of(task for task in asked if _plain(wording(task)) not in known)


def digests(config: ConfigDict) -> dict[str, str]:
    """Returns the digest of each file at `warm_start.path` that exists, by its name."""
    files = _files(config.warm_start.path) if config.warm_start.path else []
    return {file.name: file_sha256(file).hex() for file in files if file.is_file()}


def _files(path: str) -> list[Path]:
    """Returns the file at `path`, or the logs in that folder."""
    if not Path(path).is_dir():
        return [Path(path)]
    return sorted(f for f in Path(path).glob("[!.]*") if f.name.lower().endswith(_IN_A_FOLDER))


def load(config: ConfigDict, suite: Suite) -> Demonstrations:
    """Returns the conversations at `warm_start.path` that this run may imitate."""
    settings = config.warm_start
    if not (files := _files(settings.path)):
        kinds = ", ".join(_IN_A_FOLDER)
        raise InputError(f"{settings.path} has no file that ends in {kinds}. Name the file itself.")
    logged = read_conversations(*files)
    tenant, held_out = _tenant(logged, settings.tenant), _HeldOut(config, suite)
    kept, left_out = [], collections.Counter[str]()
    for found in logged:
        conversation = _as_conversation(found)
        reasons = {
            "are another tenant's": tenant and found.entry and tenant_of(found.entry) != tenant,
            "were served by memory, and never rated": found.entry and found.entry.kind == SERVED,
            f"were rated below warm_start.min_reward={settings.min_reward:g}": (
                found.reward is not None and found.reward < settings.min_reward
            ),
            "have no turn of text or calls to imitate": not _turns(conversation.messages),
            "ask a held-out task": held_out.is_asked_in(conversation),
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), ""):
            left_out[reason] += 1
        else:
            kept.append(conversation)
    if not kept:
        raise InputError(f"Nothing in {settings.path} can be imitated: {_listed(left_out)}.")
    if 0 < (limit := settings.demonstrations) < len(kept):
        left_out[f"are beyond warm_start.demonstrations={limit}"] = len(kept) - limit
        kept = random.Random(seeds.derive(config.seed, "warm start")).sample(kept, limit)
    return Demonstrations(tuple(kept), left_out)


def _tenant(logged: Sequence[LoggedConversation], chosen: str) -> str:
    """Returns the tenant to learn from, or "" for all. Refuses to mix them unless it is told to."""
    names = sorted({tenant_of(found.entry) for found in logged if found.entry})
    if chosen == _ALL_TENANTS or (not chosen and len(names) <= 1):
        return ""
    if chosen not in names:
        raise InputError(
            f"A model may repeat one tenant's data to another, and warm_start.path has {len(names)}"
            f" ({', '.join(names[:_MAX_LISTED])}). Set warm_start.tenant to one of them, or to "
            f"{_ALL_TENANTS} if each may see the others' data."
        )
    return chosen


def _as_conversation(logged: LoggedConversation) -> Conversation:
    """Returns a conversation up to its first image or sound. Turns not to learn are `given`."""
    messages, tools = list[Message](), list[Tool]()
    with contextlib.suppress(ValueError):
        for fields in logged.messages:
            message = read_message(fields)
            is_empty = not (message.content.strip() or message.tool_calls)
            is_unasked = all(earlier.role != "user" for earlier in messages)  # Such as a greeting.
            is_skipped = is_empty or is_unasked or fields.get("weight") == 0
            messages.append(replace(message, given=message.role == "assistant" and is_skipped))
    for fields in logged.tools:
        with contextlib.suppress(ValueError):  # One that the provider runs itself.
            tools.append(read_tool(fields))
    return Conversation(tuple(messages), tuple(tools))


def _turns(messages: Sequence[Message]) -> list[int]:
    """Returns the places of the messages to imitate."""
    return [i for i, m in enumerate(messages) if m.role == "assistant" and not m.given]


def _listed(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{count} {reason}" for reason, count in counts.items())


def _plain(text: str) -> str:
    """Returns a text's words and signs with a space around each, without case or punctuation."""
    text = unicodedata.normalize("NFKC", text).casefold()
    words = re.findall(r"[-+*/^=<>]|\w+", text) or text.split()
    return f" {' '.join(words)} "


class _HeldOut:
    """Tells whether a conversation asks one of the tasks that a run must not train on.

    It does if it has each of the task's user messages, alone or inside a longer one, as an agent's
    template would put it. Where a training task has the same ones, the system messages decide.
    """

    def __init__(self, config: ConfigDict, suite: Suite) -> None:
        queries = config.reuse.queries
        stream = suite.stream(queries, config.data.seed) if queries else ()
        trained = {self._texts(task, "user") for task in suite.train}
        self._held_out = set[tuple[str, ...]]()
        for task in (*suite.validation, *suite.test, *suite.spare, *stream):
            asked = self._texts(task, "user")
            self._held_out.add(asked + self._texts(task, "system") * (asked in trained))
        self._trained = {text for asked in trained for text in asked}

    def is_asked_in(self, conversation: Conversation) -> bool:
        said = {_plain(m.content) for m in conversation.messages if m.role in ("user", "system")}
        # A training task is itself, even if a shorter held-out one is part of it.
        others = "\n".join(said - self._trained)

        def is_there(text: str) -> bool:
            return text in said or (text.count(" ") > _MIN_QUOTED_WORDS and text in others)

        return any(all(map(is_there, asked)) for asked in self._held_out)

    @staticmethod
    def _texts(task: Task, role: str) -> tuple[str, ...]:
        messages = task.messages or [Message("user", task.prompt)]
        return tuple(_plain(message.content) for message in messages if message.role == role)


async def fitted(config: ConfigDict, suite: Suite, chat: ChatFormat) -> list[Trajectory]:
    """Returns what fits the context of each demonstration, tokenized, and logs what does not."""
    found, context, path = load(config, suite), config.model.context, config.warm_start.path
    _log.info("Read the conversations in %s.", ", ".join(file.name for file in _files(path)))
    if found.left_out:
        _log.warning("%s: left out some conversations: %s.", path, _listed(found.left_out))
    instructions, tools = "", tuple[Tool, ...]()
    if config.data.name == "own":  # Other suites may give each task tools of its own.
        async with suite.environment.open(suite.train[0].blind()) as session:
            instructions, tools = session.instructions, session.tools
    shown, changes = [], collections.Counter[str]()
    for conversation in found.conversations:
        conversation = _completed(conversation, instructions, tools)
        try:
            kept, how = _fit(chat, conversation, context)
        except InputError as refusal:
            kept, how = None, f"are left out ({str(refusal).rstrip('.')})"
        if kept:
            shown.append(Trajectory((kept,), advantage=1.0))
            if len(_turns(kept.messages)) < len(_turns(conversation.messages)):
                changes["lose their later turns"] += 1
        changes.update([how] if how else [])
    fix = f"Raise model.context from {context} to learn from more."
    if not shown:
        raise InputError(f"No turn in {path} can be imitated: {_listed(changes)}. {fix}")
    turns = [turn for episode in shown for turn in episode.turns]
    total = sum(len(_turns(conversation.messages)) for conversation in found.conversations)
    used = f"Imitating {len(turns)} of {total} turns, in {len(found.conversations)} conversations"
    if changes:
        _log.warning("%s. Of the conversations, %s. %s", used, _listed(changes), fix)
    else:
        _log.info("%s.", used)
    tokens = (episode.turns[-1].tokens for episode in shown)
    _log.info(
        "An epoch reads up to %d tokens. For fewer, set warm_start.demonstrations below %d.",
        sum(len(last.prompt) + len(last.ids) for last in tokens if last),
        len(shown),
    )
    return shown


def _completed(said: Conversation, instructions: str, tools: Sequence[Tool]) -> Conversation:
    """Gives a conversation the task's system prompt and tools, if it could be of that task.

    One that calls other tools without listing them gets tools that have only their names.
    """
    messages, offered = said.messages, said.tools
    used = {tool.name for tool in offered} or _called(messages)
    is_ours = used <= {tool.name for tool in tools}
    if not offered:
        bare = (Tool(name, "", {"type": "object", "properties": {}}) for name in sorted(used))
        offered = tuple(tools if is_ours else bare)
    system = instructions if is_ours else ""
    if messages[0].role == "assistant" or (system and messages[0].role != "system"):
        messages = (Message("system", system), *messages)
    return Conversation(messages, offered)


def _called(messages: Sequence[Message]) -> set[str]:
    return {call.name for message in messages for call in message.tool_calls}


def _fit(chat: ChatFormat, said: Conversation, context: int) -> tuple[Conversation | None, str]:
    """Returns a conversation's first turns that fit, tokenized, and what else it gave up.

    If the prompt leaves no room for the first call, it gives up the tools that those turns do not
    call, and then the end of the system prompt. Of equals, it takes the one that is least changed.
    """
    needed = next((i for i in _turns(said.messages) if said.messages[i].tool_calls), 0)
    best: tuple[Conversation | None, str] = None, "are left out, since not one turn fits"
    for how, candidates in _shortenings(said, context):
        for candidate in candidates:
            kept = _first_turns(chat, candidate, context)
            if kept and len(kept.messages) > (len(best[0].messages) if best[0] else 0):
                best = kept, how
            if not kept or len(kept.messages) < len(candidate.messages):
                break
        if best[0] and len(best[0].messages) > needed:
            break
    return best


def _shortenings(said: Conversation, context: int) -> Iterator[tuple[str, Iterator[Conversation]]]:
    """Yields ever shorter prompts, each with the ever longer starts of the conversation to try."""
    turns, (first, *rest) = _turns(said.messages), said.messages

    def with_called_tools(messages: tuple[Message, ...]) -> Iterator[Conversation]:
        # The first call's tool is there from the start, so that a prompt never lacks tools.
        calling = next((i for i, message in enumerate(messages) if message.tool_calls), 0)
        for names, ends in itertools.groupby(
            turns, lambda end: _called(messages[: max(end, calling) + 1])
        ):
            tools = tuple(tool for tool in said.tools if tool.name in names)
            yield Conversation(messages[: max(ends) + 1], tools)

    yield "", (replace(said, messages=said.messages[: end + 1]) for end in (turns[0], turns[-1]))
    yield "list only the tools that they call", with_called_tools(said.messages)
    for share in _SYSTEM_CHARS_PER_TOKEN:
        if first.role == "system" and len(first.content) > (limit := int(share * context)):
            cut = replace(first, content=first.content[:limit].rsplit(" ", 1)[0])
            how = "list only the tools that they call, and lose the end of their system prompt"
            yield how, with_called_tools((cut, *rest))


def _first_turns(chat: ChatFormat, said: Conversation, context: int) -> Conversation | None:
    """Returns a conversation up to its last turn that fits, tokenized, or None if none does."""
    messages = chat.tokenize(said).messages
    fitting = [
        i
        for i in _turns(messages)
        if (tokens := messages[i].tokens) and len(tokens.prompt) + len(tokens.ids) <= context
    ]
    return replace(said, messages=messages[: fitting[-1] + 1]) if fitting else None
