"""Lets a step end, and be saved, before SIGTERM or Ctrl-C stops a run."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that gets the first signal. A second Ctrl-C has its usual effect."""
    received: list[int] = []
    # Python gives signals to the main thread only.
    is_main = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if is_main}

    def restore(*numbers: signal.Signals) -> None:
        for number in numbers:
            signal.signal(number, usual[number] or signal.SIG_DFL)

    def defer(number: int, _: object) -> None:
        # Slurm sends SIGTERM to each process of a job, and a sweep passes its own on as well.
        if not received:
            received.append(number)
            restore(signal.SIGINT)
            _log.warning("Stopping once this step is saved. Ctrl-C now stops at once.")

    for number in usual:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        restore(*usual)
