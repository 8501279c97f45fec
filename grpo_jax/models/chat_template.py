"""Renders a tokenizer's chat template, and tokenizes the result so that no text can forge a turn.

What a template writes around a message is found by rendering small examples.
"""

import datetime
import functools
import importlib.resources
import itertools
import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

import jinja2
import tokenizers

from grpo_jax.models.call_syntax import CallSyntax, CallText, ChatTurn, to_json
from grpo_jax.text import replace_surrogates
from grpo_jax.types import InputError, Tool

# Some templates would stamp today's date, and a run resumed tomorrow would see other tokens.
_DATE = datetime.datetime(2024, 7, 26)
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_CALL_ID = "probe0000"  # Mistral's templates refuse an id that is not nine letters or digits.
_REPLY = "ReplyOfTheModel7f3a"
_EXCHANGE = (ChatTurn("user", "?"), ChatTurn("assistant", _REPLY))
_MARK = "\ufdd0"  # A Unicode noncharacter. Templates pass it through `trim` and `tojson`.
_MARKED = re.compile(f"{_MARK}(.)", re.DOTALL)


class ChatTemplate:
    """Renders the parts of a conversation that lie around the model's own messages."""

    def __init__(self, tokenizer: Any, syntax: CallSyntax) -> None:
        self._tokenizer = tokenizer
        self._syntax = syntax
        self._render_once = functools.lru_cache(maxsize=1024)(self._render)
        self._shows_last = functools.cache(self._probe)

    def opening(self, turns: Sequence[ChatTurn], tools: Sequence[Tool], thinking: bool) -> str:
        """Returns the text up to where the model writes its first message."""
        turns, tools = self._syntax.frame(turns, tools)
        specs = to_json([_spec(tool) for tool in tools])
        return self._render_once(self._rearranged(turns), specs, thinking)

    def bridge(self, turns: Sequence[ChatTurn], tools: Sequence[Tool], thinking: bool) -> str:
        """Returns the text from the end of one assistant message, over `turns`, to the next.

        The template sees a stand-in for the history, so it has nothing to rewrite or refuse.
        """
        return self.opening([*_EXCHANGE, *turns], tools, thinking).partition(_REPLY)[2]

    def reply_padding(self) -> tuple[str, str]:
        """Returns the white space that the template puts before and after a reply."""
        cue = self.opening(_EXCHANGE[:1], (), False)
        before, _, after = self.opening([*_EXCHANGE, _EXCHANGE[0]], (), False).partition(_REPLY)
        lead = before.removeprefix(cue)
        return lead if lead.isspace() else "", after.removesuffix(after.lstrip())

    def _rearranged(self, turns: Sequence[ChatTurn]) -> tuple[ChatTurn, ...]:
        """Returns the same text in an order of roles that the template neither refuses nor drops.

        Frameworks send any order. Gemma's and Mistral's templates want the roles to alternate, and
        SmolLM3's leaves out each system message but the first.
        """
        kept: list[ChatTurn] = []
        for turn in turns:
            last = kept[-1].role if kept else ""
            is_late_system = turn.role == "system" and last not in ("", "system")
            if is_late_system and not self._shows_last("user", "assistant", "system"):
                turn = turn._replace(role="user")
            is_repeat = turn.role == last and last in ("system", "user")
            if is_repeat and not self._shows_last(last, last):
                turn = turn._replace(content=f"{kept.pop().content}\n\n{turn.content}")
            kept.append(turn)
        if [turn.role for turn in kept] == ["system"] and not self._shows_last("system"):
            kept.append(ChatTurn("user", ""))
        return tuple(kept)

    def _probe(self, *roles: str) -> bool:
        """Returns whether the template takes turns in these roles, and shows the last."""
        turns = (*(ChatTurn(role, "?") for role in roles[:-1]), ChatTurn(roles[-1], _REPLY))
        try:
            return _REPLY in self._render(turns, "[]", False)
        except InputError:
            return False

    def _render(self, turns: tuple[ChatTurn, ...], tools: str, thinking: bool) -> str:
        specs = json.loads(tools) or None
        template = self._tokenizer.get_chat_template(tools=specs)
        try:
            return self._tokenizer.apply_chat_template(
                list(map(_as_message, turns)),
                tools=specs,
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=thinking,
                date_string=_DATE.strftime("%d %b %Y"),
                chat_template=_NOW.sub(lambda now: to_json(_DATE.strftime(now[2])), template),
            )
        except jinja2.TemplateError as refusal:
            raise InputError(f"The chat template refuses this conversation: {refusal}") from None


def supports_syntax(tokenizer: Any, syntax: CallSyntax) -> bool:
    """Returns whether the template lists tools, and writes a call just as `syntax` does.

    SmolLM3's writes no calls. It counts if it shows the model how `syntax` starts one.
    """
    tool = Tool("probe", "DescriptionOfTheTool", {"type": "object", "properties": {}})
    function = {"name": tool.name, "arguments": {"ArgumentOfTheCall": 1}}
    call = {"type": "function", "function": function, "id": _CALL_ID}
    messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    try:
        text = tokenizer.apply_chat_template(messages, tools=[_spec(tool)], tokenize=False)
    except (jinja2.TemplateError, TypeError):
        return False
    written = syntax.write(
        "", [CallText(tool.name, to_json(function["arguments"]), _CALL_ID)], [tool]
    )
    if "ArgumentOfTheCall" not in text and written.startswith("<tool_call>"):
        written = written.partition(f'"{tool.name}"')[0]
    return tool.description in text and written in text


def with_compact_tools(template: str) -> str:
    """Returns `template` extended to write tools and calls in the compact syntax, for export."""
    rewrite = importlib.resources.files(__package__) / "compact_syntax.jinja"
    return rewrite.read_text("utf-8").strip() + template


def _as_message(turn: ChatTurn) -> dict[str, str]:
    return {"role": turn.role, "content": turn.content} | (
        {"tool_call_id": turn.tool_call_id} if turn.tool_call_id else {}
    )


def _spec(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


class Markup:
    """Keeps a tokenizer's control tokens apart from text that merely spells them.

    In markup, `<|im_end|>` is the control token. `escape` turns text into markup by breaking each
    such spelling with a mark, which `encode` removes again.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        # Gemma adds runs of white space as tokens. They are text, which may well spell them.
        spaces = [
            token
            for i, token in added.items()
            if not token.content.strip(" \t\n▁") and tokenizer.model.token_to_id(token.content) == i
        ]
        self._spellings = {
            i: token.content
            for i, token in added.items()
            if len(token.content) > 1 and token not in spaces
        }
        self.controls = {spelling: i for i, spelling in self._spellings.items()}
        longest_first = sorted(self.controls, key=len, reverse=True)
        control = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._control = re.compile(f"({control})")
        self._first_character = re.compile(f"(?={control})(.)", re.DOTALL)
        self._tokenizer = tokenizer
        # The same vocabulary, without the step that looks for control tokens.
        self._plain = tokenizers.Tokenizer(tokenizer.model)
        self._plain.normalizer = tokenizer.normalizer
        self._plain.pre_tokenizer = tokenizer.pre_tokenizer
        self._plain.add_tokens(spaces)
        # SentencePiece adds a space at the start of the input only. To encode a later piece, we
        # put this token before it and drop its id. It is random, so that no text holds it.
        self._stand_in = uuid.uuid4().hex
        self._plain.add_special_tokens([self._stand_in])
        self._strips_left = {token.content for token in added.values() if token.lstrip}
        self._strips_right = {token.content for token in added.values() if token.rstrip}
        self._encode_text = functools.lru_cache(maxsize=4096)(self._encode_uncached)

    def escape(self, text: str) -> str:
        """Returns the markup of plain text, which holds no control token."""
        return self._first_character.sub(rf"\1{_MARK}", text.replace(_MARK, 2 * _MARK))

    def unescape(self, markup: str) -> str:
        """Returns the plain text of markup, which undoes `escape`."""
        return _MARKED.sub(r"\1", markup)

    def encode(self, markup: str, is_start: bool = True) -> tuple[int, ...]:
        """Returns the ids of markup that starts the input, or else follows a control token."""
        pieces = self._control.split(markup)  # Text and control tokens alternate.
        ids: list[int] = []
        for i, piece in enumerate(pieces):
            if i % 2:
                ids.append(self.controls[piece])
                continue
            if i > 0 and pieces[i - 1] in self._strips_right:
                piece = piece.lstrip()
            if i + 1 < len(pieces) and pieces[i + 1] in self._strips_left:
                piece = piece.rstrip()
            ids += self._encode_text(piece, is_start and i == 0)
        return tuple(ids)

    def encode_after(self, before: str, markup: str) -> tuple[int, ...]:
        """Returns the ids that `markup` adds to those of `before`.

        If a token would span the two, `markup` is encoded apart, since the earlier ids are fixed.
        """
        start, whole = self.encode(before), self.encode(before + markup)
        is_extended = whole[: len(start)] == start
        return whole[len(start) :] if is_extended else self.encode(markup, is_start=False)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the markup of `ids`."""
        pieces: list[str] = []
        for is_control, run in itertools.groupby(map(int, ids), self._spellings.__contains__):
            if is_control:
                pieces += (self._spellings[i] for i in run)
            else:  # With the control token before it, or SentencePiece would drop a first space.
                before = [self.controls[spelling] for spelling in pieces[-1:]]
                text = self._tokenizer.decode([*before, *run], False)
                pieces.append(self.escape(text.removeprefix(self._tokenizer.decode(before, False))))
        return "".join(pieces)

    def _encode_uncached(self, markup: str, is_start: bool) -> tuple[int, ...]:
        text = replace_surrogates(self.unescape(markup))
        text = text if is_start else self._stand_in + text
        ids = self._plain.encode(text, add_special_tokens=False).ids
        return tuple(ids if is_start else ids[1:])
