"""Defines the bounded mapping in which the store, reuse and the proxy keep recent things in RAM."""

import collections
import threading
from typing import Any, TypeVar

_Value = TypeVar("_Value")


class Recent(collections.OrderedDict[Any, _Value]):
    """Holds the `size` keys that were last given to `keep`. Threads may share it."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size, self._lock = size, threading.Lock()

    def keep(self, key: Any, value: _Value, replace: bool = True) -> _Value:
        """Makes `key` the newest and returns its value. Without `replace`, an old value stays."""
        with self._lock:
            self[key] = value = value if replace else self.get(key, value)
            self.move_to_end(key)
            if len(self) > self._size:
                self.popitem(last=False)
            return value
