"""Byte-level tokenizers whose templates have the habits of each family's real one."""

import json
from pathlib import Path

from grpo_jax.models.byte_tokenizer import byte_tokenizer

# Drops old thinking, merges tool results into one user turn, and writes an empty thought when
# thinking is off.
QWEN3_TEMPLATE = r"""
{%- if tools %}
  {{- '<|im_start|>system\nTools:' }}
  {%- for tool in tools %}{{ '\n' ~ tool.function | tojson }}{% endfor %}
  {{- '<|im_end|>\n' }}
{%- endif %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {{- '<|im_start|>user' if loop.previtem.role != 'tool' else '' }}
    {{- '\n<tool_response>\n' ~ m.content ~ '\n</tool_response>' }}
    {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' else '' }}
  {%- else %}
    {{- '<|im_start|>' ~ m.role ~ '\n' }}
    {%- if m.role == 'assistant' and loop.last %}
      {{- '<think>\n' ~ m.reasoning_content | default('') ~ '\n</think>\n\n' }}
    {%- endif %}
    {{- m.content.split('</think>')[-1] }}
    {%- for call in m.tool_calls | default([]) %}
      {{- '\n' if m.content or not loop.first else '' }}
      {{- '<tool_call>\n' ~ call.function | tojson ~ '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""

# Stamps the date, trims messages, quotes tool results, and refuses parallel calls.
LLAMA3_TEMPLATE = r"""
{%- macro header(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro %}
{{- bos_token ~ header('system') ~ date_string | default(strftime_now('%Y-%m-%d')) }}
{%- for tool in tools or [] %}{{ '\n' ~ tool.function | tojson }}{% endfor %}
{{- '<|eot_id|>' }}
{%- for m in messages %}
  {{- header('ipython' if m.role == 'tool' else m.role) }}
  {%- if m.tool_calls is defined %}
    {%- if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time.') }}{% endif %}
    {%- set call = m.tool_calls[0].function %}
    {{- {'name': call.name, 'parameters': call.arguments} | tojson }}
  {%- else %}
    {{- m.content | tojson if m.role == 'tool' else m.content | trim }}
  {%- endif %}
  {{- '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}"""

# Lists the tools before the last question, and insists on ids of nine characters.
MISTRAL_TEMPLATE = r"""
{%- set questions = messages | selectattr('role', 'eq', 'user') | list %}
{{- bos_token }}
{%- for m in messages %}
  {%- if m.role == 'user' and tools and m is sameas questions[-1] %}
    {{- '[AVAILABLE_TOOLS] ' ~ tools | tojson ~ '[/AVAILABLE_TOOLS]' }}
  {%- endif %}
  {%- if m.role in ['system', 'user'] %}
    {{- '[INST] ' ~ m.content ~ '[/INST]' }}
  {%- elif m.role == 'tool' %}
    {%- if m.tool_call_id | length != 9 %}{{ raise_exception('A bad id.') }}{% endif %}
    {{- '[TOOL_RESULTS] ' ~ m.tool_call_id ~ ' ' ~ m.content ~ '[/TOOL_RESULTS]' }}
  {%- elif m.tool_calls is defined %}
    {%- set call = m.tool_calls[0] %}
    {{- '[TOOL_CALLS] ' ~ [dict(call.function, id=call.id)] | tojson ~ '</s>' }}
  {%- else %}
    {{- ' ' ~ m.content ~ '</s>' }}
  {%- endif %}
{%- endfor %}"""


def mistral_tokenizer(template=MISTRAL_TEMPLATE):
    paired = ["INST", "AVAILABLE_TOOLS", "TOOL_RESULTS"]
    tags = [f"[{slash}{tag}]" for tag in paired for slash in ("", "/")]
    tokenizer = byte_tokenizer(
        template, ["</s>", "<s>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", *tags]
    )
    tokenizer.bos_token = "<s>"
    return tokenizer


def qwen3_tokenizer(template=QWEN3_TEMPLATE):
    tokenizer = byte_tokenizer(template, ["<|im_end|>", "<|im_start|>", "<|endoftext|>"])
    tags = ["think", "tool_call", "tool_response"]  # Added, but not special, as in the real one.
    tokenizer.add_tokens([f"<{slash}{tag}>" for tag in tags for slash in ("", "/")])
    return tokenizer


def llama3_tokenizer(template=LLAMA3_TEMPLATE):
    names = "eot_id eom_id begin_of_text end_of_text start_header_id end_header_id python_tag"
    tokenizer = byte_tokenizer(template, [f"<|{name}|>" for name in names.split()])
    tokenizer.bos_token = "<|begin_of_text|>"
    return tokenizer


FAMILIES = {
    "qwen3": (qwen3_tokenizer, ["<|im_end|>", "<|endoftext|>"]),
    "llama3": (llama3_tokenizer, ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]),
    "mistral": (mistral_tokenizer, ["</s>"]),
    "plain": (byte_tokenizer, ["<|end|>"]),
}


def write_tokenizer(folder, family):
    """Writes the tokenizer's files and generation_config.json."""
    build, stop_tokens = FAMILIES[family]
    tokenizer = build()
    tokenizer.save_pretrained(folder)
    config = {"eos_token_id": tokenizer.convert_tokens_to_ids(stop_tokens)}
    (Path(folder) / "generation_config.json").write_text(json.dumps(config))
