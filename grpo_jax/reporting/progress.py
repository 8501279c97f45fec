"""Progress with time remaining, on stderr: a bar on a terminal, and plain lines anywhere else."""

import contextlib
import datetime
import sys
import time
from collections.abc import Iterator
from typing import Protocol

import rich.console
import rich.progress

from grpo_jax.text import printable

_SECONDS_BETWEEN_LINES = 20


class Advance(Protocol):
    """Moves a progress display forward."""

    def __call__(self, n: int = 1, note: str = "") -> None:
        """Counts `n` more items as done, and shows `note` beside them."""


def progress(
    description: str, total: int, completed: int = 0
) -> contextlib.AbstractContextManager[Advance]:
    """Shows progress during a block, and yields the function that advances it.

    Work that was `completed` before the block does not count toward the speed.
    """
    display = _bar if sys.stderr.isatty() else _lines
    return display(printable(description), total, completed)


@contextlib.contextmanager
def _bar(description: str, total: int, completed: int) -> Iterator[Advance]:
    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
        rich.progress.TextColumn("{task.fields[note]}", markup=False),
        console=rich.console.Console(stderr=True),
        refresh_per_second=1,
        speed_estimate_period=3600,  # The default, 30 s, can be shorter than one step.
        redirect_stdout=sys.stdout.isatty(),  # Output piped elsewhere must still get there.
    ) as bar:
        task = bar.add_task(description, total=total, completed=completed, note="")

        def advance(n: int = 1, note: str = "") -> None:
            bar.update(task, advance=n, note=printable(note))

        yield advance


@contextlib.contextmanager
def _lines(description: str, total: int, completed: int) -> Iterator[Advance]:
    done = completed
    started = shown = time.monotonic()

    def show(*details: str) -> None:
        line = ", ".join([f"{description}: {done}/{total}", *filter(None, details)])
        print(line, file=sys.stderr, flush=True)

    def advance(n: int = 1, note: str = "") -> None:
        nonlocal done, shown
        done += n
        now = time.monotonic()
        if done >= total:
            show(f"took {_clock(now - started)}", printable(note))
        elif done > completed and now - shown >= _SECONDS_BETWEEN_LINES:
            shown = now
            remaining = (now - started) / (done - completed) * (total - done)
            show(f"{_clock(remaining)} left", printable(note))

    show()
    yield advance


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
