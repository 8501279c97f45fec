import itertools
from dataclasses import replace

import pytest

from grpo_jax.tasks.enron.scoring import MailReference, verify
from grpo_jax.testing import calling
from grpo_jax.types import Conversation, Message, Task, Trajectory

HIT = "[7] from: Ada Moss, date: 2001-05-01, subject: Gas"
MISS = [calling("search", words="oil"), Message("tool", "No mail found.")]
FIND = [calling("search", words="gas"), Message("tool", HIT)]
READ = [*FIND, calling("read", id=7), Message("tool", "[7] to: Ben Reed, text: Hi")]
OTHER = [calling("read", id=9), Message("tool", "[9] to: Cy Dunn, text: Hi")]


def task(field="to", answer="Ben Reed"):
    reference = MailReference(
        field=field,
        answer=answer,
        sources=["7", "8"],
        search={"words": "gas"},
        tools=["search", "read"],
        wording="seen",
    )
    return Task("t", "?", reference=reference)


def episode(messages, answer):
    return Trajectory((Conversation((*messages, Message("assistant", answer))),), answer)


@pytest.mark.parametrize(
    ("field", "expected", "answer", "success"),
    [
        ("to", "Ben Reed", "ben reed. [7]", True),
        ("to", "Ben Reed", "Ben Reed [8]", True),
        ("to", "Ben Reed", "Ben Reed", False),
        ("to", "Ben Reed", "Ben Reed [77]", False),
        ("to", "Ben Reed", "Ben Reed [7] [9]", False),
        ("to", "Ben Reed", "Ben [7]", False),
        ("to", "Ben Reed", "Ada Moss or Ben Reed [7]", False),
        ("from", "Ada Moss", HIT, False),
        ("date", "2001-05-01", "May 1, 2001 [7]", True),
        ("date", "2001-05-01", "May 2001 [7]", False),
        ("subject", "RE: Gas deal", "gas deal [7]", True),
        ("phone", "1-800-555-0101", "(800) 555 0101 [7]", True),
        ("amount", "$1,500.00", "1500 [7]", True),
        ("amount", "$1.50", "$150 [7]", False),
        ("time", "3:00 p.m", "3 PM [7]", True),
        ("time", "3:00 p.m", "3:00 am [7]", False),
    ],
)
def test_success_needs_the_answer_and_its_source(field, expected, answer, success):
    assert verify(task(field, expected), episode(READ, answer)).success is success


def test_rewards_rise_with_progress():
    ladder = [
        episode([], "I don't know"),  # Giving up unasked earns nothing.
        episode(MISS, "I don't know."),
        episode(FIND, "Ada Moss [7]"),  # With the mail in sight, trying beats giving up.
        episode(READ, "Ada Moss [7]"),
        episode(FIND + OTHER, "Cy Dunn [9]"),  # The right field, of the wrong mail.
        episode(READ, "Ben Reed"),
        episode(MISS + READ, "Ben Reed [7]"),
        episode(READ, "Ben Reed [7]"),
    ]
    rewards = [verify(task(), trajectory).reward for trajectory in ladder]
    assert all(low < high for low, high in itertools.pairwise(rewards))
    assert (rewards[0], rewards[-1]) == (0, 1)


def test_a_cut_or_empty_answer_earns_nothing():
    cut = replace(episode(READ, "Ben Reed [7]"), status="truncated")
    assert verify(task(), cut).reward == verify(task(), episode(READ, "[7]")).reward == 0


def test_no_field_but_the_asked_one_earns_more_than_any_other_text():
    answers = ("Hm", "7 [7]", "2001-05-01 [7]", "Ada Moss [7]")
    assert {verify(task(), episode(READ, answer)).reward for answer in answers} == {0.2}


def test_right_tools():
    verdicts = [verify(task(), episode(calls, "x [1]")) for calls in (READ, FIND, READ + FIND, [])]
    assert [verdict.right_tools for verdict in verdicts] == [True, False, False, False]
