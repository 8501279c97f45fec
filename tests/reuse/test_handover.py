"""The forms in which a history with our turns is sent. tests/providers runs them end to end."""

import copy
import json

import pytest

from grpo_jax.reuse.handover import Attempts, Providers, new_call_id
from grpo_jax.types import Message

USER = {"role": "user", "content": "Do we have bolts?"}


def step(id, result="count: 0"):
    call = {"id": id, "type": "function", "function": {"name": "stock", "arguments": "{}"}}
    turn = {"role": "assistant", "content": None, "tool_calls": [call]}
    return [turn, {"role": "tool", "tool_call_id": id, "content": result}]


def send(provider, items, refuse, history="messages"):
    """Returns each form that was sent. `refuse` gives the text of a 400, or None."""
    fields, sent = {history: items}, []
    before, attempts = copy.deepcopy(fields), Attempts(provider, fields, history)
    while True:
        sent.append((attempts.changed or fields)[history])
        error = refuse(sent[-1])
        if not attempts.try_again(400 if error else None, error or ""):
            assert fields == before
            return sent


def unless(holds, error):
    return lambda items: None if all(holds(m) for m in items if m.get("tool_calls")) else error


@pytest.fixture
def provider():
    return Providers().of("tenant", "model")


@pytest.mark.parametrize(
    "refuse",
    [
        unless(lambda m: m.get("reasoning_content"), "Missing `reasoning_content` field"),
        unless(lambda m: "extra_content" in m["tool_calls"][0], "It lacks a thought_signature."),
        unless(lambda m: m["tool_calls"][0]["id"].startswith("call_"), "Invalid tool call id"),
    ],
    ids=["reasoning", "signature", "id"],
)
def test_what_a_refusal_names_is_mended_and_remembered(provider, refuse):
    messages = [USER, *step(new_call_id())]
    _, (_, turn, result) = send(provider, messages, refuse)
    assert turn["tool_calls"][0]["id"] == result["tool_call_id"] and provider.takes_calls
    assert len(send(provider, messages, refuse)) == 1


def test_a_placeholder_is_served_like_the_providers_own_field_until_it_is_refused(provider):
    provider.presume_from([Message("assistant", reasoning="Secret.")])
    turn, result = step(new_call_id())

    def served():
        return provider.with_placeholders({"choices": [{"message": turn}]})["choices"][0]["message"]

    assert served()["reasoning_content"] == "This turn came from memory."
    refuse = unless(lambda m: "reasoning_content" not in m, "reasoning_content is unsupported")
    assert send(provider, [USER, served(), result], refuse)[-1] == [USER, turn, result]
    assert served() == turn


def test_our_calls_become_text_and_memory_then_stays_out(provider):
    theirs = step("theirs", "count: 7")
    messages = [USER, *step(new_call_id()), *theirs, *step(new_call_id(), "count: 9")]
    refuse = unless(lambda m: m == theirs[0], "Bad request.")
    _, (asked, turn, result) = send(provider, messages, refuse)
    assert asked["content"].startswith(USER["content"]) and asked["content"].endswith("count: 0")
    assert turn == theirs[0] and "count: 7" in result["content"] and "count: 9" in result["content"]
    assert not provider.takes_calls and len(send(provider, messages, refuse)) == 1


def test_our_calls_in_a_responses_history_become_text(provider):
    call = {"type": "function_call", "call_id": new_call_id(), "name": "stock", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "count: 0"}
    asked = {"role": "user", "content": [{"type": "input_text", "text": "Bolts?"}]}
    _, (told,) = send(provider, [asked, call, result], lambda i: call in i and "No.", "input")
    assert told["content"][-1] == {"type": "input_text", "text": "count: 0"}


def test_our_answer_in_a_follow_up_becomes_text_only_if_it_is_refused(provider):
    provider.note_served(Message("assistant", "Plenty."))
    messages = [
        USER,
        {"role": "assistant", "content": "Plenty."},
        {"role": "user", "content": "Nuts?"},
    ]
    assert send(provider, messages, lambda _: None) == [messages]
    _, (told,) = send(provider, messages, lambda items: len(items) > 1 and "Unsigned turn.")
    assert all(text in json.dumps(told) for text in ("bolts", "Plenty.", "Nuts?"))


def test_other_refusals_are_passed_on_and_teach_nothing(provider):
    ours = [USER, *step(new_call_id())]
    assert len(send(provider, [USER, *step("theirs")], lambda _: "No.")) == 1
    assert len(send(provider, ours, lambda _: "The maximum context length is 8.")) == 1
    assert len(send(provider, ours, lambda _: "Unknown parameter.")) == 2
    assert not Attempts(provider, {"messages": ours}).try_again(429, "Too many tool calls.")
    assert provider.takes_calls and not provider.mends
