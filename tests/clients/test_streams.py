import json

import pytest

from grpo_jax.clients.openai_wire import read_reply
from grpo_jax.clients.streams import StreamedCompletion

A, B = '{"x": "a"}', '{"x": "b"}'


def piece(index, id, name, arguments):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def joined(*choices):
    stream = StreamedCompletion()
    for choice in choices:
        stream.add({"id": "c", "choices": [choice]})
    return read_reply(json.dumps(stream.body()), "call")


# Each is the calls f(A) and f(B), as (index, id, name, arguments) for each piece.
FORMS = {
    "interleaved": [(0, "1", "f", ""), (1, "2", "f", B[:4]), (0, "", "", A), (1, "", "", B[4:])],
    "index 0": [(0, "1", "f", ""), (0, "", "", A), (0, "2", "f", B[:4]), (0, "", "", B[4:])],
    "index 0, by id": [(0, "1", "f", ""), (0, "2", "f", ""), (0, "1", "", A), (0, "2", "", B)],
    "index 0, no ids": [(0, "", "f", A), (0, "", "f", B)],
    "index 0, one id": [(0, "1", "f", A), (0, "1", "f", B)],
    "index 0, opened by name": [(0, "", "f", ""), (0, "", "", A), (0, "", "f", ""), (0, "", "", B)],
    "index 0, one name": [
        (0, "1", "f", ""),
        (0, "", "", A),
        (0, "", "", B[:4]),
        (0, "", "", B[4:]),
    ],
    "no index": [(None, "1", "f", A[:4]), (None, None, None, A[4:]), (None, "2", "f", B)],
    "one id, two indices": [(0, "1", "f", A), (1, "1", "f", B)],
    "all repeated": [
        (0, "1", "f", A[:4]),
        (0, "1", "f", A[4:]),
        (0, "1", "f", ""),
        (1, "2", "f", B),
    ],
    "an id for each piece": [(0, "1", "f", A[:4]), (0, "8", "", A[4:]), (1, "2", "f", B)],
    "an index for each piece": [(0, "1", "f", A[:4]), (1, "", "", A[4:]), (2, "2", "f", B)],
    "opened with {}": [
        (0, "1", "f", "{}"),
        (0, "", "", A[:4]),
        (0, "", "", A[4:]),
        (1, "2", "f", B),
    ],
    "sent again whole": [
        (0, "1", "f", A[:4]),
        (0, "", "", A[4:]),
        (0, "1", "f", A),
        (1, "2", "f", B),
    ],
    "objects": [(0, "1", "f", json.loads(A)), (0, "2", "f", json.loads(B))],
}


@pytest.mark.parametrize("form", FORMS)
def test_parallel_calls_are_joined_in_every_form(form):
    deltas = [{"delta": {"tool_calls": [piece(*parts)]}} for parts in FORMS[form]]
    reply = joined(*deltas, {"finish_reason": "tool_calls"})
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("f", A), ("f", B)]


@pytest.mark.parametrize(
    ("ends", "is_whole"),
    [(["", "eos", None], True), (["error", "stop"], False), (["stop", "abort"], False)],
)
def test_a_stream_is_whole_only_if_no_finish_reason_is_broken(ends, is_whole):
    reply = joined({"delta": {"content": "Hi"}}, *({"finish_reason": end} for end in ends))
    assert (reply.content, reply.truncated) == ("Hi", not is_whole)
