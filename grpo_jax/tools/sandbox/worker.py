"""Starts a warm Python process under bubblewrap, which forks a child for each episode."""

import json
import math
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import weakref
from dataclasses import asdict, dataclass
from pathlib import Path

from grpo_jax.types import InputError

PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
PACKAGES = sorted({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})
# Only these parts of /usr and of Python's prefix are visible, since people keep their work there.
_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")
_NAMESPACES = ("ipc", "pid", "net", "uts", "cgroup-try")

_INSIDE = Path(__file__).resolve().parent / "inside"
_MAIN = "import sys; sys.path.append(sys.argv[1]); import inside.server as s; s.main(sys.argv[2])"
_ENVIRONMENT = {
    "HOME": "/tmp",
    "PYTHONHASHSEED": "0",  # So that a rerun prints a set in the same order.
    "PYTHONUTF8": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_START_SECONDS = 60
_MIN_MEMORY_MB = 64  # Python itself needs most of this.


def wrapper(*also_visible: str) -> list[str]:
    """Returns the bubblewrap prefix that leaves a command no network, and only Python's files.

    Raises `FileNotFoundError` if bubblewrap is not installed.
    """
    if not (bwrap := shutil.which("bwrap")):
        raise FileNotFoundError("bwrap is not installed")
    words = [bwrap, *(f"--unshare-{name}" for name in _NAMESPACES), "--hostname", "sandbox"]
    words += ["--new-session", "--cap-drop", "ALL"]
    if os.getuid() == 0:  # No process limit binds root, so the worker must become someone else.
        words += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        words.append("--unshare-user")
    words += ["--proc", "/proc", "--dir", "/tmp", "--dir", "/dev", "--symlink", "/tmp", "/dev/shm"]
    for device in _DEVICES:
        words += ["--dev-bind", device, device]
    prefixes = (Path(sys.base_prefix), Path(PYTHON).parents[1])
    own = [str(prefix / folder) for prefix in prefixes for folder in ("lib", sys.platlibdir)]
    for path in _outermost([*_LIBRARIES, *own, PYTHON, *PACKAGES, *also_visible]):
        for place in dict.fromkeys([str(path), _path_inside(str(path))]):
            words += ["--dir", str(Path(place).parent), "--ro-bind", str(path), place]
    return [*words, "--remount-ro", "/", "--chdir", "/", "--"]


def _path_inside(path: str) -> str:
    """Returns where an episode finds a visible path. Its own /tmp hides what is under ours."""
    return f"/host{path}" if path.startswith("/tmp/") else path


def _outermost(names: list[str]) -> list[Path]:
    paths = {path for path in map(Path, names) if path.exists()}
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


@dataclass(frozen=True)
class Limits:
    """Holds the limits on what one episode's code may use."""

    seconds: float = 5.0  # Of one call, without its waits in the queue and for tools.
    memory_mb: int = 1024  # The address space of each process.
    processes: int = 8  # At one time, with threads and the interpreter itself.
    disk_mb: int = 16  # Of the episode's /tmp, the only place it can write to.
    output_chars: int = 600  # Of what one call prints and returns.
    tool_calls: int = 1000  # In one call.

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 < value < math.inf:
                raise InputError(f"The sandbox's {name} must be above 0, not {value}.")
        if self.memory_mb < _MIN_MEMORY_MB:
            raise InputError(f"The sandbox's memory_mb must be at least {_MIN_MEMORY_MB}.")


class IsolationUnavailable(InputError):
    """Reports that this machine cannot keep a model's code from the user's files and network."""


class Worker:
    """Owns one worker process, which starts on first use and ends when its socket closes."""

    def __init__(self, limits: Limits, isolated: bool) -> None:
        self._limits, self._isolated = limits, isolated
        self._lock = threading.RLock()
        self._control: socket.socket | None = None

    def start(self) -> socket.socket:
        """Starts the process unless it is running, and returns its control socket."""
        with self._lock:
            if self._control is None:
                self._control, process = self._launch()
                self._end = weakref.finalize(self, _end, self._control, process)
            return self._control

    def stop(self) -> None:
        """Ends the process and all of its episodes."""
        with self._lock:
            if self._control is not None:
                self._control = None
                self._end()

    def fork(self) -> tuple[socket.socket, socket.socket]:
        """Returns a new episode's sockets for messages and output. Closing the second kills it."""
        (messages, their_messages), (output, their_output) = (socket.socketpair() for _ in range(2))
        with self._lock, their_messages, their_output:
            theirs = [their_messages.fileno(), their_output.fileno()]
            try:
                socket.send_fds(self.start(), [b"f"], theirs)
            except ConnectionError:
                self.stop()
                socket.send_fds(self.start(), [b"f"], theirs)
        return messages, output

    def _launch(self) -> tuple[socket.socket, subprocess.Popen]:
        ours, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as errors:
            try:
                process = subprocess.Popen(
                    self._command(),
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=errors,
                    env=_ENVIRONMENT,
                    start_new_session=True,  # Ctrl-C in a notebook is not meant for it.
                )
            except OSError as error:
                ours.close()
                raise self._failure(str(error)) from None
            theirs.close()
            if _is_ready(ours):
                return ours, process
            process.kill()
            _end(ours, process)
            errors.seek(0)
            lines = errors.read().decode(errors="replace").splitlines()
        raise self._failure(lines[-1] if lines else "its worker did not start")

    def _command(self) -> list[str]:
        paths = [PYTHON, str(_INSIDE), *PACKAGES]
        python, code, *packages = map(_path_inside, paths) if self._isolated else paths
        settings = {"isolated": self._isolated, "packages": packages, "limits": vars(self._limits)}
        prefix = wrapper(str(_INSIDE)) if self._isolated else []
        arguments = [str(Path(code).parent), json.dumps(settings)]
        return [*prefix, python, "-BPsS", "-c", _MAIN, *arguments]

    def _failure(self, reason: str) -> InputError:
        if not self._isolated:
            return InputError(f"The sandbox cannot start: {reason}.")
        return IsolationUnavailable(
            f"A model's code cannot be isolated here: {reason}. That needs Linux with user"
            " namespaces, bubblewrap and libseccomp. To let the code reach your files and network"
            " instead, set sandbox.allow_unisolated=true."
        )


def _is_ready(control: socket.socket) -> bool:
    control.settimeout(_START_SECONDS)
    try:
        return bool(control.recv(1))
    except OSError:
        return False


def _end(control: socket.socket, process: subprocess.Popen) -> None:
    control.close()
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:  # A forked copy of this process still holds the socket.
        process.kill()
        process.wait()
