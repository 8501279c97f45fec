"""A tokenizer's chat template, and what can be learned about it by rendering examples."""

import functools
import importlib.resources
import json
from collections.abc import Sequence
from typing import Any

import jinja2

from grpo_jax.models.call_syntax import Call, CallSyntax, Turn, to_json
from grpo_jax.types import InputError, Tool

# Llama 3.2 would stamp today's date, and a run resumed tomorrow would see other tokens.
_DATE = "26 Jul 2024"
_REPLY = "ReplyOfTheModel7f3a"
_EXCHANGE = (Turn("user", "?"), Turn("assistant", _REPLY))


class ChatTemplate:
    def __init__(self, tokenizer: Any, syntax: CallSyntax) -> None:
        self._tokenizer = tokenizer
        self._syntax = syntax
        self._render_once = functools.lru_cache(maxsize=1024)(self._render)

    def opening(self, turns: Sequence[Turn], tools: Sequence[Tool], thinking: bool) -> str:
        """The text up to where the model writes its first message."""
        turns, tools = self._syntax.frame(turns, tools)
        return self._render_once(tuple(turns), to_json([_spec(tool) for tool in tools]), thinking)

    def bridge(self, turns: Sequence[Turn], tools: Sequence[Tool], thinking: bool) -> str:
        """The text from the end of one assistant message, over `turns`, to the start of the next.

        The template sees a stand-in for the history, so it has nothing to rewrite or refuse.
        """
        return self.opening([*_EXCHANGE, *turns], tools, thinking).partition(_REPLY)[2]

    def reply_padding(self) -> tuple[str, str]:
        """Returns the white space that the template puts before and after a reply."""
        cue = self.opening(_EXCHANGE[:1], (), False)
        before, _, after = self.opening([*_EXCHANGE, _EXCHANGE[0]], (), False).partition(_REPLY)
        lead = before.removeprefix(cue)
        return lead if lead.isspace() else "", after.removesuffix(after.lstrip())

    def _render(self, turns: tuple[Turn, ...], tools: str, thinking: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                [turn._asdict() for turn in turns],
                tools=json.loads(tools) or None,
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=thinking,
                date_string=_DATE,
            )
        except jinja2.TemplateError as refusal:
            raise InputError(f"The chat template refuses this conversation: {refusal}") from None


def speaks(tokenizer: Any, syntax: CallSyntax) -> bool:
    """Whether the template lists tools, and writes a call just as `syntax` does."""
    tool = Tool("probe", "DescriptionOfTheTool", {"type": "object", "properties": {}})
    call = {"type": "function", "function": {"name": tool.name, "arguments": {"x": 1}}}
    messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    try:
        text = tokenizer.apply_chat_template(messages, tools=[_spec(tool)], tokenize=False)
    except (jinja2.TemplateError, TypeError):
        return False
    written = syntax.write("", [Call(tool.name, '{"x": 1}')], [tool])
    return tool.description in text and written in text


def with_compact_tools(template: str) -> str:
    """A template that also writes tools and calls, in the compact syntax, for use elsewhere."""
    rewrite = importlib.resources.files(__package__) / "compact_syntax.jinja"
    return rewrite.read_text("utf-8").strip() + template


def _spec(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}
