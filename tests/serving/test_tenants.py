import hashlib
import json
import logging
import re
import zlib

import pytest

from grpo_jax.serving.tenants import Tenants
from grpo_jax.types import InputError
from tests.serving.stack import MODEL, REPLAYED, TOOLS, Caller


def named(tmp_path, **tenants):
    (file := tmp_path / "tenants.json").write_text(json.dumps(tenants))
    return Tenants(str(file))


def sha(key):
    return hashlib.sha256(key.encode()).hexdigest()


def test_all_that_may_change_a_reply_is_in_the_match(caller):
    caller.learn("Who has 1?")
    for change in (
        {"user": "ann"},
        {"model": "n"},
        {"system": lambda: "Be brief."},
        {"tools": [*TOOLS, {"type": "function", "function": {"name": "more"}}]},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_object"}},
        {"max_tokens": 5},
        {"a_new_field": 1},
    ):
        assert caller.ask("Who has 1?", **change) == MODEL, change
    assert Caller(caller.url, "sk-other").ask("Who has 1?") == MODEL
    assert Caller(caller.url, **{"x-gateway-api-key": "b"}).ask("Who has 1?") == MODEL
    assert caller.ask("Who has 1?") == REPLAYED


def test_a_stored_answer_that_ignored_the_format_is_not_served(caller):
    caller.learn("Who has 1?", response_format={"type": "json_object"})
    actions = caller.ask("Who has 1?", response_format={"type": "json_object"})
    assert actions == ["replay", "replay", "regenerate"]


def test_a_named_tenant_survives_rotation_and_may_share_among_users(start, tmp_path):
    acme = {"key_sha256": [sha("sk-first"), sha("sk-next")], "share_users": True}
    caller = start(tenants=named(tmp_path, acme=acme))
    caller.ask("Who has 1?", user="ann")
    rotated = Caller(caller.url, "sk-next")
    assert rotated.rate(caller.id).status_code == 200
    assert rotated.ask("Who has 1?", user="bo") == ["regenerate", "replay", "replay"]  # A new key.
    assert rotated.ask("Who has 1?", user="bo") == REPLAYED
    assert Caller(caller.url, "sk-other").ask("Who has 1?", user="ann") == MODEL


def test_a_bad_tenants_file_is_refused_without_repeating_a_key(tmp_path):
    with pytest.raises(InputError, match=r"acme\.key_sha256\.0") as error:
        named(tmp_path, acme={"key_sha256": ["sk-secret"]})
    assert "sk-secret" not in str(error.value)
    with pytest.raises(InputError, match="two tenants"):
        named(tmp_path, a={"key_sha256": [sha("k")]}, b={"key_sha256": [sha("k")]})


def test_redacted_text_is_neither_stored_nor_served_and_keys_are_nowhere(
    start, provider, tmp_path, caplog
):
    def tool(name, id):
        return json.dumps({"owner": "U1x"} if name == "ticket" else {"desk": "rené@example.com"})

    caplog.set_level(logging.DEBUG, "grpo_jax")
    caller = start(reuse={"redact": lambda text: re.sub(r"\w+@\S+\w", "[mail]", text)})
    system = lambda: "You help ann@example.com."  # noqa: E731
    caller.learn("Who has 1?", tool=tool, system=system, user="bo@example.com")
    actions = caller.ask("Who has 1?", tool=tool, system=system, user="bo@example.com")
    assert actions == ["replay", "replay", "regenerate"] and caller.answer == "At rené@example.com."
    caller.learn("Is 1 with cy@example.com?")
    assert caller.ask("Is 1 with di@example.com?") == caller.ask("Is 1 with [mail]?") == MODEL

    rows = caller.service.reuse.store._run("SELECT payload FROM entries")
    stored = b"".join(zlib.decompress(payload) for (payload,) in rows)
    stored += b"".join(file.read_bytes() for file in tmp_path.iterdir())
    everything = stored + caplog.text.encode() + json.dumps(caller.status()).encode()
    assert b"[mail]" in stored and not re.search(rb"example\.com|ren\\|sk-first", everything)
    assert provider.requests[-1].headers["authorization"] == "Bearer sk-first"


def test_if_the_redaction_fails_nothing_is_stored(start):
    caller = start(reuse={"redact": lambda text: None})
    assert caller.ask("Who has 1?") == 3 * ["bypass"]
    caller.rate(caller.id)
    assert not caller.service.reuse.store.counts()


def test_the_access_token_guards_all_but_health_and_is_not_forwarded(start, provider):
    stranger = start(access_token="open-sesame")
    replies = [stranger.post("Hi"), stranger.rate("x"), stranger.http.get("/v1/models")]
    replies += [stranger.http.get(path) for path in ("/metrics", "/status", "/status.json")]
    assert {reply.status_code for reply in replies} == {401} and not provider.requests
    assert stranger.http.get("/healthz").status_code == 200
    assert stranger.http.get("/status", auth=("open-sesame", "sk-first")).status_code == 200
    Caller(stranger.url, **{"x-access-token": "open-sesame"}).ask("Hi")
    Caller(stranger.url, "open-sesame").ask("Hi")
    assert len(provider.requests) == 2
    assert all("open-sesame" not in str(request.headers) for request in provider.requests)


def test_a_placeholder_hides_no_match_from_the_redaction(start):
    caller = start(reuse={"redact": lambda text: re.sub(r"\d{4} \d{4}", "[card]", text)})
    caller.learn("Who has 1? I pay by 4111 9876", system=lambda: "Account number: 9876")
    (entry,) = caller.service.reuse.store.entries()
    assert "[card]" in entry.query and "4111" not in str(entry.payload)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tenants_file_from_windows_is_read_and_no_tenant_is_lost(tmp_path, encoding):
    file, entry = tmp_path / "tenants.json", f'"café": {{"key_sha256": ["{sha("k").upper()}"]}}'
    file.write_text(f"{{\r\n{entry}\r\n}}", encoding)
    assert Tenants(str(file)).of([("authorization", "Bearer k")]).name == "name:café"
    file.write_text(f"{{{entry}, {entry}}}", encoding)
    with pytest.raises(InputError, match="line 1: the key 'café' appears twice"):
        Tenants(str(file))
    file.write_text(f"{{{entry}}}", "cp1252")
    with pytest.raises(InputError, match="Save it as UTF-8"):
        Tenants(str(file))
