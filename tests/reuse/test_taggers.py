import itertools

import jax
import numpy as np
import pytest
from scipy.special import softmax

from grpo_jax.memory.embedders import load_embedder
from grpo_jax.reuse.adapter import network, tagger
from grpo_jax.reuse.adapter.linear import Chain, fit_classifier, fit_crf
from grpo_jax.reuse.adapter.tracing import Program
from grpo_jax.reuse.adapter.vocabulary import Vocabulary
from grpo_jax.reuse.steps import Call, Episode, Query, Span


def test_a_chain_agrees_with_listing_every_tagging():
    rng = np.random.default_rng(0)
    scores, transitions = rng.normal(size=(4, 3)), rng.normal(size=(3, 3))
    every = np.array(list(itertools.product(range(3), repeat=4)))
    totals = scores[range(4), every].sum(1) + transitions[every[:, :-1], every[:, 1:]].sum(1)
    chances, chain = softmax(totals), Chain(scores, transitions)
    best = every[chances.argmax()]
    assert chain.best() == best.tolist()
    assert [chain.probability(tags) for tags in every] == pytest.approx(chances)
    assert chain.least_marginal(best) == pytest.approx(((every == best).T @ chances).min())


def test_a_crf_learns_the_odds_of_tags_that_only_their_neighbours_tell_apart():
    tags = 60 * [[0, 1, 0, 1]] + 20 * [[1, 0, 1, 0]] + 20 * [[2]]
    sequences = [[[7 if len(row) > 1 else 8], *[[9]] * (len(row) - 1)] for row in tags]
    model = fit_crf(sequences, tags, 3, penalty=0.01)
    chain = Chain(model.scores(sequences[0]), model.extra)
    assert chain.probability([0, 1, 0, 1]) == pytest.approx(0.75, abs=0.02)
    assert chain.probability([1, 0, 1, 0]) == pytest.approx(0.25, abs=0.02)
    assert not model.scores([[1, 99]]).any()


def test_a_classifier_uses_both_its_features_and_its_vectors():
    rows, vectors = [[1], [2], [3], [3]], np.array([[0], [0], [1], [-1]], np.float32)
    model = fit_classifier(rows, vectors, np.arange(4), penalty=0.01)
    assert (model.scores(rows) + vectors @ model.extra).argmax(1).tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_the_network_sees_further_than_the_crf_and_goes_on_from_its_weights(monkeypatch):
    monkeypatch.setattr(tagger, "_MIN_FOR_NETWORK", 100)
    monkeypatch.setattr(network, "_FIRST_EPOCHS", 50)
    embed = load_embedder("hashing").embed_words
    programs = [
        Program(Episode(f"{verb} the place rome bus{i}", (), (Call("trip", {name: "rome"}),)))
        for i in range(300)
        for verb, name in (("leave", "origin"), ("reach", "goal"))
    ]
    vocabulary = Vocabulary(programs, embed)
    first = tagger.fit_taggers(programs, vocabulary, embed)
    monkeypatch.setattr(network, "_LATER_EPOCHS", 1)
    tag = tagger.Tagger(
        tagger.fit_taggers(programs, vocabulary, embed, first), vocabulary, embed
    ).tag
    for verb, label in (("leave", "trip.origin"), ("reach", "trip.goal")):
        found = tag(("trip",), Query(f"{verb} the place rome bus999"))
        assert found.spans == [Span(3, 4, label)] and found.by_crf < 0.7 < found.by_network
    assert tag(("trip",), Query(70 * "old ")).by_network is not None  # Longer than a row.


def test_the_network_gives_the_same_logits_in_numpy():
    rng, size = np.random.default_rng(0), 40  # More than one row holds.
    vectors = rng.normal(size=(size, 8)).astype(np.float32)
    tokens = network.Tokens(range(size), [[7 * i, i][: i % 3] for i in range(size)])
    columns = (vectors, network._features(tokens), np.ones((size, 1), np.int32))
    v, f, piece = (np.pad(c, ((0, 24), (0, 0))).reshape(2, 32, -1) for c in columns)
    batch = network._Batch(v, f, piece[..., 0])
    shapes = jax.eval_shape(network._start, jax.random.key(0), batch)
    params = jax.tree.map(lambda p: rng.normal(0, 0.2, p.shape).astype(np.float32), shapes)
    expected = jax.jit(network._Network().apply)(params, batch).reshape(64, -1)[:size]
    np.testing.assert_allclose(network.logits(params, tokens, vectors), expected, atol=1e-4)
