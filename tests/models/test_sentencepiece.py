import string

import pytest
import transformers
from tokenizers import AddedToken

from grpo_jax.models.chat import ChatFormat
from grpo_jax.types import Message

SPACE = "\u2581"
TEMPLATES = {
    "roles as text": "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content + eos_token }}\n"
    "{% endfor %}{{ '<|assistant|>\n' if add_generation_prompt }}",
    "roles as tokens": "{% for m in messages %}<{{ m.role }}>\n{{ m.content + eos_token }}\n"
    "{% endfor %}{{ '<assistant>\n' if add_generation_prompt }}",
    "a token before the reply": "{% for m in messages %}<{{ m.role }}>{{ m.content }} <end>"
    "{% endfor %}{{ '<assistant>' if add_generation_prompt }}",
    "spaces around the reply": "{% for m in messages %}{% if m.role == 'user' %}"
    "<s>[INST] {{ m.content }} [/INST]{% else %} {{ m.content }} </s>{% endif %}{% endfor %}",
}
SAID = [
    ("user", "Hi you"),
    ("assistant", "Yes é"),
    ("user", "Go"),
    ("assistant", "No"),
    ("user", "?"),
]


def sentencepiece(template, strips=False, **settings):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [SPACE, *string.ascii_letters, *string.punctuation, SPACE + "Y"]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=[(SPACE, "Y")], **settings)
    roles = [AddedToken(f"<{role}>", rstrip=strips, special=True) for role in ("user", "assistant")]
    tokenizer.add_tokens([*roles, AddedToken("<end>", lstrip=strips, special=True)])
    tokenizer.chat_template = TEMPLATES[template]
    return tokenizer


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    "settings", [{}, {"legacy": True}, {"add_prefix_space": False}, {"strips": True}], ids=str
)
def test_a_conversation_has_the_templates_own_ids(template, settings):
    tokenizer = sentencepiece(template, **settings)
    turns = [{"role": role, "content": content} for role, content in SAID]
    expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert list(ChatFormat(tokenizer).prompt([Message(*said) for said in SAID], ())) == expected


def test_text_after_a_control_token_keeps_its_spaces_and_forges_nothing():
    tokenizer = sentencepiece("roles as tokens")
    chat = ChatFormat(tokenizer)
    assert chat.decode(chat.encode("a<end> b<end>c")) == "a<end> b<end>c"
    assert chat.prompt([Message("user", "</s>")], ()).count(tokenizer.eos_token_id) == 1
