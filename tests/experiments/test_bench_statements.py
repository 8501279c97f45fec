import sys
from collections import Counter

import pytest

from grpo_jax.experiments.benchmarks.proxy import latency, processes, statements, traffic
from grpo_jax.memory.store import Store
from grpo_jax.runs.config import from_fields
from grpo_jax.types import Entry, InputError


def message(kind, body=b""):
    return kind + (4 + len(body)).to_bytes(4) + body


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_statements_are_counted_however_the_bytes_arrive(size):
    startup, query = message(b"", b"\0\3\0\0user\0me\0\0"), message(b"Q", b"SELECT 'E'\0")
    pipeline = 2 * (message(b"B", b"EEEEQQQQ") + message(b"E", b"\0" * 5)) + message(b"S")
    data, counts = startup + query + pipeline, Counter()
    connection = statements.Connection(counts)
    for start in range(0, len(data), size):
        connection.sent(data[start : start + size])
    connection.received(b"answer")
    assert counts.pop("database_ns") > 0
    assert (counts.pop("bytes_sent"), counts.pop("bytes_received")) == (len(data), 6)
    assert counts == {"statements": 3, "round_trips": 2}


def test_traffic_for_a_kept_store_goes_on_after_its_queries():
    def queries(generator, n):
        return [e.conversations[0].messages[1].content for e in generator.successes(n)]

    assert queries(traffic.Traffic(skip=5), 5) == queries(traffic.Traffic(), 10)[5:]


def test_an_unknown_phase_is_refused():
    with pytest.raises(InputError, match="no phase 'lod'"):
        latency.measure(from_fields({}), 100, 1, phases=["lod"])


@pytest.mark.slow
def test_a_store_with_other_episodes_is_left_alone(tmp_path):
    store = Store(tmp_path, "hashing")
    store.add(Entry("mine", "note", "a query", {}, 1.0))
    version = processes.Version([sys.executable], tmp_path)
    with pytest.raises(InputError, match="other episodes"):
        version.fill(str(tmp_path), "hashing", traffic.Traffic().successes(3))
    assert store.counts() == {("mine", "note"): 1}
    store.close()
