"""Builds a tokenizer with one id for each byte, for tiny models that need no download."""

from collections.abc import Sequence
from typing import Any

import tokenizers
import transformers

from grpo_jax.models.chat import ChatFormat

_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_SPECIAL_TOKENS = ("<|end|>", "<|system|>", "<|user|>", "<|assistant|>")


def byte_tokenizer(
    template: str = _TEMPLATE, special_tokens: Sequence[str] = _SPECIAL_TOKENS
) -> Any:
    """Returns a transformers tokenizer: 256 bytes, then the special tokens, starting with eos."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {symbol: i for i, symbol in enumerate(sorted(byte_level.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(special_tokens))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special_tokens[0], chat_template=template
    )


def byte_chat_format() -> ChatFormat:
    """Returns the chat format of the byte tokenizer, with the compact call syntax."""
    return ChatFormat(byte_tokenizer(), "compact")
