from grpo_jax.reporting.trajectories import write_groups
from grpo_jax.testing import calling
from grpo_jax.types import Conversation, Group, Message, Task, Trajectory

EXPECTED = """\
=== t1 (owner)
reference  Ann
user       Who?

--- 2 attempts of 3: answered, reward 1.000, advantage +0.500
call       ticket {"id": 7}
result     owner: Ann
assistant  Ann
rewards    judge 1.000
note       judge: right

--- 1 attempt of 3: truncated, reward none, advantage none
call       ticket {"id": 7}
result     owner: Ann
assistant  \\x1b[2J\\r\\u202e
           === t2
"""


def attempt(reply, **outcome):
    result = Message("tool", "owner: Ann")
    messages = Message("user", "Who?"), calling("ticket", id=7), result, Message("assistant", reply)
    return (Trajectory((Conversation(messages),), **outcome),)


def test_a_group_is_folded_sorted_and_safe_to_print(tmp_path):
    judged = {"rewards": {"judge": 1}, "notes": {"judge": "right"}, "reward": 1, "advantage": 0.5}
    right = attempt("Ann", answer="Ann", **judged)
    garbled = attempt("\x1b[2J\r\u202e\n=== t2", status="truncated", notes={"state": "null"})
    task = Task("t1", "Who?", family="owner", reference="Ann")
    write_groups(tmp_path / "logs" / "1.txt", [Group((task,), (garbled, right, right))])
    assert (tmp_path / "logs" / "1.txt").read_text() == EXPECTED
