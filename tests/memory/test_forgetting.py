import json
import time
import unicodedata
from dataclasses import replace

import pytest

from grpo_jax.memory.forgetting import Phrase, WasForgotten
from grpo_jax.memory.store import Store
from grpo_jax.types import Entry, InputError, Message

NAME = "José Núñez"
SPELLINGS = [
    NAME.upper(),
    unicodedata.normalize("NFD", NAME),
    "\uff2aosé Núñez",
    "José\u00a0Núñez",
    "José \t  Núñez",
    "José\u200bNúñez",
    "Jo\u200dsé Nú\u00adñez",
    "José \r\n  Núñez",
    "José\n> > Núñez",
    "José Nú\nñez",
    "José Nú-\nñez",
]


def entry(query, partition="p", **payload):
    return Entry(partition, "case", query, payload, 1.0, id=query)


@pytest.fixture
def stores(tmp_path):
    """Two connections to one file, as two processes have."""
    return Store(tmp_path, "hashing"), Store(tmp_path)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_name_is_found_however_it_is_written_and_escaped(spelling):
    text = f"Write to {spelling}."
    once = json.dumps({"to": text})
    for data in (text, once, json.dumps([once]), f"cut: {once[:-2]}", ascii(text), {text: 1}):
        assert Phrase.of(NAME).is_in([Message("tool", "x"), {"result": [data]}]), data
    assert Phrase.of(spelling.replace("-\n", "")).is_in(NAME)


@pytest.mark.parametrize(
    ("phrase", "text", "is_found"),
    [
        (NAME, "Jos&eacute;&nbsp;N&uacute;&ntilde;ez", True),
        (NAME, "/people/Jos%C3%A9%20N%C3%BA%C3%B1ez", True),
        ("Ann Lee", "/search?q=Ann+Lee", True),
        ("Ann Lee", "<b>Ann</b><br>Lee", True),
        ("Ann Lee", "**Ann** _Lee_", True),
        ("Ann Lee", "# Written by Ann\n# Lee", True),
        ("Ann Lee", "Dear Ann L=\r\nee", True),
        ("Strauß", "STRAUSS", True),
        ("İbrahim Iş\u0131k", "ibrahim IŞIK", True),
        ("O'Neil-Ray", "O\u2019Neil\u2011\nRay", True),
        ("J. R. Ewing", "J.R. Ewing", True),
        ("𠮷田 太郎", json.dumps("𠮷田太郎さん"), True),
        ("4111 1111 1111", "411111111111", True),
        ("nancy", r"C:\Users\nancy", True),
        ("Al Li", "calling", False),
        ("Joan", "Tell Jo an hour before", False),
        ("Ann Lee", "Lee Ann", False),
        ("Ann Lee", ["Ann", "Lee", "Ann"], False),
        (NAME, "Jose Nunez", False),
        ("Stan", Message("assistant", "\ud83d"), False),
        ("Sage", {"messages": []}, False),
        ("Ann Lee", "", False),
    ],
)
def test_what_counts_as_the_same_text(phrase, text, is_found):
    assert Phrase.of(phrase).is_in(text) == is_found


@pytest.mark.parametrize("conditions", [{}, {"containing": " \u200b\n"}])
def test_a_forget_that_would_match_everything_is_refused(stores, conditions):
    stores[0].add(entry("kept"))
    with pytest.raises(InputError):
        stores[0].forget(**conditions)
    assert stores[0].holds("kept") and not stores[0].forgotten_since(0).notices


def test_another_process_can_tell_what_to_drop_though_the_text_is_not_stored(stores):
    store, other = stores
    began, erasures = other.forgets, other.erasures
    assert store.forget(containing="Ann Lee") == 0
    gone = other.forgotten_since(began)
    assert other.erasures > erasures and not other.forgotten_since(gone.number).notices
    assert gone.covers(Message("user", "Find ANN\nLEE."), "p")
    assert not gone.covers(Message("user", "Find Bob Lee."), "p")
    written = b"".join(file.read_bytes() for file in store.file.parent.iterdir()).lower()
    assert b"ann lee" not in written and b"annlee" not in written


def test_a_forget_covers_only_what_meets_every_condition(stores):
    store, other = stores
    for added in (entry("Ann 1"), entry("Bob 1"), entry("Ann 2", "q"), entry("Eve", "r")):
        store.add(added)
    assert store.forget(containing="ann", partition="p") == 1
    assert store.forget(["Eve"]) == 1 and store.forget([]) == 0
    assert [kept.id for kept in other.entries()] == ["Bob 1", "Ann 2"]
    covers = other.forgotten_since(0).covers
    assert covers("Ann", "p") and covers("", "r", ["Eve"])
    assert not (covers("Ann", "q") or covers("Bob", "p") or covers("Eve", "r", ["other"]))


def test_a_write_that_began_before_a_forget_cannot_bring_the_text_back(stores):
    store, other = stores
    other.add(rated := entry("Ann Lee, stored"))
    began = other.forgets
    store.forget(containing="Ann Lee")
    with pytest.raises(WasForgotten):
        other.add(entry("open", said="It is Ann Lee."), since=began)
    other.replace(replace(rated, reward=0.0))
    other.add(entry("Bob"), since=began)
    other.add(entry("Ann Lee, anew"), since=other.forgets)
    assert [kept.id for kept in store.entries()] == ["Bob", "Ann Lee, anew"]


def test_a_write_while_a_forget_searches_is_refused_or_covered(stores, monkeypatch):
    store, other = stores
    began, during, search = other.forgets, [], store.records

    def records(partition):
        yield from search(partition)
        with pytest.raises(WasForgotten):
            other.add(entry("Ann Lee"), since=began)
        during.append(other.forgets)

    monkeypatch.setattr(store, "records", records)
    store.forget(containing="Ann Lee")
    assert other.entries() == [] and other.forgotten_since(during[0]).covers("Ann Lee", "p")


def test_a_digest_is_not_kept_for_ever(stores, monkeypatch):
    store, _ = stores
    store.forget(containing="Ann Lee")
    (notice,) = store.forgotten_since(0).notices
    later = time.time() + 31 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    assert Store(store.file).forgotten_since(0).covers("Ann Lee", "p")
    store.commit()
    assert notice.phrase.digest.encode() not in store.file.read_bytes()
