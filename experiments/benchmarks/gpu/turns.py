"""Runs the parts of a check in processes of their own, which take turns on one card.

Most of a part's time goes on importing and compiling, so parts run side by side, each in the
memory that it has claimed. While one is being timed, the others are paused.
"""

import contextlib
import faulthandler
import math
import multiprocessing
import os
import pkgutil
import shutil
import signal
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

_OVERHEAD_GB = 1.5  # A process's CUDA context and kernels, which lie outside JAX's pool.
_DRAIN_SECONDS = 0.5  # For the kernels that a paused process has already launched.
_ERROR_CHARS = 700  # The log has the rest.


@dataclass(frozen=True)
class Card:
    """Holds the GPU's index, name and memory. Without a GPU, it stands for the CPU."""

    index: str | None
    name: str
    total_gb: float
    free_gb: float

    @classmethod
    def find(cls) -> "Card":
        """Returns the first visible GPU, without starting JAX on it."""
        index = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        if index and os.environ.get("JAX_PLATFORMS") != "cpu" and shutil.which("nvidia-smi"):
            query = "--query-gpu=name,memory.total,memory.free", "--format=csv,noheader,nounits"
            asked = subprocess.run(["nvidia-smi", "-i", index, *query], capture_output=True)
            if asked.returncode == 0:
                name, total, free = asked.stdout.decode().strip().rsplit(",", 2)
                return cls(index, name, float(total) * 2**20 / 1e9, float(free) * 2**20 / 1e9)
        memory = psutil.virtual_memory()
        return cls(None, "CPU", memory.total / 1e9, memory.available / 1e9)


@dataclass(frozen=True)
class Turn:
    """Gives a part its settings, its share of the card, and a way to report."""

    name: str
    card: Card
    model: str
    overrides: dict[str, str]
    folder: Path
    _pipe: Connection

    def claim(self, gb: float) -> None:
        """Waits until this much of the card is free. JAX must not have used a device yet."""
        granted = self._ask("claim", gb)
        if self.card.index is not None:
            os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)  # JAX refuses to have both.
            os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{granted / self.card.total_gb:.3f}"
        self.log(f"has {granted:.1f} GB")

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Pauses every other part while the block runs."""
        self._ask("alone")
        try:
            yield
        finally:
            self._pipe.send(("share", None))

    def report(self, **figures: Any) -> None:
        """Adds figures to the results at once, so that a later failure does not lose them."""
        self._pipe.send(("report", figures))

    def require(self, name: str, value: float, most: float = math.inf, least: float = 0) -> None:
        """Reports a figure, and fails the part unless it is within bounds. The part goes on."""
        self.report(**{name: float(value)})
        if not least <= value <= most:  # NaN fails.
            self._pipe.send(("error", f"{name} is {value:.3g}, not from {least:g} to {most:g}."))

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Fails the part if the block raises an error, but lets the part go on."""
        try:
            yield
        except Exception as error:
            self.log(traceback.format_exc())
            # A short message is one write, so a pause cannot leave the scheduler half of it.
            self._pipe.send(("error", f"{type(error).__name__}: {error}"[:_ERROR_CHARS]))

    def log(self, text: str) -> None:
        """Writes a line to the log, with the time and the part's name."""
        print(time.strftime("%H:%M:%S"), f"{self.name}: {text}", flush=True)

    def _ask(self, what: str, value: Any = None) -> Any:
        self._pipe.send((what, value))
        return self._pipe.recv()


@dataclass(eq=False)
class Part:
    """Holds one part: what it runs, for how long it may, and how far it has come."""

    name: str
    function: str  # A reference, `module:NAME`, to a function of a `Turn`.
    limit_seconds: float  # Its waits for the card do not count.
    result: dict[str, Any] = field(default_factory=lambda: {"status": "not run"})
    seconds: float = 0.0
    gb: float | None = None  # What it has claimed.
    admitted: bool = False
    wants_card: bool = False
    process: Any = None
    pipe: Any = None


class Scheduler:
    """Admits the parts in order as memory allows, and calls `changed` with each that has news."""

    def __init__(self, parts: Sequence[Part], card: Card, changed: Callable[[Part], None]) -> None:
        self._live, self._card, self._changed = list(parts), card, changed
        self._alone: Part | None = None

    def run(self, model: str, overrides: dict[str, str], folder: Path, seconds: float) -> None:
        """Runs the parts for at most `seconds`, and leaves each one's outcome in its `result`."""
        context, last = multiprocessing.get_context("spawn"), time.monotonic()
        deadline = last + seconds
        for part in self._live:
            part.pipe, theirs = context.Pipe()
            turn = Turn(part.name, self._card, model, overrides, folder, theirs)
            part.process = context.Process(target=_run_part, args=(part.function, turn))
            part.process.start()
            theirs.close()
        try:
            while self._live and last < deadline:
                ready = wait([part.pipe for part in self._live], timeout=0.2)
                passed, last = time.monotonic() - last, time.monotonic()
                for part in list(self._live):
                    if (part.admitted or part.gb is None) and self._alone in (None, part):
                        part.seconds += passed
                    if part.pipe in ready:
                        self._receive(part)
                    elif part.seconds > part.limit_seconds:
                        self._stop(part, f"It ran past its limit of {part.limit_seconds:.0f} s.")
                self._grant()
        finally:
            for part in list(self._live):
                self._stop(part, "The check ended before it did. Raise --minutes.")

    def _receive(self, part: Part) -> None:
        try:
            what, value = part.pipe.recv()
        except (EOFError, ConnectionError):
            part.process.join(5)
            self._stop(part, f"Its process ended with {part.process.exitcode}. See the log.")
            return
        match what:
            case "claim":
                part.gb = min(value + _OVERHEAD_GB, self._card.free_gb)
            case "alone":
                part.wants_card = True
            case "share":
                self._share()
            case "report":
                part.result |= value
                self._changed(part)
            case "error":
                part.result.setdefault("errors", []).append(value)
                self._changed(part)
            case "done":
                self._end(part)

    def _grant(self) -> None:
        if self._alone:
            return
        free = self._card.free_gb - sum(part.gb or 0 for part in self._live if part.admitted)
        for part in (part for part in self._live if not part.admitted):
            if part.gb is None or part.gb > free:
                break
            free, part.admitted, part.result["status"] = free - part.gb, True, "running"
            _tell(part, part.gb - _OVERHEAD_GB)
        self._alone = next((part for part in self._live if part.wants_card), None)
        if self._alone:
            self._alone.wants_card = False
            if self._signal_others(signal.SIGSTOP):
                time.sleep(_DRAIN_SECONDS)
            _tell(self._alone, None)

    def _share(self) -> None:
        self._signal_others(signal.SIGCONT)
        self._alone = None

    def _signal_others(self, number: int) -> int:
        others = [p for p in self._live if p is not self._alone and p.process.is_alive()]
        for part in others:
            os.kill(part.process.pid, number)
        return len(others)

    def _stop(self, part: Part, why: str) -> None:
        part.result.setdefault("errors", []).append(why)
        if part.admitted and part.process.is_alive():
            os.kill(part.process.pid, signal.SIGCONT)
            part.process.terminate()  # It logs its stacks first.
            part.process.join(1)
        self._end(part)

    def _end(self, part: Part) -> None:
        part.process.kill()
        part.process.join()  # Only now is its memory free.
        if part is self._alone:
            self._share()
        self._live.remove(part)
        outcome = "skipped" if "skipped" in part.result else "ok"
        part.result["status"] = "failed" if "errors" in part.result else outcome
        part.result["part_seconds"] = part.seconds
        self._changed(part)


def _tell(part: Part, answer: Any) -> None:
    with contextlib.suppress(ConnectionError):  # It has died, which the next read will show.
        part.pipe.send(answer)


def _run_part(function: str, turn: Turn) -> None:
    """Runs a part in this process, with all its output in the log."""
    with (turn.folder / "log.txt").open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    # Naming the platform makes a broken CUDA plug-in an error, rather than a run on the CPU.
    os.environ["JAX_PLATFORMS"] = "cpu" if turn.card.index is None else "cuda,cpu"
    if turn.card.index is not None:
        os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES=turn.card.index)
    with turn.attempt():
        pkgutil.resolve_name(function)(turn)
    turn.log("done")
    turn._pipe.send(("done", None))
