import concurrent.futures
import unittest.mock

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


@pytest.mark.parametrize(("gap", "share"), [(0.0001, 0.2), (0.01, 0.5)])
def test_learning_keeps_its_share_however_short_the_gaps_between_requests(monkeypatch, gap, share):
    def wait_for(_, timeout):  # Requests keep the process busy for 10 ms at a time.
        clock.monotonic.return_value += min(timeout, 0.01)
        return timeout > 0.01

    def learn():
        while clock.monotonic() < 1:
            priority.give_way()
            clock.monotonic.return_value += gap
            clock.thread_time.return_value += gap

    clock = unittest.mock.Mock(**{"monotonic.return_value": 0.0, "thread_time.return_value": 0.0})
    monkeypatch.setattr(priority, "time", clock)
    monkeypatch.setattr(priority, "_idle", unittest.mock.MagicMock(wait_for=wait_for))
    with priority.background_thread() as thread, priority.urgent():
        thread.submit(learn).result(60)
    assert clock.thread_time() == pytest.approx(share, abs=0.02)
