"""Lets decisions go before learning.

Neither the GIL nor the store's lock is fair. A loop of short queries takes both back before a
waiting thread has woken, and can keep it waiting for a fifth of a second.
"""

import contextlib
import threading
from collections.abc import Iterator

_LONGEST_WAIT_SECONDS = 0.02  # So that learning goes on under any load.


class RightOfWay:
    def __init__(self) -> None:
        self._changed, self._deciding = threading.Condition(), 0

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        with self._changed:
            self._deciding += 1
        try:
            yield
        finally:
            with self._changed:
                self._deciding -= 1
                self._changed.notify_all()

    def give_way(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._deciding, _LONGEST_WAIT_SECONDS)
