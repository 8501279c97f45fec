"""Records, on the host, which tokens each page of the KV cache holds and who is using it.

A page holds the keys and values of S consecutive tokens, and a sequence is a list of pages. So
sequences with a common prefix list the same pages, and the pages form a trie. A sequence that parts
from another in the middle of a page gets a copy of that one page.
"""

import collections
from collections.abc import Sequence

PADDING_PAGE = 0  # Padding tokens are written here, and no token sees it.
_UNKNOWN = -1  # Stands for a token whose slot is reserved.


class PagePool:
    """Hands out the pages 1 ... `count`, and finds cached prefixes in them.

    A page that no sequence holds stays cached until it is needed, and the longest idle goes first.

    Attributes:
      copies: the (source, target) pages to copy on the device before the next pass.
    """

    def __init__(self, count: int, size: int) -> None:
        self.size = size
        self.copies: list[tuple[int, int]] = []
        self._free = list(range(count, PADDING_PAGE, -1))
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._holders = [0] * (count + 1)
        self._tokens: dict[int, list[int]] = {}
        self._children: dict[tuple[int, int], list[int]] = {}  # (parent, first token) -> pages
        self._edge: dict[int, tuple[int, int]] = {}
        self._unwritten: dict[int, int] = {}  # page -> its first slot that awaits a pass

    @property
    def available(self) -> int:
        """Returns the number of pages that no sequence holds."""
        return len(self._free) + len(self._idle)

    def match(self, tokens: Sequence[int]) -> tuple[list[int], int]:
        """Returns the pages of the longest cached prefix of `tokens`, and its length.

        It does not part from tokens that still await their pass, since the copy of their page would
        be made too early. So prompts that arrive together may repeat less than a page.
        """
        parents, last, length = [PADDING_PAGE], PADDING_PAGE, 0
        for start in range(0, len(tokens), self.size):
            wanted = list(tokens[start : start + self.size])
            found = [p for parent in parents for p in self._children.get((parent, wanted[0]), ())]
            parents = [p for p in found if len(wanted) == self.size and self._tokens[p] == wanted]
            if parents:
                last, length = parents[0], start + self.size
                continue
            for page in found:
                same = common_length(self._tokens[page], wanted)
                if same < len(wanted):
                    same = min(same, self._unwritten.get(page, same))
                if start + same > length:
                    last, length = page, start + same
            break
        pages = []
        while last != PADDING_PAGE:
            pages.append(last)
            last = self._edge[last][0]
        return pages[::-1], length

    def hold(self, pages: Sequence[int]) -> None:
        """Protects pages from eviction until they are released."""
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        """Undoes one `hold`. Later pages go idle first, so eviction never leaves an orphan."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._edge:
                self._idle[page] = None
            else:
                self._free.append(page)

    def reserve(self, pages: list[int], start: int, count: int, spare: int = 0) -> bool:
        """Extends `pages`, which hold `start` tokens, with room for `count` more.

        Returns False, and changes nothing, unless `spare` pages would still be available.
        """
        used = start % self.size
        parts = used > 0 and len(self._tokens[pages[-1]]) > used  # Other tokens come next there.
        new = -(-(start + count) // self.size) - len(pages)
        if new + (parts and self._holders[pages[-1]] > 1) + spare > self.available:
            return False
        if parts:
            source = pages.pop()
            kept = self._tokens[source][:used]
            self.release([source])
            pages.append(self._take(kept))
            self.copies.append((source, pages[-1]))
        elif used:
            self._unwritten[pages[-1]] = used
        if used:
            self._tokens[pages[-1]].append(_UNKNOWN)
        pages.extend(self._take([]) for _ in range(new))
        return True

    def record(self, pages: list[int], start: int, tokens: Sequence[int]) -> None:
        """Notes the tokens that go in the room reserved at `start`, and gives back the rest."""
        end = -(-(start + len(tokens)) // self.size)
        self.release(pages[end:])
        del pages[end:]
        for depth in range(start // self.size, end):
            page, first = pages[depth], depth * self.size - start
            held = self._tokens[page]
            held[max(-first, 0) :] = tokens[max(first, 0) : first + self.size]
            if page not in self._edge:
                edge = self._edge[page] = (pages[depth - 1] if depth else PADDING_PAGE, held[0])
                self._children.setdefault(edge, []).append(page)

    def mark_written(self) -> None:
        """Notes that the device now holds every token that has been recorded."""
        self._unwritten.clear()

    def _take(self, tokens: list[int]) -> int:
        """Returns a held page that starts with `tokens`, evicting one if none is free."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            edge = self._edge.pop(page)
            self._children[edge].remove(page)
            if not self._children[edge]:
                del self._children[edge]
        self._tokens[page], self._holders[page], self._unwritten[page] = tokens, 1, 0
        return page


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns the length of the longest prefix that two lists have in common."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # Comparing slices is far faster than comparing items one by one.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
