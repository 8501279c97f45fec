import asyncio

from grpo_jax.memory.embedders import load_embedder
from grpo_jax.memory.store import Store
from grpo_jax.serving.embedding import EmbedAhead


def test_waiting_queries_are_embedded_together_and_once_even_if_a_batch_fails(tmp_path):
    embedder, batches = load_embedder("hashing"), []
    embed = embedder.embed

    def counted(texts):
        batches.append(list(texts))
        assert "bad" not in texts
        return embed(texts)

    embedder.embed = counted
    store = Store(tmp_path, embedder)

    async def arrive():
        await asyncio.gather(*map(EmbedAhead(store), ["bad", *"abcde"]))

    asyncio.run(arrive())
    for query in "ade":
        store.search("", "success", query, 1)
    assert batches == [["bad", "a", "b", "c"], ["d", "e"], ["a"]]
