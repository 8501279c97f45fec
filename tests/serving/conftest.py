import contextlib

import pytest

from tests.serving import stack


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def running_provider():
    provider = stack.Provider()
    with stack.serving(provider.app) as provider.url:
        yield provider


@pytest.fixture
def provider(running_provider):
    running_provider.reset()
    return running_provider


@pytest.fixture
def start(tmp_path, provider):
    with contextlib.ExitStack() as started:
        yield lambda **options: started.enter_context(
            stack.proxy(tmp_path, provider.url, **options)
        )


@pytest.fixture
def caller(start):
    return start()
