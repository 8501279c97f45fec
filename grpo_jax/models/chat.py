"""Turns messages into token ids and back. A conversation's ids only ever grow at the end.

The next prompt is the last prompt, the ids sampled from it, and the template's text for the
messages since. That departs from the models' templates in five ways:

  - Qwen3's earlier thinking stays in the context, as does the empty thought that turns it off.
  - Llama 3's history may hold parallel calls.
  - Mistral's system prompt and tools stay at the first question, and do not move to the last.
  - Messages in an order that a template would refuse or drop are joined, or given to the user.
  - A template's date is fixed at 26 Jul 2024, so a task that needs today's must state it.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from grpo_jax import seeds
from grpo_jax.models.call_syntax import (
    CallSyntax,
    CallText,
    ChatTurn,
    CompactSyntax,
    LlamaSyntax,
    MistralSyntax,
    QwenSyntax,
    json_object,
    to_json,
)
from grpo_jax.models.chat_template import ChatTemplate, Markup, supports_syntax
from grpo_jax.models.hub import model_folder
from grpo_jax.types import Conversation, InputError, Message, Tokens, Tool, ToolCall

_NATIVE_SYNTAXES: list[tuple[str, CallSyntax]] = [
    ("qwen", QwenSyntax()),
    ("llama3", LlamaSyntax()),
    ("mistral", MistralSyntax()),
    ("mistral", MistralSyntax(space=" ")),
    ("mistral", MistralSyntax("[CALL_ID]{}[ARGS]")),
    ("mistral", MistralSyntax("[ARGS]")),
]
_THINK, _END_THINK = "<think>", "</think>"
_THINKING_END = f"\n{_END_THINK}\n\n"
_AWAIT_RESULT = "<|eom_id|>"  # Llama 3 may end a call with this, and not with its end of turn.


class ChatFormat:
    """Writes and reads conversations in one model's chat template and call syntax.

    Attributes:
      syntax: how calls are written: "qwen", "llama3", "mistral" or "compact".
      stop_ids: the ids that end an assistant message.
      thinking_end: the ids that close the thinking; empty if the model does not think.
    """

    def __init__(self, tokenizer: Any, syntax: str = "auto", stop_ids: Sequence[int] = ()) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"{tokenizer.name_or_path} has no chat template; use a chat model.")
        self.syntax, self._syntax = _choose_syntax(tokenizer, syntax)
        self.vocab_size = len(tokenizer)
        self._template = ChatTemplate(tokenizer, self._syntax)
        self._markup = Markup(tokenizer.backend_tokenizer)
        controls = self._markup.controls

        after_reply = self._template.bridge([ChatTurn("user", "?")], (), False).lstrip()
        self._end_of_turn = next(iter(self._markup.encode(after_reply)), -1)
        if self._end_of_turn not in controls.values():
            raise InputError(f"{tokenizer.name_or_path} has no token that ends a turn.")
        stops = [self._end_of_turn, tokenizer.eos_token_id, controls.get(_AWAIT_RESULT), *stop_ids]
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys(i for i in stops if i is not None))

        cues = {on: self._template.opening([ChatTurn("user", "?")], (), on) for on in (False, True)}
        thinks = {_THINK, _END_THINK} <= controls.keys() and _THINK in "".join(cues.values())
        self.thinking_end = self._markup.encode(_THINKING_END, is_start=False) if thinks else ()
        # Some templates write the opening tag themselves, so that it is never sampled.
        self._starts_thinking = {on: cue.rstrip().endswith(_THINK) for on, cue in cues.items()}
        self._cues, self._padding = cues, self._template.reply_padding()

    def encode(self, text: str) -> tuple[int, ...]:
        """Returns the ids of text that continues a prompt.

        It is for trusted text only: the spelling of a control token becomes that token.
        """
        return self._markup.encode(text, is_start=False)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`, with control tokens spelled out."""
        return self._markup.unescape(self._markup.decode(ids))

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Tool], thinking: bool = False
    ) -> tuple[int, ...]:
        """Returns the ids to sample the next assistant message from.

        Sampled ids are kept as they are and never tokenized again, so the learner sees what the
        sampler saw.
        """
        if not messages or messages[0].role == "assistant":
            raise InputError("A conversation must open with a system or user message.")
        tools = self._escape_tools(tools)
        last_sampled = max((i for i, m in enumerate(messages) if m.tokens), default=0)
        ids: tuple[int, ...] = ()
        turns: list[ChatTurn] = []
        call_ids: dict[str, str] = {}
        for message in messages[last_sampled:]:
            call_ids |= self._sampled_ids(message, tools)
            if message.tokens:
                ids = message.tokens.prompt + message.tokens.ids
            elif message.role == "assistant":
                ids = self._extend(ids, turns, tools, thinking)
                ids += self._write(message, tools, thinking)
                turns = []
            else:
                turn = ChatTurn(message.role, self._markup.escape(message.content))
                if message.role == "tool":
                    written = call_ids.get(message.tool_call_id, message.tool_call_id)
                    turn = turn._replace(tool_call_id=self._syntax.write_id(written))
                turns.append(turn)
        return self._extend(ids, turns, tools, thinking)

    def parse(self, ids: Sequence[int], tools: Sequence[Tool], thinking: bool = False) -> Message:
        """Reads any sampled ids as an assistant message.

        One that does not end in a stop token is `truncated`, and makes no calls. The text between
        `<think>` and `</think>` becomes its `reasoning`, and is never a call or an answer.
        """
        truncated = len(ids) == 0 or ids[-1] not in self.stop_ids
        text, reasoning = self._markup.decode(ids if truncated else ids[:-1]), ""
        if self.thinking_end and (self._starts_thinking[thinking] or _THINK in text):
            reasoning, _, text = text.replace(_THINK, "", 1).partition(_END_THINK)
        calls: list[CallText] = []
        if tools and not truncated:
            text, calls = self._syntax.read(text, tools)
        unescape = self._markup.unescape
        stem = f"call_{seeds.derive(*map(int, ids)) % 16**8:08x}"
        return Message(
            "assistant",
            unescape(text).strip(),
            tuple(
                ToolCall(f"{stem}_{i}", *map(unescape, call[:2])) for i, call in enumerate(calls)
            ),
            reasoning=unescape(reasoning).strip(),
            truncated=truncated,
        )

    def is_thinking(self, ids: Sequence[int]) -> bool:
        """Returns whether the ids sampled so far, with thinking on, end inside the thinking."""
        if not self.thinking_end:
            return False
        controls = self._markup.controls
        opened = self._starts_thinking[True] or controls[_THINK] in ids
        return opened and controls[_END_THINK] not in ids

    def tokenize(self, conversation: Conversation) -> Conversation:
        """Gives a demonstration's assistant messages the tokens that sampling them would have.

        Thinking is on if any message has reasoning.
        """
        thinking = any(message.reasoning for message in conversation.messages)
        messages: list[Message] = []
        for message in conversation.messages:
            if message.role == "assistant":
                prompt = self.prompt(messages, conversation.tools, thinking)
                ids = self._write(message, self._escape_tools(conversation.tools), thinking)
                message = replace(message, tokens=Tokens(prompt, ids, (0.0,) * len(ids)))
            messages.append(message)
        return replace(conversation, messages=tuple(messages))

    def _sampled_ids(self, message: Message, tools: Sequence[Tool]) -> dict[str, str]:
        """Returns the ids that the model wrote for its calls, by ours. Its results repeat them."""
        if not message.tokens or not message.tool_calls:
            return {}
        _, written = self._syntax.read(self._markup.decode(message.tokens.ids[:-1]), tools)
        return {ours.id: its.id for ours, its in zip(message.tool_calls, written, strict=False)}

    def _extend(
        self, ids: tuple[int, ...], turns: Sequence[ChatTurn], tools: Sequence[Tool], thinking: bool
    ) -> tuple[int, ...]:
        """Returns `ids`, followed by `turns` and the cue for the next assistant message."""
        if not ids:
            return self._markup.encode(self._template.opening(turns, tools, thinking))
        bridge = self._markup.encode(self._template.bridge(turns, tools, thinking).lstrip())
        return ids + (bridge[1:] if ids[-1] in self.stop_ids else bridge)

    def _write(self, message: Message, tools: Sequence[Tool], thinking: bool) -> tuple[int, ...]:
        """Returns the ids that sampling this assistant message would have produced."""
        escape = self._markup.escape
        calls = [
            CallText(escape(c.name), escape(_respaced(c.arguments)), self._syntax.write_id(c.id))
            for c in message.tool_calls
        ]
        text = self._syntax.write(escape(message.content), calls, tools)
        if self.thinking_end and self._starts_thinking[thinking]:
            text = escape(message.reasoning) + _THINKING_END + text
        elif self.thinking_end and thinking:
            text = f"{_THINK}\n{escape(message.reasoning)}{_THINKING_END}{text}"
        before, after = self._padding
        before = before if self._syntax.is_padded(text) else ""
        ending = "" if message.truncated else after + self._markup.decode([self._end_of_turn])
        return self._markup.encode_after(self._cues[thinking], before + text + ending)

    def _escape_tools(self, tools: Sequence[Tool]) -> list[Tool]:
        fields = [(tool.name, tool.description, dict(tool.parameters)) for tool in tools]
        return [Tool(*escaped) for escaped in json.loads(self._markup.escape(to_json(fields)))]


def load_chat_format(name_or_folder: str, syntax: str = "auto") -> ChatFormat:
    """Loads the format of a Hugging Face name or folder. "auto" prefers the model's own syntax."""
    folder = Path(name_or_folder)
    if not folder.is_dir():
        folder = model_folder(name_or_folder, weights=False)
    generation = folder / "generation_config.json"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        eos = json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else ()
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"Cannot load a tokenizer from {name_or_folder}: {reason}") from None
    return ChatFormat(tokenizer, syntax, [eos] if isinstance(eos, int) else eos or ())


def _choose_syntax(tokenizer: Any, wanted: str) -> tuple[str, CallSyntax]:
    found = {name: each for name, each in _NATIVE_SYNTAXES if supports_syntax(tokenizer, each)}
    found["compact"] = CompactSyntax()
    if wanted not in (choices := ["auto", *found]):
        raise InputError(f"This model has no call syntax {wanted!r}; choose from {choices}.")
    name = choices[1] if wanted == "auto" else wanted
    return name, found[name]


def _respaced(arguments: str) -> str:
    """Returns JSON as chat templates print it, with no escape that could hide a control token."""
    values = json_object(arguments)
    return arguments if values is None else to_json(values)
