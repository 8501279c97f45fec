"""The outer wall: a command line that gives Python no network, and no files but its own."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
PACKAGES = sorted({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})
# Not all of /usr or of Python's prefix: people keep their own work under both.
_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")
_NAMESPACES = ("ipc", "pid", "net", "uts", "cgroup-try")


def wrapper(*also_visible: str) -> list[str]:
    """What goes before a command. Raises FileNotFoundError without bubblewrap."""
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
        for place in dict.fromkeys([str(path), inside(str(path))]):
            words += ["--dir", str(Path(place).parent), "--ro-bind", str(path), place]
    return [*words, "--remount-ro", "/", "--chdir", "/", "--"]


def inside(path: str) -> str:
    """Where an episode finds a visible path. Its own /tmp covers what is installed under ours."""
    return f"/host{path}" if path.startswith("/tmp/") else path


def _outermost(names: list[str]) -> list[Path]:
    paths = {path for path in map(Path, names) if path.exists()}
    return sorted(path for path in paths if paths.isdisjoint(path.parents))
