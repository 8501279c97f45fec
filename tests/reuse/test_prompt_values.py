import json

import pytest

from grpo_jax.reuse.prompt_values import PromptValues, split_prompt
from grpo_jax.testing import calling
from grpo_jax.types import Message

FIRST = "Now: 2031-05-06T10:07:09Z. Customer ID: C-7001 (ann.lee@example.com). You cannot err."
LATER = "Now: 2031-05-06T10:55:00Z. Customer ID: C-8002 (bo@example.com). You cannot err."
NEXT_DAY = "Now: 2031-05-07T10:07:09Z. Customer ID: C-7001 (ann.lee@example.com). You cannot err."


@pytest.mark.parametrize(
    "value",
    [
        "2031-05-06T10:07:09.123+01:00",
        "Tuesday, May 6, 2031 at 10:07 AM",
        "Tue May  6 10:07:09 UTC 2031",
        "06/05/2031",
        "1935828429.25",
        "123e4567-e89b-12d3-a456-426614174000",
        "ann.lee@example.com",
        "cus_8f3a2b",
    ],
)
def test_times_and_ids_are_found(value):
    assert [span.text for span in split_prompt(f"Be kind.\nHere: {value}. Go.")[1]] == [value]


@pytest.mark.parametrize(
    "form",
    ["customer_id=%s", '{"user_id": "%s"}', "The customer id is %s.", "account #%s", "ID %s"],
)
def test_a_labelled_number_is_an_id(form):
    assert split_prompt(form % 1042)[0] == split_prompt(form % 77310)[0]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("Refund up to 100 euros.", "Refund up to 5000 euros."),
        ("Policy v1.", "Policy v2."),
        ("You are on PLAN-100.", "You are on TRIAL-100."),
        ("The id is required.", "The id is optional."),
        ("Role id: admin", "Role id: guest"),
        ("You help Ann.", "You help Bob."),
    ],
)
def test_any_other_difference_is_another_prompt(a, b):
    assert split_prompt(a)[0] != split_prompt(b)[0]


def carried(turn, to, result=None):
    steps = [calling("f"), Message("tool", result, tool_call_id="call_0")] if result else []
    turn = Message("assistant", turn) if isinstance(turn, str) else calling("f", **turn)
    messages = [Message("system", FIRST), Message("user", "Well?"), *steps, turn]
    shown = PromptValues([Message("system", to)]).show(PromptValues(messages).hide(messages)[-1])
    return shown and (shown.content or json.loads(shown.tool_calls[0].arguments))


def test_values_are_carried_over_in_the_form_that_the_model_gave_them():
    call = {"a": "c-7001", "b": 7001, "c": ["to:ann.lee@example.com"], "limit": 10}
    moved = {"a": "c-8002", "b": 8002, "c": ["to:bo@example.com"], "limit": 10}
    assert carried(call, LATER) == moved
    assert carried("C-7001 is gold.", LATER, '{"tier": "gold"}') == "C-8002 is gold."
    assert carried({"day": "2031-05-06"}, NEXT_DAY) == {"day": "2031-05-07"}


def test_a_query_cannot_ask_for_a_placeholder():
    messages = [Message("system", FIRST), Message("user", "Look up prompt_value_b_whole")]
    assert PromptValues(messages).hide(messages) is None


def test_a_value_that_the_fixed_text_also_has_is_not_carried_over():
    said = [Message("user", "Well?"), calling("refund", most=500)]
    first, other = (Message("system", f"Refund up to 500. Customer id: {id}") for id in (500, 981))
    assert PromptValues([first]).hide([first, *said]) == tuple(said)
    assert PromptValues([first]).fingerprint.setting != PromptValues([other]).fingerprint.setting
