"""Runs a throwaway PostgreSQL server on loopback, which a test or benchmark may stop or freeze."""

import contextlib
import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from grpo_jax.types import InputError


class Server:
    """Runs a server in a temporary folder. Its databases belong to a user with a `password`.

    Raises `InputError` if PostgreSQL or psycopg is not installed. Without `fsync`, commits are
    quicker, and still survive a crash of the server alone.
    """

    def __init__(self, fsync: bool = True) -> None:
        try:
            import psycopg
        except ImportError:
            raise InputError("psycopg is missing. Run: pip install 'grpo-jax[postgres]'") from None
        self._psycopg, self._programs, self._fsync = psycopg, _programs(), fsync
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        self.data, self._numbers = self.folder / "data", itertools.count()
        self.password = f"pw{secrets.token_hex(6)}"
        (self.folder / "password").write_text(self.password)
        self._as: dict[str, Any] = {"cwd": self.folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            self._as["user"] = "nobody"
            for path in (self.folder, self.folder / "password"):
                shutil.chown(path, "nobody")
        command = [str(self._programs / "initdb"), "--no-sync", "--no-locale", "--encoding=UTF8"]
        command += ["--auth=password", "--username=admin", "--pwfile=password", "data"]
        if (made := subprocess.run(command, capture_output=True, text=True, **self._as)).returncode:
            raise RuntimeError(f"initdb failed: {made.stderr}")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.start()
        self.run(f"CREATE USER proxy PASSWORD '{self.password}'")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def url(self, database: str, user: str = "proxy") -> str:
        """Returns a database's URL, with the password."""
        return f"postgresql://{user}:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options: str = "OWNER proxy") -> str:
        """Creates an empty database, and returns its URL."""
        name = f"store{next(self._numbers)}"
        self.run(f"CREATE DATABASE {name} TEMPLATE template0 {options}")
        return self.url(name)

    def run(self, sql: str, database: str = "postgres") -> list[Any]:
        """Runs a statement as the superuser, and returns its rows."""
        with self._psycopg.connect(self.url(database, "admin"), autocommit=True) as connection:
            cursor = connection.execute(sql.encode())
            return cursor.fetchall() if cursor.description else []

    def start(self) -> None:
        """Starts the server, and returns once it takes connections."""
        settings = [f"port={self.port}", "listen_addresses=127.0.0.1", "unix_socket_directories="]
        settings += [f"fsync={self._fsync}", "max_connections=200"]
        command = [str(self._programs / "postgres"), "-D", "data", *(f"--{s}" for s in settings)]
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._as)
        while self._process.poll() is None:
            with contextlib.suppress(self._psycopg.OperationalError):
                self.run("SELECT")
                return
            time.sleep(0.05)
        raise RuntimeError(f"PostgreSQL did not start: {(self.folder / 'log').read_text()}")

    def stop(self, crash: bool = False) -> None:
        """Stops the server. After a `crash`, it has to recover from its log."""
        self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self._process.wait()

    def restart(self, crash: bool = False) -> None:
        """Stops the server and starts it again."""
        self.stop(crash)
        self.start()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Makes the server hang for the block: its sockets stay open, and nothing answers."""
        (parent := psutil.Process(self._process.pid)).suspend()
        processes = [parent, *parent.children()]
        try:
            _signal(processes, signal.SIGSTOP)
            yield
        finally:
            _signal(processes, signal.SIGCONT)

    def close(self) -> None:
        """Stops the server and deletes its folder."""
        self.stop(crash=True)
        shutil.rmtree(self.folder)


def _programs() -> Path:
    """Returns the folder of PostgreSQL's programs. Debian keeps them off the PATH."""
    on_path = [Path(found).resolve()] if (found := shutil.which("initdb")) else []
    if not (candidates := sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or on_path):
        raise InputError("PostgreSQL is not installed. Debian's package is postgresql.")
    return candidates[-1].parent


def _signal(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
