import asyncio
import threading
from types import SimpleNamespace

from grpo_jax.memory.embedders import load_embedder
from grpo_jax.memory.store import Store
from grpo_jax.serving import batches


def embed_all(store, queries, waiting):
    async def run():
        embedder = batches.Batches(SimpleNamespace(waiting=waiting))
        await asyncio.gather(*(embedder.embed(store, query) for query in queries))
        return embedder

    return asyncio.run(run())


def test_queries_that_wait_are_embedded_together_and_once(tmp_path):
    def embed(texts):
        seen.append(list(texts))
        return load_embedder("hashing").embed(texts)

    seen, store = [], Store(tmp_path, SimpleNamespace(name="counting", embed=embed))
    embed_all(store, ["alone"], waiting=0)
    embed_all(store, ["a", "b", "b", "c"], waiting=9)
    for query in "abc":
        store.nearest("partition", "kind", query, 1)
    assert seen == [["a"], ["b", "c"]]
    store.forget(containing="anyone")
    store.nearest("partition", "kind", "a", 1)
    assert seen[2:] == [["a"]]


def test_a_batch_that_fails_or_hangs_holds_no_request_up(monkeypatch):
    failing = SimpleNamespace(embed_ahead=lambda _: 1 / 0)
    assert not embed_all(failing, "abc", waiting=9)._waiting
    monkeypatch.setattr(batches, "_MAX_SECONDS", 0.05)

    async def run():
        embedder, stuck = batches.Batches(SimpleNamespace(waiting=9)), threading.Event()
        hanging = SimpleNamespace(embed_ahead=lambda _: stuck.wait(60))
        try:
            await asyncio.wait_for(asyncio.gather(*(embedder.embed(hanging, q) for q in "abc")), 30)
        finally:
            stuck.set()
        return embedder._waiting

    assert not asyncio.run(run())
