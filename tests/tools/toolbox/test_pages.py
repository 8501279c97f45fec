"""Names and connections are both mocked: nothing here opens a socket."""

import asyncio
import gzip
import ipaddress

import httpx
import pytest

from grpo_jax.tools.functions import ToolError
from grpo_jax.tools.toolbox.documents import ReadLimits
from grpo_jax.tools.toolbox.pages import AddressGuard, PageReader, Search, is_public, read_networks
from grpo_jax.tools.web import Page, SearchOutage
from grpo_jax.types import InputError

PUBLIC, PRIVATE = "11.22.33.44", "10.1.2.3"
NAMES = {"open.test": [PUBLIC], "inner.test": [PRIVATE], "mixed.test": [PUBLIC, PRIVATE]}


def page(*chunks, status=200, **headers):
    async def body():
        for chunk in chunks:
            yield chunk

    return httpx.Response(
        status, headers={k.replace("_", "-"): v for k, v in headers.items()}, content=body()
    )


def read(url, answer, *, names=NAMES.get, allowed=(), requests=None, part=1, **limits):
    async def look_up(host):
        return names(host) or [host]

    def handle(request):
        if requests is not None:
            requests.append(request)
        return answer(request)

    guard = AddressGuard(read_networks(allowed), look_up)
    reader = PageReader(guard, ReadLimits(**limits), httpx.MockTransport(handle))
    return asyncio.run(reader.read_page(url, part))


def test_which_addresses_are_public():
    private = """127.0.0.2 0.0.0.0 10.1.2.3 172.16.0.9 192.168.7.7 169.254.7.7 100.64.0.9 224.0.0.9
        192.0.0.99 255.255.255.255 :: ::1 fe80::7 fd12::7 fec0::7 ff02::7 ::ffff:10.1.2.3
        ::10.1.2.3 64:ff9b::10.1.2.3 2002:a01:203:: 2001::7"""
    assert not any(is_public(ipaddress.ip_address(address)) for address in private.split())
    for address in (PUBLIC, f"64:ff9b::{PUBLIC}", "2a00:1234::7"):
        assert is_public(ipaddress.ip_address(address))


@pytest.mark.parametrize(
    "url, problem",
    [
        ("http://inner.test/", "private"),
        ("http://mixed.test/", "private"),
        (f"http://{PRIVATE}:8080/", "private"),
        (f"http://[::ffff:{PRIVATE}]/", "private"),
        ("http://unknown.test/", "no such host"),
        ("file:///notes.txt", "http or https"),
        ("http://ann:secret@open.test/", "user name"),
        ("http://open.test:port/", "not a URL"),
    ],
)
@pytest.mark.parametrize("by_redirect", [False, True])
def test_a_refused_address_is_never_asked(url, problem, by_redirect):
    requests, start = [], "http://open.test/" if by_redirect else url
    with pytest.raises(ToolError, match=problem):
        read(start, lambda _: page(status=302, location=url), requests=requests)
    assert [request.url.host for request in requests] == [PUBLIC] * by_redirect


def test_the_checked_address_is_the_one_connected_to():
    answers, requests = iter([[PUBLIC], [PRIVATE]]), []
    with pytest.raises(ToolError, match="private"):
        read(
            "https://open.test:8443/a?b=c",
            lambda _: page(status=307, location="/next"),
            names=lambda host: next(answers),
            requests=requests,
        )
    (request,) = requests
    assert str(request.url) == f"https://{PUBLIC}:8443/a?b=c"
    assert request.headers["host"] == "open.test:8443"
    assert request.extensions["sni_hostname"] == "open.test"


def test_an_allowed_network_is_read_and_a_dead_address_passed_over():
    def answer(request):
        if request.url.host == PUBLIC:
            raise httpx.ConnectError("refused")
        return page(b"inside")

    assert read("http://mixed.test", answer, allowed=["10.1.0.0/16"]) == "inside"
    with pytest.raises(ToolError, match="private"):
        read("http://inner.test", answer, allowed=["10.2.0.0/16"])
    with pytest.raises(InputError, match="networks"):
        read_networks(["intranet"])


def test_html_becomes_text_in_parts():
    html = "<script>x()</script><h1>Caf&eacute;</h1><p>Très <b>bon</b>\ncafé<table><tr><td>1<td>2"

    def answer(_):
        packed = gzip.compress(f"{html}</table>".replace("<td>2", "</td><td>2").encode("latin-1"))
        return page(packed, content_type="text/html; charset=latin-1", content_encoding="gzip")

    assert read("http://open.test", answer) == "Café\nTrès bon café\n1 | 2"
    assert read("http://open.test", lambda _: page(b"abcde"), part=2, part_chars=2) == (
        "[Part 2 of 3]\ncd"
    )


async def stall(_):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    "answer, problem",
    [
        (lambda _: page(*[b"a" * 600] * 2), "larger than 1,000"),
        (lambda _: page(gzip.compress(b"a" * 10**5), content_encoding="gzip"), "larger than 1,000"),
        (lambda _: page(b"broken", content_encoding="gzip"), "cannot be fetched"),
        (lambda _: page(status=302, location="/again"), "too many redirects"),
        (lambda _: page(status=404), "404"),
        (lambda _: page(b"\x89PNG\0"), "not text"),
        (stall, "no page within"),
    ],
)
def test_limits_and_failures(answer, problem):
    with pytest.raises(ToolError, match=problem):
        read("http://open.test", answer, max_bytes=1000, seconds=0.05 if answer is stall else 60)


def test_a_search_shows_addresses_and_an_outage_is_an_error():
    class Engine:
        def search(self, words, count, skip=0):
            if words == "down":
                raise SearchOutage("details for the operator")
            return [Page("A | B", "http://open.test/a", "one\ntwo")]

    assert Search(Engine()).search_web("x") == "A / B | http://open.test/a | one two"
    with pytest.raises(ToolError, match=r"^web search is down$"):
        Search(Engine()).search_web("down")
