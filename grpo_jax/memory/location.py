"""Reads the name of a store: an SQLite file, a folder for one, or a PostgreSQL URL."""

import contextlib
import ctypes
import re
from pathlib import Path

from grpo_jax.types import InputError

FILE_IN_FOLDER = "memory.sqlite"
_POSTGRES = ("postgresql://", "postgres://")
# Another kind of URL, a URL that `Path` has changed, or libpq's list of settings. Taken for a
# folder, each would put a password into that folder's name.
_MISTAKEN = re.compile(
    r"[\w+.-]://|\A\W*postgres(ql)?\b[\w+]*(:|//.*@)|(\A|\s)(host|dbname|password)=", re.IGNORECASE
)
_PASSWORDS = (rb"(postgres(?:ql)?://[^:/@\0]*:)([^\0]*)(?=@)", rb"([?&](?:ssl)?password=)([^&\0]*)")


def hide_password_from_ps() -> None:
    """Overwrites a URL's password in the command line that Linux shows of this process.

    Its forks inherit that line. `sys.argv` is a copy, and stays as it is.
    """
    with contextlib.suppress(OSError, ValueError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, end = map(int, fields[45:47])  # arg_start and arg_end, as `man proc` lists them.
        line = ctypes.string_at(start, end - start)
        for pattern in _PASSWORDS:
            line = re.sub(pattern, lambda found: found[1] + b"*" * len(found[2]), line)
        ctypes.memmove(start, line, len(line))


def locate(store: str | Path) -> str | Path:
    """Returns a PostgreSQL URL as it is, or else the `Path` of the store's SQLite file.

    `store` may name that file or the folder that holds it, such as a run's.
    """
    if isinstance(store, str) and store.startswith(_POSTGRES):
        return store
    if _MISTAKEN.search(str(store)):
        raise InputError(
            "A store is a folder, an SQLite file, or a string such as postgresql://host/database."
        )
    path = Path(store).expanduser()
    is_file = path.is_file() or (path.suffix == ".sqlite" and not path.is_dir())
    return path if is_file else path / FILE_IN_FOLDER
