"""Runs a task file's `user(row, messages)`, which plays the user in a conversation.

`remote_user` makes such a function from a remote model.
"""

import inspect
import json
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from grpo_jax import seeds
from grpo_jax.clients.openai_wire import write_message
from grpo_jax.types import InputError, Message, Options, Task

Row = dict[str, Any]
User = Callable[[Row, list[dict[str, Any]]], Any]

_END = "[END]"
_ROLE = (
    "You play a user who is talking to an assistant. Write only the user's next message, and keep "
    f"it short. If the user has nothing more to ask or to answer, write only {_END}\n\n"
)

_log = logging.getLogger(__name__)


def row_of(task: Task) -> Row:
    """Returns the fields of a task's row other than its question, `reference` and `split`."""
    return {name: json.loads(value) for name, value in task.context.items()}


def whole_row(task: Task) -> Row:
    """Returns a task's row with its `prompt` or `messages`, but without its reference.

    A column `messages` beside a prompt is left out, since it often ends with the answer.
    """
    row = {name: value for name, value in row_of(task).items() if name != "messages"}
    if task.messages:
        return row | {"messages": list(map(write_message, task.messages))}
    return row | {"prompt": task.prompt}


def find_user(source: str, names: Mapping[str, Any], listed: Sequence[Any]) -> User | None:
    """Returns the task file's `user`, unless that is one of its `listed` tools or rewards."""
    user = names.get("user")
    if not callable(user) or inspect.isclass(user) or any(user is other for other in listed):
        return None
    try:
        inspect.signature(user).bind({}, [])
    except (TypeError, ValueError):
        _log.warning("%s: user is not called, since it does not take (row, messages).", source)
        return None
    return user


async def next_message(
    user: User,
    task: Task,
    messages: Sequence[Message],
    in_thread: Callable[[Callable[[], Any]], Awaitable[Any]],
    on_loop: Callable[[Any], Awaitable[Any]],
) -> str | None:
    """Returns the user's reply to the conversation, or None if the user has finished.

    A failure stops the run, since it says nothing of the policy.

    Args:
      in_thread: calls a function that may block.
      on_loop: awaits a coroutine of the user's.
    """
    where = f"Your user, for task {task.id},"
    try:
        said = await in_thread(lambda: user(whole_row(task), list(map(write_message, messages))))
        said = await on_loop(said) if inspect.isawaitable(said) else said
    except Exception as error:
        _log.error("%s raised an exception.", where, exc_info=error)
        raise InputError(f"{where} raised {error!r}.") from None
    if isinstance(said, Mapping) and said.get("role", "user") == "user":
        said = said.get("content", said)
    if said is not None and not isinstance(said, str):
        raise InputError(f"{where} gave {said!r}. Return the message's text, or None to end.")
    return said if said and said.strip() else None


def remote_user(
    instructions: Callable[[Row], str],
    model: str,
    base_url: str,
    api_key_env: str = "",
    *,
    temperature: float = 0.0,
    max_tokens: int = 1024,
) -> User:
    """Returns a `user` that an OpenAI-compatible model plays.

    The model sees what was said, but not the agent's system prompt, calls or results.

    Args:
      instructions: returns, for a row, who the user is and what they want.
      api_key_env: the variable that holds the key, as for a judge.
      temperature: at 0, attempts that say the same get the same reply, so they compare fairly.
    """
    from grpo_jax.clients.openai_chat import OpenAIChat  # Few task files need the SDK.

    client = OpenAIChat(model, base_url, api_key_env)

    async def user(row: Row, messages: list[dict[str, Any]]) -> str | None:
        # A transcript in one message suits every server, whoever spoke first.
        said = [
            {"from": message["role"], "text": message["content"]}
            for message in messages
            if message["role"] in ("user", "assistant") and not message.get("tool_calls")
        ]
        so_far = f"The conversation so far:\n{json.dumps(said, ensure_ascii=False, indent=1)}"
        request = [Message("system", _ROLE + instructions(row)), Message("user", so_far)]
        options = Options(max_tokens, temperature, seeds.derive(so_far))
        reply = await client.complete(request, (), options)
        if reply.truncated and not reply.content.strip():
            raise InputError(f"{model} wrote no message. Raise max_tokens from {max_tokens}.")
        return None if _END in reply.content else reply.content

    return user
