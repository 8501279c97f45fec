"""Keeps a tokenizer's control tokens apart from text that merely spells them.

In *markup*, `<|im_end|>` is the control token. `escape` turns text into markup by breaking each
such spelling with a mark, which `encode` removes again, so that no text can forge a turn.
"""

import functools
import itertools
import re
from collections.abc import Sequence

import tokenizers

_MARK = "\ufdd0"  # A Unicode noncharacter. Templates pass it through `trim` and `tojson`.
_MARKED = re.compile(f"{_MARK}(.)", re.DOTALL)


class Markup:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self._spellings = {i: token.content for i, token in added.items() if len(token.content) > 1}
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
        self._encode_text = functools.lru_cache(maxsize=4096)(self._encode_uncached)

    def escape(self, text: str) -> str:
        return self._first_character.sub(rf"\1{_MARK}", text.replace(_MARK, 2 * _MARK))

    def unescape(self, markup: str) -> str:
        return _MARKED.sub(r"\1", markup)

    def encode(self, markup: str) -> tuple[int, ...]:
        ids: list[int] = []
        for piece in self._control.split(markup):
            ids += (self.controls[piece],) if piece in self.controls else self._encode_text(piece)
        return tuple(ids)

    def decode(self, ids: Sequence[int]) -> str:
        pieces: list[str] = []
        for is_control, run in itertools.groupby(map(int, ids), self._spellings.__contains__):
            if is_control:
                pieces += (self._spellings[i] for i in run)
            else:
                pieces.append(self.escape(self._tokenizer.decode(list(run), False)))
        return "".join(pieces)

    def _encode_uncached(self, markup: str) -> tuple[int, ...]:
        # A lone surrogate, as badly decoded mail can hold, would make the tokenizer raise.
        text = self.unescape(markup).encode(errors="replace").decode()
        return tuple(self._plain.encode(text, add_special_tokens=False).ids)
