import asyncio
import threading
from types import SimpleNamespace

import pytest

from grpo_jax.memory.embedders import load_embedder
from grpo_jax.memory.store import Store
from grpo_jax.reuse.requests import ChatRequest
from grpo_jax.serving import batches
from grpo_jax.types import Message


async def embed_all(store, queries, waiting=9, is_paused=False):
    embedder = batches.Batches(SimpleNamespace(waiting=waiting, is_paused=is_paused))
    requests = [ChatRequest((Message("user", query),), (), "model", {}) for query in queries]
    async with asyncio.timeout(30):
        await asyncio.gather(*(embedder.embed(store, request) for request in requests))
    assert not embedder._waiting


def test_queries_that_wait_are_embedded_together_and_once(tmp_path):
    def embed(texts):
        seen.append(list(texts))
        return load_embedder("hashing").embed(texts)

    seen, store = [], Store(tmp_path, SimpleNamespace(name="counting", embed=embed))
    asyncio.run(embed_all(store, ["a", "b", "long " * 100, "b", "c"]))
    for query in "abc":
        store.nearest("partition", "kind", query, 1)
    assert seen == [["a"], ["b", "c"]]
    store.forget(containing="anyone")
    store.nearest("partition", "kind", "a", 1)
    assert seen[2:] == [["a"]]


@pytest.mark.parametrize("state", [{"waiting": 0}, {"is_paused": True}])
def test_no_batch_begins_while_the_proxy_is_idle_or_its_database_is_down(state):
    seen = []
    asyncio.run(embed_all(SimpleNamespace(embed_ahead=seen.append), "abc", **state))
    assert not seen


def test_a_batch_that_fails_or_hangs_holds_no_request_up(monkeypatch):
    asyncio.run(embed_all(SimpleNamespace(embed_ahead=lambda _: 1 / 0), "abc"))
    monkeypatch.setattr(batches, "_MAX_SECONDS", 0.05)

    async def run():
        stuck = threading.Event()
        try:
            await embed_all(SimpleNamespace(embed_ahead=lambda _: stuck.wait(60)), "abc")
        finally:
            stuck.set()

    asyncio.run(run())
