"""Packs trajectories into prefix trees, so that a token which they share is computed once.

The attempts in a group share their prompt, and often their first turns. A row of a batch is the
tree of their token sequences, with its nodes in depth-first order. Node j is then an ancestor of
node i, or i itself, exactly when

    j <= i < ends[j]

which is the attention mask. A node's position is its depth. An edge (source node, next token) is
one prediction, and a target is one trajectory's use of an edge:

    logprobs[n] = log_softmax(logits[sources[edge[n]]])[labels[edge[n]]]

For the sequences `a b c` and `a b d`, with the prompt `a`: tokens = [a, b], ends = [2, 2],
sources = [0, 1, 1], labels = [b, c, d], edge = [0, 1, 0, 2] and sequence = [0, 0, 1, 1].

A tree shares hidden states and log-probs only. Advantages and weights stay with each trajectory's
targets: one edge can carry opposite advantages, and clipping is not linear.

Axes: B rows (one tree each), T nodes or edges, N targets.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from grpo_jax.learning.losses import Objective, token_weights
from grpo_jax.types import InputError, Trajectory

_TARGETS_PER_NODE = 8  # N / T. Targets are cheap, so there is room to spare.
_OVERHEAD = 512  # About what a microbatch costs a GPU in launches, counted in tokens.


class Batch(NamedTuple):
    """Holds one microbatch: a padded prefix tree in each row."""

    # Nodes, depth first.
    tokens: Int[Array, "B T"]
    positions: Int[Array, "B T"]
    ends: Int[Array, "B T"]  # One past the node's last descendant.
    # The distinct predictions: the token `labels` after the node `sources`. Padding is -1.
    sources: Int[Array, "B T"]
    labels: Int[Array, "B T"]
    # One target for each sampled token of each trajectory. Padding has weight 0.
    edge: Int[Array, "B N"]
    sequence: Int[Array, "B N"]
    advantage: Float[Array, "B N"]  # For a critic, the reward, until `Learner.prepare` has run.
    weight: Float[Array, "B N"]
    sampler_logprobs: Float[Array, "B N"]
    # `Learner.prepare` fills these in where the objective needs them.
    old_logprobs: Float[Array, "B N"] | None = None
    reference_logprobs: Float[Array, "B N"] | None = None
    old_values: Float[Array, "B N"] | None = None
    returns: Float[Array, "B N"] | None = None
    # Under an objective that imitates: the weight of each guide's target, whose `weight` is 0.
    imitation: Float[Array, "B N"] | None = None


class _Path(NamedTuple):
    """Holds one token sequence of a trajectory, and which of its tokens the policy sampled."""

    tokens: tuple[int, ...]
    sampled: list[int]  # Positions.
    logprobs: list[float]


class _Sequence(NamedTuple):
    """Holds one trajectory, as nodes of the whole update's tree."""

    inputs: set[int]
    targets: np.ndarray
    logprobs: np.ndarray
    advantage: float
    weight: float
    imitation: float


class _Tree:
    """Holds the prefix tree of all the paths in an update."""

    def __init__(self, paths: Sequence[tuple[int, ...]]) -> None:
        self.nodes_of: dict[tuple[int, ...], np.ndarray] = {}
        children: dict[tuple[int, int], int] = {}
        for path in sorted(set(paths)):  # Sorted paths meet their nodes depth first.
            nodes = [-1]
            for token in path:
                nodes.append(children.setdefault((nodes[-1], token), len(children)))
            self.nodes_of[path] = np.array(nodes[1:])
        self.parents, self.tokens = np.array(list(children), int).reshape(-1, 2).T
        self.positions, self.ends = np.zeros((2, len(children)), int)
        for chain in self.nodes_of.values():
            self.positions[chain], self.ends[chain] = np.arange(len(chain)), chain[-1] + 1


def pack(
    trajectories: Sequence[Trajectory],
    objective: Objective,
    sizes: Sequence[int],
    rows: int = 1,
    dense_tokens: int | None = None,
    guides: Sequence[Trajectory] = (),
) -> list[Batch]:
    """Returns the microbatches of one update, each of `rows` trees padded to one of `sizes`.

    A trajectory is never split: one longer than every size gets a multiple of the largest.
    One without an advantage is left out. One with an advantage of 0 has no gradient under a
    built-in loss without a KL, so it is then left out too, yet it still counts in the averages.
    A critic takes rewards in place of advantages, and learns from a reward of 0 too.
    `guides` are imitated. They are in the same trees, but in none of the others' averages.

    Rows are as long as `sizes` allows, unless `dense_tokens` says that a row of T tokens costs
    T (1 + T / dense_tokens). They then have whichever limit among `sizes` is the cheapest.
    """
    signals = (t.reward if objective.critic else t.advantage for t in trajectories)
    scored = [
        (signal, paths)
        for signal, t in zip(signals, trajectories, strict=True)
        if signal is not None and (paths := _paths(t))
    ]
    weights = _weights([paths for _, paths in scored], objective)
    kept = [
        (advantage, weight, 0.0, paths)
        for (advantage, paths), weight in zip(scored, weights, strict=True)
        if advantage or not objective.skips_zero_advantages
    ]
    if shown := list(filter(None, map(_paths, guides))):
        if not objective.imitation:
            raise InputError("A group has a guide, but grpo.guidance is off. Turn it on.")
        kept += [(0.0, 0.0, *each) for each in zip(_weights(shown, objective), shown, strict=True)]
    if not kept:
        return []
    tree = _Tree([path.tokens for *_, paths in kept for path in paths])
    sequences = [
        _Sequence(
            {node for path in paths for node in tree.nodes_of[path.tokens][:-1].tolist()},
            np.concatenate([tree.nodes_of[path.tokens][path.sampled] for path in paths]),
            np.concatenate([path.logprobs for path in paths]),
            advantage,
            weight,
            imitation,
        )
        for advantage, weight, imitation, paths in kept
    ]
    # No row takes much more than its share, so that every device has work.
    share = len(tree.tokens) // rows + max(len(s.inputs) for s in sequences)

    def microbatches(limit: int) -> list[tuple[int, Sequence[list[_Sequence]]]]:
        filled = _fill_rows(sequences, min(limit, share))
        filled += [(0, [])] * (-len(filled) % rows)
        found = []
        for start in range(0, len(filled), rows):
            needs, members = zip(*filled[start : start + rows], strict=True)
            oversize = math.ceil(max(needs) / max(sizes)) * max(sizes)
            found.append((min((n for n in sizes if n >= max(needs)), default=oversize), members))
        return found

    def cost(plan: list[tuple[int, Any]]) -> float:
        return sum(_OVERHEAD + size * (1 + size / (dense_tokens or math.inf)) for size, _ in plan)

    plan = min(map(microbatches, sizes if dense_tokens else [max(sizes)]), key=cost)
    imitates = bool(objective.imitation)
    return [_stack([_row(tree, row, size, imitates) for row in members]) for size, members in plan]


def empty_batch(size: int, rows: int, imitates: bool = False) -> Batch:
    """Returns a batch that is all padding, for compiling."""
    return _stack([_row(_Tree([]), [], size, imitates)] * rows)


def _weights(trajectories: Sequence[Sequence[_Path]], objective: Objective) -> np.ndarray:
    lengths = [sum(len(path.sampled) for path in paths) for paths in trajectories]
    return token_weights(np.array(lengths), objective)


def _paths(trajectory: Trajectory) -> list[_Path]:
    """Returns the exact token sequences. A turn that continues the last one extends its path."""
    paths: list[_Path] = []
    for tokens in (turn.tokens for turn in trajectory.turns if turn.tokens):
        sampled: list[int] = []
        logprobs: list[float] = []
        if paths and tokens.prompt[: len(paths[-1].tokens)] == paths[-1].tokens:
            _, sampled, logprobs = paths.pop()
        own = [i for i in range(len(tokens.ids)) if i not in tokens.forced]
        sampled += [len(tokens.prompt) + i for i in own]
        logprobs += [tokens.logprobs[i] for i in own]
        paths.append(_Path(tokens.prompt + tokens.ids, sampled, logprobs))
    return [path for path in paths if path.sampled]


def _fill_rows(sequences: list[_Sequence], limit: int) -> list[tuple[int, list[_Sequence]]]:
    """Puts neighbours in the tree together. Returns each row with the size that it needs."""
    rows: list[tuple[int, list[_Sequence]]] = []
    inputs: set[int] = set()
    edges: set[int] = set()
    members: list[_Sequence] = []

    def add(sequence: _Sequence) -> int:
        inputs.update(sequence.inputs)
        edges.update(sequence.targets.tolist())
        members.append(sequence)
        targets = sum(len(member.targets) for member in members)
        return max(len(inputs), len(edges), math.ceil(targets / _TARGETS_PER_NODE))

    for sequence in sorted(sequences, key=lambda s: s.targets.max()):
        need = add(sequence)
        if rows and need <= limit:
            rows.pop()
        elif rows:
            inputs, edges, members = set(), set(), []
            need = add(sequence)
        rows.append((need, list(members)))
    return rows


def _row(tree: _Tree, members: list[_Sequence], size: int, imitates: bool) -> Batch:
    def padded(values: Any, length: int, fill: float) -> Any:
        array = np.full(length, fill, np.int32 if isinstance(fill, int) else np.float32)
        array[: len(values)] = values
        return array

    def per_target(values: Any, fill: float) -> Any:
        return padded(values, size * _TARGETS_PER_NODE, fill)

    nodes = np.array(sorted(set().union(*(s.inputs for s in members))), int)
    targets = np.array([target for s in members for target in s.targets], int)
    edges, edge_of_target = np.unique(targets, return_inverse=True)
    lengths = [len(s.targets) for s in members]
    imitation = np.repeat([s.imitation for s in members], lengths)
    return Batch(
        tokens=padded(tree.tokens[nodes], size, 0),
        positions=padded(tree.positions[nodes], size, 0),
        ends=padded(np.searchsorted(nodes, tree.ends[nodes]), size, 0),
        sources=padded(np.searchsorted(nodes, tree.parents[edges]), size, -1),
        labels=padded(tree.tokens[edges], size, 0),
        edge=per_target(edge_of_target, 0),
        sequence=per_target(np.repeat(range(len(members)), lengths), len(members)),
        advantage=per_target(np.repeat([s.advantage for s in members], lengths), 0.0),
        weight=per_target(np.repeat([s.weight for s in members], lengths), 0.0),
        sampler_logprobs=per_target([p for s in members for p in s.logprobs], 0.0),
        imitation=per_target(imitation, 0.0) if imitates else None,
    )


def _stack(rows: list[Batch]) -> Batch:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *rows)
