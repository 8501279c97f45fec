"""Runs in the worker, and forks an episode for each pair of sockets that it is sent."""

import _socket
import array
import contextlib
import gc
import json
import os
import resource
import select
import signal
import site
import sys

from . import cells
from .walls import Walls

_MB = 1 << 20
_OPEN_FILES = 64


def main(given: str) -> None:
    """Serves until the control socket closes. `given` is the settings, as JSON."""
    settings = json.loads(given)
    sys.argv, sys.path[-1:] = [""], settings["packages"]
    site.setquit()
    limits = settings["limits"]
    walls = Walls(limits["disk_mb"]) if settings["isolated"] else None
    server = _Server(limits, walls)
    cells.warm_up()
    gc.freeze()  # A child's collections would copy every page.
    server.serve()


class _Server:
    def __init__(self, limits: dict, walls: Walls | None) -> None:
        self._limits, self._walls = limits, walls
        self._control = _socket.socket(fileno=0)
        self._children: dict[int, int] = {}  # By their output, which the other side may hang up.
        self._killed: list[int] = []
        self._poll = select.poll()
        self._poll.register(0, select.POLLIN)

    def serve(self) -> None:
        self._control.send(b"r")
        while True:
            for ready, _ in self._poll.poll(100 if self._killed else None):
                if ready:
                    self._kill(ready)
                elif sockets := self._receive():
                    self._fork(*sockets)
                else:
                    for output in list(self._children):
                        self._kill(output)
                    return
            self._killed = [pid for pid in self._killed if not os.waitpid(pid, os.WNOHANG)[0]]

    def _receive(self) -> list[int]:
        sockets = array.array("i")
        with contextlib.suppress(ConnectionError):
            for *_, data in self._control.recvmsg(1, _socket.CMSG_SPACE(2 * sockets.itemsize))[1]:
                sockets.frombytes(data)
        return list(sockets)

    def _fork(self, messages: int, output: int) -> None:
        try:
            child = self._walls.fork() if self._walls else os.fork()
        except OSError as error:  # The open episodes need not suffer for it.
            with contextlib.suppress(OSError):
                os.write(output, str(error).encode())
            os.close(output)
        else:
            if child == 0:
                self._become_episode(messages, output)
            self._children[output] = child
            self._poll.register(output, select.POLLHUP)
        os.close(messages)

    def _kill(self, output: int) -> None:
        child = self._children.pop(output)
        self._poll.unregister(output)
        os.close(output)
        os.kill(child, signal.SIGKILL)
        self._killed.append(child)
        if not self._walls:
            _clean_up(os.getpid(), child)

    def _become_episode(self, messages: int, output: int) -> None:
        try:
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.set_inheritable(os.dup2(messages, cells.CHANNEL), False)
            os.closerange(cells.CHANNEL + 1, os.sysconf("SC_OPEN_MAX"))
            os.setpgid(0, 0)  # A signal to a process group would cross PID namespaces.
            self._confine()
            cells.serve(self._limits["seconds"], self._limits["output_chars"])
        except Exception as error:
            os.write(2, repr(error).encode())
        finally:
            os._exit(0)

    def _confine(self) -> None:
        if self._walls:
            self._walls.enclose(self._limits["processes"])
        else:
            _enter_folder(os.getppid(), os.getpid())
        wanted = {
            resource.RLIMIT_AS: self._limits["memory_mb"] * _MB,
            resource.RLIMIT_FSIZE: self._limits["disk_mb"] * _MB,
            resource.RLIMIT_NOFILE: _OPEN_FILES,
            resource.RLIMIT_CORE: 0,
        }
        for kind, limit in wanted.items():
            with contextlib.suppress(ValueError):  # The user's own limit is lower still.
                resource.setrlimit(kind, (limit, limit))


# Without isolation, an episode has only a working folder and a process group. The imports are late,
# so that an isolated worker does not carry them.


def _enter_folder(worker: int, episode: int) -> None:
    """Creates the episode's working folder, and changes to it."""
    import tempfile

    os.chdir(tempfile.mkdtemp(prefix=_prefix(worker, episode)))


def _clean_up(worker: int, episode: int) -> None:
    """Kills the episode's process group, and deletes its working folder."""
    import pathlib
    import shutil
    import tempfile

    with contextlib.suppress(OSError):
        os.killpg(episode, signal.SIGKILL)
    for folder in pathlib.Path(tempfile.gettempdir()).glob(_prefix(worker, episode) + "*"):
        shutil.rmtree(folder, ignore_errors=True)


def _prefix(worker: int, episode: int) -> str:
    return f"grpo_jax_sandbox_{worker}_{episode}_"
