"""Runs the proxy in several processes that share one port, and replaces any that dies."""

import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

import prometheus_client.multiprocess
import prometheus_client.values

from grpo_jax.serving.accounts import METRICS_FOLDER
from grpo_jax.text import masked
from grpo_jax.types import InputError, StoreUnavailable

# Serves until SIGTERM. It is told whether it is the very first process, and calls its second
# argument once it has opened the store.
Serve = Callable[[bool, Callable[[], None]], None]

_POLL_SECONDS, _PAUSE_SECONDS = 0.1, 1.0
_STOP_SECONDS = 60
_STOPS = (signal.SIGTERM, signal.SIGINT)

_log = logging.getLogger(__name__)


def supervise(serve: Serve, count: int) -> None:
    """Runs `serve` in `count` processes, and returns after SIGTERM or Ctrl-C once all have ended.

    They are forked, so call it before JAX is used and before the store is opened. The first starts
    alone, and if it cannot, this exits with its error.
    """
    forks, parent, is_stopped = multiprocessing.get_context("fork"), os.getpid(), False
    has_started = forks.Event()
    workers: list[BaseProcess] = []

    def stop(*_: object) -> None:
        nonlocal is_stopped
        is_stopped = True

    def start(is_first: bool) -> None:
        started = has_started.set if is_first else lambda: None
        workers.append(forks.Process(target=_work, args=(serve, is_first, started, parent)))
        workers[-1].start()

    for number in _STOPS:
        signal.signal(number, stop)
    with tempfile.TemporaryDirectory(prefix="grpo-jax-metrics-") as folder:
        os.environ[METRICS_FOLDER] = folder
        prometheus_client.values.ValueClass = prometheus_client.values.get_value_class()
        try:
            start(is_first=True)
            while not (is_stopped or has_started.wait(_POLL_SECONDS)):
                if not workers[0].is_alive():
                    sys.exit(1)
            while not is_stopped:
                while len(workers) < count:
                    start(is_first=False)
                multiprocessing.connection.wait([w.sentinel for w in workers], _POLL_SECONDS)
                if dead := [worker for worker in workers if not worker.is_alive()]:
                    time.sleep(_PAUSE_SECONDS)  # One that cannot start must not take a core.
                for worker in () if is_stopped else dead:
                    _log.warning("A worker ended with status %s. Another starts.", worker.exitcode)
                    prometheus_client.multiprocess.mark_process_dead(worker.pid)
                    workers.remove(worker)
        finally:
            _stop(workers)


def _stop(workers: list[BaseProcess]) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.join(max(deadline - time.monotonic(), 0))
        worker.kill()


def _work(serve: Serve, is_first: bool, started: Callable[[], None], parent: int) -> None:
    def stop_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(_PAUSE_SECONDS / 2)
        os.kill(os.getpid(), signal.SIGTERM)

    for number in _STOPS:
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=stop_with_parent, daemon=True).start()
    try:
        serve(is_first, started)
    except (InputError, StoreUnavailable) as error:
        sys.exit(f"Error: {masked(str(error))}")
    except Exception:
        _log.exception("A worker failed.")
        sys.exit(1)
