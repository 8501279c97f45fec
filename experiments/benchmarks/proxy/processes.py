"""Starts the processes of `bench serve`: the provider, the proxy, and what fills its store."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from grpo_jax.experiments.benchmarks.proxy.traffic import KEY, MODEL
from grpo_jax.records import to_data
from grpo_jax.types import InputError, Trajectory

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Running:
    """Holds the address of a proxy, and measures it together with its child processes."""

    url: str
    process: psutil.Process

    def cpu_seconds(self) -> float:
        """Returns the CPU time so far, with that of children that have ended."""
        return sum(sum(times[:4]) for times in self._of_each("cpu_times"))

    def resident_gb(self) -> float:
        """Returns the sum of the resident sets."""
        return sum(memory.rss for memory in self._of_each("memory_info")) / 1e9

    def _of_each(self, measure: str) -> Iterator[Any]:
        for process in (self.process, *self.process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                yield getattr(process, measure)()


@dataclass(frozen=True)
class Version:
    """Runs the grpo-jax that the command `python` imports, with `folder` as working directory."""

    python: Sequence[str]
    folder: Path

    def fill(self, store: str, embedder: str, episodes: Iterable[Trajectory] = ()) -> int:
        """Adds the episodes to a store as successes, and returns how many entries it then has."""
        command = [*self.python, str(_HERE / "fill.py"), store, embedder, MODEL, KEY]
        with tempfile.TemporaryFile("w+") as lines:
            lines.writelines(f"{json.dumps(to_data(episode))}\n" for episode in episodes)
            lines.seek(0)
            try:
                done = subprocess.run(
                    command, stdin=lines, cwd=self.folder, capture_output=True, text=True
                )
            except OSError as error:
                raise InputError(f"Cannot run --python: {error.strerror}.") from None
        if done.returncode:
            raise InputError(f"The store could not be filled. {done.stderr.strip()}")
        return int(done.stdout.split()[-1])

    @contextlib.contextmanager
    def serve(self, *flags: str) -> Iterator[Running]:
        """Runs the proxy for the length of the block."""
        command = [*self.python, "-m", "grpo_jax.experiments.serve", "--port=0", *flags]
        log = self.folder / "log"
        with log.open("w") as errors, _started(command, stderr=errors, cwd=self.folder) as proxy:
            while not (port := re.search(r'"port": (\d+)', log.read_text())):
                if proxy.poll() is not None:
                    raise InputError(f"The proxy did not start: {log.read_text()}")
                time.sleep(0.1)
            yield Running(f"http://127.0.0.1:{port[1]}", psutil.Process(proxy.pid))


@contextlib.contextmanager
def provider() -> Iterator[str]:
    """Runs the stand-in for a provider for the length of the block, and gives its address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, str(_HERE / "provider.py"), str(listener.fileno())]
        with _started(command, pass_fds=[listener.fileno()]):
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def _started(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
