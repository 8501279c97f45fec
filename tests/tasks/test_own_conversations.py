import asyncio
import csv
import json

import pytest

from grpo_jax import api
from grpo_jax.clients import openai_chat
from grpo_jax.data.splits import TrainedTasks
from grpo_jax.learning.packing import _paths
from grpo_jax.models.byte_tokenizer import byte_tokenizer
from grpo_jax.models.chat import ChatFormat
from grpo_jax.runs.warm_start import tokenized
from grpo_jax.tasks.own.users import remote_user, whole_row
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import Message, Options
from tests.tasks.test_own import suite_of

CALL = {"id": "a", "type": "function", "function": {"name": "ping", "arguments": "{}"}}
PING = """
SYSTEM_PROMPT = "Be brief."
def ping(): return "pong"
def one_call(calls, messages): return len(calls) == 1 and len(messages) == 9
TOOLS, REWARDS = [ping], [one_call]
"""


def said(*texts, system=""):
    roles = ("user", "assistant") * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return [{"role": "system", "content": system}] * bool(system) + messages


def history(n):
    first, *rest = said(f"Ping {n}.", "It is up.", "Again?")
    result = {"role": "tool", "tool_call_id": "a", "content": "pong"}
    system = {"role": "system", "content": "Speak English."}
    return [system, first, {"role": "assistant", "tool_calls": [CALL]}, result, *rest]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def run(suite, *turns, max_turns=4):
    replies = iter(turns)
    agent = suite.agent(ScriptedModel(lambda _: next(replies)), max_turns)
    return asyncio.run(Rollout(agent, suite.environment, Options()).episode(suite.test[0], None))


def splits_of(suite):
    return [suite.train, suite.validation, suite.test]


@pytest.mark.parametrize("field", ["messages", "prompt"])
def test_only_what_follows_the_history_is_the_policys(tmp_path, field):
    rows = [{field: history(n), "family": 7, "calls_needed": "1"} for n in range(12)]
    suite = suite_of(tmp_path, PING, lines(rows))
    task, episode = suite.test[0], run(suite, calling("ping"), "Still up.")
    assert (task.prompt, task.family, task.calls_needed) == ("Again?", "7", 1)
    assert episode.messages[0].content == "Be brief.\n\nSpeak English."
    assert [len(x) for x in (episode.turns, episode.tool_calls, episode.results)] == [2, 1, 1]
    assert suite.verify(task, episode).success

    chat = ChatFormat(byte_tokenizer())
    (path,) = _paths(tokenized(chat, episode))
    learnt = chat.decode([path.tokens[i] for i in path.sampled])
    assert "Still up." in learnt and "It is up." not in learnt and learnt.count("ping") == 1


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_a_table_may_hold_messages(tmp_path, write):
    with (tmp_path / "table").open("w", newline="") as file:
        csv.writer(file).writerows([["Messages"], *([write(history(n))] for n in range(12))])
    table = suite_of(tmp_path, PING, (tmp_path / "table").read_text())
    clean = suite_of(tmp_path, PING, lines({"messages": history(n)} for n in range(12)))
    assert splits_of(table) == splits_of(clean)


def test_messages_beside_a_prompt_stay_a_column_that_no_agent_gets(tmp_path):
    rows = [{"prompt": f"Say {n}.", "messages": said(f"Say {n}.", "Done")} for n in range(12)]
    task = suite_of(tmp_path, PING, lines(rows)).test[0]
    assert not task.messages and "messages" in task.context
    assert whole_row(task) == {"prompt": task.prompt}


@pytest.mark.parametrize("form", ['[{"role": "user", "content": "N"}] Rude?', '[{"content": "N"}]'])
def test_a_prompt_that_only_starts_like_a_conversation_is_text(tmp_path, form):
    prompts = [form.replace("N", str(n)) for n in range(12)]
    task = suite_of(tmp_path, PING, lines({"prompt": prompt} for prompt in prompts)).test[0]
    assert task.prompt in prompts and not task.messages


def test_copies_and_continuations_of_a_conversation_share_a_split(tmp_path):
    rows = [{"messages": said("Hi"), "topic": -1}]
    for n in range(20):
        start = ("Hi", "Hello.", f"Order {n}?")
        forms = [said(*start), said(*start, system="Be kind."), said(*start, "Sent.", "Thanks")]
        rows += [{"messages": form, "topic": n} for form in forms]
    found = splits_of(suite_of(tmp_path, PING, lines(rows)))
    topics = [{task.context["topic"] for task in split} for split in found]
    assert sum(map(len, topics)) == 21 and sum(map(len, found)) == 61
    assert TrainedTasks.of(found[0]).among([*found[2], *found[0]]).count(True) == len(found[0])


def test_rows_may_differ_only_in_their_system_message_or_their_user(tmp_path):
    rows = [{"messages": said("Sum it up.", system=f"Text {n}")} for n in range(24)]
    assert [len(x) for x in splits_of(suite_of(tmp_path, PING, lines(rows)))] == [16, 2, 6]
    rows = [{"prompt": "Hi", "wants": n} for n in range(24)]
    suite = suite_of(tmp_path, PING + "def user(row, messages): pass", lines(rows))
    assert [len(x) for x in splits_of(suite)] == [16, 2, 6]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (said("Hi", "Hello"), "ends with the assistant"),
        (said(system="Hi"), "no message from the user"),
        ([*history(0)[:3], *said("Well?")], "has no result"),
        (said([{"type": "image_url", "image_url": {"url": "a.png"}}]), "more than text"),
        (["Hi"], "each have a role"),
        ('[{"role": "user", "content": "Cut o', "not JSON"),
    ],
)
def test_a_conversation_that_cannot_go_on_is_named(tmp_path, messages, message):
    with pytest.raises(api.InputError, match=f"line 1: .*{message}"):
        suite_of(tmp_path, "", lines([{"messages": messages}]))


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_user_replies_to_each_answer_until_it_ends(tmp_path, kind):
    code = f"""
def ping(): return "pong"
TOOLS = [ping]
{kind} user(row, messages):
    assert "reference" not in row
    return None if messages[-1]["content"] == "Bye" else "Please: " + row["prompt"]
"""
    suite = suite_of(tmp_path, code)
    episode = run(suite, calling("ping"), "What?", "Bye")
    assert [m.role for m in episode.messages][2:] == ["tool", "assistant", "user", "assistant"]
    assert episode.messages[-2].content == f"Please: {suite.test[0].prompt}"
    assert (episode.status, episode.answer) == ("answered", "Bye")
    assert run(suite, "What?", "What?", max_turns=2).status == "out_of_turns"


@pytest.mark.parametrize(
    "code", ["def user(a: int, b: int): return 'x'\nTOOLS = [user]", "user = 'ann'", "user = len"]
)
def test_another_thing_called_user_does_not_talk(tmp_path, code):
    assert len(run(suite_of(tmp_path, code), "Hi").messages) == 2


@pytest.mark.parametrize(("body", "message"), [("1 / 0", "raised ZeroDiv"), ("3", "gave 3")])
def test_a_user_that_fails_stops_the_run(tmp_path, body, message):
    with pytest.raises(api.InputError, match=f"Your user, for task row/.*{message}"):
        run(suite_of(tmp_path, f"def user(row, messages): return {body}"), "Hi")


def test_a_remote_user_sees_only_what_was_said(monkeypatch):
    seen, replies = [], iter(["Order 7.", "Thanks. [END]"])

    def reply(messages):
        seen.append("".join(message.content for message in messages))
        return Message("assistant", next(replies))

    monkeypatch.setattr(openai_chat, "OpenAIChat", lambda *_: ScriptedModel(reply))
    user = remote_user(lambda row: row["wants"], "model", "http://127.0.0.1/v1")
    answers = [asyncio.run(user({"wants": "A refund."}, history(1)[:-1])) for _ in range(2)]
    assert answers == ["Order 7.", None]
    assert "A refund." in seen[0] and "It is up." in seen[0]
    assert "pong" not in seen[0] and "English" not in seen[0]
