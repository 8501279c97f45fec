import contextlib

import numpy as np

from grpo_jax.memory.vectors import QueryVectors


def test_queries_that_wait_are_embedded_together_and_once():
    def find(queries):
        batches.append(list(queries))
        return [np.array([len(query)]) for query in queries]

    batches, vectors, long = [], QueryVectors(find), "word " * 100
    with contextlib.ExitStack() as waiting:
        for query in ("a", "bb", "bb", long, "ccc"):
            waiting.enter_context(vectors.expecting(query))
        assert [vectors(query)[0] for query in (long, "bb", "a", "ccc")] == [500, 2, 1, 3]
    vectors.clear()
    vectors("a")
    assert batches == [[long], ["bb", "a", "ccc"], ["a"]]
