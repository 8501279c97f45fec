"""One process at a time in a folder. A dead one's claim clears itself."""

import contextlib
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import filelock
import psutil
from etils import epath

from grpo_jax.recipes.mirror import is_remote
from grpo_jax.types import InputError

_RENEWAL_SECONDS = 20
_LEASE_SECONDS = 120
_SETTLING_SECONDS = 1.0  # For a rival that also found no lease to write its own.

_log = logging.getLogger(__name__)


class Busy(InputError):
    pass


@contextlib.contextmanager
def locked(folder: epath.Path) -> Iterator[None]:
    try:
        claim = _leased(folder) if is_remote(folder) else filelock.FileLock(folder / ".lock", 0)
        stack = contextlib.ExitStack()
        stack.enter_context(claim)
    except filelock.Timeout:
        raise Busy(f"Another process is working in {folder}.") from None
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.") from None
    with stack:
        yield


def require_free(folder: epath.Path) -> None:
    if any((folder / name).exists() for name in (".lock", ".lease")):
        with locked(folder):
            pass


@contextlib.contextmanager
def _leased(folder: epath.Path) -> Iterator[None]:
    """A bucket has no locks, so the holder writes its name there, and keeps renewing it."""
    file, ended = folder / ".lease", threading.Event()
    me = {"host": socket.gethostname(), "pid": os.getpid()}

    def write() -> None:
        draft = folder / f".lease.{os.urandom(4).hex()}"
        draft.write_text(json.dumps(me | {"time": time.time()}))
        draft.replace(file)

    def renew() -> None:
        while not ended.wait(_RENEWAL_SECONDS):
            try:
                write()
            except OSError as error:
                _log.warning("The lease on %s could not be renewed: %s", folder, error)

    holder = _holder(file)
    if holder is None:
        write()
        time.sleep(_SETTLING_SECONDS)
        holder = _holder(file)  # Of two that started together, the later one's name stands.
        holder = None if holder == me else holder
    if holder:
        raise Busy(
            f"Another process is working in {folder}: {holder['pid']} on {holder['host']}."
            f" If it has died, its lease ends within {_LEASE_SECONDS} seconds."
        )
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield
    finally:
        ended.set()
        renewing.join()
        file.unlink(missing_ok=True)


def _holder(file: epath.Path) -> dict[str, Any] | None:
    try:
        lease = json.loads(file.read_text())
        is_dead = lease["host"] == socket.gethostname() and not psutil.pid_exists(lease["pid"])
        return None if is_dead or time.time() > lease.pop("time") + _LEASE_SECONDS else lease
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
