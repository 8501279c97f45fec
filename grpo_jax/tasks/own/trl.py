"""Writes the arguments of a reward function that was written for TRL's `GRPOTrainer`.

Such a function takes keyword arguments with one item for each completion, and returns a list. TRL
calls it on a whole batch. Here it gets the attempts at one task: a group, or in a test just one.

    prompts           each row's text, or its list of messages
    completions       for a text prompt, the reply's text; for a conversation, the new messages
    completion_ids    the ids that the policy sampled
    any column        that column of the row, under its own name and any that `data.columns` gave it
    trainer_state     has `global_step`, which is 0 in a test, and `max_steps`
    log_metric        reports a number beside the reward
    log_extra         does nothing, since every trajectory is kept anyway
"""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from grpo_jax.clients.openai_wire import write_message
from grpo_jax.data.records import Respelled, field_names
from grpo_jax.records import parse_json
from grpo_jax.tasks.own.rows import Row
from grpo_jax.types import Message, Task, Trajectory

MARKS = ("prompts", "completions", "completion_ids")  # Parameters that only TRL's rewards have.
_EXTRAS = ("trainer_state", "log_metric", "log_extra")


class TrlBatches:
    """Turns the attempts at one of the `rows` into the arguments that TRL would pass."""

    def __init__(self, rows: Sequence[Row], max_steps: int) -> None:
        # Not by id, since a stream of queries gives its tasks new ones.
        self._rows = {_content(row.task): row.columns for row in rows}
        found = dict.fromkeys(name for row in rows for name in row.columns)
        self.columns = [name for name in found if name not in ("prompt", "completion", *MARKS)]
        self._spellings = [name.written for name in self.columns if isinstance(name, Respelled)]
        self._max_steps = max_steps

    def has(self, name: str) -> bool:
        """Returns whether `arguments` has a value for a parameter of this name."""
        return name in (*MARKS, *_EXTRAS) or _as_field(name) in self.columns

    def arguments(
        self,
        task: Task,
        attempts: Sequence[Trajectory],
        named: Collection[str],
        log_metric: Callable[[str, float], None],
    ) -> dict[str, Any]:
        """Returns all the keyword arguments. Columns also get the spellings in `named`."""
        row = self._rows.get(_content(task), {})
        asked = (name for name in named if _as_field(name) in self.columns)
        names = [*map(str, self.columns), *self._spellings, *asked]
        once = {name: row.get(_as_field(name)) for name in names}
        once["prompts"] = _as_messages(task.messages) if task.messages else task.prompt
        sampled = [[turn.tokens for turn in a.turns if turn.tokens] for a in attempts]
        step = max((tokens.policy_version for own in sampled for tokens in own), default=0)
        return {name: [copy.deepcopy(x) for _ in attempts] for name, x in once.items()} | {
            "completions": [_completion(task, attempt) for attempt in attempts],
            "completion_ids": list(map(_ids, attempts)),
            "trainer_state": SimpleNamespace(
                global_step=step,
                max_steps=self._max_steps,
                epoch=step / max(self._max_steps, 1),  # The whole run counts as one epoch.
                num_train_epochs=1,
                log_history=[],
                is_local_process_zero=True,
                is_world_process_zero=True,
            ),
            "log_metric": log_metric,
            "log_extra": lambda *_, **__: None,
        }


def _content(task: Task) -> str:
    return repr((task.prompt, task.messages, task.context, task.reference))


def _as_field(name: str) -> str:
    return field_names([name], {})[0]


def _ids(attempt: Trajectory) -> list[int]:
    """Returns the sampled ids. A remote model gives none, so each of its tokens is a 0."""
    return [
        id
        for turn in attempt.turns
        for id in (turn.tokens.ids if turn.tokens else [0] * turn.usage.completion_tokens)
    ]


def _completion(task: Task, attempt: Trajectory) -> str | list[dict[str, Any]]:
    """Returns what came after the prompt. It always has a turn, and its last has the answer."""
    messages = attempt.messages
    turns = [i for i, m in enumerate(messages) if m.role == "assistant" and not m.given]
    new = [m for m in messages[turns[0] :] if m.role != "system" and not m.given] if turns else []
    last = messages[turns[-1]] if turns else None
    if last is None or (attempt.status == "answered" and last.content != attempt.answer):
        new.append(last := Message("assistant", attempt.answer))  # An agent may write its own.
    return _as_messages(new) if task.messages else _text(last)


def _text(message: Message) -> str:
    """Returns a message's text as it was sampled, with its thinking, or a tool's whole result."""
    if not message.reasoning:
        return message.whole or message.content
    is_open = message.truncated and not message.content
    return f"<think>\n{message.reasoning}" + ("" if is_open else f"\n</think>\n\n{message.content}")


def _as_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Returns messages as transformers has them: arguments are objects, and results are named."""
    written, tools = [], dict[str, str]()
    for message in messages:
        fields = write_message(replace(message, content=_text(message)))
        fields["content"] = fields["content"] or ""
        for call in fields.get("tool_calls", ()):
            function = call["function"]
            tools[call["id"]] = function["name"]
            function["arguments"] = parse_json(function["arguments"], function["arguments"])
        if message.role == "tool":
            fields["name"] = tools.get(message.tool_call_id, "")
        written.append(fields)
    return written
