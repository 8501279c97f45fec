import importlib.util

import numpy as np
import pytest

from grpo_jax.memory.index import Index


def clustered(n):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(20, 32))[rng.integers(20, size=n)] + 0.5 * rng.normal(size=(n, 32))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def filled(vectors, **options):
    index = Index(**options)
    index.add(vectors)
    return index


def numbers(index, vector, k):
    return [number for number, _ in index.search(vector, k)]


def test_a_small_index_is_exact():
    vectors = clustered(300)
    index = filled(vectors)
    assert numbers(index, vectors[7], 5) == list(np.argsort(-vectors @ vectors[7])[:5])
    assert index.approximated == 0
    assert Index().search(vectors[0], 5) == []


@pytest.mark.slow
def test_scann_is_built_in_the_background_and_new_vectors_stay_findable():
    pytest.importorskip("scann")
    vectors = clustered(1400)
    index = filled(vectors[:1000], exact_below=300)
    assert numbers(index, vectors[3], 1) == [3] and index.approximated == 0
    index.refresh(wait=True)
    recall = [
        len(set(numbers(index, v, 10)) & set(np.argsort(-vectors[:1000] @ v)[:10])) / 10
        for v in vectors[-50:]
    ]
    assert index.approximated == 1000
    assert np.mean(recall) >= 0.95

    everything = numbers(index, vectors[0], 2000)  # More than ScaNN can find.
    assert len(set(everything)) == len(everything) <= 1000

    for number in range(1000, 1300):
        index.add(vectors[number][None])
        assert numbers(index, vectors[number], 1) == [number]
    index.refresh(wait=True)
    assert index.approximated == 1300


def test_without_scann_a_large_index_is_exact(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    vectors = clustered(600)
    index = filled(vectors, exact_below=300)
    assert numbers(index, vectors[9], 1) == [9]
    assert index.approximated == 0


def test_nan_is_refused():
    with pytest.raises(ValueError, match="finite"):
        Index().add(np.full((1, 4), np.nan, np.float32))


@pytest.mark.slow
def test_shards_together_cover_every_vector():
    pytest.importorskip("scann")
    vectors = np.random.default_rng(1).standard_normal((950, 32), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    index = Index(exact_below=300, shard_size=400)
    index.add(vectors)
    index.refresh(wait=True)
    assert index.approximated == 800
    assert [index.search(vectors[i], 1)[0][0] for i in range(0, 950, 50)] == [*range(0, 950, 50)]
