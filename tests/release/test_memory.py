"""The memory, its export and the ledger that commit 178e130 stored."""

import contextlib
import json
import stat
from pathlib import Path

import httpx
import openai
import pytest

from grpo_jax import api
from grpo_jax.memory import exchange
from grpo_jax.memory.store import Store
from grpo_jax.reuse.episodes import check_entry
from grpo_jax.serving.ledger import Ledger
from tests.release import desk
from tests.serving import stack

pytestmark = pytest.mark.usefixtures("released")


@pytest.fixture
def provider():
    with desk.provider() as server:
        yield server


def episodes(through):
    listed = json.loads(Path("episodes.json").read_text())["episodes"]
    return [episode for episode in listed if episode["through"] == through]


def contents(folder):
    with contextlib.closing(Store(folder)) as store:
        return [exchange.describe(record) | {"format_version": 1} for record in store.records()]


def assert_only_successes_are_served(client, provider, asked):
    for episode in asked:
        calls = provider.calls
        completion = desk.ask(client, episode["query"], episode["system"], **episode["fields"])
        assert completion.choices[0].message.content == episode["answer"]
        assert (provider.calls == calls) == (episode["reward"] == 1), episode


def test_the_memory_and_its_export_open_whole():
    exported = list(map(json.loads, Path("export.jsonl").read_text().splitlines()))
    assert len(exported) == 14 and contents("memory") == exported
    with contextlib.closing(Store("other", "hashing")) as other:
        assert exchange.import_records(other, Path("export.jsonl"), check_entry) == (14, 14)
    assert contents("other") == exported


def test_the_migrated_memory_searches_and_forgets():
    with contextlib.closing(Store("memory")) as store:
        (entry,) = store.entries(query="Who owns T-101?")
        assert store.search(entry.partition, "success", "Who owns T-109?", 1)[0].entry == entry
        assert store.forget(containing="zoë 01") == 2 and len(store.entries()) == 12


def test_opening_them_makes_the_files_private_but_not_their_folder():
    Path("memory").chmod(0o755)
    assert stat.S_IMODE(Path("memory/memory.sqlite").stat().st_mode) == 0o644
    with contextlib.closing(Store("memory")), contextlib.closing(Ledger("memory")):
        assert {stat.S_IMODE(file.stat().st_mode) for file in Path("memory").iterdir()} == {0o600}
    assert stat.S_IMODE(Path("memory").stat().st_mode) == 0o755


def test_the_memory_serves_a_client(provider):
    plain = openai.OpenAI(base_url=provider.url, api_key=desk.KEY)
    client = api.MemoryClient(plain, "memory", replayable_tools=["look_up"], audit_rate=0)
    with contextlib.closing(client):
        assert_only_successes_are_served(client, provider, episodes("client"))


def test_the_proxy_reads_its_tallies_serves_and_takes_ratings_of_old_ids(provider, released):
    upstream, settings = provider.url.removesuffix("/v1"), {"replayable_tools": ["look_up"]}
    with stack.proxy(released / "memory", upstream, service=settings) as running:
        client = openai.OpenAI(base_url=f"{running.url}/v1", api_key=desk.KEY)
        headers = {"authorization": f"Bearer {desk.KEY}"}
        http = httpx.Client(base_url=running.url, headers=headers, timeout=60)
        calls = provider.calls
        desk.ask(client, "Hello again")  # The provider accepts the key.
        tallies, before = http.get("/status.json").json()["live"], provider.calls - calls
        stored = json.loads(Path("episodes.json").read_text())["tallies"]
        assert tallies["calls"] == stored["calls"] + before
        for name in ("calls_saved", "tokens_saved", "money_saved"):
            assert tallies[name] == pytest.approx(stored[name]) and stored[name] > 0

        asked = episodes("proxy")
        assert_only_successes_are_served(client, provider, asked)
        for episode in asked:
            episode["reward"] = int(episode["reward"] != 1)
            rating = {"id": episode["id"], "reward": episode["reward"]}
            assert http.post("/v1/feedback", json=rating).json()["stored"]
        assert_only_successes_are_served(client, provider, asked)
