"""What is left without walls: a working folder for each episode, and a group to kill.

The imports are late, so that an isolated worker does not carry them.
"""

import contextlib
import os
import signal


def enter_folder(worker: int, episode: int) -> None:
    import tempfile

    os.chdir(tempfile.mkdtemp(prefix=_prefix(worker, episode)))


def clear_up(worker: int, episode: int) -> None:
    import pathlib
    import shutil
    import tempfile

    with contextlib.suppress(OSError):
        os.killpg(episode, signal.SIGKILL)
    for folder in pathlib.Path(tempfile.gettempdir()).glob(_prefix(worker, episode) + "*"):
        shutil.rmtree(folder, ignore_errors=True)


def _prefix(worker: int, episode: int) -> str:
    return f"grpo_jax_sandbox_{worker}_{episode}_"
