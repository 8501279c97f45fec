"""The host's record of which token, after which prefix, each cache slot holds."""

from collections.abc import Iterable, Sequence

import numpy as np

Path = list[int]  # The slots of a sequence's tokens, in order.

_ROOT = -1


class PrefixIndex:
    """A trie over slots. Those used longest ago are evicted first, and held ones never."""

    def __init__(self, capacity: int) -> None:
        self._slot_of: dict[tuple[int, int], int] = {}  # (parent's slot, token) -> slot
        self._edge_of: dict[int, tuple[int, int]] = {}
        self._last_used = np.zeros(capacity, np.int64)  # 0 marks a free slot.
        self._now = 1

    def match(self, tokens: Sequence[int]) -> Path:
        """The slots of the longest cached prefix."""
        path, slot = [], _ROOT
        for token in tokens:
            if (slot := self._slot_of.get((slot, token), _ROOT)) == _ROOT:
                break
            path.append(slot)
        return path

    def extend(self, path: Path, token: int, slot: int) -> None:
        """Appends the token's slot to `path`: the one that it has already, or else `slot`."""
        edge = (path[-1] if path else _ROOT, token)
        slot = self._slot_of.setdefault(edge, slot)
        self._edge_of[slot] = edge
        self._last_used[slot] = self._now
        path.append(slot)

    def hold_only(self, paths: Iterable[Path]) -> None:
        self._now += 1
        for path in paths:
            self.hold(path)

    def hold(self, path: Path) -> None:
        self._last_used[path] = self._now

    def room(self, beside: Path) -> int:
        """How many slots could be had if `beside` were held too."""
        loose = self._last_used < self._now
        return int(loose.sum() - loose[beside].sum())

    def free_slots(self, count: int) -> np.ndarray:
        """Evicts what it must to return `count` slots; there has to be `room` for them."""
        if count > len(self._last_used) - len(self._edge_of):
            # No token was used later than its parent, so this leaves no orphan.
            cutoff = np.partition(self._last_used, count - 1)[count - 1]
            for slot in np.flatnonzero((self._last_used > 0) & (self._last_used <= cutoff)):
                del self._slot_of[self._edge_of.pop(int(slot))]
                self._last_used[slot] = 0
        return np.flatnonzero(self._last_used == 0)[:count]
