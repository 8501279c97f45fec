import concurrent.futures

import pytest

from grpo_jax.reuse import priority


def test_only_a_background_thread_waits_for_a_request(monkeypatch):
    monkeypatch.setattr(priority, "_MAX_WAIT_SECONDS", 600)
    with priority.background_thread() as thread:
        with priority.urgent():
            learning = thread.submit(list, priority.paced("ab"))
            assert list(priority.paced("ab")) == ["a", "b"]
            with pytest.raises(concurrent.futures.TimeoutError):
                learning.result(0.05)
        assert learning.result(60) == ["a", "b"]


def test_learning_goes_on_while_requests_never_end():
    with priority.background_thread() as thread, priority.urgent():
        assert thread.submit(sum, priority.paced(range(10_000))).result(60) == 49_995_000
