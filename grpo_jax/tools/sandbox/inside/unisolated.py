"""Gives each episode a working folder and a process group, where there is no isolation.

The imports are late, so that an isolated worker does not carry them.
"""

import contextlib
import os
import signal


def enter_folder(worker: int, episode: int) -> None:
    """Creates the episode's working folder, and changes to it."""
    import tempfile

    os.chdir(tempfile.mkdtemp(prefix=_prefix(worker, episode)))


def clean_up(worker: int, episode: int) -> None:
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
