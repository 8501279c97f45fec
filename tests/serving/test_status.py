import pytest

from grpo_jax.serving.accounts import report
from grpo_jax.serving.ledger import Ledger
from tests.browser import HOSTILE, browser
from tests.serving.stack import Caller, eventually


@pytest.mark.slow
def test_the_page_shows_a_tenant_its_own_text_as_text(caller, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    caller.learn(HOSTILE)
    caller.ask(HOSTILE)
    Caller(caller.url, "sk-other").ask("Another tenant's 2")
    with browser(tmp_path_factory.mktemp("profile")) as window:
        window.get(caller.url.replace("//", "//me:sk-first@") + "/status")
        found = lambda selector: [e.text for e in window.find_elements("css selector", selector)]  # noqa: E731
        assert window.title == "grpo-jax status" and not found("img, script")
        assert found("td.query") == 6 * [HOSTILE] and found("#live .calls") == ["3"]
        assert "an exact repeat of a success" in found("td")


def test_each_reply_has_its_reason_and_the_page_says_what_would_change_the_commonest(caller):
    def reasons(*replies):
        return [reply.headers["x-reuse-reason"] for reply in replies]

    caller.ask("Who has 1?")
    assert reasons(*caller.replies) == ["key_unconfirmed", *2 * ["too_little_learned"]]
    assert reasons(caller.rate(caller.id), caller.rate("unknown")) == ["other_route", "refused"]
    caller.learn("Hi")
    others = [caller.post("Hi"), caller.post("Hi", n=2), caller.post("Who has 1?", stream=True)]
    assert reasons(*others) == ["one_off", "several_choices", "exact_repeat"]
    eventually(lambda: len(caller.status()["reasons"]) == 4)
    first, *_ = caller.status()["reasons"]
    assert first.items() >= {"reason": "too_little_learned", "turns": 3, "share": 3 / 7}.items()
    assert (
        "--share_users" in first["advice"]
        and "Send temperature 0" in caller.http.get("/status").text
    )
    assert 'reasons_total{reason="one_off"} 1.0' in caller.http.get("/metrics").text
    assert not Caller(caller.url, "sk-other").status()["reasons"]


def test_format_1s_bypasses_of_later_rounds_get_no_advice(tmp_path):
    ledger = Ledger(tmp_path)
    ledger.count({("t", "bypass", "follow_up"): 9, ("t", "bypass", "not_text"): 1})
    found = report(ledger, "t")
    ledger.close()
    assert found["bypasses"]["follow_up"] == 9
    assert [row["reason"] for row in found["reasons"]] == ["not_text"]


def test_the_page_needs_a_key_and_drops_what_was_forgotten(caller):
    caller.learn("Who has 1?")
    anonymous = Caller(caller.url).http
    del anonymous.headers["authorization"]
    assert anonymous.get("/status").headers["www-authenticate"].startswith("Basic")
    assert "Who has" not in anonymous.get("/status.json").text + anonymous.get("/metrics").text
    assert "Who has" in caller.http.get("/status").text
    store = caller.service.reuse.store
    store.forget([entry.id for entry in store.entries()])
    assert "Who has" not in caller.http.get("/status").text
    assert caller.rate(caller.id).status_code == 404
