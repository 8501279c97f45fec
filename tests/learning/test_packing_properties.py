import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_jax.learning.losses import Objective
from grpo_jax.learning.packing import pack
from grpo_jax.types import Conversation, Message, Tokens, Trajectory
from tests.properties import seeded

IDS = st.lists(st.integers(0, 1), min_size=1, max_size=4).map(tuple)  # Two tokens share often.


@st.composite
def trajectories(draw):
    turns, seen = [], ()
    for _ in range(draw(st.integers(1, 3))):
        prompt = seen + draw(IDS) if draw(st.booleans()) else draw(IDS)
        ids = draw(IDS)
        forced = tuple(draw(st.sets(st.integers(0, len(ids) - 1), max_size=1)))
        logprobs = tuple(-float(draw(st.integers(0, 9))) for _ in ids)
        turns.append(Message("assistant", tokens=Tokens(prompt, ids, logprobs, forced)))
        seen = prompt + ids
    advantage = draw(st.sampled_from([1.0, -1.0, 0.5, 0.0, None]))
    return Trajectory((Conversation(tuple(turns)),), advantage=advantage)


def sampled(trajectory):
    """Each token that the model chose, with all that it saw."""
    return sorted(
        (t.prompt + t.ids[:i], t.ids[i], t.logprobs[i], trajectory.advantage)
        for t in (turn.tokens for turn in trajectory.turns)
        for i in range(len(t.ids))
        if i not in t.forced
    )


def packed(row):
    """The same for each sequence of a row, from what the attention mask lets a node see."""
    sequences = {}
    for target in np.flatnonzero(row.weight):
        edge = row.edge[target]
        seen = [n for n in range(row.sources[edge] + 1) if row.sources[edge] < row.ends[n]]
        assert row.positions[seen].tolist() == list(range(len(seen)))
        facts = row.labels[edge], row.sampler_logprobs[target], row.advantage[target]
        found = (tuple(row.tokens[seen].tolist()), *(fact.item() for fact in facts))
        sequences.setdefault(row.sequence[target], []).append(found)
    return [sorted(targets) for targets in sequences.values()]


def rows_of(batches):
    return [
        batch._make(None if field is None else field[i] for field in batch)
        for batch in batches
        for i in range(len(batch.tokens))
    ]


@seeded
@given(
    st.lists(trajectories(), max_size=6),
    st.sampled_from([(4,), (8, 16), (128,)]),
    st.integers(1, 3),
    st.sampled_from([0.0, 0.1]),
)
def test_each_sampled_token_is_a_target_once_and_sees_its_own_past(group, sizes, rows, kl):
    batches = pack(group, Objective(kl=kl), sizes, rows)
    scored = [t for t in group if t.advantage is not None and sampled(t)]
    kept = [t for t in scored if t.advantage or kl]
    found = [sequence for row in rows_of(batches) for sequence in packed(row)]
    assert sorted(found) == sorted(map(sampled, kept))
    assert sum(b.weight.sum() for b in batches) * len(scored) == pytest.approx(len(kept), rel=1e-5)
    for count, size in (batch.tokens.shape for batch in batches):
        assert count == rows and (size in sizes or size % max(sizes) == 0)


@seeded
@given(st.lists(trajectories(), min_size=1, max_size=4))
def test_a_shared_prefix_is_held_once(group):
    for row in rows_of(pack(group, Objective(), (128,))):
        pasts = [
            tuple(row.tokens[n] for n in range(node + 1) if node < row.ends[n])
            for node in np.flatnonzero(row.ends)
        ]
        assert len(set(pasts)) == len(pasts)
