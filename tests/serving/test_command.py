"""`grpo-jax serve` as a process: stopped, killed, and out of disk."""

import concurrent.futures
import itertools
import json
import resource
import subprocess
import sys

import httpx
import psutil
import pytest

from grpo_jax.experiments.benchmarks import fleet
from grpo_jax.memory.store import Store
from grpo_jax.serving.ledger import Ledger
from tests import postgres
from tests.serving.stack import MODEL, REPLAYED, Caller, command, eventually

pytestmark = pytest.mark.slow

ROUNDS, WRITERS = 10, 4


def flags(tmp_path, provider):
    return (
        f"--upstream={provider.url}/v1",
        f"--store={tmp_path}/s",
        "--replayable_tools=ticket,person",
    )


def test_no_acknowledged_feedback_is_lost_to_kill_9(tmp_path, provider):
    numbers, acknowledged = itertools.count(), []

    def write(url):
        caller = Caller(url)
        try:
            for n in numbers:
                caller.learn(f"Who has {n}?")
                acknowledged.append(f"Who has {n}?")
        except httpx.TransportError:
            pass

    for round in range(ROUNDS):
        with (
            concurrent.futures.ThreadPoolExecutor(WRITERS) as threads,
            command(tmp_path / "log", *flags(tmp_path, provider)) as (process, caller),
        ):
            enough = len(acknowledged) + 1 + round % 5
            writers = [threads.submit(write, caller.url) for _ in range(WRITERS)]
            eventually(lambda enough=enough: len(acknowledged) >= enough)
            process.kill()
        assert [writer.result() for writer in writers] == WRITERS * [None]
        rated = {entry.query for entry in Store(tmp_path / "s").entries(kind="success")}
        assert rated >= set(acknowledged)


def test_it_survives_a_full_disk_obeys_the_switch_and_stops_cleanly(tmp_path, provider):
    def rollout(*words):
        line = [
            sys.executable,
            "-m",
            "grpo_jax.experiments.cli",
            "rollout",
            f"--store={tmp_path}/s",
        ]
        return json.loads(subprocess.run([*line, *words], capture_output=True, check=True).stdout)

    log, unlimited = tmp_path / "log", (resource.RLIM_INFINITY, resource.RLIM_INFINITY)
    with command(log, *flags(tmp_path, provider)) as (process, caller):
        caller.learn("Who has 1?")
        # Past the log's end, and short of the databases'.
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (16_000, resource.RLIM_INFINITY))
        assert caller.ask("Who has 1?") == 3 * ["bypass"] and caller.answer == "At D1x."
        assert caller.ask("Who has 2?") == MODEL and caller.rate(caller.id).status_code == 503
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, unlimited)
        assert caller.ask("Who has 1?") == REPLAYED

        caller.post("Who has 3?")
        rollout("off")
        eventually(lambda: caller.post("Hi").headers["x-reuse-action"] == "bypass")
        process.terminate()
        process.join(60)
        assert process.exitcode == 0
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert (lines[0]["host"], lines[-1]["event"]) == ("127.0.0.1", "stopped")
    assert "Who has" not in log.read_text() and "sk-first" not in log.read_text()
    assert Store(tmp_path / "s").entries(query="Who has 3?")
    (tenant,) = rollout()["tenants"].values()
    assert tenant["live"]["calls_saved"] == 3 and rollout()["rollout"] == "off"


def test_workers_share_a_port_are_replaced_and_end_with_their_parent(tmp_path, provider):
    def listening():
        return log.read_text().count('"listening"')

    log, more = tmp_path / "log", ("--workers=2", "--rollout=100")
    with command(log, *flags(tmp_path, provider), *more) as (process, caller):
        caller = Caller(caller.url, connection="close")
        eventually(lambda: listening() == 2)
        for n in range(4):
            caller.learn(f"Who has {n}?")
            assert caller.ask(f"Who has {n}?") == REPLAYED
        counted = 'requests_total{action="replay",status="200"} 12.0'
        eventually(lambda: counted in caller.http.get("/metrics").text)
        Ledger(tmp_path / "s").set_rollout("off")
        psutil.Process(process.pid).children()[0].kill()
        eventually(lambda: listening() == 3, 60)
        assert Ledger(tmp_path / "s").rollout() == "off" and caller.ask("Hi") == ["bypass"]
        process.kill()
        eventually(lambda: log.read_text().count('"stopped"') == 2)
    assert all(map(json.loads, log.read_text().splitlines()))


def test_a_fleet_loses_no_rating_and_leaks_nothing_through_kills_and_a_crash():
    postgres.shared()  # It skips if there is no PostgreSQL.
    found = fleet.measure(kills=4, restarts=1)
    assert found.items() >= {"kills": 4, "restarts": 1, "ratings_lost": 0}.items()
    assert found["texts_crossed"] == 0 and found["ratings_acknowledged"] > 4
    assert found["turns"].keys() >= {"regenerate", "replay", "bypass"} and "503" in found["ratings"]
