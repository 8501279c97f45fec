"""Gives tests a real PostgreSQL on loopback, or skips them with the reason.

    url = postgres.shared().new_database()       # For tests that leave the server alone.
    with postgres.new_server() as server: ...    # For those that stop, restart or freeze it.

A folder whose conftest imports the fixture `place` runs the tests that use it on both back ends.
"""

import atexit
import functools

import pytest

from grpo_jax.experiments.benchmarks.postgres import Server
from grpo_jax.types import InputError


def new_server():
    try:
        return Server(fsync=False)
    except InputError as missing:
        pytest.skip(str(missing))


@functools.cache
def shared():
    """Returns the server that this process's tests share."""
    server = new_server()
    atexit.register(server.close)
    return server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def place(request, tmp_path):
    """Returns the name of a new store, on each back end."""
    if request.param == "sqlite":
        return tmp_path / "run" / "memory.sqlite"
    return shared().new_database()
