"""A warm, isolated Python process that forks a child for each episode."""

import json
import socket
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path

from grpo_jax.tools.sandbox import bubblewrap
from grpo_jax.tools.sandbox.limits import Limits
from grpo_jax.types import InputError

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


class IsolationUnavailable(InputError):
    """This machine cannot keep a model's code away from the user's things."""


class Worker:
    """It starts on first use, and ends when its socket closes, as it does with this process."""

    def __init__(self, limits: Limits, isolated: bool) -> None:
        self._limits, self._isolated = limits, isolated
        self._lock = threading.RLock()
        self._control: socket.socket | None = None

    def start(self) -> socket.socket:
        with self._lock:
            if self._control is None:
                self._control, process = self._launch()
                self._end = weakref.finalize(self, _end, self._control, process)
            return self._control

    def stop(self) -> None:
        with self._lock:
            if self._control is not None:
                self._control = None
                self._end()

    def fork(self) -> tuple[socket.socket, socket.socket]:
        """A new episode's messages, and its output. Closing the second kills the episode."""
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
        paths = [bubblewrap.PYTHON, str(_INSIDE), *bubblewrap.PACKAGES]
        python, code, *packages = map(bubblewrap.inside, paths) if self._isolated else paths
        settings = {"isolated": self._isolated, "packages": packages, "limits": vars(self._limits)}
        wrapper = bubblewrap.wrapper(str(_INSIDE)) if self._isolated else []
        return [
            *wrapper,
            python,
            "-BPsS",
            "-c",
            _MAIN,
            str(Path(code).parent),
            json.dumps(settings),
        ]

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
