"""Makes background learning pause while the process works on a request.

A request gives up the GIL at every statement and array operation, and a busy thread then keeps it
for a whole switch interval. So the long loops of learning run through `paced`. There is one GIL, so
this state is the process's.
"""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")

# After so long a wait, a thread gets so much CPU time. Learning thus goes on under any load.
_MAX_WAIT_SECONDS, _SLICE_SECONDS = 0.04, 0.01


class _Thread(threading.local):
    is_background = False
    waited = 0.0  # The seconds of waiting that its running has not made up for.
    resumed = slice_ends = 0.0  # By `time.thread_time`.


_thread, _idle = _Thread(), threading.Condition()
_requests: set[object] = set()


def background_thread() -> concurrent.futures.ThreadPoolExecutor:
    """Returns an executor whose one thread gives way to requests."""
    return concurrent.futures.ThreadPoolExecutor(
        1, "learning", lambda: setattr(_thread, "is_background", True)
    )


@contextlib.contextmanager
def urgent() -> Iterator[None]:
    """Marks a block as work that a request waits for."""
    _requests.add(token := object())
    try:
        yield
    finally:
        with _idle:
            _requests.remove(token)
            if not _requests:
                _idle.notify_all()


def give_way() -> None:
    """Waits a short time for urgent work to end, if this is a background thread. Hold no lock."""
    if not (_requests and _thread.is_background and time.thread_time() >= _thread.slice_ends):
        return
    # Waits add up, or brief gaps between requests would be all the time that it gets.
    made_up = (time.thread_time() - _thread.resumed) * _MAX_WAIT_SECONDS / _SLICE_SECONDS
    waited, began = max(_thread.waited - made_up, 0), time.monotonic()
    with _idle:
        is_idle = _idle.wait_for(lambda: not _requests, _MAX_WAIT_SECONDS - waited)
    _thread.waited = min(waited + time.monotonic() - began, _MAX_WAIT_SECONDS)
    _thread.resumed = time.thread_time()
    if not is_idle:
        _thread.slice_ends = _thread.resumed + _SLICE_SECONDS


def paced(items: Iterable[_Item]) -> Iterator[_Item]:
    """Yields the items, and gives way before each."""
    for item in items:
        give_way()
        yield item
