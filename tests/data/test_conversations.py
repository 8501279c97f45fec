"""One conversation, logged in each of the ways that people log it, is read as the same one."""

import csv
import gzip
import io
import json

import pytest

from grpo_jax.data.conversations import read_conversations
from grpo_jax.types import InputError

SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}}
FUNCTION = {"name": "order", "description": "Gets an order.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLED = {"name": "order", "arguments": '{"id": "7"}'}
CALL = {"id": "c1", "type": "function", "function": CALLED}
CHAT = SYSTEM, ASKED, LOOKED, RESULT, ANSWER, THANKS, BYE = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where is order 7, José?"},
    {"role": "assistant", "content": "Looking.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": '{"at": "Oslo"}'},
    {"role": "assistant", "content": "In Oslo."},
    {"role": "user", "content": "Thanks."},
    {"role": "assistant", "content": "Bye."},
]
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
TEXT = {"type": "text", "text": "Looking."}
USE = {"type": "tool_use", "id": "c1", "name": "order", "input": {"id": "7"}}
USED = {"type": "tool_result", "tool_use_id": "c1", "content": RESULT["content"]}
CLAUDE = [
    ASKED,
    {"role": "assistant", "content": [THOUGHT, TEXT, USE]},
    {"role": "user", "content": [USED | {"cache_control": {"type": "ephemeral"}}]},
    *CHAT[4:],
]
CLAUDES = {
    "system": [{"type": "text", "text": "Be brief."}],
    "tools": [{"name": "order", "description": "Gets an order.", "input_schema": SCHEMA}],
}
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": ASKED["content"]}]},
    {"type": "reasoning", "summary": []},
    {"type": "message", "role": "assistant", "content": [TEXT | {"type": "output_text"}]},
    {"type": "function_call", "call_id": "c1"} | CALLED,
    {"type": "function_call_output", "call_id": "c1", "output": RESULT["content"]},
    *CHAT[4:],
]
WHOLE = {"messages": CHAT, "tools": TOOLS}
REQUESTS = [
    {"request": WHOLE | {"messages": CHAT[:n]}, "response": {"choices": [{"message": CHAT[n]}]}}
    for n in (2, 4, 6)
]
FAILED = REQUESTS[1] | {"response": {"error": {"message": "Busy."}}}
WITH_TOOLS = {
    "a conversation": [WHOLE],
    "Anthropic's": [CLAUDES | {"messages": CLAUDE}],
    "Responses": [
        {"instructions": "Be brief.", "input": ITEMS, "tools": [{"type": "function"} | FUNCTION]}
    ],
    "requests": REQUESTS,
    "requests, newest first": REQUESTS[::-1],
    "requests, one sent again": [REQUESTS[0], FAILED, FAILED, *REQUESTS[1:]],
    "Anthropic's requests": [
        {"body": json.dumps(CLAUDES | {"messages": CLAUDE[:n]}), "response": CLAUDE[n]}
        for n in (1, 3, 5)
    ],
    "a snapshot after each reply": [WHOLE | {"messages": CHAT[:n]} for n in (3, 5, 7)],
    "JSON in strings": [{name: json.dumps(value) for name, value in WHOLE.items()}],
    "in a wrapper": [{"conversations": [WHOLE]}],
}
WITHOUT_TOOLS = {
    "a list": [CHAT],
    "a list of lists": [[CHAT]],
    "a message to a line": CHAT,
    "events": [
        {"type": "summary", "summary": "An order"},
        *({"type": "event", "sessionId": "s", "message": m} for m in (SYSTEM, ASKED)),
        *(
            {"sessionId": "s", "message": {"role": "assistant", "content": [block]}}
            for block in (THOUGHT, TEXT, USE)
        ),
        *({"sessionId": "s", "message": message} for message in CLAUDE[2:]),
    ],
    "values as data": [
        [
            SYSTEM | {"role": "developer"},
            ASKED,
            LOOKED | {"tool_calls": [CALL | {"function": CALLED | {"arguments": {"id": "7"}}}]},
            RESULT | {"content": {"at": "Oslo"}},
            ANSWER | {"tool_calls": None, "function_call": None, "refusal": None},
            *CHAT[5:],
        ]
    ],
}


def lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


@pytest.fixture
def read(tmp_path):
    def read(content):
        content = lines(content) if isinstance(content, list) else content
        file = tmp_path / "log"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_conversations(file)

    return read


@pytest.mark.parametrize("form", [*WITH_TOOLS, *WITHOUT_TOOLS])
def test_each_form_gives_the_same_conversation(read, form):
    (found,) = read((WITH_TOOLS | WITHOUT_TOOLS)[form])
    assert (found.messages, found.tools) == (CHAT, TOOLS if form in WITH_TOOLS else [])


def test_each_way_of_saving_gives_the_same_conversations(read):
    text, table = lines([WHOLE, WHOLE]), io.StringIO()
    csv.writer(table).writerows([["Messages"], *2 * [[json.dumps(CHAT)]]])
    for content in (
        gzip.compress(text.encode()),
        text.replace("\n", "\r\n\r\n").encode("utf-16"),
        json.dumps([WHOLE, WHOLE], indent=2),
        table.getvalue(),
        lines([CHAT, CHAT]),
        lines(CHAT + CHAT),
    ):
        assert [found.messages for found in read(content)] == [CHAT, CHAT]


def test_interleaved_conversations_that_open_alike_stay_apart(read):
    other = [*CHAT[:5], THANKS | {"content": "And 8?"}, BYE]
    snapshots = [{"messages": said[:n]} for n in (3, 5, 7) for said in (CHAT, other)]
    assert [found.messages for found in read(snapshots)] == [CHAT, other]
    pairs = zip(CHAT, other, strict=True)
    singles = [m | {"conversation_id": id} for pair in pairs for id, m in enumerate(pair)]
    assert [found.messages for found in read(singles)] == [CHAT, other]
    for apart in ({"reward": 1}, {"user": "ann"}, {"session_id": 3}):
        assert len(read([{"messages": CHAT[:5]} | apart, {"messages": CHAT}])) == 2


def test_requests_join_though_the_agent_tidied_the_replies(read):
    tidied = [*CHAT[:2], LOOKED | {"content": ""}, RESULT, ANSWER | {"content": "In Oslo. "}]
    (found,) = read([*REQUESTS[:2], {"messages": [*tidied, *CHAT[5:]]}])
    assert len(found.messages) == len(CHAT)


def test_what_the_log_says_of_a_conversation_is_kept(read):
    thinking, serial = {"type": "enabled"}, {"type": "auto", "disable_parallel_tool_use": True}
    about = {"model": "m", "metadata": {"user_id": 5}, "reward": True, "temperature": 0}
    (found,) = read([WHOLE | about | {"thinking": thinking, "tool_choice": serial}])
    assert (found.model, found.user, found.reward) == ("m", "5", 1.0)
    assert found.settings == {"temperature": 0, "parallel_tool_calls": False, "thinking": thinking}


def test_calls_without_ids_get_their_results_in_order(read, caplog):
    twice = {"role": "assistant", "tool_calls": 2 * [{"function": CALLED}]}
    old = {"role": "assistant", "function_call": CALLED}
    result = {"role": "function", "content": [{"type": "parcel"}]}
    (found,) = read([[RESULT, ASKED, twice, result, result, old, result]])
    calls = [call["id"] for message in found.messages for call in message.get("tool_calls", ())]
    results = [message for message in found.messages if message["role"] == "tool"]
    assert [result["tool_call_id"] for result in results] == calls and len(set(calls)) == 3
    assert results[0]["content"] == '[{"type": "parcel"}]'
    assert "answers no call" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lines([WHOLE]) + lines([WHOLE])[:50], "line 2: not JSON"),
        ([WHOLE, {"prompt": "Hi"}], "line 2: expected `messages`.*'prompt'"),
        ([{"messages": [{"from": "human", "value": "Hi"}]}], "each have a role"),
        ([[ASKED | {"role": "robot"}]], "the role 'robot'"),
        ([[{"role": "assistant", "content": [{"type": "tool_use"}]}]], "It lacks 'id'"),
        ([WHOLE | {"reward": 5}], "the reward is 5, not a number from 0 to 1"),
        ([WHOLE | {"response": [{"choices": [{"delta": {}}]}]}], "not a whole reply"),
        (gzip.compress(lines([WHOLE]).encode())[:-9], "Cannot unpack"),
        ("[]", "no records"),
    ],
    ids=range(9),
)
def test_a_log_that_cannot_be_read_says_where_and_why(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)
